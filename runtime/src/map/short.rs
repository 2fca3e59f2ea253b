//! Short strings as keys of a fixed size. A table of those follows no pointer, and compares a key without a branch on its length.

use std::any::Any;
use std::hash::{Hash, Hasher};

use bytemuck::pod_read_unaligned;

use super::text::{is_text, may_be_text};

/// The most bytes that one holds.
const LONGEST: usize = 23;

/// The bytes of a `String` or a `Vec<u8>`, then zeros, and their count in the last byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Short([u64; 3]);

impl Hash for Short {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.into_iter().for_each(|word| state.write_u64(word));
    }
}

impl Short {
    /// Rules most types out before any code is made for them.
    pub(crate) const fn may_suit<K>() -> bool {
        may_be_text::<K>()
    }

    /// Whether keys of this type can be short.
    #[inline(always)]
    pub(crate) fn suits<K: 'static>() -> bool {
        is_text::<K>() || is::<K, Vec<u8>>()
    }

    /// `None` unless `key` is short, and is one of those types or its usual borrowed form.
    #[inline(always)]
    pub(crate) fn new<Q: ?Sized>(key: &Q) -> Option<Self> {
        let place = &raw const key;
        // SAFETY: each reference is read as its own type, which has no lifetime inside it.
        let bytes = unsafe {
            match () {
                () if is::<Q, str>() => (*place.cast::<&str>()).as_bytes(),
                () if is::<Q, String>() => (*place.cast::<&String>()).as_bytes(),
                () if is::<Q, [u8]>() => *place.cast::<&[u8]>(),
                () if is::<Q, Vec<u8>>() => (*place.cast::<&Vec<u8>>()).as_slice(),
                () => return None,
            }
        };
        Self::from_bytes(bytes)
    }

    /// Overlapping loads leave the words in registers. After a copy, the CPU would have to wait for the stores.
    #[inline(always)]
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let len = bytes.len();
        let byte = |at: usize| u64::from(bytes[at]) << (8 * at);
        let half = |at: usize| u64::from(u32::from_le(pod_read_unaligned(&bytes[at..at + 4]))) << (8 * at);
        let word = |at: usize| u64::from_le(pod_read_unaligned(&bytes[at..at + 8]));
        let rest = || word(len - 8) >> 8 >> (56 - 8 * (len % 8));
        let [first, second, third] = match len {
            0 => [0; 3],
            1..4 => [byte(0) | byte(len / 2) | byte(len - 1), 0, 0],
            4..8 => [half(0) | half(len - 4), 0, 0],
            8..16 => [word(0), rest(), 0],
            16..=LONGEST => [word(0), word(8), rest()],
            _ => return None,
        };
        Some(Self([first, second, third | (len as u64) << 56]))
    }

    /// Bytes that start with those of the key, and how many those are.
    #[inline(always)]
    pub(crate) fn padded(self) -> ([u8; LONGEST + 1], usize) {
        let all: [u8; LONGEST + 1] = bytemuck::cast(self.0.map(u64::to_le));
        (all, usize::from(all[LONGEST]))
    }

    /// The key that it was made from, or one that is equal to it.
    pub(crate) fn to_key<K: 'static>(self) -> K {
        let (all, len) = self.padded();
        let (bytes, mut key) = (all[..len].to_vec(), None::<K>);
        if let Some(text) = (&mut key as &mut dyn Any).downcast_mut() {
            *text = String::from_utf8(bytes).ok();
        } else if let Some(vector) = (&mut key as &mut dyn Any).downcast_mut() {
            *vector = Some(bytes);
        }
        key.expect("it was made from such a key")
    }
}

#[inline(always)]
fn is<A: ?Sized, B: ?Sized>() -> bool {
    typeid::of::<A>() == typeid::of::<B>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_comes_back_whole_if_it_fits() {
        let mut seen = std::collections::HashSet::new();
        for len in 0..=LONGEST + 2 {
            // Zeros must not be taken for the padding.
            for bytes in [vec![0; len], Vec::from_iter(1..=len as u8), Vec::from_iter((0..len as u8).map(|at| !at))] {
                let short = Short::new(&bytes);
                assert!(short == Short::new(&bytes[..]) && short.is_none_or(|short| seen.insert(short) || len == 0));
                assert_eq!(short.map(Short::to_key::<Vec<u8>>), (len <= LONGEST).then_some(bytes));
            }
        }
        assert_eq!(Short::new("né").map(Short::to_key), Some(String::from("né")));
        assert!(Short::new(&String::from("né")) == Short::new("né") && Short::new(&7u8).is_none());
        assert!(Short::suits::<String>() && Short::suits::<Vec<u8>>() && !Short::suits::<Vec<i8>>());
    }
}
