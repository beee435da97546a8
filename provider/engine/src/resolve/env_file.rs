//! `fileKeyRef`: variables from a file that an earlier container has written to an `emptyDir`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use outrigger_contract::k8s::FileKeySelector;
use outrigger_contract::{Error, Result, Sandbox};

use crate::guard::{REQUEST_TIMEOUT, within};

/// Of all the files that one container reads.
const MAX_BYTES: u64 = 1 << 20;
const BLANKS: [char; 2] = [' ', '\t'];

/// The files that have been read for one container, by volume and path.
pub(super) struct EnvFiles<'a> {
    sandbox: Option<&'a dyn Sandbox>,
    read: HashMap<(&'a str, &'a str), Option<EnvFile>>,
    bytes_left: u64,
}

/// As on a kubelet, the first value of a key counts, and a bad line spoils only the keys after it.
#[derive(Default)]
struct EnvFile {
    values: HashMap<String, String>,
    /// It quotes nothing of the file, which may be secret.
    error: Option<String>,
}

impl<'a> EnvFiles<'a> {
    pub(super) fn new(sandbox: Option<&'a dyn Sandbox>) -> Self {
        Self { sandbox, read: HashMap::new(), bytes_left: MAX_BYTES }
    }

    pub(super) async fn value(&mut self, selector: &'a FileKeySelector) -> Result<Option<String>> {
        let (FileKeySelector { volume_name: volume, path, key, optional }, Some(sandbox)) = (selector, self.sandbox)
        else {
            return Ok(None);
        };
        let invalid = |why: &dyn std::fmt::Display| {
            Error::retry(format!("couldn't parse env file {path:?} of volume {volume:?}: {why}"))
        };
        let file = match self.read.entry((volume, path)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let read = || sandbox.read_file(volume, Path::new(path), self.bytes_left + 1);
                let bytes = within("read_file", REQUEST_TIMEOUT, read).await.map_err(|error| invalid(&error))?;
                let left = self.bytes_left.checked_sub(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64));
                self.bytes_left = left.ok_or_else(|| invalid(&"a container's env files may hold 1 MiB together"))?;
                let text = bytes.map(String::from_utf8).transpose().map_err(|_| invalid(&"it is not UTF-8"))?;
                new.insert(text.as_deref().map(parse))
            }
        };
        match file.as_ref().map(|file| (file.values.get(key), &file.error)) {
            Some((Some(value), _)) => Ok(Some(value.clone())),
            Some((None, Some(error))) => Err(invalid(error)),
            _ if *optional == Some(true) => Ok(None),
            Some(_) => Err(Error::retry(format!("environment variable key {key:?} not found in file {path:?}"))),
            None => Err(invalid(&"there is no such file")),
        }
    }
}

/// Lines of `KEY='VALUE'`, in which the value may span lines. Kubernetes 1.34 has `KEY=VALUE`, which is taken too.
fn parse(text: &str) -> EnvFile {
    let (mut file, mut lines) = (EnvFile::default(), (1..).zip(text.lines()));
    while let Some((number, line)) = lines.next() {
        let line = line.trim_start_matches(BLANKS);
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        match assignment(line, lines.by_ref().map(|(_, line)| line)) {
            Ok((key, value)) => drop(file.values.entry(key.into()).or_insert(value)),
            Err(why) => return EnvFile { error: Some(format!("line {number} {why}")), ..file },
        }
    }
    file
}

fn assignment<'a>(line: &'a str, mut later: impl Iterator<Item = &'a str>) -> Result<(&'a str, String), &'static str> {
    let (key, value) = line.split_once('=').ok_or("has no '='")?;
    if key.is_empty() || key.ends_with(BLANKS) {
        return Err("needs a name directly before its '='");
    }
    let is_only_a_comment = |text: &str| text.trim_start_matches(BLANKS).chars().next().is_none_or(|it| it == '#');
    let Some(mut rest) = value.strip_prefix('\'') else {
        return Ok((key, if value.starts_with(BLANKS) && is_only_a_comment(value) { "" } else { value }.into()));
    };
    let mut value = String::new();
    loop {
        match rest.split_once('\'') {
            Some((last, after)) if is_only_a_comment(after) => return Ok((key, value + last)),
            Some(_) => return Err("has text after its closing quote"),
            None => value.extend([rest, "\n"]),
        }
        rest = later.next().ok_or("has a quote that is never closed")?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_values_are_literal_and_the_first_counts() {
        let file = parse("# c\r\n\n  A='$x \\n # y' # c\r\nB='1\nA=2\n'\nA='3'\nC=plain = text\nD= # none\nE=''");
        let values = ["A", "B", "C", "D", "E"].map(|key| file.values[key].as_str());
        assert_eq!((values, file.error), (["$x \\n # y", "1\nA=2\n", "plain = text", "", ""], None));
    }

    #[test]
    fn a_bad_line_is_named_and_never_quoted() {
        for bad in ["secret", "=secret", "A =secret", "A='secret' x", "A='secret\nB=1"] {
            let EnvFile { values, error } = parse(&format!("FIRST=1\n{bad}"));
            assert_eq!(Vec::from_iter(values.into_keys()), ["FIRST"]);
            assert!(error.as_ref().is_some_and(|it| it.starts_with("line 2 ") && !it.contains("secret")), "{error:?}");
        }
    }
}
