//! The operators of reductions.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use super::Private;
use crate::base::{Inside, Place};

/// How a reduction combines two elements. A closure `Fn(T, T) -> T` is one; write it in one place, because two closures
/// count as different operators.
///
/// It must be associative and, except in a scan, commutative. Floating-point sums are only nearly associative, so their
/// last bits depend on the number of PEs and their hosts, but not on the PE or the run. They are as accurate as pairwise
/// summation.
pub trait Op<T>: Sync + 'static {
    /// Combines two elements; in a scan, `left` comes from the lower ranks.
    fn combine(&self, left: T, right: T) -> T;

    /// Whether it picks one of the two by a branch. That rounds nothing, and is best predicted in a running fold.
    #[doc(hidden)]
    #[inline]
    fn is_choice(&self, _: Private) -> bool {
        false
    }

    /// Whether a reduction may take every so many elements together, as vector instructions do. A floating-point product may
    /// not, since factors that alternate between large and small would overflow.
    #[doc(hidden)]
    #[inline]
    fn has_lanes(&self, _: Private) -> bool {
        false
    }
}

impl<T, F: Fn(T, T) -> T + Sync + 'static> Op<T> for F {
    #[inline]
    fn combine(&self, left: T, right: T) -> T {
        self(left, right)
    }
}

macro_rules! operator {
    ($(#[$doc:meta])* $name:ident, |$a:ident, $b:ident| $integer:expr $(, $float:expr, $has_lanes:literal)?) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name;

        operator!(@for $name, true, $a, $b, $integer, u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);
        $(operator!(@for $name, $has_lanes, $a, $b, $float, f32 f64);)?
    };
    (@for $name:ident, $has_lanes:literal, $a:ident, $b:ident, $body:expr, $($ty:ty)*) => {$(
        impl Op<$ty> for $name {
            #[inline]
            fn combine(&self, $a: $ty, $b: $ty) -> $ty {
                $body
            }

            #[inline]
            fn has_lanes(&self, _: Private) -> bool {
                $has_lanes
            }
        }
    )*};
}

operator!(
    /// Addition, of numbers or of arrays of them. Integers wrap.
    Sum, |a, b| a.wrapping_add(b), a + b, true
);
operator!(
    /// Multiplication. Integers wrap.
    Product, |a, b| a.wrapping_mul(b), a * b, false
);
operator!(
    /// The least. A NaN loses to any number.
    Min, |a, b| a.min(b), a.min(b), true
);
operator!(
    /// The greatest. A NaN loses to any number.
    Max, |a, b| a.max(b), a.max(b), true
);
operator!(
    /// Bitwise and.
    And, |a, b| a & b
);
operator!(
    /// Bitwise or.
    Or, |a, b| a | b
);
operator!(
    /// Bitwise exclusive or.
    Xor, |a, b| a ^ b
);

operator!(@for Min, true, a, b, a & b, bool);
operator!(@for Max, true, a, b, a | b, bool);
operator!(@for And, true, a, b, a & b, bool);
operator!(@for Or, true, a, b, a | b, bool);
operator!(@for Xor, true, a, b, a ^ b, bool);

macro_rules! vector_sums {
    ($($ty:ty)*) => {$(
        impl<const N: usize> Op<[$ty; N]> for Sum {
            #[inline]
            fn combine(&self, left: [$ty; N], right: [$ty; N]) -> [$ty; N] {
                std::array::from_fn(|at| self.combine(left[at], right[at]))
            }
        }
    )*};
}

vector_sums!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

/// Folds the elements of `right` into those of `left`, with the widest vectors that this CPU has.
#[inline]
pub(super) fn fold<T: Pod>(op: &impl Op<T>, left: &mut [u8], right: &[u8]) {
    #[inline(always)]
    fn each<T: Pod>(op: &impl Op<T>, left: &mut [u8], right: &[u8]) {
        let size = size_of::<T>().max(1);
        for (left, right) in left.chunks_exact_mut(size).zip(right.chunks_exact(size)) {
            left.copy_from_slice(bytes_of(&op.combine(pod_read_unaligned(left), pod_read_unaligned(right))));
        }
    }

    let _inside = Inside::new(Place::Collective);
    #[cfg(all(target_arch = "x86_64", not(lamellae_portable)))]
    if left.len() >= 256 && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<T: Pod>(op: &impl Op<T>, left: &mut [u8], right: &[u8]) {
            each(op, left, right);
        }
        // SAFETY: the CPU has AVX2.
        return unsafe { wide(op, left, right) };
    }
    each(op, left, right);
}
