//! A deserializer for which a scalar is whatever its reader expects, quoted or not.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error, Value};

/// A value, and its [spelling](super::spelling) if that is known.
pub(super) struct Lenient<'a>(pub(super) Value, pub(super) &'a Value);

impl Lenient<'_> {
    pub(super) fn read<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        serde_path_to_error::deserialize(self).map_err(|error| anyhow::anyhow!("{error}"))
    }

    fn unquoted(self) -> Value {
        let value = match self.0 {
            Value::String(text) => match serde_json::from_str(&text.to_ascii_lowercase()) {
                Ok(scalar @ (Value::Number(_) | Value::Bool(_))) => scalar,
                _ => Value::String(text),
            },
            other => other,
        };
        match value.as_f64() {
            Some(number) if value.is_f64() && number as i64 as f64 == number => (number as i64).into(),
            _ => value,
        }
    }

    fn or_empty(self, empty: Value) -> Self {
        if self.0.is_null() { Self(empty, self.1) } else { self }
    }
}

impl IntoDeserializer<'_, Error> for Lenient<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! unquoting {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.unquoted().$method(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Lenient<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => {
                let items = items.into_iter().enumerate().map(|(at, item)| Self(item, &self.1[at]));
                SeqDeserializer::new(items).deserialize_any(visitor)
            }
            Value::Object(fields) => {
                let fields = fields.into_iter().map(|(key, value)| (key.clone(), Self(value, &self.1[key])));
                MapDeserializer::new(fields).deserialize_any(visitor)
            }
            scalar => scalar.deserialize_any(visitor),
        }
    }

    unquoting! {
        deserialize_bool deserialize_f32 deserialize_f64 deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            scalar @ (Value::Number(_) | Value::Bool(_)) => {
                visitor.visit_string(self.1.as_str().map_or_else(|| scalar.to_string(), String::from))
            }
            other => other.deserialize_string(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_string(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.or_empty(Value::Array(Vec::new())).deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.or_empty(Value::Object(Default::default())).deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        _: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // serde would fill a struct from a list, field by field.
        if self.0.is_array() {
            return Err(serde::de::Error::invalid_type(serde::de::Unexpected::Seq, &"keys with values"));
        }
        if let Value::Object(fields) = &mut self.0 {
            // A key with no value keeps its default. An unknown one stays, to be refused.
            fields.retain(|key, value| !value.is_null() || !keys.contains(&key.as_str()));
        }
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    serde::forward_to_deserialize_any! { char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any }
}
