//! Which columns the type of a CSV row asks for.

use serde::de::value::Error;
use serde::de::{DeserializeOwned, Deserializer, Error as _, Visitor};

/// How a type takes the fields of a row.
#[derive(Clone, Copy)]
pub(super) enum Columns {
    /// By these names, as a struct does.
    Named(&'static [&'static str]),
    /// By their places, as a tuple does.
    InOrder,
    /// In some other way, as a map does.
    Unknown,
}

impl Columns {
    pub(super) fn of<T: DeserializeOwned>() -> Self {
        let mut columns = Self::Unknown;
        let _ = T::deserialize(&mut columns);
        columns
    }
}

/// It notes what it is asked for, and gives nothing.
impl<'de> Deserializer<'de> for &mut Columns {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom(""))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        *self = Columns::Named(names);
        self.deserialize_any(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self = Columns::InOrder;
        self.deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct map enum
        identifier ignored_any
    }
}
