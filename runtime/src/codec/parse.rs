//! Reading the described format. In a trial, the parser also [notes](Notes) where the type reads other than it wrote.

use std::fmt::Display;

use bincode::{BorrowDecode, config};
use serde::de::{self, Deserialize, Deserializer, Visitor};

use super::access::{Converting, Elements, Entries, Variant, VariantEntry};
use super::depth::{DECODER_STACK, Depth, TOO_DEEP};
use super::describe::Tag;

/// Why a value cannot be written or read.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("its field `{0}` is not serialized, and has no `#[serde(default)]`")]
    MissingField(&'static str),
    #[error("{0}")]
    Other(Box<str>),
}

impl de::Error for Refusal {
    fn custom<T: Display>(cause: T) -> Self {
        Self::Other(cause.to_string().into())
    }

    fn missing_field(name: &'static str) -> Self {
        Self::MissingField(name)
    }
}

impl serde::ser::Error for Refusal {
    fn custom<T: Display>(cause: T) -> Self {
        de::Error::custom(cause)
    }
}

pub(super) fn refuse<T>(cause: impl Display) -> Result<T, Refusal> {
    Err(de::Error::custom(cause))
}

/// How a described value is to be read. It is the first byte.
#[derive(Clone, Copy, Default)]
pub(super) struct Dialect {
    /// What `is_human_readable` answers. Inside an untagged enum or a flattened field, serde always says `true` to a
    /// reader, so a type with two forms, such as an IP address, has to be written that way.
    pub(super) is_readable: bool,
    /// Fields and variants whose names the reader does not know go by position, which suits a one-sided `rename`.
    pub(super) by_position: bool,
}

impl Dialect {
    pub(super) fn to_byte(self) -> u8 {
        1 + u8::from(self.is_readable) + 2 * u8::from(self.by_position)
    }
}

/// What a trial learns from reading a value. The lists hold [digests](likeness), to compare with those of its copy.
#[derive(Default)]
pub(super) struct Notes {
    /// The type did something that the compact format cannot serve.
    pub(super) is_irregular: bool,
    /// It asked what kind of value it had, as an untagged enum does.
    pub(super) has_guessed: bool,
    /// For each type of tuple that had fewer fields than it asked for: the bytes left before and after the last of one.
    pub(super) short_tuples: std::collections::HashMap<std::any::TypeId, [usize; 2]>,
    /// Fields and variants that the type does not read by the names that it wrote, but may read by others.
    pub(super) strays: Vec<u64>,
}

/// A digest of part of a description. A hash map comes back in another order, so that of a long part ignores order.
pub(super) fn likeness(bytes: &[u8]) -> u64 {
    use crate::digest::mix;
    if bytes.len() <= 32 {
        return bytes.iter().fold(1, |digest, &byte| mix(digest, byte.into()));
    }
    bytes.iter().fold(0, |sum, &byte| sum.wrapping_add(mix(mix(1 << 40, byte.into()), 0)))
}

pub(super) struct Parser<'de> {
    input: &'de [u8],
    dialect: Dialect,
    depth: Depth,
    notes: Option<&'de mut Notes>,
}

enum Key<'de> {
    Text(&'de str),
    Unsigned(u64),
    Signed(i64),
}

impl<'de> Parser<'de> {
    pub(super) fn new(bytes: &'de [u8], notes: Option<&'de mut Notes>) -> Result<Self, Refusal> {
        let [first @ 1..=4, input @ ..] = bytes else { return refuse("it is in no known format") };
        let dialect = Dialect { is_readable: (first - 1) & 1 != 0, by_position: (first - 1) & 2 != 0 };
        Ok(Self { input, dialect, depth: Depth::here(), notes })
    }

    pub(super) fn rest(&self) -> &'de [u8] {
        self.input
    }

    /// Another parser at the same place, for looking ahead.
    fn fork(&self) -> Parser<'de> {
        Self { notes: None, ..*self }
    }

    /// The input that has been read since `start` was left.
    pub(super) fn since(&self, start: &'de [u8]) -> &'de [u8] {
        &start[..start.len() - self.input.len()]
    }

    #[inline(never)]
    pub(super) fn read<T: BorrowDecode<'de, ()>>(&mut self) -> Result<T, Refusal> {
        let (value, len) = bincode::borrow_decode_from_slice(self.input, config::standard()).or_else(refuse)?;
        self.input = &self.input[len..];
        Ok(value)
    }

    pub(super) fn peek(&self) -> Result<Tag, Refusal> {
        match self.input.first().and_then(|&byte| Tag::ALL.get(usize::from(byte))) {
            _ if self.depth.exceeds(DECODER_STACK) => refuse(TOO_DEEP),
            Some(&tag) => Ok(tag),
            None => refuse("it is cut short or damaged"),
        }
    }

    fn tag(&mut self) -> Result<Tag, Refusal> {
        self.peek().inspect(|_| self.input = &self.input[1..])
    }

    pub(super) fn takes(&mut self, tag: Tag) -> Result<bool, Refusal> {
        if self.peek()? == tag { self.tag().map(|_| true) } else { Ok(false) }
    }

    fn expect(&mut self, tag: Tag) -> Result<(), Refusal> {
        match self.tag()? {
            found if found == tag => Ok(()),
            found => refuse(format_args!("it serializes a {found:?} where it deserializes a {tag:?}")),
        }
    }

    /// Takes a number, a string or the like.
    #[inline(never)]
    fn leaf<T: BorrowDecode<'de, ()> + Deserialize<'de>>(&mut self, tag: Tag) -> Result<T, Refusal> {
        if self.takes(tag)? {
            return self.read();
        }
        self.note(|_| ());
        if self.takes(Tag::Blank)? {
            // Zeroes are the encoding of each of them that is empty.
            return Self { input: &[0; 8], ..self.fork() }.read();
        }
        T::deserialize(Converting(self))
    }

    /// Takes the end of a sequence or map, whose visitor has finished.
    fn close(&mut self) -> Result<(), Refusal> {
        if self.takes(Tag::End)? {
            return Ok(());
        }
        refuse(
            "it serializes more fields than it deserializes; a tuple needs `#[serde(skip)]`, or names for its fields",
        )
    }

    /// Takes the name of a field, or the key of an entry of a flattened map.
    fn identifier(&mut self) -> Result<Key<'de>, Refusal> {
        Ok(match self.tag()? {
            Tag::Str => Key::Text(self.read()?),
            Tag::UnitVariant => Key::Text(self.read::<(&str, u32)>()?.0),
            Tag::U8 => Key::Unsigned(self.read::<u8>()?.into()),
            Tag::I8 => Key::Signed(self.read::<i8>()?.into()),
            Tag::U16 | Tag::U32 | Tag::U64 => Key::Unsigned(self.read()?),
            Tag::I16 | Tag::I32 | Tag::I64 => Key::Signed(self.read()?),
            _ => return refuse("a key of a flattened map must be a string, an integer or a unit variant"),
        })
    }

    pub(super) fn note(&mut self, add: impl FnOnce(&mut Notes)) {
        if let Some(notes) = &mut self.notes {
            notes.is_irregular = true;
            add(notes);
        }
    }

    pub(super) fn skip(&mut self) -> Result<(), Refusal> {
        let notes = self.notes.take();
        let skipped = self.visit(de::IgnoredAny);
        self.notes = notes;
        skipped.map(drop)
    }

    /// Takes an entry of a struct, and returns its name and whether it has a value.
    pub(super) fn field(&mut self) -> Result<(&'de str, bool), Refusal> {
        let (has_value, name) = (self.tag()? != Tag::Skipped, self.read()?);
        if has_value { self.skip().map(|()| (name, true)) } else { Ok((name, false)) }
    }

    /// Looks through a struct. It may have been renamed if it has fields that `names` lacks, and lacks some of those.
    fn may_be_renamed(&mut self, names: &[&str]) -> Result<bool, Refusal> {
        let (mut ahead, mut known, mut strays) = (self.fork(), 0, Vec::new());
        while !ahead.takes(Tag::End)? {
            let start = ahead.input;
            match ahead.field()? {
                (name, _) if names.contains(&name) => known += 1,
                (name, has_value) => {
                    let value = if has_value { &ahead.since(start)[name.len() + 2..] } else { &[] };
                    strays.push(crate::digest::mix(likeness(name.as_bytes()), likeness(value)));
                }
            }
        }
        let is_renamed = !strays.is_empty() && known < names.len();
        if is_renamed {
            self.note(|notes| notes.strays.extend(strays));
        }
        Ok(is_renamed)
    }

    /// Gives the next value to `visitor` as what it is.
    pub(super) fn visit<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value, Refusal> {
        match self.tag()? {
            Tag::Some => visitor.visit_some(self),
            Tag::Seq => self.visit_seq(visitor, false),
            Tag::Map | Tag::Struct => self.visit_map(visitor, None),
            Tag::Variant => self.visit_variant_as_map(visitor),
            tag => self.visit_leaf(tag, visitor),
        }
    }

    /// Apart from [`visit`](Self::visit), to keep its variables off the stack of a nested value.
    #[inline(never)]
    fn visit_leaf<V: Visitor<'de>>(&mut self, tag: Tag, visitor: V) -> Result<V::Value, Refusal> {
        macro_rules! leaves {
            ($($name:ident $visit:ident)*) => {
                match tag {
                    $(Tag::$name => visitor.$visit(self.read()?),)*
                    Tag::Unit | Tag::Blank => visitor.visit_unit(),
                    Tag::None => visitor.visit_none(),
                    Tag::UnitVariant => visitor.visit_borrowed_str(self.read::<(&str, u32)>()?.0),
                    _ => refuse("it is damaged"),
                }
            };
        }
        leaves! {
            Bool visit_bool Char visit_char Str visit_borrowed_str Bytes visit_borrowed_bytes
            I8 visit_i8 I16 visit_i16 I32 visit_i32 I64 visit_i64 I128 visit_i128 F32 visit_f32
            U8 visit_u8 U16 visit_u16 U32 visit_u32 U64 visit_u64 U128 visit_u128 F64 visit_f64
        }
    }

    fn visit_seq<V: Visitor<'de>>(&mut self, visitor: V, is_tuple: bool) -> Result<V::Value, Refusal> {
        let mut elements = Elements { parser: self, ran_out: false, before_last: 0 };
        let value = visitor.visit_seq(&mut elements)?;
        if elements.ran_out && is_tuple {
            let last = [elements.before_last, self.input.len()];
            self.note(|notes| notes.short_tuples.extend((last[0] > 0).then_some((typeid::of::<V>(), last))));
        }
        self.close().map(|()| value)
    }

    /// With a `position`, the keys are counted from there instead of being read.
    fn visit_map<V: Visitor<'de>>(&mut self, visitor: V, position: Option<u64>) -> Result<V::Value, Refusal> {
        let value = visitor.visit_map(Entries { parser: self, position })?;
        self.close().map(|()| value)
    }

    /// Serde buffers a variant as a map of one entry.
    fn visit_variant_as_map<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value, Refusal> {
        let name = Some(self.read::<(&str, u32)>()?.0);
        visitor.visit_map(VariantEntry { parser: self, name })
    }
}

/// A type that says what it expects gets that or an error. Offering its visitor every kind of value would take much code.
macro_rules! expected {
    ($($method:ident $visit:ident $tag:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
            visitor.$visit(self.leaf(Tag::$tag)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Parser<'de> {
    type Error = Refusal;

    expected! {
        deserialize_bool visit_bool Bool deserialize_char visit_char Char
        deserialize_str visit_borrowed_str Str deserialize_string visit_borrowed_str Str
        deserialize_bytes visit_borrowed_bytes Bytes deserialize_byte_buf visit_borrowed_bytes Bytes
        deserialize_i8 visit_i8 I8 deserialize_i16 visit_i16 I16 deserialize_i32 visit_i32 I32
        deserialize_u8 visit_u8 U8 deserialize_u16 visit_u16 U16 deserialize_u32 visit_u32 U32
        deserialize_i64 visit_i64 I64 deserialize_i128 visit_i128 I128 deserialize_f32 visit_f32 F32
        deserialize_u64 visit_u64 U64 deserialize_u128 visit_u128 U128 deserialize_f64 visit_f64 F64
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        self.expect(Tag::Unit)?;
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Refusal> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        self.expect(Tag::Seq)?;
        self.visit_seq(visitor, false)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        if self.takes(Tag::Struct)? {
            self.note(|_| ())
        } else {
            self.expect(Tag::Map)?
        }
        self.visit_map(visitor, None)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        self.note(|notes| notes.has_guessed = true);
        self.visit(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        self.note(|_| ());
        self.skip()?;
        visitor.visit_unit()
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        match self.identifier()? {
            Key::Text(text) => visitor.visit_borrowed_str(text),
            Key::Unsigned(number) => visitor.visit_u64(number),
            Key::Signed(number) => visitor.visit_i64(number),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        if self.takes(Tag::None)? {
            return visitor.visit_none();
        }
        if !self.takes(Tag::Some)? {
            self.note(|_| ());
        }
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Refusal> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Refusal> {
        self.expect(Tag::Seq)?;
        self.visit_seq(visitor, true)
    }

    fn deserialize_tuple_struct<V>(self, _: &'static str, len: usize, visitor: V) -> Result<V::Value, Refusal>
    where
        V: Visitor<'de>,
    {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_struct<V>(self, _: &'static str, names: &'static [&str], visitor: V) -> Result<V::Value, Refusal>
    where
        V: Visitor<'de>,
    {
        if !self.takes(Tag::Struct)? {
            self.note(|_| ());
            return self.deserialize_map(visitor);
        }
        let is_renamed = (self.notes.is_some() || self.dialect.by_position) && self.may_be_renamed(names)?;
        self.visit_map(visitor, (is_renamed && self.dialect.by_position).then_some(0))
    }

    fn deserialize_enum<V>(self, _: &'static str, names: &'static [&str], visitor: V) -> Result<V::Value, Refusal>
    where
        V: Visitor<'de>,
    {
        let (name, index, has_value) = match self.peek()? {
            Tag::Str => (self.read::<(u8, &str)>()?.1, None, false),
            tag @ (Tag::UnitVariant | Tag::Variant) => {
                let (_, name, index) = self.read::<(u8, &str, u32)>()?;
                (name, Some(index), tag == Tag::Variant)
            }
            tag => return refuse(format_args!("it serializes a {tag:?} where it deserializes an enum")),
        };
        let is_stray = !names.contains(&name);
        if is_stray || index.is_none() {
            self.note(|notes| notes.strays.extend(is_stray.then(|| likeness(name.as_bytes()))));
        }
        let index = index.filter(|_| is_stray && self.dialect.by_position);
        visitor.visit_enum(Variant { parser: self, name, index, has_value })
    }

    fn is_human_readable(&self) -> bool {
        self.dialect.is_readable
    }
}
