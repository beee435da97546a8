//! Reads the files that users write: JSON or YAML, as any editor saves them.

mod lenient;

use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

const MOST_BYTES: u64 = 4 << 20;

/// The settings in the file at `path`. An empty file holds the defaults.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let read = || {
        let mut documents = documents(path)?;
        ensure!(documents.len() <= 1, "it holds {} documents, not one", documents.len());
        interpret(documents.pop().unwrap_or(Value::Object(Default::default())))
    };
    read().with_context(|| format!("settings file {}", path.display()))
}

/// Every document in the file at `path` that is not empty.
pub(crate) fn documents(path: &Path) -> anyhow::Result<Vec<Value>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "it is larger than {} MiB", MOST_BYTES >> 20);
    parse(&bytes)
}

fn parse(bytes: &[u8]) -> anyhow::Result<Vec<Value>> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed, "it is not text: save it as UTF-8");
    // No excerpt in errors: the file may hold secrets. A mode such as 0644 is octal, as it is to kubectl.
    let options = serde_saphyr::options! { with_snippet: false, legacy_octal_numbers: true };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&text, options)
        .map_err(|error| anyhow!("it is neither JSON nor YAML: {error}"))?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// Reads `document` as a `T`, taking numbers and booleans quoted or not. An error names the key.
pub(crate) fn interpret<T: DeserializeOwned>(document: Value) -> anyhow::Result<T> {
    serde_path_to_error::deserialize(lenient::Lenient(document)).map_err(|error| anyhow!("{error}"))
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
    }

    fn sample(bytes: &[u8]) -> anyhow::Result<Sample> {
        interpret(parse(bytes)?.remove(0))
    }

    #[test]
    fn every_ordinary_form_reads_the_same() {
        let expected = Sample { pods: Some(5), cpu: "2".into(), allow: true, ports: vec![80] };
        let yaml = "pods: '5'\r\ncpu: 2\r\nallow: \"true\"\r\nports: ['80']\r\n";
        let wide: Vec<u8> = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let json = "\u{feff}{\n\t\"pods\": 5.0,\n\t\"cpu\": \"2\", \"allow\": true, \"ports\": [80]}";
        for form in [yaml.as_bytes(), &wide, json.as_bytes()] {
            assert_eq!(sample(form).unwrap(), expected);
        }
    }

    #[test]
    fn a_key_with_no_value_keeps_its_default() {
        assert_eq!(sample(b"pods:\nports:\n").unwrap(), Sample::default());
    }

    #[test]
    fn an_error_names_the_key() {
        for (text, key) in [("podz: 1", "podz"), ("pods: many", "pods"), ("ports: [70000]", "ports[0]")] {
            let error = sample(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(key), "{error}");
        }
    }
}
