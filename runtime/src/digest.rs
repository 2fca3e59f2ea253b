//! A quick hash, which folds to a constant when its input is one.

use std::hash::{Hash, Hasher};

#[inline(always)]
pub(crate) const fn mix(digest: u64, value: u64) -> u64 {
    (digest ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// A number for a type, whatever its lifetimes. It is the same on every PE, because they run one binary.
#[inline(always)]
pub(crate) fn type_digest<T: ?Sized>() -> u64 {
    struct Digest(u64);

    impl Hasher for Digest {
        #[inline(always)]
        fn write(&mut self, bytes: &[u8]) {
            bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
        }

        #[inline(always)]
        fn write_u64(&mut self, value: u64) {
            self.0 = mix(self.0, value);
        }

        #[inline(always)]
        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut digest = Digest(1);
    typeid::of::<T>().hash(&mut digest);
    digest.finish()
}
