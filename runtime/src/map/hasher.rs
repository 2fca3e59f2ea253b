//! How a map's keys are hashed on the PE that owns them.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::{FoldHasher, RandomState};

/// Hashes the keys in a PE's [own part](crate::DistributedMap::local) of a map, with a random seed. The function is fast
/// and not cryptographic, and may change in any release.
#[derive(Clone, Debug, Default)]
pub struct MapHasher(RandomState);

/// It has no name outside the crate, so that it can change too.
#[derive(Clone)]
pub struct State(FoldHasher<'static>);

impl BuildHasher for MapHasher {
    type Hasher = State;

    #[inline(always)]
    fn build_hasher(&self) -> State {
        State(self.0.build_hasher())
    }
}

macro_rules! forward {
    ($($method:ident($ty:ty))*) => {$(
        #[inline(always)]
        fn $method(&mut self, value: $ty) {
            self.0.$method(value);
        }
    )*};
}

impl Hasher for State {
    forward!(write(&[u8]) write_u8(u8) write_u16(u16) write_u32(u32) write_u64(u64) write_u128(u128) write_usize(usize));

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0.finish()
    }
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("State").finish_non_exhaustive()
    }
}
