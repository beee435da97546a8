//! Reads JSON as Go's `encoding/json` does, since that decides which images and logins work elsewhere.
//!
//! A key matches a field in any case. Of repeated keys the last wins, but objects are merged. `null` is the same as
//! nothing, and bytes that are not UTF-8 are replaced.

use std::fmt;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Error, Result};

/// Reads one document.
pub fn from_slice<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = String::from_utf8_lossy(bytes);
    T::deserialize(Values::of(serde_json::from_str(&text)?))
}

/// All that the document gives for one field, but `null`.
struct Values<'de>(Vec<&'de RawValue>);

impl<'de> Values<'de> {
    fn of(value: &'de RawValue) -> Self {
        Self(if value.get() == "null" { Vec::new() } else { vec![value] })
    }

    fn last(&self) -> &'de RawValue {
        self.0.last().copied().unwrap_or(RawValue::NULL)
    }

    fn entries(&self) -> Result<Vec<(String, Self)>> {
        let objects = self.0.iter().map(|object| object.deserialize_map(Entries)).collect::<Result<Vec<_>>>()?;
        Ok(objects.into_iter().flatten().collect())
    }
}

impl<'de> Deserializer<'de> for Values<'de> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let mut found: Vec<_> = fields.iter().map(|field| (*field, Self(Vec::new()))).collect();
        for (key, value) in self.entries()? {
            // By way of upper case, so that the long s and the Kelvin sign match too.
            let key = key.to_uppercase().to_lowercase();
            if let Some((_, values)) = found.iter_mut().find(|(field, _)| field.eq_ignore_ascii_case(&key)) {
                values.0.extend(value.0);
            }
        }
        visitor.visit_map(MapDeserializer::new(found.into_iter().filter(|(_, values)| !values.0.is_empty())))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(MapDeserializer::new(self.entries()?.into_iter()))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let items: Option<Vec<&RawValue>> = serde_json::from_str(self.last().get())?;
        visitor.visit_seq(SeqDeserializer::new(items.into_iter().flatten().map(Self::of)))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.0.is_empty() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.0.is_empty() { visitor.visit_str("") } else { self.last().deserialize_string(visitor) }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.last().deserialize_enum(name, variants, visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.last().deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Error> for Values<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Collects an object's entries in their order, repeated ones too.
struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Vec<(String, Values<'de>)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = map.next_entry()? {
            entries.push((key, Values::of(value)));
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::digest::Digest;
    use crate::manifest::Config;

    fn process(fields: &[u8]) -> Value {
        let layers = format!(r#"{{"RootFS": {{"DIFF_IDS": ["{}"]}}, "#, Digest::of(""));
        let config = Config::parse(&[layers.as_bytes(), fields, b"}"].concat(), 1).unwrap();
        let image = config.process.unwrap_or_default().into_image("", 0);
        json!([image.user, image.cmd, image.env])
    }

    #[test]
    fn a_configuration_means_what_it_means_to_go() {
        for (fields, expected) in [
            (&br#""config": {"user": "5", "CMD": ["a"], "eNv": ["k=v"]}"#[..], json!(["5", ["a"], [["k", "v"]]])),
            (br#""config": {"user": "5", "User": "6", "user": "7", "USER": null}"#, json!(["7", [], []])),
            (br#""config": {"U\u017fer": "5"}"#, json!(["5", [], []])),
            (br#""Config": {"User": "5", "Cmd": ["a"]}, "config": {"Cmd": ["b"]}"#, json!(["5", ["b"], []])),
            (br#""config": {"Cmd": ["a", null], "Env": null, "Volumes": {"/v": null}}"#, json!(["", ["a", ""], []])),
            (b"\"config\": {\"Env\": [\"k=\xff\"]}, \"author\": \"\\ud800\"", json!(["", [], [["k", "\u{fffd}"]]])),
            (br#""config": null"#, json!(["", [], []])),
        ] {
            assert_eq!(process(fields), expected, "{}", fields.escape_ascii());
        }
    }

    #[test]
    fn a_user_of_the_wrong_type_is_an_error_and_never_root() {
        let text = json!({"rootfs": {"diff_ids": [Digest::of("")]}, "config": {"user": 1000}}).to_string();
        assert!(format!("{:#}", Config::parse(text.as_bytes(), 1).err().unwrap()).contains("expected a string"));
    }
}
