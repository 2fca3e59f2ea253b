//! Reading the described format. In a trial, the parser also [notes](Notes) where the type reads other than it wrote.

use std::fmt::Display;

use bincode::{BorrowDecode, config};
use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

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
    /// Where the type had to guess: the outline of each value whose kind it asked for, and each tuple that was short.
    pub(super) guesses: Vec<u64>,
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
    /// Whether this is inside a value whose kind was asked for, which serde may be buffering whole.
    is_buffering: bool,
    /// How much input was left after the latest key that was read as a field's name.
    after_identifier: usize,
}

macro_rules! visit_primitive {
    ($parser:ident, $tag:ident, $visitor:ident: $($name:ident $visit:ident)* => $($rest:tt)*) => {
        match $tag {
            $(Tag::$name => $visitor.$visit($parser.read()?),)*
            $($rest)*
        }
    };
}

impl<'de> Parser<'de> {
    pub(super) fn new(bytes: &'de [u8], notes: Option<&'de mut Notes>) -> Result<Self, Refusal> {
        let [first @ 1..=4, input @ ..] = bytes else { return refuse("it is in no known format") };
        let dialect = Dialect { is_readable: (first - 1) & 1 != 0, by_position: (first - 1) & 2 != 0 };
        Ok(Self { input, dialect, depth: Depth::here(), notes, is_buffering: false, after_identifier: usize::MAX })
    }

    pub(super) fn rest(&self) -> &'de [u8] {
        self.input
    }

    /// Another parser at the same place, for looking ahead.
    fn fork(&self) -> Parser<'de> {
        Self { notes: None, ..*self }
    }

    /// The input that has been read since `start` was left.
    fn since(&self, start: &'de [u8]) -> &'de [u8] {
        &start[..start.len() - self.input.len()]
    }

    fn read<T: BorrowDecode<'de, ()>>(&mut self) -> Result<T, Refusal> {
        let (value, len) = bincode::borrow_decode_from_slice(self.input, config::standard()).or_else(refuse)?;
        self.input = &self.input[len..];
        Ok(value)
    }

    fn peek(&self) -> Result<Tag, Refusal> {
        match self.input.first().and_then(|&byte| Tag::ALL.get(usize::from(byte))) {
            _ if self.depth.exceeds(DECODER_STACK) => refuse(TOO_DEEP),
            Some(&tag) => Ok(tag),
            None => refuse("it is cut short or damaged"),
        }
    }

    fn tag(&mut self) -> Result<Tag, Refusal> {
        self.peek().inspect(|_| self.input = &self.input[1..])
    }

    fn takes(&mut self, tag: Tag) -> Result<bool, Refusal> {
        if self.peek()? == tag { self.tag().map(|_| true) } else { Ok(false) }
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

    fn note(&mut self, add: impl FnOnce(&mut Notes)) {
        if let Some(notes) = &mut self.notes {
            notes.is_irregular = true;
            add(notes);
        }
    }

    fn skip(&mut self) -> Result<(), Refusal> {
        let notes = self.notes.take();
        let skipped = self.visit(de::IgnoredAny);
        self.notes = notes;
        skipped.map(drop)
    }

    /// Takes a value, and returns a digest of its kind: the width of a number, or the names of a struct's fields.
    fn outline(&mut self) -> Result<u64, Refusal> {
        let tag = self.peek()?;
        let mut digest = likeness(&[tag as u8]);
        if !matches!(tag, Tag::Some | Tag::Seq | Tag::Map | Tag::Struct) {
            return self.skip().map(|()| digest);
        }
        self.tag()?;
        while tag == Tag::Some || !self.takes(Tag::End)? {
            let part = match tag {
                Tag::Some => return Ok(crate::digest::mix(digest, self.outline()?)),
                Tag::Seq => self.outline()?,
                Tag::Struct => likeness(self.field()?.0.as_bytes()),
                _ => {
                    let start = self.input;
                    self.skip()?;
                    let key = likeness(self.since(start));
                    self.skip().map(|()| key)?
                }
            };
            digest = digest.wrapping_add(part);
        }
        Ok(digest)
    }

    /// Takes an entry of a struct, and returns its name and whether it has a value.
    fn field(&mut self) -> Result<(&'de str, bool), Refusal> {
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
    fn visit<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value, Refusal> {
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
        visit_primitive! { self, tag, visitor:
            Bool visit_bool Char visit_char Str visit_borrowed_str Bytes visit_borrowed_bytes
            I8 visit_i8 I16 visit_i16 I32 visit_i32 I64 visit_i64 I128 visit_i128 F32 visit_f32
            U8 visit_u8 U16 visit_u16 U32 visit_u32 U64 visit_u64 U128 visit_u128 F64 visit_f64 =>
            Tag::Unit => visitor.visit_unit(),
            Tag::None => visitor.visit_none(),
            Tag::UnitVariant => visitor.visit_borrowed_str(self.read::<(&str, u32)>()?.0),
            _ => refuse("it is damaged"),
        }
    }

    fn visit_seq<V: Visitor<'de>>(&mut self, visitor: V, is_tuple: bool) -> Result<V::Value, Refusal> {
        let (start, mut elements) = (self.input, Elements { parser: self, ran_out: false });
        let value = visitor.visit_seq(&mut elements)?;
        if elements.ran_out && is_tuple {
            let tuple = self.since(start);
            self.note(|notes| notes.guesses.push(likeness(tuple)));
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

macro_rules! as_it_is {
    ($($method:ident$(($ty:ty))?)*) => {$(
        fn $method<V: Visitor<'de>>(self, $(_: $ty,)? visitor: V) -> Result<V::Value, Refusal> {
            self.visit(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Parser<'de> {
    type Error = Refusal;

    as_it_is! {
        deserialize_bool deserialize_char deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128 deserialize_f32
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128 deserialize_f64
        deserialize_unit deserialize_unit_struct(&'static str) deserialize_seq deserialize_map
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        // A flattened struct's fields are buffered one by one, even those that it then drops on purpose.
        let is_guess = self.notes.is_some() && !self.is_buffering && self.after_identifier != self.input.len();
        let outline = if is_guess { Some(self.fork().outline()?) } else { None };
        self.note(|notes| notes.guesses.extend(outline));
        let was_buffering = std::mem::replace(&mut self.is_buffering, true);
        let value = self.visit(visitor);
        self.is_buffering = was_buffering;
        value
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        self.note(|_| ());
        self.skip()?;
        visitor.visit_unit()
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        self.visit(visitor).inspect(|_| self.after_identifier = self.input.len())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        if self.takes(Tag::None)? {
            return visitor.visit_none();
        }
        self.takes(Tag::Some)?;
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Refusal> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Refusal> {
        if self.takes(Tag::Seq)? { self.visit_seq(visitor, true) } else { self.visit(visitor) }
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
            return self.visit(visitor);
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
            _ => return self.visit(visitor),
        };
        let is_stray = !names.contains(&name);
        if is_stray {
            self.note(|notes| notes.strays.push(likeness(name.as_bytes())));
        }
        let index = index.filter(|_| is_stray && self.dialect.by_position);
        visitor.visit_enum(Variant { parser: self, name, index, has_value })
    }

    fn is_human_readable(&self) -> bool {
        self.dialect.is_readable
    }
}

struct Elements<'p, 'de> {
    parser: &'p mut Parser<'de>,
    /// The visitor has asked for more than there are.
    ran_out: bool,
}

impl<'de> de::SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Refusal;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Refusal> {
        self.ran_out = self.parser.peek()? == Tag::End;
        if self.ran_out { Ok(None) } else { seed.deserialize(&mut *self.parser).map(Some) }
    }
}

struct Entries<'p, 'de> {
    parser: &'p mut Parser<'de>,
    position: Option<u64>,
}

impl<'de> de::MapAccess<'de> for Entries<'_, 'de> {
    type Error = Refusal;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Refusal> {
        while self.parser.peek()? == Tag::Skipped {
            self.parser.field()?;
            self.parser.note(|_| ());
            self.position = self.position.map(|position| position + 1);
        }
        match &mut self.position {
            _ if self.parser.peek()? == Tag::End => Ok(None),
            None => seed.deserialize(&mut *self.parser).map(Some),
            Some(position) => {
                self.parser.skip()?;
                seed.deserialize(std::mem::replace(position, *position + 1).into_deserializer()).map(Some)
            }
        }
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Refusal> {
        seed.deserialize(&mut *self.parser)
    }
}

struct VariantEntry<'p, 'de> {
    parser: &'p mut Parser<'de>,
    name: Option<&'de str>,
}

impl<'de> de::MapAccess<'de> for VariantEntry<'_, 'de> {
    type Error = Refusal;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Refusal> {
        self.name.take().map(|name| seed.deserialize(BorrowedStrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Refusal> {
        seed.deserialize(&mut *self.parser)
    }
}

struct Variant<'p, 'de> {
    parser: &'p mut Parser<'de>,
    name: &'de str,
    /// Used instead of the name, if there is one.
    index: Option<u32>,
    has_value: bool,
}

impl<'p, 'de> Variant<'p, 'de> {
    fn value(self) -> Result<&'p mut Parser<'de>, Refusal> {
        if self.has_value { Ok(self.parser) } else { refuse(format_args!("`{}` lacks its fields", self.name)) }
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Refusal;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Refusal> {
        let variant = match self.index {
            Some(index) => seed.deserialize(IntoDeserializer::<Refusal>::into_deserializer(index))?,
            None => seed.deserialize(BorrowedStrDeserializer::<Refusal>::new(self.name))?,
        };
        Ok((variant, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Refusal;

    /// The only field of a variant may be one that is not deserialized.
    fn unit_variant(self) -> Result<(), Refusal> {
        if self.has_value { self.parser.deserialize_ignored_any(de::IgnoredAny).map(drop) } else { Ok(()) }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Refusal> {
        seed.deserialize(self.value()?)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Refusal> {
        self.value()?.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, names: &'static [&str], visitor: V) -> Result<V::Value, Refusal> {
        self.value()?.deserialize_struct("", names, visitor)
    }
}
