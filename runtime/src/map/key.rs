//! Which PE a key lives on, and making sure that the PEs agree about that.

use std::any::type_name;
use std::hash::{BuildHasher, Hash};

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::Team;
use crate::codec::Number;

#[inline]
pub(super) fn hash(key: &impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}

#[inline]
pub(super) fn owner(hash: u64, team: &Team) -> usize {
    rank(hash, team.num_pes())
}

#[inline]
pub(super) fn rank(hash: u64, pes: usize) -> usize {
    ((u128::from(hash) * pes as u128) >> 64) as usize
}

/// The owner, by its number in the world.
#[inline]
pub(super) fn world_owner(hash: u64, team: &Team) -> usize {
    team.to_world(owner(hash, team)).unwrap_or_else(|_| unreachable!("an owner is a member"))
}

/// Why a key was refused.
#[cold]
pub(super) fn unstable_hash<K>() -> String {
    format!(
        "the `Hash` of a `{}` differs between PEs, so they disagree about its owner; hash only what it serializes, and no \
         address or random seed",
        type_name::<K>()
    )
}

/// Part of a check that keys hash alike on every PE. Numbers do.
#[inline]
pub(super) fn check<K: Hash + 'static>(key: &K) -> u64 {
    if Number::<K>::new().is_some() { 0 } else { hash(key) }
}

/// Refuses keys that have arrived, unless their [checks](check) add up to what they did for their sender.
#[inline]
pub(super) fn verify<K: Hash + 'static, E: de::Error>(keys: &[K], sum: u64) -> Result<(), E> {
    if keys.iter().map(check).fold(0, u64::wrapping_add) == sum { Ok(()) } else { Err(E::custom(unstable_hash::<K>())) }
}

/// A key in a message. It is refused on arrival if it hashes to something else there.
pub(super) struct Key<K>(pub(super) K);

impl<K: Serialize + Hash + 'static> Serialize for Key<K> {
    #[inline]
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.0, check(&self.0)).serialize(serializer)
    }
}

impl<'de, K: Deserialize<'de> + Hash + 'static> Deserialize<'de> for Key<K> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (key, check) = Deserialize::deserialize(deserializer)?;
        verify(std::slice::from_ref(&key), check).map(|()| Self(key))
    }
}
