//! Vectors that travel as their bytes.

use std::fmt;

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Passes the bytes in the input to a function, which gives `None` if they make no sense.
struct Bytes<F>(F);

impl<T, F: FnOnce(&[u8]) -> Option<T>> Visitor<'_> for Bytes<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<T, E> {
        self.0(bytes).ok_or_else(|| E::custom("it is not a whole number of elements"))
    }
}

/// Elements that need no serde of their own. If they have no bytes, exactly one arrives.
pub(super) struct Plain<T>(pub(super) Vec<T>);

impl<T> IntoIterator for Plain<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<T: Pod> Serialize for Plain<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(if size_of::<T>() == 0 { &[] } else { cast_slice(&self.0) })
    }
}

impl<'de, T: Pod> Deserialize<'de> for Plain<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Bytes(|bytes: &[u8]| match size_of::<T>() {
            0 => Some(Self(vec![T::zeroed()])),
            size => bytes
                .len()
                .is_multiple_of(size)
                .then(|| Self(bytes.chunks_exact(size).map(pod_read_unaligned).collect())),
        }))
    }
}

/// Offsets of elements, which travel in 2, 4 or 8 bytes each, and then one byte that says how many.
#[derive(Default)]
pub(super) struct Offsets(pub(super) Vec<usize>);

impl Offsets {
    /// The bytes that each takes, if none is above `largest`.
    pub(super) fn width(largest: usize) -> usize {
        (usize::BITS - largest.leading_zeros()).next_power_of_two().max(16) as usize / 8
    }
}

impl Serialize for Offsets {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fn pack<W: Pod, S: Serializer>(
            offsets: &[usize],
            narrow: fn(usize) -> W,
            serializer: S,
        ) -> Result<S::Ok, S::Error> {
            let mut packed = Vec::with_capacity(offsets.len() + 1);
            packed.extend(offsets.iter().map(|&offset| narrow(offset)));
            packed.push(W::zeroed());
            let (bytes, len) = (cast_slice_mut::<W, u8>(&mut packed), size_of::<W>() * offsets.len());
            bytes[len] = size_of::<W>() as u8;
            serializer.serialize_bytes(&bytes[..=len])
        }

        match Self::width(self.0.iter().fold(0, |all, offset| all | offset)) {
            2 => pack(&self.0, |offset| offset as u16, serializer),
            4 => pack(&self.0, |offset| offset as u32, serializer),
            _ => pack(&self.0, |offset| offset, serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Offsets {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        fn unpack<const N: usize>(bytes: &[u8], widen: impl Fn([u8; N]) -> usize) -> Option<Offsets> {
            let (words, rest) = bytes.as_chunks();
            rest.is_empty().then(|| Offsets(words.iter().map(|&word| widen(word)).collect()))
        }

        deserializer.deserialize_bytes(Bytes(|bytes: &[u8]| match bytes.split_last()? {
            (2, bytes) => unpack(bytes, |word| u16::from_ne_bytes(word).into()),
            (4, bytes) => unpack(bytes, |word| u32::from_ne_bytes(word) as usize),
            (8, bytes) => unpack(bytes, usize::from_ne_bytes),
            _ => None,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{from_slice, to_vec};

    #[test]
    fn offsets_take_the_bytes_that_they_need() {
        for (largest, width) in [(0, 2), (65_535, 2), (65_536, 4), (u32::MAX as usize, 4), (1 << 32, 8)] {
            let bytes = to_vec(&Offsets(vec![1, largest, 2]));
            assert_eq!(bytes.len(), 8 + 3 * width + 1);
            assert_eq!(from_slice::<Offsets>(&bytes).unwrap().0, [1, largest, 2]);
        }
    }
}
