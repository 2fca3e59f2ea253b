//! Vectors that travel as their bytes.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Elements that need no serde of their own. If they have no bytes, exactly one arrives.
pub(crate) struct Plain<T>(pub(crate) Vec<T>);

impl<T> Default for Plain<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: crate::Element> Serialize for Plain<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(crate::team::bytes(&self.0))
    }
}

impl<'de, T: Pod> Deserialize<'de> for Plain<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Copier<T>(PhantomData<T>);

        impl<T: Pod> Visitor<'_> for Copier<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a whole number of elements")
            }

            fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Vec<T>, E> {
                match size_of::<T>() {
                    0 => Ok(vec![T::zeroed()]),
                    size if bytes.len().is_multiple_of(size) => {
                        let mut elements = Vec::<T>::with_capacity(bytes.len() / size);
                        // SAFETY: the vector has room for these bytes, and any bytes are elements.
                        unsafe {
                            elements.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                            elements.set_len(bytes.len() / size);
                        }
                        Ok(elements)
                    }
                    _ => Err(E::invalid_length(bytes.len(), &self)),
                }
            }
        }

        deserializer.deserialize_bytes(Copier(PhantomData)).map(Self)
    }
}

/// Offsets of elements, as their lower and upper 32 bits. There are no upper halves if all would be zero.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Offsets(pub(super) Vec<u32>, pub(super) Vec<u32>);

/// Some of them.
#[derive(Clone, Copy)]
pub(super) struct OffsetSlice<'a> {
    pub(super) low: &'a [u32],
    high: &'a [u32],
}

impl Offsets {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn slice(&self, range: Range<usize>) -> OffsetSlice<'_> {
        OffsetSlice { high: self.1.get(range.clone()).unwrap_or_default(), low: &self.0[range] }
    }
}

impl From<&[usize]> for Offsets {
    fn from(offsets: &[usize]) -> Self {
        let halves = |shift: u32| offsets.iter().map(|offset| (offset >> shift) as u32).collect();
        let is_wide = offsets.iter().any(|offset| offset >> 32 > 0);
        Self(halves(0), if is_wide { halves(32) } else { Vec::new() })
    }
}

impl OffsetSlice<'_> {
    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.low.len()
    }

    #[inline(always)]
    pub(super) fn get(self, at: usize) -> usize {
        self.low[at] as usize | if self.high.is_empty() { 0 } else { (self.high[at] as usize) << 32 }
    }

    pub(super) fn to_owned(self) -> Offsets {
        Offsets(self.low.to_vec(), self.high.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{from_slice, to_vec};

    #[test]
    fn offsets_take_the_bytes_that_they_need() {
        for (largest, width) in [(0, 4), (u32::MAX as usize, 4), (5 << 32, 8)] {
            let bytes = to_vec(&Offsets::from(&[1, largest, 2][..]).slice(1..3).to_owned());
            assert_eq!(bytes.len(), 16 + 2 * width);
            let back = from_slice::<Offsets>(&bytes).unwrap();
            assert_eq!([0, 1].map(|at| back.slice(0..2).get(at)), [largest, 2]);
        }
    }
}
