//! The signature of a collective call, by which PEs find out that they did not make the same one.

use std::any::{TypeId, type_name};
use std::fmt;

use crate::base::foreign_call;
use crate::digest::{mix, type_digest};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) name: &'static str,
    pub(crate) digest: u64,
    types: [Option<fn() -> &'static str>; 2],
    labels: &'static [&'static str],
    numbers: [i64; 3],
    root: Option<usize>,
    /// The number of a second array or map, and where in that it starts.
    other: Option<[i64; 2]>,
    zero_sized: bool,
    is_midway: bool,
    /// Its elements are integers, whose combination does not depend on how they are grouped.
    pub(super) is_exact: bool,
}

impl Call {
    #[inline(always)]
    pub(crate) fn new(name: &'static str) -> Self {
        Self {
            name,
            digest: name.bytes().fold(1, |digest, byte| mix(digest, byte.into())),
            types: [None; 2],
            labels: &[],
            numbers: [0; 3],
            root: None,
            other: None,
            zero_sized: false,
            is_midway: false,
            is_exact: false,
        }
    }

    #[inline(always)]
    fn mix(mut self, value: u64) -> Self {
        self.digest = mix(self.digest, value);
        self
    }

    /// On a value of type `T`.
    #[inline(always)]
    pub(crate) fn of<T: 'static>(mut self) -> Self {
        self.types[0] = Some(type_name::<T>);
        self.mix(type_digest::<T>())
    }

    /// On elements of type `T`, however many.
    #[inline(always)]
    pub(crate) fn of_elements<T: 'static>(self) -> Self {
        Self { zero_sized: size_of::<T>() == 0, is_exact: is_integer::<T>(), ..self.of::<T>() }
    }

    /// On as many elements as `data` has.
    #[inline(always)]
    pub(crate) fn on<T: 'static>(self, data: &[T]) -> Self {
        self.of_elements::<T>().with(&["length"], [data.len() as i64])
    }

    /// With the operator `O`.
    #[inline(always)]
    pub(crate) fn by<O: 'static>(mut self) -> Self {
        self.types[1] = Some(type_name::<O>);
        self.mix(type_digest::<O>())
    }

    #[inline(always)]
    /// For a collective whose result goes to `target`.
    pub(crate) fn into_target<T: 'static>(self, source: &[T], target: &[T]) -> Self {
        self.of_elements::<T>().with(&["length", "target length"], [source.len() as i64, target.len() as i64])
    }

    pub(crate) fn root(self, root: usize) -> Self {
        Self { root: Some(root), ..self.mix(root as u64) }
    }

    #[inline(always)]
    pub(crate) fn with<const N: usize>(mut self, labels: &'static [&'static str; N], numbers: [i64; N]) -> Self {
        self.labels = labels;
        self.numbers[..N].copy_from_slice(&numbers);
        numbers.iter().fold(self, |call, &number| call.mix(number as u64))
    }

    /// With the object that `maker` has given this `number` too, from the element at `start` on.
    pub(crate) fn beside(self, maker: &super::Team, number: i64, start: usize) -> Self {
        Self { other: Some([number, start as i64]), ..self.mix(maker.state().id).mix(number as u64).mix(start as u64) }
    }

    /// For the exchanges that follow the program's own code in one call. A PE that has left the call by a panic, and makes it
    /// again, must not pass for one that is finishing it.
    #[inline(always)]
    pub(crate) fn midway(self) -> Self {
        Self { is_midway: true, ..self.mix(1) }
    }

    /// Fails if no team of `size` can make this call. Ask only once the PEs agree, so that all of them fail.
    #[inline]
    pub(crate) fn check(&self, size: usize) -> Result<()> {
        match self.root {
            Some(pe) if pe >= size => Err(Error::InvalidPe { pe, size }),
            _ if self.zero_sized => Err(zero_sized(self.types[0].map_or("", |name| name()))),
            _ => Ok(()),
        }
    }
}

#[inline(always)]
pub(super) fn is_integer<T: 'static>() -> bool {
    macro_rules! is_one_of {
        ($($ty:ty)*) => { $(TypeId::of::<T>() == TypeId::of::<$ty>())||* };
    }
    is_one_of!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize)
}

#[cold]
pub(crate) fn zero_sized(name: &str) -> Error {
    Error::InvalidArgument(format!("`{name}` has no bytes, so it cannot be an element; use a length of zero instead"))
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types = ["type", "operator"].iter().zip(self.types);
        let mut parts: Vec<_> = types.filter_map(|(label, name)| Some(format!("{label} {}", name?()))).collect();
        parts.extend(self.labels.iter().zip(self.numbers).map(|(label, number)| format!("{label} {number}")));
        parts.extend(self.root.map(|root| format!("root {root}")));
        parts.extend(self.other.map(|[number, start]| match start {
            0 => format!("beside number {number}"),
            _ => format!("beside number {number} from {start} on"),
        }));
        let name = foreign_call().unwrap_or(self.name);
        let stage = if self.is_midway { " earlier, and is still in it" } else { "" };
        if parts.is_empty() {
            write!(f, "`{name}`{stage}")
        } else {
            write!(f, "`{name}` ({}){stage}", parts.join(", "))
        }
    }
}
