//! The things that collectives work on.

use std::borrow::Cow;

use bytemuck::Pod;

use crate::Result;

/// Plain data that a region or a collective can hold: any [`bytemuck::Pod`] type.
pub trait Element: Pod + Send + Sync {}

impl<T: Pod + Send + Sync> Element for T {}

/// Keeps other crates from implementing or calling the traits' methods.
#[derive(Debug)]
pub struct Private;

/// What a PE can contribute to a collective: a number; an array, slice or vector of [`Element`]s; or its part of a
/// [`SharedRegion`](crate::SharedRegion). Wrap a single struct in an array. This trait is sealed.
pub trait Data {
    /// The type of the elements.
    type Element: Element;

    #[doc(hidden)]
    fn elements(&self, _: Private) -> Result<Cow<'_, [Self::Element]>>;

    /// The elements, if they need not be copied.
    #[doc(hidden)]
    fn borrowed(&self, _: Private) -> Option<&[Self::Element]> {
        None
    }
}

/// [`Data`] that a collective can replace with its result, and then hands back.
pub trait DataMut: Data {
    /// The elements in place, if they can be lent.
    #[doc(hidden)]
    fn lend(&mut self, _: Private) -> Option<&mut [Self::Element]>;

    /// Stores a result, if they cannot.
    #[doc(hidden)]
    fn store(&self, _: &[Self::Element], _: Private) -> Result<()> {
        Ok(())
    }
}

macro_rules! data {
    ([$($generics:tt)*] $ty:ty, $element:ty, |$this:ident| $view:expr $(, $lend:expr)?) => {
        impl<$($generics)*> Data for $ty {
            type Element = $element;

            #[inline]
            fn elements(&self, _: Private) -> Result<Cow<'_, [$element]>> {
                let $this = self;
                Ok(Cow::Borrowed($view))
            }

            #[inline]
            fn borrowed(&self, _: Private) -> Option<&[$element]> {
                let $this = self;
                Some($view)
            }
        }

        data!(@mutable [$($generics)*] $ty, $element, $this $(, $lend)?);
    };
    (@mutable $generics:tt $ty:ty, $element:ty, $this:ident) => {};
    (@mutable [$($generics:tt)*] $ty:ty, $element:ty, $this:ident, $lend:expr) => {
        impl<$($generics)*> DataMut for $ty {
            #[inline]
            fn lend(&mut self, _: Private) -> Option<&mut [$element]> {
                let $this = self;
                Some($lend)
            }
        }
    };
    ($($number:ty)*) => {$(
        data!([] $number, $number, |this| std::slice::from_ref(this), std::slice::from_mut(this));
    )*};
}

data!([T: Element] Vec<T>, T, |this| this, this);
data!([T: Element] &mut Vec<T>, T, |this| this, this);
data!([T: Element] &mut [T], T, |this| this, this);
data!([T: Element, const N: usize] [T; N], T, |this| this, this);
data!([T: Element, const N: usize] &mut [T; N], T, |this| &this[..], &mut this[..]);
data!([T: Element] &Vec<T>, T, |this| this);
data!([T: Element] &[T], T, |this| this);
data!([T: Element, const N: usize] &[T; N], T, |this| &this[..]);
data!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

/// Makes this PE's part of a kind of region, by handle or by reference, the data of collectives. `$complete` waits for a
/// local put.
macro_rules! region_data {
    ($region:ident, |$this:ident| $complete:expr) => {
        region_data!(@one $region<T>, $this, $complete);
        region_data!(@one &$region<T>, $this, $complete);
    };
    (@one $ty:ty, $this:ident, $complete:expr) => {
        impl<T: $crate::Element> $crate::Data for $ty {
            type Element = T;

            fn elements(&self, _: $crate::team::Private) -> $crate::Result<std::borrow::Cow<'_, [T]>> {
                self.local().to_vec().map(Into::into)
            }
        }

        impl<T: $crate::Element> $crate::DataMut for $ty {
            fn lend(&mut self, _: $crate::team::Private) -> Option<&mut [T]> {
                None
            }

            fn store(&self, result: &[T], _: $crate::team::Private) -> $crate::Result<()> {
                let $this = self;
                self.local().put(0, result).and_then(|()| $complete)
            }
        }
    };
}
pub(crate) use region_data;
