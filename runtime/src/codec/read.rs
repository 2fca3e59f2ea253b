//! Decoding the compact format: `bincode`'s numbers and strings, in serde's shapes.

use std::fmt;

use bincode::config::{Configuration, Fixint, LittleEndian};
use bincode::de::DecoderImpl;
use bincode::de::read::{BorrowReader, Reader};
use bincode::error::DecodeError;
use bincode::{BorrowDecode, de::Decoder};
use serde::de::value::U32Deserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};

use super::compact::FORMAT;
use super::depth::{DECODER_STACK, Depth, TOO_DEEP};
use super::{arrays, numbers};
use crate::error::{Thin, ThinResult};

/// Why a value could not be decoded. It is one word, which keeps the generic code small.
#[derive(Debug)]
#[expect(clippy::box_collection, reason = "a `String` is three words")]
struct Cause(Box<String>);

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Cause {}

impl de::Error for Cause {
    #[cold]
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self(Box::new(cause.to_string()))
    }
}

#[cold]
#[inline(never)]
fn refuse(cause: &str) -> Cause {
    de::Error::custom(cause)
}

const CUT_SHORT: &str = "it is cut short, or its `Serialize` and `Deserialize` disagree";

#[cold]
#[inline(never)]
fn explain(error: DecodeError) -> Cause {
    if matches!(error, DecodeError::LimitExceeded) { refuse(CUT_SHORT) } else { de::Error::custom(error) }
}

struct Input<'a>(&'a [u8]);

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
            Some(bytes) => Ok(bytes),
            None => Err(DecodeError::LimitExceeded),
        }
    }
}

/// Nothing is allocated for a length before the bytes that it claims have been seen.
struct Source<'a>(DecoderImpl<Input<'a>, Configuration<LittleEndian, Fixint>, ()>, Depth);

impl<'a> Source<'a> {
    #[inline]
    fn take<T: BorrowDecode<'a, ()>>(&mut self) -> Result<T, Cause> {
        T::borrow_decode(&mut self.0).map_err(explain)
    }

    /// Takes the tag or the length that every level of a nested value has.
    #[inline]
    fn descend<T: BorrowDecode<'a, ()>>(&mut self) -> Result<T, Cause> {
        if self.1.exceeds(DECODER_STACK) { Err(refuse(TOO_DEEP)) } else { self.take() }
    }
}

macro_rules! primitives {
    ($($method:ident $visit:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Cause> {
            visitor.$visit(self.take()?)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Source<'de> {
    type Error = Cause;

    primitives! {
        deserialize_bool visit_bool deserialize_char visit_char
        deserialize_str visit_borrowed_str deserialize_bytes visit_borrowed_bytes
        deserialize_i8 visit_i8 deserialize_i16 visit_i16 deserialize_i32 visit_i32 deserialize_i64 visit_i64
        deserialize_u8 visit_u8 deserialize_u16 visit_u16 deserialize_u32 visit_u32 deserialize_u64 visit_u64
        deserialize_i128 visit_i128 deserialize_u128 visit_u128 deserialize_f32 visit_f32 deserialize_f64 visit_f64
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Cause> {
        Err(refuse("it asks what comes next, which the compact format does not say"))
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Cause> {
        visitor.visit_string(self.take::<&str>()?.to_owned())
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Cause> {
        visitor.visit_byte_buf(self.take::<&[u8]>()?.to_vec())
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Cause> {
        if self.descend()? { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Cause> {
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Cause> {
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Cause> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Cause> {
        let len = self.descend()?;
        match numbers::take::<V>(len, &mut self.0.reader().0) {
            Some(vector) => vector.ok_or_else(|| refuse(CUT_SHORT)),
            None => visitor.visit_seq(Parts(self, len)),
        }
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Cause> {
        match arrays::take::<V>(&mut self.0.reader().0) {
            Some(array) => array.ok_or_else(|| refuse(CUT_SHORT)),
            None => visitor.visit_seq(Parts(self, len)),
        }
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Cause> {
        visitor.visit_seq(Parts(self, len))
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Cause> {
        let len = self.descend()?;
        visitor.visit_map(Parts(self, len))
    }

    #[inline]
    fn deserialize_struct<V>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Cause>
    where
        V: Visitor<'de>,
    {
        visitor.visit_seq(Parts(self, fields.len()))
    }

    #[inline]
    fn deserialize_enum<V>(self, _: &'static str, _: &'static [&'static str], visitor: V) -> Result<V::Value, Cause>
    where
        V: Visitor<'de>,
    {
        visitor.visit_enum(self)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

/// The parts of a compound value, and how many are left.
struct Parts<'s, 'de>(&'s mut Source<'de>, usize);

impl<'de> de::SeqAccess<'de> for Parts<'_, 'de> {
    type Error = Cause;

    #[inline]
    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Cause> {
        if self.1 == 0 {
            return Ok(None);
        }
        self.1 -= 1;
        seed.deserialize(&mut *self.0).map(Some)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.1)
    }
}

impl<'de> de::MapAccess<'de> for Parts<'_, 'de> {
    type Error = Cause;

    #[inline]
    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Cause> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    #[inline]
    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Cause> {
        seed.deserialize(&mut *self.0)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.1)
    }
}

impl<'de> de::EnumAccess<'de> for &mut Source<'de> {
    type Error = Cause;
    type Variant = Self;

    #[inline]
    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self), Cause> {
        Ok((seed.deserialize(U32Deserializer::new(self.descend()?))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for &mut Source<'de> {
    type Error = Cause;

    #[inline]
    fn unit_variant(self) -> Result<(), Cause> {
        Ok(())
    }

    #[inline]
    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Cause> {
        seed.deserialize(self)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Cause> {
        visitor.visit_seq(Parts(self, len))
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [&'static str], visitor: V) -> Result<V::Value, Cause> {
        visitor.visit_seq(Parts(self, fields.len()))
    }
}

/// Decodes a value from the front of `bytes`, and moves past it.
#[inline(always)]
pub(super) fn read<T: DeserializeOwned>(bytes: &mut &[u8]) -> ThinResult<T> {
    read_then(bytes, |value| value)
}

/// The same, but it hands the value to `take`.
#[inline(always)]
pub(super) fn read_then<T: DeserializeOwned, R>(bytes: &mut &[u8], take: impl FnOnce(T) -> R) -> ThinResult<R> {
    #[cold]
    #[inline(never)]
    fn invalid(cause: Cause, name: &str) -> Thin {
        super::invalid(&cause, name).into()
    }
    let mut source = Source(DecoderImpl::new(Input(bytes), FORMAT, ()), Depth::here());
    match T::deserialize(&mut source) {
        Ok(value) => {
            *bytes = source.0.reader().0;
            Ok(take(value))
        }
        Err(cause) => Err(invalid(cause, std::any::type_name::<T>())),
    }
}
