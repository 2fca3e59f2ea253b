//! Vectors that travel as their bytes.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{Pod, pod_read_unaligned};
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Elements that need no serde of their own. If they have no bytes, exactly one arrives.
pub(super) struct Plain<T>(pub(super) Vec<T>);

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
                        Ok(bytes.chunks_exact(size_of::<T>()).map(pod_read_unaligned).collect())
                    }
                    _ => Err(E::invalid_length(bytes.len(), &self)),
                }
            }
        }

        deserializer.deserialize_bytes(Copier(PhantomData)).map(Self)
    }
}

/// Offsets of elements, in as few bytes each as the largest needs.
#[derive(Serialize, Deserialize)]
pub(super) enum Offsets {
    Short(Plain<u16>),
    Medium(Plain<u32>),
    Long(Plain<usize>),
}

impl Offsets {
    /// The bytes that each takes, if none is above `largest`.
    pub(super) fn width(largest: usize) -> usize {
        (usize::BITS - largest.leading_zeros()).next_power_of_two().max(16) as usize / 8
    }

    pub(super) fn pack(offsets: &[usize]) -> Self {
        match Self::width(offsets.iter().fold(0, |all, offset| all | offset)) {
            2 => Self::Short(Plain(offsets.iter().map(|&offset| offset as u16).collect())),
            4 => Self::Medium(Plain(offsets.iter().map(|&offset| offset as u32).collect())),
            _ => Self::Long(Plain(offsets.to_vec())),
        }
    }

    pub(super) fn unpack(self) -> Vec<usize> {
        match self {
            Self::Short(Plain(offsets)) => offsets.into_iter().map(usize::from).collect(),
            Self::Medium(Plain(offsets)) => offsets.into_iter().map(|offset| offset as usize).collect(),
            Self::Long(Plain(offsets)) => offsets,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{from_slice, to_vec};

    #[test]
    fn offsets_take_the_bytes_that_they_need() {
        for (largest, width) in [(0, 2), (65_535, 2), (65_536, 4), (u32::MAX as usize, 4), (1 << 32, 8)] {
            let bytes = to_vec(&Offsets::pack(&[1, largest, 2]));
            assert_eq!(bytes.len(), 12 + 3 * width);
            assert_eq!(from_slice::<Offsets>(&bytes).unwrap().unpack(), [1, largest, 2]);
        }
    }
}
