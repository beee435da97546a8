//! Label selectors, as kubectl's `--selector` takes them.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Deserialize;

const MAX_NAME: usize = 63;
const MAX_PREFIX: usize = 253;

/// Requirements that must all hold. An empty selector matches everything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug)]
struct Requirement {
    key: String,
    /// `None` stands for any value.
    values: Option<Vec<String>>,
    is_negated: bool,
}

pub(crate) fn is_label_value(text: &str) -> bool {
    let is_edge = |letter: char| letter.is_ascii_alphanumeric();
    let is_plain = text.chars().all(|letter| is_edge(letter) || "-_.".contains(letter));
    text.is_empty() || (text.len() <= MAX_NAME && is_plain && text.starts_with(is_edge) && text.ends_with(is_edge))
}

pub(crate) fn is_dns_name(text: &str) -> bool {
    let is_plain = text.bytes().all(|byte| !byte.is_ascii_uppercase() && byte != b'_');
    is_plain && text.len() <= MAX_PREFIX && text.split('.').all(|part| !part.is_empty() && is_label_value(part))
}

pub(crate) fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_dns_name) && !name.is_empty() && is_label_value(name)
}

impl Requirement {
    fn parse(text: &str) -> Option<Self> {
        let (key, values, is_negated) = if let Some((head, values)) = text.split_once('(') {
            let (key, operator) = head.trim_end().rsplit_once(' ').filter(|(_, it)| matches!(*it, "in" | "notin"))?;
            (key, Some(values.strip_suffix(')')?), operator == "notin")
        } else if let Some((key, value)) = text.split_once("!=") {
            (key, Some(value), true)
        } else if let Some((key, value)) = text.split_once("==").or(text.split_once('=')) {
            (key, Some(value), false)
        } else {
            text.strip_prefix('!').map_or((text, None, false), |key| (key, None, true))
        };
        let values: Option<Vec<String>> = values.map(|all| all.split(',').map(|one| one.trim().into()).collect());
        let is_valid = is_label_key(key.trim()) && values.iter().flatten().all(|value| is_label_value(value));
        is_valid.then(|| Self { key: key.trim().into(), values, is_negated })
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_list = false;
        let terms = text.split_terminator(|letter| {
            is_in_list = letter == '(' || (is_in_list && letter != ')');
            letter == ',' && !is_in_list
        });
        let parse = |term: &str| {
            Requirement::parse(term.trim())
                .ok_or_else(|| format!("`{term:.64}` is no selector: write KEY, !KEY, KEY=A, KEY!=A or KEY in (A,B)"))
        };
        terms.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Selector {
    /// Whether an object with these labels, or annotations, is selected.
    pub fn matches(&self, labels: Option<&BTreeMap<String, String>>) -> bool {
        self.0.iter().all(|Requirement { key, values, is_negated }| {
            let value = labels.and_then(|labels| labels.get(key));
            value.is_some_and(|value| values.as_ref().is_none_or(|values| values.contains(value))) != *is_negated
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_selects_as_kubectl_does() {
        let labels = BTreeMap::from([("a.example/b".into(), "x".into()), ("empty".into(), String::new())]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(Some(&labels));
        for text in
            ["", "a.example/b", "!c", "a.example/b == x", "c!=x", "empty=", "a.example/b in (y, x), c notin (x)"]
        {
            assert!(matches(text), "{text}");
        }
        for text in ["c", "!empty", "c=", "a.example/b!=x", "a.example/b notin (x,y)", "empty,c in (x)"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_mistake_is_refused() {
        for text in ["a: b", "=b", "a=b=c", "a in b", "a in (b", "a is (b)", "a,,b", "A.b/c", "a/b/c", "!a=b", "é"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
