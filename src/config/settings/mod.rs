//! Reads the files that users write: JSON or YAML, as any editor saves them.

mod lenient;
mod spelling;

use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, anyhow, ensure};
use serde::de::{DeserializeOwned, DeserializeSeed};
use serde_json::Value;

use self::lenient::Lenient;
use self::spelling::Spelling;

const MOST_BYTES: u64 = 4 << 20;

/// The settings in the file at `path`. An empty file holds the defaults.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    text(path).and_then(|text| settings(&text)).with_context(|| format!("settings file {}", path.display()))
}

/// Every document in the file at `path` that is not empty.
pub(crate) fn documents(path: &Path) -> anyhow::Result<Vec<Value>> {
    parse(&text(path)?)
}

/// Reads `document` as a `T`, taking numbers and booleans quoted or not. An error names the key.
pub(crate) fn interpret<T: DeserializeOwned>(document: Value) -> anyhow::Result<T> {
    Lenient(document, &Value::Null).read()
}

fn text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "it is larger than {} MiB", MOST_BYTES >> 20);
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "it is not text: save it as UTF-8");
    Ok(text.into_owned())
}

fn settings<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    let mut documents = parse(text)?;
    ensure!(documents.len() <= 1, "it holds {} documents, not one", documents.len());
    let document = documents.pop().unwrap_or(Value::Object(Default::default()));
    let mut spelling = Value::Null;
    // This reader objects to empty documents after the first, by which time that one has been read.
    let _ = serde_saphyr::with_deserializer_from_str_with_options(text, options(), |source| {
        Spelling(&document).deserialize(source).map(|read| spelling = read)
    });
    Lenient(document, &spelling).read()
}

/// No excerpt in errors: the file may hold secrets. A mode such as 0644 is octal, as it is to kubectl.
fn options() -> serde_saphyr::Options {
    serde_saphyr::options! { with_snippet: false, legacy_octal_numbers: true }
}

fn parse(text: &str) -> anyhow::Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options())
        .map_err(|error| anyhow!("it is neither JSON nor YAML: {error}{}", likely_cause(text).unwrap_or_default()))?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// The parser blames a later line for these two.
fn likely_cause(text: &str) -> Option<String> {
    text.lines().zip(1..).find_map(|(line, number)| match line {
        _ if line.contains('\u{a0}') => Some(format!("; line {number} has a non-breaking space")),
        _ if line.trim_start().starts_with("//") => Some(format!("; line {number}: begin a comment with #")),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Sample {
        pods: Option<u32>,
        cpu: String,
        allow: bool,
        ports: Vec<u16>,
        words: Vec<String>,
    }

    fn sample(bytes: &[u8]) -> anyhow::Result<Sample> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        read(file.path())
    }

    #[test]
    fn every_ordinary_form_reads_the_same() {
        let expected = Sample { pods: Some(5), cpu: "2".into(), allow: true, ports: vec![80], words: Vec::new() };
        let yaml = "pods: '5'\r\ncpu: 2\r\nallow: \"true\"\r\nports: ['80']\r\n";
        let wide: Vec<u8> = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let json = "\u{feff}{\n\t\"pods\": 5.0,\n\t\"cpu\": \"2\", \"allow\": true, \"ports\": [80]}";
        for form in [yaml.as_bytes(), &wide, json.as_bytes()] {
            assert_eq!(sample(form).unwrap(), expected);
        }
    }

    #[test]
    fn a_key_with_no_value_keeps_its_default() {
        assert_eq!(sample(b"pods:\nports:\nallow:\ncpu: null\n").unwrap(), Sample::default());
    }

    #[test]
    fn text_that_looks_like_a_number_or_a_boolean_stays_as_it_was_written() {
        for end in ["", "---\n"] {
            let read = sample(format!("---\nallow: yes\ncpu: 1.10\nwords: [0123, no, a, 1e3, 0x1F]\n{end}").as_bytes())
                .unwrap();
            assert_eq!((read.allow, &*read.cpu, &*read.words.join(" ")), (true, "1.10", "0123 no a 1e3 0x1F"));
        }
    }

    #[test]
    fn an_error_names_the_key_or_the_line() {
        let keys = [("podz: 1", "podz"), ("podz:", "podz"), ("pods: many", "pods"), ("ports: [70000]", "ports[0]")];
        let lines = [
            ("pods:\u{a0}1\ncpu: 2", "line 1 has a non-breaking"),
            ("// a\n{\n\"pods\": 1}", "line 1: begin a comment"),
        ];
        for (text, key) in keys.into_iter().chain(lines) {
            let error = format!("{:#}", sample(text.as_bytes()).unwrap_err());
            assert!(error.contains(key), "{error}");
        }
    }
}
