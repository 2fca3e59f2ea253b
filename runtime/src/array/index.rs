//! The types that a batch takes its indices in.

use crate::team::Private;

/// An index of a batch or a [`Plan`](super::Plan): an unsigned integer of any width, or a reference to one. So is an `i32`,
/// which Rust makes of a literal that has no other type; a negative one is out of range. This trait is sealed.
pub trait Index: Copy {
    #[doc(hidden)]
    fn widen(self, _: Private) -> usize;
}

macro_rules! indices {
    ($($ty:ty)*) => {$(
        impl Index for $ty {
            #[inline(always)]
            fn widen(self, _: Private) -> usize {
                usize::try_from(self).unwrap_or(usize::MAX)
            }
        }
    )*};
}

indices!(u8 u16 u32 u64 u128 usize i32);

impl<I: Index> Index for &I {
    #[inline(always)]
    fn widen(self, _: Private) -> usize {
        (*self).widen(Private)
    }
}

/// A pair of an [`Index`] and an operand, or a reference to one. This trait is sealed.
pub trait Request<O> {
    #[doc(hidden)]
    fn split(self, _: Private) -> (usize, O);
}

impl<I: Index, O> Request<O> for (I, O) {
    #[inline(always)]
    fn split(self, _: Private) -> (usize, O) {
        (self.0.widen(Private), self.1)
    }
}

impl<I: Index, O: Copy> Request<O> for &(I, O) {
    #[inline(always)]
    fn split(self, _: Private) -> (usize, O) {
        (*self).split(Private)
    }
}
