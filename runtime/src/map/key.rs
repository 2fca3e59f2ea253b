//! Which PE a key lives on, and making sure that the PEs agree about that.

use std::any::type_name;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;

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

/// A key `K` in a message, or a vector of them. It is refused on arrival if it hashes to something else there.
pub(super) struct Key<K, T = K> {
    pub(super) value: T,
    key: PhantomData<fn() -> K>,
}

impl<K: 'static, T: Hash> Key<K, T> {
    #[inline]
    pub(super) fn new(value: T) -> Self {
        Self { value, key: PhantomData }
    }

    #[inline]
    fn check(&self) -> u32 {
        if Number::<K>::new().is_some() { 0 } else { hash(&self.value) as u32 }
    }
}

impl<K: 'static, T: Serialize + Hash> Serialize for Key<K, T> {
    #[inline]
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.value, self.check()).serialize(serializer)
    }
}

impl<'de, K: 'static, T: Deserialize<'de> + Hash> Deserialize<'de> for Key<K, T> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (value, check) = <(T, u32)>::deserialize(deserializer)?;
        Some(Self::new(value)).filter(|key| key.check() == check).ok_or_else(|| de::Error::custom(unstable_hash::<K>()))
    }
}
