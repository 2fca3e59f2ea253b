//! Writing the described format, in which each value starts with a [`Tag`].

use bincode::enc::write::Writer;
use bincode::error::EncodeError;
use bincode::{Encode, config};
use serde::ser::{self, Serialize, Serializer};

use super::depth::{Depth, ENCODER_STACK, TOO_DEEP};
use super::parse::{Dialect, Refusal};

macro_rules! tags {
    ($($(#[$doc:meta])* $name:ident)*) => {
        /// What follows. Numbers, strings and bytes are as in `bincode` with variable-width integers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Tag {
            $($(#[$doc])* $name,)*
        }

        impl Tag {
            pub(super) const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

tags! {
    Unit Bool I8 I16 I32 I64 I128 U8 U16 U32 U64 U128 F32 F64 Char Str Bytes None
    /// A value.
    Some
    /// Values, up to an `End`.
    Seq
    /// Keys and values, up to an `End`.
    Map
    /// The same, with a `Str` for each key, or `Skipped` for a key and its value.
    Struct
    /// The name of a field that was left out.
    Skipped
    /// A name and an index.
    UnitVariant
    /// A name, an index and a value.
    Variant
    End
    /// Zero, false or empty, whichever the reader expects.
    Blank
}

/// The empty value of each kind of type. One of them may stand in for a field that was skipped and has no default.
pub(super) const BLANKS: [&[u8]; 7] = [
    &[Tag::Blank as u8],
    &[Tag::Seq as u8, Tag::End as u8],
    &[Tag::Str as u8, 0],
    &[Tag::Map as u8, Tag::End as u8],
    &[Tag::U8 as u8, 0],
    &[Tag::Bool as u8, 0],
    &[Tag::Unit as u8],
];

/// In a sample, a collection or a run of bytes ends once it is this long.
const SAMPLE: usize = 16 << 10;

/// How to write a value.
#[derive(Clone, Default)]
pub(super) struct Style {
    pub(super) dialect: Dialect,
    /// Leave out the rest of each long collection.
    pub(super) is_sample: bool,
    /// What to write for the fields of these names when they are skipped.
    pub(super) blanks: Vec<(&'static str, &'static [u8])>,
}

/// A value's description, as it is being written.
pub(super) struct Description {
    pub(super) style: Style,
    pub(super) bytes: Vec<u8>,
    /// Whether this sample has left anything out.
    pub(super) is_abridged: bool,
    /// How many blanks it holds.
    pub(super) blanked: usize,
    depth: Depth,
}

type Written = Result<(), Refusal>;

impl Writer for Description {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}

impl Description {
    pub(super) fn new(style: Style) -> Self {
        Self { bytes: vec![style.dialect.to_byte()], style, is_abridged: false, blanked: 0, depth: Depth::here() }
    }

    fn put(&mut self, tag: Tag, value: impl Encode) -> Written {
        // This format takes more stack for a level than the compact one, and should refuse nothing that that accepts.
        if self.depth.exceeds(2 * ENCODER_STACK) {
            return Err(ser::Error::custom(TOO_DEEP));
        }
        bincode::encode_into_writer((tag as u8, value), self, config::standard()).map_err(ser::Error::custom)
    }

    fn open(&mut self, tag: Tag, is_collection: bool) -> Result<Compound<'_>, Refusal> {
        self.put(tag, ())?;
        let limit = if is_collection && self.style.is_sample { self.bytes.len() + SAMPLE } else { usize::MAX };
        Ok(Compound { description: self, limit, is_full: false })
    }
}

macro_rules! primitives {
    ($($method:ident($ty:ty) $tag:ident)*) => {$(
        fn $method(self, value: $ty) -> Written {
            self.put(Tag::$tag, value)
        }
    )*};
}

impl<'a> Serializer for &'a mut Description {
    type Ok = ();
    type Error = Refusal;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    primitives! {
        serialize_bool(bool) Bool serialize_char(char) Char serialize_f32(f32) F32 serialize_f64(f64) F64
        serialize_i8(i8) I8 serialize_i16(i16) I16 serialize_i32(i32) I32 serialize_i64(i64) I64
        serialize_u8(u8) U8 serialize_u16(u16) U16 serialize_u32(u32) U32 serialize_u64(u64) U64
        serialize_i128(i128) I128 serialize_u128(u128) U128
    }

    fn serialize_str(self, text: &str) -> Written {
        let len = if self.style.is_sample { text.floor_char_boundary(SAMPLE) } else { text.len() };
        self.is_abridged |= len < text.len();
        self.put(Tag::Str, &text[..len])
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Written {
        let len = if self.style.is_sample { bytes.len().min(SAMPLE) } else { bytes.len() };
        self.is_abridged |= len < bytes.len();
        self.put(Tag::Bytes, &bytes[..len])
    }

    fn serialize_none(self) -> Written {
        self.put(Tag::None, ())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        self.put(Tag::Some, ())?;
        value.serialize(self)
    }

    fn serialize_unit(self) -> Written {
        self.put(Tag::Unit, ())
    }

    fn serialize_unit_struct(self, _: &'static str) -> Written {
        self.put(Tag::Unit, ())
    }

    fn serialize_unit_variant(self, _: &'static str, index: u32, name: &'static str) -> Written {
        self.put(Tag::UnitVariant, (name, index))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Written {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T>(self, _: &'static str, index: u32, name: &'static str, value: &T) -> Written
    where
        T: Serialize + ?Sized,
    {
        self.put(Tag::Variant, (name, index))?;
        value.serialize(self)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Compound<'a>, Refusal> {
        self.open(Tag::Seq, true)
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound<'a>, Refusal> {
        self.open(Tag::Seq, false)
    }

    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Result<Compound<'a>, Refusal> {
        self.open(Tag::Seq, false)
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        index: u32,
        name: &'static str,
        _: usize,
    ) -> Result<Compound<'a>, Refusal> {
        self.put(Tag::Variant, (name, index))?;
        self.open(Tag::Seq, false)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Compound<'a>, Refusal> {
        self.open(Tag::Map, true)
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Compound<'a>, Refusal> {
        self.open(Tag::Struct, false)
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        index: u32,
        name: &'static str,
        _: usize,
    ) -> Result<Compound<'a>, Refusal> {
        self.put(Tag::Variant, (name, index))?;
        self.open(Tag::Struct, false)
    }

    fn is_human_readable(&self) -> bool {
        self.style.dialect.is_readable
    }
}

/// A sequence, map or struct that is being written.
pub(super) struct Compound<'a> {
    description: &'a mut Description,
    /// Once the description is longer than this, further elements are left out.
    limit: usize,
    is_full: bool,
}

impl Compound<'_> {
    /// Writes an element, or the key of an entry.
    fn first<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        self.is_full = self.description.bytes.len() > self.limit;
        self.description.is_abridged |= self.is_full;
        self.second(value)
    }

    /// Writes the value of an entry.
    fn second<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        if self.is_full { Ok(()) } else { value.serialize(&mut *self.description) }
    }

    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Written {
        self.description.put(Tag::Str, name)?;
        self.second(value)
    }

    fn skip(&mut self, name: &'static str) -> Written {
        let description = &mut *self.description;
        let Some(&(_, blank)) = description.style.blanks.iter().find(|blank| blank.0 == name) else {
            return description.put(Tag::Skipped, name);
        };
        description.blanked += 1;
        description.put(Tag::Str, name).map(|()| description.bytes.extend(blank))
    }
}

macro_rules! compounds {
    ($($name:ident { $($method:ident($($key:ident)?) => $write:ident;)+ $(@$skip:ident)? })*) => {$(
        impl ser::$name for Compound<'_> {
            type Ok = ();
            type Error = Refusal;

            $(
                fn $method<T: Serialize + ?Sized>(&mut self, $($key: &'static str,)? value: &T) -> Written {
                    self.$write($($key,)? value)
                }
            )+

            $(
                fn $skip(&mut self, name: &'static str) -> Written {
                    self.skip(name)
                }
            )?

            fn end(self) -> Written {
                self.description.put(Tag::End, ())
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() => first; }
    SerializeTuple { serialize_element() => first; }
    SerializeMap { serialize_key() => first; serialize_value() => second; }
    SerializeTupleStruct { serialize_field() => first; }
    SerializeTupleVariant { serialize_field() => first; }
    SerializeStruct { serialize_field(name) => field; @skip_field }
    SerializeStructVariant { serialize_field(name) => field; @skip_field }
}
