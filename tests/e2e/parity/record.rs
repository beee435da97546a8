//! The kubelet's observations, kept one to a line so that a new recording reads well as a diff.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::Value;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/parity/recorded.json");

static WRITING: Mutex<()> = Mutex::new(());

fn load() -> Result<BTreeMap<String, Value>> {
    serde_json::from_slice(&fs::read(FILE).context(FILE)?).context(FILE)
}

pub(super) fn read(name: &str) -> Result<Value> {
    load()?.remove(name).context("this case has no record: run `make parity RECORD=1` against a kubelet")
}

/// Stores one observation, and drops those of cases that no longer exist.
pub(super) fn write(name: &str, seen: Value) -> Result<()> {
    let _alone = WRITING.lock();
    let mut records = load()?;
    records.insert(name.to_owned(), seen);
    let known: BTreeSet<_> = super::all().iter().map(super::Comparison::name).collect();
    records.retain(|name, _| known.contains(name));
    let lines: Vec<_> = records.iter().map(|(name, seen)| format!("\"{name}\": {seen}")).collect();
    fs::write(FILE, format!("{{\n{}\n}}\n", lines.join(",\n"))).context(FILE)
}

/// A line for each place below `path` where the two differ.
pub(super) fn differences(path: &str, recorded: &Value, seen: &Value) -> Vec<String> {
    match (recorded, seen) {
        (Value::Object(left), Value::Object(right)) => {
            let keys: BTreeSet<_> = left.keys().chain(right.keys()).collect();
            keys.into_iter().flat_map(|key| differences(&format!("{path}.{key}"), &recorded[key], &seen[key])).collect()
        }
        (Value::Array(left), Value::Array(right)) if left.len() == right.len() => {
            (0..left.len()).flat_map(|i| differences(&format!("{path}[{i}]"), &left[i], &right[i])).collect()
        }
        _ if recorded == seen => Vec::new(),
        _ => vec![format!("  {path} kubelet: {recorded}\n  {path}    here: {seen}")],
    }
}
