//! What can be done to an element of an [`Array`](crate::Array) or a value in a
//! [`DistributedMap`](crate::DistributedMap).

use bytemuck::{Pod, bytes_of};

pub use crate::{And, Max, Min, Or, Xor};
use crate::{Op, Product, Sum};

/// A change to a value of type `T`. It runs where the value is, with nothing else touching the value meanwhile.
///
/// Only the type and the operand travel, so an update is a unit struct. It must not wait for anything.
///
/// ```
/// use lamellae::array::Layout;
/// use lamellae::update::Update;
///
/// struct SaturatingAdd;
///
/// impl Update<u8> for SaturatingAdd {
///     type Operand = u8;
///
///     fn apply(value: &mut u8, operand: u8) {
///         *value = value.saturating_add(operand);
///     }
/// }
///
/// # lamellae::run(|world| {
/// let levels = world.array::<u8>(10, Layout::Block)?;
/// levels.batch_update(SaturatingAdd, [(3, 200), (3, 200)])?;
/// assert_eq!(levels.load(3)?, 255);
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
pub trait Update<T>: 'static {
    /// What the caller gives with each index or key. Use `()` for nothing.
    type Operand: Send + 'static;

    /// Whether the order of updates makes no difference to the outcome. More of a batch is then under way at once.
    const COMMUTES: bool = false;

    /// If two updates are as good as one, in any order: the operand that changes nothing, and how to combine two. A long
    /// batch on a small array then sends at most one update for each element, and a map combines the updates of keys that
    /// come up often. The update must not
    /// [refuse](Self::refuse) any combination of operands that it accepts.
    const COMBINE: Option<Combine<Self::Operand>> = None;

    #[doc(hidden)]
    const IS_LOAD: IsLoad = IsLoad(false);

    #[doc(hidden)]
    const IS_PURE: IsPure = IsPure(false);

    #[doc(hidden)]
    const ROUNDED: Option<Rounded<T, Self::Operand>> = None;

    #[doc(hidden)]
    const APPLIES_BY_COMBINING: AppliesByCombining = AppliesByCombining(false);

    /// Makes the change. If it panics, the caller gets [`Error::Panicked`](crate::Error::Panicked).
    fn apply(value: &mut T, operand: Self::Operand);

    /// Says what is wrong with an operand, if anything. The caller then gets
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument), and the operand is not sent.
    #[inline(always)]
    fn refuse(_operand: &Self::Operand) -> Option<&'static str> {
        None
    }
}

/// An operand that changes nothing, and a function that combines two. See [`Update::COMBINE`].
#[derive(Clone, Copy, Debug)]
pub struct Combine<O> {
    pub(crate) nothing: O,
    pub(crate) combine: fn(O, O) -> O,
}

impl<O> Combine<O> {
    /// For addition that would be `Combine::new(0, u64::wrapping_add)`. The function must not panic, for example by overflowing
    /// where updates in order would not: a map cannot tell whose updates that has lost, and ends the job.
    pub const fn new(nothing: O, combine: fn(O, O) -> O) -> Self {
        Self { nothing, combine }
    }
}

mod hidden {
    /// Whether an update is the one that only reads.
    #[derive(Debug)]
    pub struct IsLoad(pub(crate) bool);

    /// Whether an update only computes a value, so that it can be tried again.
    #[derive(Debug)]
    pub struct IsPure(pub(crate) bool);

    /// Whether an update does to a value what its `COMBINE` does to an operand, as `Add` does and `Sub` does not.
    #[derive(Debug)]
    pub struct AppliesByCombining(pub(crate) bool);

    /// What lets floating-point sums be gathered at the sender, although their order changes their rounding.
    #[derive(Debug)]
    pub struct Rounded<T, O> {
        pub(crate) combine: super::Combine<O>,
        /// Changes a value by as much as the second argument differs from the first.
        pub(crate) shift: fn(T, [T; 2]) -> T,
    }
}
pub(crate) use hidden::{AppliesByCombining, IsLoad, IsPure, Rounded};

macro_rules! updates {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name;
    )*};
}

updates! {
    /// Replaces the value with the operand. In a fetching call it is a swap.
    Store;
    /// Takes `[expected, new]`, and replaces the value with `new` if its bytes are those of `expected`.
    CompareExchange;
    /// Adds the operand, which for an array of numbers is one for each of them. Integers wrap.
    Add;
    /// Subtracts the operand, likewise. Integers wrap.
    Sub;
    /// Multiplies by the operand. Integers wrap.
    Mul;
    /// Divides by the operand. Integers wrap, and refuse zero.
    Div;
    /// Takes the remainder of that division.
    Rem;
    /// Shifts left by a number of bits, which must be less than the type has.
    Shl;
    /// Shifts right by a number of bits, which must be less than the type has. A signed type keeps its sign.
    Shr;
}

impl<T: Send + 'static> Update<T> for Store {
    type Operand = T;

    const IS_PURE: IsPure = IsPure(true);

    #[inline(always)]
    fn apply(value: &mut T, operand: T) {
        *value = operand;
    }
}

impl<T: Pod + Send> Update<T> for CompareExchange {
    type Operand = [T; 2];

    const IS_PURE: IsPure = IsPure(true);

    #[inline(always)]
    fn apply(value: &mut T, [expected, new]: [T; 2]) {
        if bytes_of(value) == bytes_of(&expected) {
            *value = new;
        }
    }
}

/// Implements `$name` on `$ty` with an operand of `$operand`.
macro_rules! update {
    ($ty:ty; $($name:ident($operand:ty), $commutes:literal $(from $nothing:expr, by $op:ident $(, applies $applies:literal)?)? $(rounded from $zero:literal, by ($merge:expr))?: |$a:ident, $b:ident| $result:expr $(, $bad:expr => $why:literal)?;)*) => {$(
        impl Update<$ty> for $name {
            type Operand = $operand;

            const COMMUTES: bool = $commutes;
            const IS_PURE: IsPure = IsPure(true);
            const APPLIES_BY_COMBINING: AppliesByCombining = AppliesByCombining(true $($(&& $applies)?)?);
            $(const COMBINE: Option<Combine<$ty>> = Some(Combine::new($nothing, |a, b| $op.combine(a, b)));)?
            $(const ROUNDED: Option<Rounded<$ty, $ty>> = Some(Rounded {
                combine: Combine::new($zero, $merge),
                // The difference can overflow where the sum does not.
                shift: |value, [before, after]| match after - before {
                    change if change.is_finite() => value + change,
                    _ => value - before + after,
                },
            });)?

            #[inline(always)]
            fn apply(value: &mut $ty, $b: $operand) {
                let $a = *value;
                *value = $result;
            }

            $(
                #[inline(always)]
                fn refuse(&$b: &$operand) -> Option<&'static str> {
                    $bad.then_some($why)
                }
            )?
        }
    )*};
}

macro_rules! integers {
    ($($ty:ty)*) => {$(
        update! {
            $ty;
            Add($ty), true from 0, by Sum: |a, b| Sum.combine(a, b);
            Sub($ty), true from 0, by Sum, applies false: |a, b| a.wrapping_sub(b);
            Mul($ty), true from 1, by Product: |a, b| Product.combine(a, b);
            Div($ty), false: |a, b| a.wrapping_div(b), (b == 0) => "it divides by zero";
            Rem($ty), false: |a, b| a.wrapping_rem(b), (b == 0) => "it divides by zero";
            Min($ty), true from <$ty>::MAX, by Min: |a, b| Min.combine(a, b);
            Max($ty), true from <$ty>::MIN, by Max: |a, b| Max.combine(a, b);
            And($ty), true from !0, by And: |a, b| And.combine(a, b);
            Or($ty), true from 0, by Or: |a, b| Or.combine(a, b);
            Xor($ty), true from 0, by Xor: |a, b| Xor.combine(a, b);
            Shl(u32), true: |a, b| a.wrapping_shl(b), (b >= <$ty>::BITS) => "it shifts by the type's width or more";
            Shr(u32), true: |a, b| a.wrapping_shr(b), (b >= <$ty>::BITS) => "it shifts by the type's width or more";
        }
    )*};
}

macro_rules! floats {
    ($($ty:ty)*) => {$(
        update! {
            $ty;
            Add($ty), false rounded from -0.0, by (|a, b| a + b): |a, b| a + b;
            // Of all operands only +0 leaves -0 as it is, so a total is +0 only if each of them was.
            Sub($ty), false rounded from 0.0, by (|a: $ty, b| -(-a - b)): |a, b| a - b;
            Mul($ty), false: |a, b| a * b;
            Div($ty), false: |a, b| a / b;
            Rem($ty), false: |a, b| a % b;
            Min($ty), true from <$ty>::NAN, by Min: |a, b| Min.combine(a, b);
            Max($ty), true from <$ty>::NAN, by Max: |a, b| Max.combine(a, b);
        }
    )*};
}

/// Implements `Add` and `Sub` on arrays of each type, as on each of their numbers.
macro_rules! vectors {
    (@one $name:ident $ty:ty) => {
        impl<const N: usize> Update<[$ty; N]> for $name {
            type Operand = [$ty; N];

            const COMMUTES: bool = <Self as Update<$ty>>::COMMUTES;
            const APPLIES_BY_COMBINING: AppliesByCombining = <Self as Update<$ty>>::APPLIES_BY_COMBINING;
            const COMBINE: Option<Combine<[$ty; N]>> = match <Self as Update<$ty>>::COMBINE {
                Some(one) => Some(Combine::new([one.nothing; N], |a, b| Sum.combine(a, b))),
                None => None,
            };
            const ROUNDED: Option<Rounded<[$ty; N], [$ty; N]>> = match <Self as Update<$ty>>::ROUNDED {
                Some(one) => Some(Rounded {
                    combine: Combine::new([one.combine.nothing; N], |a, b| {
                        let one = <Self as Update<$ty>>::ROUNDED;
                        one.map_or(a, |one| std::array::from_fn(|at| (one.combine.combine)(a[at], b[at])))
                    }),
                    shift: |values, [before, after]| {
                        std::array::from_fn(|at| rebase::<$ty, Self>(values[at], [before[at], after[at]]))
                    },
                }),
                None => None,
            };

            #[inline(always)]
            fn apply(values: &mut [$ty; N], operands: [$ty; N]) {
                *values = std::array::from_fn(|at| {
                    let mut value = values[at];
                    <Self as Update<$ty>>::apply(&mut value, operands[at]);
                    value
                });
            }
        }
    };
    ($($ty:ty)*) => {$(
        vectors!(@one Add $ty);
        vectors!(@one Sub $ty);
    )*};
}

/// Changes `value` as some updates `U` have changed a copy of it from `before` to `after`.
#[inline(always)]
pub(crate) fn rebase<T: Pod, U: Update<T>>(value: T, [before, after]: [T; 2]) -> T {
    let shifted = U::ROUNDED.map_or(after, |rounded| (rounded.shift)(value, [before, after]));
    let changed = if bytes_of(&value) == bytes_of(&before) { after } else { shifted };
    if bytes_of(&before) == bytes_of(&after) { value } else { changed }
}

vectors!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);
integers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);
floats!(f32 f64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_is_too_large_for_a_float_can_still_be_made() {
        assert_eq!(rebase::<f64, Add>(-f64::MAX / 2.0, [-f64::MAX, f64::MAX / 2.0]), f64::MAX);
        assert_eq!(rebase::<f64, Add>(1.0, [2.0, f64::INFINITY]), f64::INFINITY);
    }
}
