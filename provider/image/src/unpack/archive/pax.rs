//! The records of a PAX extended header.

use anyhow::{Context, Result};
use rustix::fs::Timespec;

/// Keys and values, in their order.
#[derive(Default)]
pub(super) struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// Each is `LENGTH KEY=VALUE\n`. Only the length tells where it ends, since a value may hold any byte.
    pub(super) fn parse(mut rest: &[u8]) -> Result<Self> {
        let mut records = Vec::new();
        while !rest.is_empty() {
            let (key, value);
            (key, value, rest) = split_record(rest).context("a PAX header is malformed")?;
            records.push((key.to_vec(), value.to_vec()));
        }
        Ok(Self(records))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|(key, value)| (&key[..], &value[..]))
    }

    /// The last value of `key`. An empty one leaves the plain header's in force.
    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(found, _)| found == key.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }

    pub(super) fn number(&self, key: &str) -> Result<Option<i64>> {
        self.get(key).map(|value| decimal(value).with_context(|| format!("a PAX {key} is malformed"))).transpose()
    }

    pub(super) fn time(&self, key: &str) -> Result<Option<Timespec>> {
        self.get(key).map(|value| time(value).with_context(|| format!("a PAX {key} is malformed"))).transpose()
    }

    pub(super) fn extended_attributes(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let named = |(key, value): (&[u8], &[u8])| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.to_vec()));
        self.all().filter_map(named).collect()
    }
}

fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = bytes.iter().position(|byte| *byte == b' ')?;
    let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space])?.try_into().ok()?)?;
    let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = record.iter().position(|byte| *byte == b'=')?;
    Some((&record[..equals], &record[equals + 1..], rest))
}

pub(super) fn decimal(digits: &[u8]) -> Option<i64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Seconds, with an optional sign and fraction.
fn time(value: &[u8]) -> Option<Timespec> {
    let mut parts = value.splitn(2, |byte| *byte == b'.');
    let (seconds, fraction) = (decimal(parts.next()?)?, parts.next().unwrap_or_default());
    let mut digits = fraction.iter().chain(&[b'0'; 9]).take(9).map(|byte| char::from(*byte).to_digit(10));
    let nanos = digits.try_fold(0, |nanos, digit| Some(nanos * 10 + i64::from(digit?)))?;
    Some(match value {
        [b'-', ..] if nanos > 0 => Timespec { tv_sec: seconds.checked_sub(1)?, tv_nsec: 1_000_000_000 - nanos },
        _ => Timespec { tv_sec: seconds, tv_nsec: nanos },
    })
}
