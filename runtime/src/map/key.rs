//! Which PE a key lives on, and making sure that the PEs agree about that.

use std::any::type_name;
use std::hash::{BuildHasher, Hash};

use serde::{Deserialize, Deserializer, Serialize, de};

use super::text::is_text;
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
fn unstable_hash<K>() -> String {
    format!(
        "the `Hash` of a `{}` differs between PEs, so they disagree about its owner; hash only what it serializes, and no \
         address or random seed",
        type_name::<K>()
    )
}

/// A key's part of a check that keys hash alike on every PE. Numbers and strings do.
#[inline(always)]
pub(super) fn check<K: 'static>(hash: impl FnOnce() -> u64) -> u64 {
    if Number::<K>::new().is_some() || is_text::<K>() { 0 } else { hash() }
}

/// The wrapping sum of the keys' [checks](check).
#[inline]
pub(super) fn sum_of_checks<'k, K: Hash + 'static>(keys: impl IntoIterator<Item = &'k K>) -> u64 {
    keys.into_iter().map(|key| check::<K>(|| hash(key))).fold(0, u64::wrapping_add)
}

/// Refuses keys that have arrived, unless their [checks](check) add up to what they did for their sender.
#[inline]
pub(super) fn verify<'k, K: Hash + 'static>(keys: impl IntoIterator<Item = &'k K>, sum: u64) -> Result<(), String> {
    if sum_of_checks(keys) == sum { Ok(()) } else { Err(unstable_hash::<K>()) }
}

/// A key in a message. It is refused on arrival if it hashes to something else there.
pub(super) struct Key<K>(pub(super) K);

impl<K: Serialize + Hash + 'static> Serialize for Key<K> {
    #[inline]
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.0, sum_of_checks([&self.0])).serialize(serializer)
    }
}

impl<'de, K: Deserialize<'de> + Hash + 'static> Deserialize<'de> for Key<K> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (key, check) = Deserialize::deserialize(deserializer)?;
        verify([&key], check).map_err(de::Error::custom).map(|()| Self(key))
    }
}
