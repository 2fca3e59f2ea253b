//! How serde's visitors get at the parts of a described value.

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

use super::describe::Tag;
use super::parse::{Parser, Refusal, refuse};

/// Lets a number or a string be read as another kind that it fits.
pub(super) struct Converting<'p, 'de>(pub(super) &'p mut Parser<'de>);

impl<'de> Deserializer<'de> for Converting<'_, 'de> {
    type Error = Refusal;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        self.0.visit(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

pub(super) struct Elements<'p, 'de> {
    pub(super) parser: &'p mut Parser<'de>,
    /// The visitor has asked for more than there are.
    pub(super) ran_out: bool,
    /// How many bytes were left before the latest element.
    pub(super) before_last: usize,
}

impl<'de> de::SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Refusal;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Refusal> {
        self.ran_out = self.parser.peek()? == Tag::End;
        if self.ran_out {
            return Ok(None);
        }
        self.before_last = self.parser.rest().len();
        seed.deserialize(&mut *self.parser).map(Some)
    }
}

pub(super) struct Entries<'p, 'de> {
    pub(super) parser: &'p mut Parser<'de>,
    pub(super) position: Option<u64>,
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

pub(super) struct VariantEntry<'p, 'de> {
    pub(super) parser: &'p mut Parser<'de>,
    pub(super) name: Option<&'de str>,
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

pub(super) struct Variant<'p, 'de> {
    pub(super) parser: &'p mut Parser<'de>,
    pub(super) name: &'de str,
    /// Used instead of the name, if there is one.
    pub(super) index: Option<u32>,
    pub(super) has_value: bool,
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
