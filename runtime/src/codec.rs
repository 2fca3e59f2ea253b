//! Values to bytes and back. The only module that knows the format, which is `bincode` with fixed-width integers.

use bincode::BorrowDecode;
use bincode::config::{Configuration, Fixint, Limit, LittleEndian};
use bincode::de::read::{BorrowReader, Reader};
use bincode::de::{Decoder, DecoderImpl};
use bincode::enc::write::Writer;
use bincode::error::{DecodeError, EncodeError};
use bincode::serde::BorrowCompat;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Thin, ThinResult};
use crate::{Error, Result};

/// A value that can travel between PEs, in a collective or a map. Every serde type that owns its data is one.
pub trait Wire: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Wire for T {}

/// The most bytes that one encoded value may take.
pub(crate) const MAX_VALUE: usize = 1 << 30;

/// No input is longer than this.
const LIMIT: usize = 1 << 40;

const FORMAT: Configuration<LittleEndian, Fixint, Limit<LIMIT>> =
    bincode::config::standard().with_fixed_int_encoding().with_limit();

/// The most stack that encoding and decoding one value may take, which is the limit on nesting. Decoding takes several
/// times more for each level, and a value that was sent should not be refused on arrival.
const ENCODER_STACK: isize = 192 << 10;
const DECODER_STACK: isize = 1 << 20;

const TOO_DEEP: &str = "it is nested too deeply; send a list or tree as a vector of its nodes";

/// Where the stack was when the encoding or decoding of a value began.
#[derive(Clone, Copy)]
struct Depth(isize);

impl Depth {
    /// Within one function this is one value to the compiler, so a check of a flat value is optimised away.
    #[inline(always)]
    fn here() -> Self {
        if cfg!(lamellae_portable) {
            return Self::here_portably();
        }
        let pointer;
        // SAFETY: it only reads the stack pointer.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov {}, rsp", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mov {}, sp", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
        }
        Self(pointer)
    }

    /// The same to within a stack frame, without assembly.
    #[inline(always)]
    fn here_portably() -> Self {
        let local = 0u8;
        Self(std::hint::black_box(&raw const local).addr() as isize)
    }

    /// Every level of a value has a tag or a length, so it is enough to ask this for each read or write.
    #[inline(always)]
    fn exceeds(self, limit: isize) -> bool {
        self.0.wrapping_sub(Self::here().0) > limit
    }
}

/// Somewhere to encode to.
pub(crate) trait Sink {
    /// Appends `bytes`, or returns `false` and remembers why it could not.
    fn append(&mut self, bytes: &[u8]) -> bool;
}

impl Sink for Vec<u8> {
    fn append(&mut self, bytes: &[u8]) -> bool {
        self.extend_from_slice(bytes);
        true
    }
}

struct Output<'a, S>(&'a mut S, Depth);

impl<S: Sink> Writer for Output<'_, S> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        if self.1.exceeds(ENCODER_STACK) {
            return Err(EncodeError::Other(TOO_DEEP));
        }
        if self.0.append(bytes) { Ok(()) } else { Err(EncodeError::UnexpectedEnd) }
    }
}

#[inline(always)]
pub(crate) fn encode<T: Serialize + ?Sized>(value: &T, sink: &mut impl Sink) -> Result<()> {
    #[cold]
    fn explain(error: EncodeError) -> Error {
        Error::Encode(match error {
            EncodeError::OtherString(message) => message,
            EncodeError::Other(message) => message.into(),
            EncodeError::Serde(_) => "a sequence or map must know its length, which rules out `serde(flatten)`".into(),
            other => other.to_string(),
        })
    }
    bincode::serde::encode_into_writer(value, Output(sink, Depth::here()), FORMAT).map_err(explain)
}

/// Encodes one of the runtime's own values, which cannot fail.
pub(crate) fn to_vec(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(value, &mut bytes).expect("plain data encodes");
    bytes
}

struct Input<'a>(&'a [u8], Depth);

impl Reader for Input<'_> {
    #[inline(always)]
    fn read(&mut self, bytes: &mut [u8]) -> Result<(), DecodeError> {
        bytes.copy_from_slice(self.take_bytes(bytes.len())?);
        Ok(())
    }
}

impl<'a> BorrowReader<'a> for Input<'a> {
    #[inline(always)]
    fn take_bytes(&mut self, len: usize) -> Result<&'a [u8], DecodeError> {
        match self.0.split_off(..len) {
            _ if self.1.exceeds(DECODER_STACK) => Err(DecodeError::Other(TOO_DEEP)),
            Some(bytes) => Ok(bytes),
            None => Err(DecodeError::LimitExceeded),
        }
    }
}

/// Decodes a value from the front of `bytes`, and moves past it.
#[inline(always)]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    #[cold]
    fn explain(error: DecodeError, name: &str) -> Error {
        let cause = match error {
            DecodeError::OtherString(message) => message,
            DecodeError::Other(message) => message.into(),
            DecodeError::LimitExceeded => "it is cut short, or its `Serialize` and `Deserialize` disagree".into(),
            DecodeError::Serde(_) => {
                "the format does not describe itself, which rules out untagged and internally tagged enums".into()
            }
            other => other.to_string(),
        };
        Error::Decode(format!("not a valid `{name}`: {cause}"))
    }
    let mut decoder = DecoderImpl::new(Input(bytes, Depth::here()), FORMAT, ());
    // Spending all of the limit but the input's length makes a corrupt length fail before anything is allocated for it.
    let value = decoder.claim_bytes_read(LIMIT - bytes.len()).and_then(|()| BorrowCompat::borrow_decode(&mut decoder));
    *bytes = decoder.reader().0;
    value.map(|BorrowCompat(value)| value).map_err(|error| explain(error, std::any::type_name::<T>()))
}

/// Decodes a value that is the whole of `bytes`.
#[inline]
pub(crate) fn from_slice<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    let value = decode(&mut bytes)?;
    if bytes.is_empty() { Ok(value) } else { Err(left_over(bytes.len(), std::any::type_name::<T>())) }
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

    #[test]
    fn a_corrupt_length_is_refused_without_being_allocated() {
        for len in [9u64, 1 << 39, u64::MAX] {
            let bytes = [len.to_le_bytes(), [b'a'; 8]].concat();
            assert!(matches!(from_slice::<String>(&bytes), Err(Error::Decode(_))));
            assert!(matches!(from_slice::<Vec<u64>>(&bytes), Err(Error::Decode(_))));
            assert!(matches!(from_slice::<crate::Bytes>(&bytes), Err(Error::Decode(_))));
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
        let list = |tree| Tree::List(vec![Tree::Leaf(0.5), tree]);
        let node = |tree| Tree::Node { name: "node".into(), children: [(1, tree)].into() };
        for wrap in [list as fn(Tree) -> Tree, node] {
            let (mut tree, mut deepest, mut levels) = (Tree::Leaf(0.0), Vec::new(), 0);
            let mut bytes = Vec::new();
            while encode(&tree, &mut bytes).is_ok() {
                (tree, deepest, levels) = (wrap(tree), std::mem::take(&mut bytes), levels + 1);
            }
            assert!(levels > 128 && from_slice::<Tree>(&deepest).is_ok(), "{levels} levels");
            println!("{levels} levels");
        }
    }

    #[test]
    fn values_that_fill_their_input_exactly_come_back() {
        let value = ('é', Some(String::from("word")), vec![1u16, 2], true, -1.5f32, u128::MAX);
        assert_eq!(from_slice(&to_vec(&value)), Ok(value));
        assert!(from_slice::<u8>(&[1, 2]).is_err());
    }

    #[test]
    fn assembly_and_portable_stack_depths_agree() {
        #[inline(never)]
        fn deeper(here: fn() -> Depth) -> isize {
            let filler = std::hint::black_box([0u8; 64 << 10]);
            let depth = std::hint::black_box(here)().0;
            std::hint::black_box(&filler);
            depth
        }
        assert!((Depth::here().0 - Depth::here_portably().0).abs() < 4096);
        for here in [Depth::here, Depth::here_portably] {
            assert!((60 << 10..256 << 10).contains(&(here().0 - deeper(here))));
        }
    }
}
