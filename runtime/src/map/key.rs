//! Which PE a key lives on, and making sure that the PEs agree about that.

use std::any::type_name;
use std::hash::{BuildHasher, Hash};

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::Team;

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

/// A key in a message. It is refused on arrival if it hashes to something else there.
pub(super) struct Key<K> {
    pub(super) value: K,
    /// Part of the sender's hash.
    check: u32,
}

impl<K: Hash> Key<K> {
    /// Returns its owner too.
    #[inline]
    pub(super) fn new(value: K, team: &Team) -> (usize, Self) {
        let hash = hash(&value);
        (owner(hash, team), Self { value, check: hash as u32 })
    }
}

impl<K: Serialize> Serialize for Key<K> {
    #[inline]
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.value, self.check).serialize(serializer)
    }
}

impl<'de, K: Deserialize<'de> + Hash> Deserialize<'de> for Key<K> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (value, check) = <(K, u32)>::deserialize(deserializer)?;
        if hash(&value) as u32 != check {
            return Err(de::Error::custom(unstable_hash::<K>()));
        }
        Ok(Self { value, check })
    }
}
