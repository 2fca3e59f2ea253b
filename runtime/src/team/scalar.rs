//! Reducing `bool`s and tuples, which are not plain data, by packing them into some that is.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::{And, DataMut, Element, Max, Min, Op, Or, Private, Product, Sum, Team, Xor, spawn_collective};
use crate::{Pending, Result};

/// A number, a `bool`, or a tuple of two to four of these. This trait is sealed.
///
/// [`Min`] and [`Max`] order tuples as Rust does, so a value and its location reduce to the best value and where it is.
/// The other operators work field by field.
pub trait Scalar: Copy + PartialOrd + Send + Sync + 'static {
    #[doc(hidden)]
    type Packed: Element;

    #[doc(hidden)]
    fn pack(self, _: Private) -> Self::Packed;

    #[doc(hidden)]
    fn unpack(packed: Self::Packed, _: Private) -> Self;
}

/// What [`Team::all_reduce`] takes: any [`DataMut`], whose elements it combines, or one [`Scalar`]. This trait is sealed.
pub trait Reducible: Sized {
    /// What the operator combines.
    type Item;

    #[doc(hidden)]
    fn all_reduce<O: Op<Self::Item>>(self, team: &Team, op: O, _: Private) -> Result<Self>;

    #[doc(hidden)]
    fn all_reduce_async<O: Op<Self::Item> + Send>(self, team: &Team, op: O, _: Private) -> Pending<Self>
    where
        Self: Send + 'static;
}

impl<D: DataMut> Reducible for D {
    type Item = D::Element;

    #[inline]
    #[track_caller]
    fn all_reduce<O: Op<D::Element>>(self, team: &Team, op: O, _: Private) -> Result<D> {
        team.unless_raced(team.all_reduce_quickly(self, op))
    }

    #[track_caller]
    fn all_reduce_async<O: Op<D::Element> + Send>(self, team: &Team, op: O, _: Private) -> Pending<D>
    where
        D: Send + 'static,
    {
        spawn_collective!(team, |coll| coll.all_reduce(self, op))
    }
}

/// An operator on `S`, as one on its packed form.
pub(crate) struct Unpacking<S, O>(O, PhantomData<S>);

impl<S, O> Unpacking<S, O> {
    pub(crate) fn new(op: O) -> Self {
        Self(op, PhantomData)
    }
}

impl<S: Scalar, O: Op<S>> Op<S::Packed> for Unpacking<S, O> {
    #[inline]
    fn combine(&self, left: S::Packed, right: S::Packed) -> S::Packed {
        self.0.combine(S::unpack(left, Private), S::unpack(right, Private)).pack(Private)
    }
}

macro_rules! reducible {
    ([$($field:ident)*] $ty:ty) => {
        impl<$($field: Scalar),*> Reducible for $ty {
            type Item = Self;

            #[inline]
            #[track_caller]
            fn all_reduce<O: Op<Self>>(self, team: &Team, op: O, _: Private) -> Result<Self> {
                let [packed] = team.all_reduce([self.pack(Private)], Unpacking::<Self, O>::new(op))?;
                Ok(Self::unpack(packed, Private))
            }

            #[track_caller]
            fn all_reduce_async<O: Op<Self> + Send>(self, team: &Team, op: O, _: Private) -> Pending<Self> {
                spawn_collective!(team, |coll| async {
                    let [packed] = coll.all_reduce([self.pack(Private)], Unpacking::<Self, O>::new(op)).await?;
                    Ok(Self::unpack(packed, Private))
                })
            }
        }
    };
}

macro_rules! scalars {
    ($($ty:ty as $packed:ty: |$value:ident| $unpack:expr;)*) => {$(
        impl Scalar for $ty {
            type Packed = $packed;

            #[inline]
            fn pack(self, _: Private) -> $packed {
                self.into()
            }

            #[inline]
            fn unpack($value: $packed, _: Private) -> Self {
                $unpack
            }
        }
    )*};
    ($($number:ty)*) => {
        scalars!($($number as $number: |number| number;)*);
    };
}

scalars!(bool as u8: |byte| byte != 0;);
scalars!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);
reducible!([] bool);

/// The one that `prefers` picks. One that holds a NaN loses.
#[inline]
fn best<S: Scalar>(left: S, right: S, prefers: fn(&S, &S) -> bool) -> S {
    let has_nan = |scalar: &S| scalar.partial_cmp(scalar).is_none();
    if has_nan(&left) || prefers(&right, &left) && !has_nan(&right) { right } else { left }
}

macro_rules! tuple {
    ($packed:ident: $($field:ident $at:tt)*) => {
        /// The fields of a tuple, with no padding.
        #[derive(Clone, Copy)]
        #[repr(C, packed)]
        #[allow(missing_debug_implementations, reason = "it has no name outside the crate")]
        pub struct $packed<$($field),*>($($field),*);

        // SAFETY: it is packed, and every field is plain data.
        unsafe impl<$($field: Pod),*> Zeroable for $packed<$($field),*> {}
        // SAFETY: as above.
        unsafe impl<$($field: Pod),*> Pod for $packed<$($field),*> {}

        impl<$($field: Scalar),*> Scalar for ($($field),*) {
            type Packed = $packed<$($field::Packed),*>;

            #[inline]
            fn pack(self, _: Private) -> Self::Packed {
                $packed($(self.$at.pack(Private)),*)
            }

            #[inline]
            fn unpack(packed: Self::Packed, _: Private) -> Self {
                ($($field::unpack(packed.$at, Private)),*)
            }
        }

        reducible!([$($field)*] ($($field),*));
        tuple!(@best Min lt: $($field)*);
        tuple!(@best Max gt: $($field)*);
        tuple!(@each [Sum Product And Or Xor]: $($field $at)*);
    };
    (@best $op:ident $prefers:ident: $($field:ident)*) => {
        impl<$($field: Scalar),*> Op<($($field),*)> for $op {
            #[inline]
            fn combine(&self, left: ($($field),*), right: ($($field),*)) -> ($($field),*) {
                best(left, right, PartialOrd::$prefers)
            }

            #[inline]
            fn is_choice(&self, _: Private) -> bool {
                true
            }
        }
    };
    (@each []: $($rest:tt)*) => {};
    (@each [$op:ident $($ops:ident)*]: $($field:ident $at:tt)*) => {
        impl<$($field),*> Op<($($field),*)> for $op where $($op: Op<$field>),* {
            #[inline]
            fn combine(&self, left: ($($field),*), right: ($($field),*)) -> ($($field),*) {
                ($(Op::<$field>::combine(self, left.$at, right.$at)),*)
            }
        }

        tuple!(@each [$($ops)*]: $($field $at)*);
    };
}

tuple!(Pair: A 0 B 1);
tuple!(Triple: A 0 B 1 C 2);
tuple!(Quadruple: A 0 B 1 C 2 D 3);
