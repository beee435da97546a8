//! A parsed YAML document that remembers where each number and boolean stands in the file.
//!
//! A setting that is text needs the original characters: the account `0123` is not `83`, nor the QOS `no` `false`.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{Span, Spanned};

pub(super) enum Tree {
    /// A null, boolean, number or string, and its position if it came from a file.
    Scalar(Value, Option<Span>),
    List(Vec<Tree>),
    Map(BTreeMap<String, Tree>),
}

impl Tree {
    pub(super) fn is_null(&self) -> bool {
        matches!(self, Self::Scalar(Value::Null, _))
    }

    fn with_position(parsed: Spanned<Self>) -> Self {
        match parsed.value {
            Self::Scalar(value, _) => Self::Scalar(value, Some(parsed.defined.span())),
            collection => collection,
        }
    }
}

/// The characters of `file` at `span`.
pub(super) fn text_at(file: &str, span: Span) -> Option<&str> {
    let (start, length) = (usize::try_from(span.byte_offset()?).ok()?, usize::try_from(span.byte_len()?).ok()?);
    file.get(start..)?.get(..length)
}

impl From<Value> for Tree {
    fn from(value: Value) -> Self {
        match value {
            Value::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Value::Object(fields) => Self::Map(fields.into_iter().map(|(key, value)| (key, value.into())).collect()),
            scalar => Self::Scalar(scalar, None),
        }
    }
}

impl From<Tree> for Value {
    fn from(tree: Tree) -> Self {
        match tree {
            Tree::Scalar(value, _) => value,
            Tree::List(items) => items.into_iter().collect(),
            Tree::Map(fields) => fields.into_iter().collect(),
        }
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_any(TreeVisitor)
    }
}

struct TreeVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Tree, E> {
            Ok(Tree::Scalar(value.into(), None))
        }
    )*};
}

impl<'de> Visitor<'de> for TreeVisitor {
    type Value = Tree;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("any value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Tree, E> {
        Ok(Tree::Scalar(Value::Null, None))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Tree, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = source.next_element()? {
            items.push(Tree::with_position(item));
        }
        Ok(Tree::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Tree, A::Error> {
        let mut fields = BTreeMap::new();
        while let Some((key, value)) = source.next_entry()? {
            fields.insert(key, Tree::with_position(value));
        }
        Ok(Tree::Map(fields))
    }
}
