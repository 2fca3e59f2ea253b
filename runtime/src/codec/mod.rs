//! Values to bytes and back. The only module that knows the formats.
//!
//! The *compact* format is `bincode` with fixed-width integers. It has no names and no types, so it is right only if a
//! type's `Deserialize` asks for exactly what its `Serialize` wrote, and many serde attributes break that. The *described*
//! format has both, and suits any type. A value of the program's starts with a byte that says which follows.
//!
//! Serde cannot be asked which kind a type is. So the sender finds out by [trial](trial), and remembers the
//! [sites](sites) that the compact format has proven right for. The runtime's own headers are always compact.

mod access;
mod arrays;
mod compact;
mod depth;
mod describe;
mod numbers;
mod outline;
mod parse;
mod read;
mod sites;
mod trial;
#[cfg(test)]
mod zoo;

use std::any::type_name;

pub(crate) use compact::{Sink, Spare};
pub(crate) use numbers::Number;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sites::Site;

use crate::error::{Thin, ThinResult};
use crate::{Error, Result};

/// A value that can travel between PEs, in a collective or a map. Every serde type that owns its data is one, whatever
/// its attributes.
///
/// The sender may serialize a value more than once, and deserialize a copy to see that it would arrive whole. One that
/// would not is refused with [`Error::Encode`].
pub trait Wire: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Wire for T {}

/// The most bytes that one encoded value may take.
pub(crate) const MAX_VALUE: usize = 1 << 30;

/// The first byte of a value in the compact format. Any other is a described value's [`parse::Dialect`].
const COMPACT: u8 = 0;

/// One attempt to write a value.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    /// In the compact format, if that is known to be right.
    Compact,
    /// As these bytes.
    Encoded(&'a [u8]),
}

impl Step<'_> {
    /// Returns `false` if the value was not written. Then discard what was.
    #[inline(always)]
    pub(crate) fn take<T: Serialize>(self, value: &T, sink: &mut impl Sink) -> bool {
        match self {
            Self::Compact => sink.append(&[COMPACT]) && compact::write(value, sink),
            Self::Encoded(bytes) => sink.append(bytes),
        }
    }
}

/// Encodes a value of the program's for which [`Step::Compact`] has failed. `write` takes further steps. Handles must be
/// able to be decoded meanwhile, as well as encoded.
pub(crate) fn encode_by_trial<T: Wire>(value: &T, write: &mut dyn FnMut(Step<'_>) -> Result<bool>) -> Result<()> {
    trial::encode(value, type_name::<T>(), write)
}

/// Fills `bytes`, which must be empty, with a value of the program's.
pub(crate) fn encode_to_vec<T: Wire>(value: &T, bytes: &mut Vec<u8>) -> Result<()> {
    if Step::Compact.take(value, bytes) {
        return Ok(());
    }
    encode_by_trial(value, &mut |step| {
        bytes.clear();
        Ok(step.take(value, bytes))
    })
}

/// Decodes a value of the program's from the front of `bytes`, and moves past it.
#[inline(always)]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> ThinResult<T> {
    #[cold]
    #[inline(never)]
    fn described<T: DeserializeOwned>(bytes: &[u8]) -> ThinResult<(T, &[u8])> {
        let mut parser = parse::Parser::new(bytes, None).map_err(|cause| invalid(&cause, type_name::<T>()))?;
        let value = T::deserialize(&mut parser).map_err(|cause| invalid(&cause, type_name::<T>()))?;
        Ok((value, parser.rest()))
    }

    if let [COMPACT, rest @ ..] = *bytes {
        *bytes = rest;
        return read::read(bytes);
    }
    let value;
    (value, *bytes) = described(bytes)?;
    Ok(value)
}

/// Decodes a value of the program's that is the whole of `bytes`.
#[inline]
pub(crate) fn decode_whole<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    let value = decode(&mut bytes)?;
    if bytes.is_empty() { Ok(value) } else { Err(left_over(bytes.len(), type_name::<T>())) }
}

/// [`decode_whole`], to the end of `values`. A struct that passed through its `Result` would be stored field by field and loaded
/// whole, which stalls the CPU for longer than the decoding takes.
#[inline(always)]
pub(crate) fn decode_and_push<T: DeserializeOwned>(bytes: &[u8], values: &mut Vec<T>) -> ThinResult<()> {
    match bytes.strip_prefix(&[COMPACT]) {
        Some(rest) => read_and_push(rest, values),
        None => Ok(decode_whole(bytes).map(|value| values.push(value))?),
    }
}

/// The same for a `(String, T)`. The string's bytes go to the end of `text`, and are not checked for being UTF-8.
#[inline(always)]
pub(crate) fn decode_text_and_push<T: DeserializeOwned>(
    bytes: &[u8],
    text: &mut Vec<u8>,
    values: &mut Vec<T>,
) -> ThinResult<()> {
    let Some(mut rest) = bytes.strip_prefix(&[COMPACT]) else {
        let (string, value) = decode_whole::<(String, T)>(bytes)?;
        text.extend_from_slice(string.as_bytes());
        values.push(value);
        return Ok(());
    };
    let len = u64::from_le_bytes(take(&mut rest)?);
    let string = take_slice(&mut rest, len as usize)?;
    read_and_push(rest, values).map(|()| text.extend_from_slice(string))
}

/// What a pair starts with, if its first part is a `String` or a `Vec<u8>` of `len` bytes, and its second a [`Number`]. Their bytes follow.
#[inline(always)]
pub(crate) fn text_header(len: usize) -> [u8; 9] {
    let mut header = [COMPACT; 9];
    header[1..].copy_from_slice(&(len as u64).to_le_bytes());
    header
}

#[inline(always)]
fn read_and_push<T: DeserializeOwned>(mut rest: &[u8], values: &mut Vec<T>) -> ThinResult<()> {
    read::read_then(
        &mut rest,
        #[inline(always)]
        |value| values.push(value),
    )?;
    if !rest.is_empty() {
        values.pop();
        return Err(left_over(rest.len(), type_name::<T>()).into());
    }
    Ok(())
}

/// About how many bytes `value` takes. Handles must be able to be encoded meanwhile.
///
/// A value is measured before it is copied, so this also starts to bring its strings and vectors of numbers into the cache.
#[inline]
pub(crate) fn size<T: Serialize>(value: &T) -> usize {
    struct Counter(usize);

    impl Sink for Counter {
        #[inline(always)]
        fn append(&mut self, bytes: &[u8]) -> bool {
            crate::pages::prefetch(bytes.as_ptr());
            self.0 += bytes.len();
            true
        }

        #[inline(always)]
        fn admit(&mut self, _: Site) -> bool {
            true
        }
    }

    let mut counter = Counter(0);
    compact::write(value, &mut counter);
    counter.0
}

/// Encodes one of the runtime's own headers, which cannot fail.
pub(crate) fn to_vec(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, compact::FORMAT).expect("plain data encodes")
}

/// Decodes one of the runtime's own headers, which is the whole of `bytes`.
pub(crate) fn from_slice<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    let value = read::read(&mut bytes)?;
    if bytes.is_empty() { Ok(value) } else { Err(left_over(bytes.len(), type_name::<T>())) }
}

#[cold]
fn invalid(cause: &dyn std::fmt::Display, name: &str) -> Error {
    Error::Decode(format!("not a valid `{name}`: {cause}"))
}

#[cold]
pub(crate) fn left_over(len: usize, name: &str) -> Error {
    Error::Decode(format!("{len} bytes are left after a `{name}`; its `Serialize` and `Deserialize` disagree"))
}

/// Takes a fixed-size field of one of the runtime's own headers off the front of `bytes`.
#[inline(always)]
pub(crate) fn take<T: bytemuck::Pod>(bytes: &mut &[u8]) -> ThinResult<T> {
    take_slice(bytes, size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

#[inline(always)]
pub(crate) fn take_slice<'a>(bytes: &mut &'a [u8], len: usize) -> ThinResult<&'a [u8]> {
    #[cold]
    fn cut_short() -> Thin {
        Error::Decode("it is cut short".into()).into()
    }
    bytes.split_off(..len).ok_or_else(cut_short)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Encodes a value that holds no handles, as a sender does.
    pub(super) fn encode<T: Wire>(value: &T) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        encode_to_vec(value, &mut bytes).map(|()| bytes)
    }

    #[test]
    fn a_corrupt_length_is_refused_without_being_allocated() {
        for len in [9u64, 1 << 39, u64::MAX] {
            let bytes = [&[COMPACT][..], &len.to_le_bytes(), &[b'a'; 8]].concat();
            assert!(matches!(decode_whole::<String>(&bytes), Err(Error::Decode(_))));
            assert!(matches!(decode_whole::<Vec<u64>>(&bytes), Err(Error::Decode(_))));
            assert!(matches!(decode_whole::<crate::Bytes>(&bytes), Err(Error::Decode(_))));
        }
    }

    #[test]
    fn whatever_nesting_encodes_also_decodes() {
        #[derive(Clone, Serialize, serde::Deserialize)]
        enum Tree {
            Leaf(f64),
            List(Vec<Tree>),
            Node { name: String, children: std::collections::BTreeMap<u8, Tree> },
        }
        fn deepest<T: Wire>(mut tree: T, wrap: fn(T) -> T) {
            let (mut deepest, mut hierarchy) = (Vec::new(), 0);
            while let Ok(bytes) = encode(&tree) {
                (tree, deepest, hierarchy) = (wrap(tree), bytes, hierarchy + 1);
            }
            assert!(hierarchy > 128 && decode_whole::<T>(&deepest).is_ok(), "{hierarchy} hierarchy");
        }
        let check = || {
            deepest(Tree::Leaf(0.0), |tree| Tree::List(vec![Tree::Leaf(0.5), tree]));
            deepest(Tree::Leaf(0.0), |tree| Tree::Node { name: "node".into(), children: [(1, tree)].into() });
            deepest(serde_json::Value::Null, |tree| serde_json::Value::Array(vec![1.into(), tree]));
        };
        // A sender may have no more stack than a thread gets by default.
        std::thread::spawn(check).join().unwrap();
    }

    #[test]
    fn input_that_is_nested_too_deeply_is_refused() {
        #[derive(Debug, serde::Deserialize)]
        struct Chain(#[expect(dead_code)] Option<Box<Chain>>);

        for (format, link) in [(COMPACT, 1), (1, describe::Tag::Some as u8)] {
            let refusal = decode_whole::<Chain>(&[vec![format], vec![link; 300_000]].concat()).unwrap_err();
            assert!(refusal.to_string().contains("nested too deeply"), "{refusal}");
        }
    }

    #[test]
    fn values_that_fill_their_input_exactly_come_back() {
        let value = ('é', Some(String::from("word")), vec![1u16, 2], true, -1.5f32, u128::MAX);
        assert_eq!(encode(&value).unwrap()[1..], to_vec(&value));
        assert_eq!(from_slice(&to_vec(&value)), Ok(value));
        assert!(from_slice::<u8>(&[1, 2]).is_err() && decode_whole::<u8>(&[COMPACT, 1, 2]).is_err());
    }
}
