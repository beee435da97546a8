//! Reads the files that users write: JSON or YAML, as any editor saves them.

mod lenient;
mod tree;

use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::lenient::Lenient;
use self::tree::Tree;

const MAX_BYTES: u64 = 4 << 20;

/// The settings in the file at `path`. An empty file holds the defaults. It blocks.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let read = || {
        let file = read_text(path)?;
        let mut documents = parse(&file)?;
        ensure!(documents.len() <= 1, "it holds {} documents, not one", documents.len());
        let tree = documents.pop().unwrap_or(Tree::Map(Default::default()));
        Lenient { tree, file: &file }.read()
    };
    read().with_context(|| format!("settings file {}", path.display()))
}

/// Every document in the file at `path` that is not empty. It blocks.
pub(crate) fn read_documents(path: &Path) -> anyhow::Result<Vec<Value>> {
    Ok(parse(&read_text(path)?)?.into_iter().map(Value::from).collect())
}

/// Reads `document` as a `T`, taking numbers and booleans quoted or not. An error names the key.
pub(crate) fn from_value<T: DeserializeOwned>(document: Value) -> anyhow::Result<T> {
    Lenient { tree: document.into(), file: "" }.read()
}

#[expect(
    clippy::disallowed_methods,
    reason = "`Setup::settings` is synchronous public API, which a backend calls as it is opened"
)]
fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "it is not text: save it as UTF-8");
    Ok(text.into_owned())
}

fn parse(text: &str) -> anyhow::Result<Vec<Tree>> {
    // No excerpt in errors: the file may hold secrets. A mode such as 0644 is octal, as it is to kubectl.
    let options = serde_saphyr::options! { with_snippet: false, legacy_octal_numbers: true };
    serde_saphyr::from_multiple_with_options(text, options).context("it is neither JSON nor YAML")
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

    #[expect(clippy::disallowed_methods, reason = "a test")]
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
    fn the_original_text_is_found_through_anchors_merges_and_wide_characters() {
        let forms = [
            "# é€\r\ncpu: 0123 # note\r\nwords:\r\n- 0123\r\n",
            "cpu: &account 0123\nwords: [*account]",
            "<<: {cpu: 0123, words: [ 0123 ]}",
            "cpu: !!int 0123\nwords: [0123]",
            "---\n---\ncpu: 0123\nwords: [0123]",
            "\u{feff}cpu: 0123\nwords: [0123]",
            "\u{feff}\u{feff}cpu: 0123\nwords: [0123]",
        ];
        for form in forms {
            let read = sample(form.as_bytes()).unwrap();
            assert_eq!([read.cpu, read.words.join(" ")], ["0123", "0123"], "{form:?}");
        }
    }

    #[test]
    fn an_error_names_the_key_or_the_line() {
        let keys = [("podz: 1", "podz"), ("podz:", "podz"), ("pods: many", "pods"), ("ports: [70000]", "ports[0]")];
        let lines = [("pods:\u{a0}1\ncpu: 2", "line 2"), ("// a\n{\n\"pods\": 1}", "line 3")];
        for (text, key) in keys.into_iter().chain(lines) {
            let error = format!("{:#}", sample(text.as_bytes()).unwrap_err());
            assert!(error.contains(key), "{error}");
        }
    }
}
