//! Reads one whole reply into a struct, in RESP2 and RESP3 alike.

use std::fmt::Display;

use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

use super::frames::{Element, next_element, skip};
use crate::error::{Error, Result};

/// One whole value, still encoded. As a struct's field, it leaves that part to be read later.
#[derive(Clone, Copy, Debug)]
pub struct Reply<'a>(pub &'a [u8]);

impl<'a> Reply<'a> {
    pub const NIL: Self = Self(b"_\r\n");

    /// A struct is read from a map or from a flat array, and a number from an integer or from its digits.
    pub fn read<T: Deserialize<'a>>(self) -> Result<T> {
        T::deserialize(&mut Reader(self.0))
    }

    pub fn is_waiting(self) -> bool {
        self.0 == b"+WAITING\r\n"
    }

    /// A message that the server sent unasked, in RESP3.
    pub fn is_push(self) -> bool {
        self.0.starts_with(b">")
    }

    pub fn is_nil(self) -> bool {
        matches!(Reader(self.0).next(), Ok(Element::Nil))
    }

    pub fn error(self) -> Option<&'a [u8]> {
        self.0.strip_prefix(b"-")?.strip_suffix(b"\r\n")
    }

    /// Whether it is a map that begins with this field.
    pub fn begins_with(self, field: &str) -> bool {
        let mut reader = Reader(self.0);
        matches!(reader.next(), Ok(Element::Aggregate(1..)))
            && matches!(reader.next(), Ok(Element::Text(text)) if text == field.as_bytes())
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Reply<'a> {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        struct Encoded;

        impl<'de> Visitor<'de> for Encoded {
            type Value = &'de [u8];

            fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.write_str("a part of a reply")
            }

            fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
                Ok(bytes)
            }
        }

        reader.deserialize_newtype_struct("Reply", Encoded).map(Self)
    }
}

impl de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::Protocol(message.to_string())
    }
}

struct Reader<'de>(&'de [u8]);

impl<'de> Reader<'de> {
    fn next(&mut self) -> Result<Element<'de>> {
        next_element(&mut self.0)?.ok_or_else(|| de::Error::custom("it ends too soon"))
    }

    fn text(&mut self) -> Result<&'de [u8]> {
        match self.next()? {
            Element::Line(text) | Element::Text(text) => Ok(text),
            other => Err(unexpected(other, "text or a number")),
        }
    }

    fn integer(&mut self) -> Result<i128> {
        let text = self.text()?;
        let unsigned = || atoi::atoi::<u64>(text).map(i128::from);
        let number = atoi::atoi::<i64>(text).map(i128::from).or_else(unsigned);
        number.ok_or_else(|| unexpected(Element::Text(text), "a number"))
    }

    /// Lets `visit` read an array or a map, and skips what it leaves, such as a later version's additions.
    fn aggregate<T>(&mut self, visit: impl FnOnce(&mut Items<'_, 'de>) -> Result<T>) -> Result<T> {
        let left = match self.next()? {
            Element::Aggregate(length) => length,
            other => return Err(unexpected(other, "an array or a map")),
        };
        let mut items = Items { reader: self, left };
        let value = visit(&mut items)?;
        skip(&mut items.reader.0, &mut items.left)?;
        Ok(value)
    }
}

fn unexpected(found: Element, wanted: &str) -> Error {
    let found = match found {
        Element::Line(text) | Element::Text(text) | Element::Error(text) => {
            format!("\"{}\"", text[..text.len().min(50)].escape_ascii())
        }
        Element::Nil => "nil".into(),
        Element::Aggregate(_) => "an array".into(),
    };
    Error::Protocol(format!("{found} in place of {wanted}"))
}

macro_rules! same_as {
    ($target:ident: $($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            self.$target(visitor)
        }
    )+};
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Error;

    /// A reply doesn't say what it means, so whatever has no method of its own is read as bytes.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_bytes(self.text()?)
    }

    forward_to_deserialize_any!(i8 u8 i16 f32 char bytes byte_buf identifier unit_struct);
    same_as!(deserialize_i64: deserialize_u16 deserialize_i32 deserialize_u32 deserialize_u64 deserialize_f64);
    same_as!(deserialize_str: deserialize_string);
    same_as!(deserialize_unit: deserialize_ignored_any);

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.integer()? {
            negative @ ..0 => visitor.visit_i64(negative as i64),
            natural => visitor.visit_u64(natural as u64),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.integer()? != 0)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_str(&String::from_utf8_lossy(self.text()?))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if Reply(self.0).is_nil() {
            self.next()?;
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        skip(&mut self.0, &mut 1)?;
        visitor.visit_unit()
    }

    /// Only [`Reply`] asks for this.
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        let all = self.0;
        skip(&mut self.0, &mut 1)?;
        visitor.visit_borrowed_bytes(&all[..all.len() - self.0.len()])
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.aggregate(|items| visitor.visit_seq(items))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.aggregate(|items| visitor.visit_map(items))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_enum(StrDeserializer::new(&String::from_utf8_lossy(self.text()?)))
    }
}

/// What is left of an array or a map.
struct Items<'a, 'de> {
    reader: &'a mut Reader<'de>,
    left: usize,
}

impl<'de> SeqAccess<'de> for &mut Items<'_, 'de> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.reader).map(Some)
    }
}

impl<'de> MapAccess<'de> for &mut Items<'_, 'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        self.next_element_seed(seed)?.ok_or_else(|| de::Error::custom("a field has no value"))
    }
}
