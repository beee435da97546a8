//! How a document's numbers and booleans were written. As text, the account `0123` is not `83`, nor the QOS `no` `false`.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Reads a document a second time, into a tree of the same shape that has the text of each number and boolean.
pub(super) struct Spelling<'a>(pub(super) &'a Value);

impl<'de> DeserializeSeed<'de> for Spelling<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Value, D::Error> {
        match self.0 {
            Value::Object(_) => source.deserialize_map(self),
            Value::Array(_) => source.deserialize_seq(self),
            Value::Number(_) | Value::Bool(_) => String::deserialize(source).map(Value::String),
            Value::String(_) | Value::Null => IgnoredAny::deserialize(source).map(|_| Value::Null),
        }
    }
}

impl<'de> Visitor<'de> for Spelling<'_> {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the document that was read before")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let spelling = source.next_value_seed(Self(&self.0[&key]))?;
            fields.insert(key, spelling);
        }
        Ok(fields.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(spelling) = source.next_element_seed(Self(&self.0[items.len()]))? {
            items.push(spelling);
        }
        Ok(items.into())
    }
}
