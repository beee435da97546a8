//! A deserializer that takes a quoted number or boolean where one is expected, and an unquoted one where text is.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error, Value};

use super::tree::{Tree, text_at};

pub(super) struct Lenient<'a> {
    pub(super) tree: Tree,
    /// The text that `tree` was parsed from.
    pub(super) file: &'a str,
}

impl Lenient<'_> {
    /// An error names the key.
    pub(super) fn read<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        Ok(serde_path_to_error::deserialize(self)?)
    }

    /// Takes `"5"` and `5.0` for `5`, and `"True"` for `true`.
    fn unquoted(self) -> Value {
        let value = match self.tree.into() {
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

    fn or_empty(self, empty: Tree) -> Self {
        if self.tree.is_null() { Self { tree: empty, ..self } } else { self }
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
        let file = self.file;
        match self.tree {
            Tree::List(items) => {
                SeqDeserializer::new(items.into_iter().map(|tree| Self { tree, file })).deserialize_any(visitor)
            }
            Tree::Map(fields) => MapDeserializer::new(fields.into_iter().map(|(key, tree)| (key, Self { tree, file })))
                .deserialize_any(visitor),
            Tree::Scalar(value, _) => value.deserialize_any(visitor),
        }
    }

    unquoting! {
        deserialize_bool deserialize_f32 deserialize_f64 deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.tree {
            Tree::Scalar(value @ (Value::Number(_) | Value::Bool(_)), span) => {
                let written = span.and_then(|span| text_at(self.file, span));
                visitor.visit_string(written.map_or_else(|| value.to_string(), String::from))
            }
            other => Value::from(other).deserialize_string(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_string(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.tree.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.or_empty(Tree::List(Vec::new())).deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.or_empty(Tree::Map(Default::default())).deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        _: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // serde would fill a struct from a list, field by field.
        if matches!(self.tree, Tree::List(_)) {
            return Err(serde::de::Error::invalid_type(serde::de::Unexpected::Seq, &"keys with values"));
        }
        if let Tree::Map(fields) = &mut self.tree {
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
        Value::from(self.tree).deserialize_enum(name, variants, visitor)
    }

    serde::forward_to_deserialize_any! { char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any }
}
