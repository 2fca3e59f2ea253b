//! How a map's keys are hashed on the PE that owns them.

use std::hash::{BuildHasher, DefaultHasher, Hasher, RandomState};

/// Hashes the keys in a PE's [own part](crate::DistributedMap::local) of a map. The function may change in any release.
#[derive(Clone, Debug, Default)]
pub struct MapHasher(RandomState);

/// It has no name outside the crate, so that it can change too.
#[derive(Clone, Debug)]
pub struct State(DefaultHasher);

impl BuildHasher for MapHasher {
    type Hasher = State;

    #[inline]
    fn build_hasher(&self) -> State {
        State(self.0.build_hasher())
    }
}

impl Hasher for State {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0.finish()
    }
}
