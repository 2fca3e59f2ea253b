//! Encoding the compact format: `bincode`, with a look at each [site](super::sites) on the way out.

use std::fmt;
use std::mem::{MaybeUninit, needs_drop};

use bincode::Encode;
use bincode::config::{Configuration, Fixint, LittleEndian};
use bincode::enc::write::Writer;
use bincode::enc::{Encoder, EncoderImpl};
use bincode::error::EncodeError;
use serde::ser::{self, Serialize, Serializer};

use super::depth::{Depth, ENCODER_STACK};
use super::sites::Site;
use super::{arrays, numbers};
use crate::digest::{mix, type_digest};

type Format = Configuration<LittleEndian, Fixint>;

pub(super) const FORMAT: Format = bincode::config::standard().with_fixed_int_encoding();

/// Somewhere to encode to.
pub(crate) trait Sink {
    /// Appends `bytes`, or returns `false` and remembers why it could not.
    fn append(&mut self, bytes: &[u8]) -> bool;

    /// Whether to go on past `site`.
    #[inline(always)]
    fn admit(&mut self, site: Site) -> bool {
        site.is_proven()
    }
}

impl Sink for Vec<u8> {
    #[inline]
    fn append(&mut self, bytes: &[u8]) -> bool {
        crate::pages::extend(self, bytes);
        true
    }
}

/// The unused end of a buffer that is not to grow.
pub(crate) struct Spare<'a>(pub(crate) &'a mut [MaybeUninit<u8>]);

impl Sink for Spare<'_> {
    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) -> bool {
        self.0.split_off_mut(..bytes.len()).map(|room| room.write_copy_of_slice(bytes)).is_some()
    }
}

impl Sink for &mut [u8] {
    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) -> bool {
        self.split_off_mut(..bytes.len()).map(|room| room.copy_from_slice(bytes)).is_some()
    }
}

struct Output<'a, S>(&'a mut S, Depth);

impl<S: Sink> Writer for Output<'_, S> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        if !self.1.exceeds(ENCODER_STACK) && self.0.append(bytes) { Ok(()) } else { Err(EncodeError::UnexpectedEnd) }
    }
}

/// Returns `false` if the sink stopped it, or the value is too deep or failed by itself.
#[inline(always)]
pub(super) fn write<T: Serialize, S: Sink>(value: &T, sink: &mut S) -> bool {
    let encoder = &mut EncoderImpl::new(Output(sink, Depth::here()), FORMAT);
    let mut root = Position { encoder, place: type_digest::<T>(), ty: 0, field: 0 };
    root.admit(Site::new(root.place)).and_then(|()| root.part(0, value)).is_ok()
}

/// The encoding has stopped. It keeps no cause, because a trial follows and finds that again.
#[derive(Debug)]
struct Stopped;

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the value needs another format")
    }
}

impl std::error::Error for Stopped {}

impl ser::Error for Stopped {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self
    }
}

type Written = Result<(), Stopped>;

/// The encoder, at one position in a type.
struct Position<'e, 's, S: Sink> {
    encoder: &'e mut EncoderImpl<Output<'s, S>, Format>,
    /// A digest of the way here from the nearest struct or enum. Starting anew at each gives a recursive type few sites.
    place: u64,
    /// A digest of the type that is here.
    ty: u64,
    /// In a struct or variant, how many fields have been written.
    field: u64,
}

impl<S: Sink> Position<'_, '_, S> {
    #[inline]
    fn put(&mut self, value: impl Encode) -> Written {
        value.encode(self.encoder).map_err(|_| Stopped)
    }

    #[inline]
    fn put_bytes(&mut self, bytes: &[u8]) -> Written {
        self.encoder.writer().write(bytes).map_err(|_| Stopped)
    }

    #[inline]
    fn admit(&mut self, site: Site) -> Written {
        if self.encoder.writer().0.admit(site) { Ok(()) } else { Err(Stopped) }
    }

    #[inline]
    fn choose(&mut self, choice: u64) -> Written {
        self.admit(Site::new(mix(mix(self.place, self.ty), choice)))
    }

    /// Writes a part of the value that is here. Parts of one type with one `role` share their sites.
    #[inline]
    fn part<T: Serialize + ?Sized>(&mut self, role: u64, value: &T) -> Written {
        if const { !needs_drop::<T>() }
            && let Some(bytes) = arrays::as_bytes(value)
        {
            return self.put_bytes(bytes);
        }
        let place = mix(mix(self.place, self.ty), role);
        value.serialize(Position { encoder: self.encoder, place, ty: type_digest::<T>(), field: 0 })
    }

    #[inline]
    fn next_field<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        self.field += 1;
        self.part(self.field, value)
    }

    /// Starts a struct or a variant. A type that leaves fields out without saying so gives a smaller `len`.
    #[inline]
    fn open(mut self, variant: Option<u32>, len: usize) -> Result<Self, Stopped> {
        let choice = u64::from(variant.unwrap_or(0)) << 32 | len as u64;
        self.choose(choice)?;
        variant.map_or(Ok(()), |index| self.put(index))?;
        Ok(Self { place: choice, ..self })
    }

    #[inline]
    fn open_collection(mut self, len: Option<usize>) -> Result<Self, Stopped> {
        match len {
            None => self.admit(Site::IRREGULAR)?,
            Some(0) => {}
            Some(_) => self.choose(1)?,
        }
        self.put(len.unwrap_or(0)).map(|()| self)
    }
}

macro_rules! primitives {
    ($($method:ident($ty:ty))*) => {$(
        #[inline]
        fn $method(mut self, value: $ty) -> Written {
            self.put(value)
        }
    )*};
}

impl<S: Sink> Serializer for Position<'_, '_, S> {
    type Ok = ();
    type Error = Stopped;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    primitives! {
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_f32(f32) serialize_f64(f64)
    }

    #[inline]
    fn serialize_none(mut self) -> Written {
        self.put(0u8)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(mut self, value: &T) -> Written {
        self.choose(1)?;
        self.put(1u8)?;
        self.part(0, value)
    }

    #[inline]
    fn serialize_unit(self) -> Written {
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, _: &'static str) -> Written {
        Ok(())
    }

    #[inline]
    fn serialize_unit_variant(self, _: &'static str, index: u32, _: &'static str) -> Written {
        self.open(Some(index), 0).map(drop)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Written {
        Self { place: 0, ..self }.part(0, value)
    }

    #[inline]
    fn serialize_newtype_variant<T>(self, _: &'static str, index: u32, _: &'static str, value: &T) -> Written
    where
        T: Serialize + ?Sized,
    {
        self.open(Some(index), 1)?.part(0, value)
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Self, Stopped> {
        self.open_collection(len)
    }

    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, sequence: I) -> Written {
        if let Some((len, bytes)) = numbers::as_bytes(&sequence) {
            return self.open_collection(Some(len))?.put_bytes(bytes);
        }
        let mut parts = sequence.into_iter();
        let (least, most) = parts.size_hint();
        let mut open = self.open_collection(most.filter(|&most| most == least))?;
        parts.try_for_each(|part| open.part(0, &part))
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Self, Stopped> {
        Ok(self)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &'static str, len: usize) -> Result<Self, Stopped> {
        self.open(None, len)
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        _: &'static str,
        index: u32,
        _: &'static str,
        len: usize,
    ) -> Result<Self, Stopped> {
        self.open(Some(index), len)
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<Self, Stopped> {
        self.open_collection(len)
    }

    #[inline]
    fn serialize_struct(self, _: &'static str, len: usize) -> Result<Self, Stopped> {
        self.open(None, len)
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        _: &'static str,
        index: u32,
        _: &'static str,
        len: usize,
    ) -> Result<Self, Stopped> {
        self.open(Some(index), len)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

/// Implements the traits for the parts of a compound value, each of whose methods writes one.
macro_rules! compounds {
    ($($name:ident { $($method:ident($($key:ty)?) => $write:ident($($role:literal)?);)+ $(@$skip:ident)? })*) => {$(
        impl<S: Sink> ser::$name for Position<'_, '_, S> {
            type Ok = ();
            type Error = Stopped;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Written {
                    self.$write($($role,)? value)
                }
            )+

            $(
                #[inline]
                fn $skip(&mut self, _: &'static str) -> Written {
                    self.admit(Site::IRREGULAR)
                }
            )?

            #[inline]
            fn end(self) -> Written {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() => part(0); }
    SerializeTuple { serialize_element() => part(0); }
    SerializeMap { serialize_key() => part(0); serialize_value() => part(1); }
    SerializeTupleStruct { serialize_field() => next_field(); }
    SerializeTupleVariant { serialize_field() => next_field(); }
    SerializeStruct { serialize_field(&'static str) => next_field(); @skip_field }
    SerializeStructVariant { serialize_field(&'static str) => next_field(); @skip_field }
}
