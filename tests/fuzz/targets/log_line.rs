//! The log decoder never panics, emits no oversized record, and reads the same however its input is cut.

#![no_main]

use bytes::Bytes;
use jiff::Timestamp;
use outrigger_local::fuzzing::{Decoder, MAX_RECORD_BYTES};

/// Bytes that stand for what mutation would rarely find: a record's head, and runs that reach the size limit.
fn expand(byte: u8, log: &mut Vec<u8>) {
    match byte {
        0xfd => log.extend(b"2026-01-02T03:04:05.123456789Z"),
        0xfe => log.extend(b" stdout "),
        0xff if log.len() < 2 * MAX_RECORD_BYTES => log.resize(log.len() + MAX_RECORD_BYTES / 2 - 32, b'x'),
        byte => log.push(byte),
    }
}

fn decode(log: &[u8], cut: usize) -> Vec<(Timestamp, Bytes)> {
    let (mut decoder, mut records) = (Decoder::default(), Vec::new());
    for chunk in log.chunks(cut) {
        decoder.feed(&Bytes::copy_from_slice(chunk), |time, text| records.push((time, text)));
    }
    records
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&cut, bytes)) = data.split_first() else { return };
    let mut log = Vec::new();
    bytes.iter().for_each(|byte| expand(*byte, &mut log));
    let whole = decode(&log, usize::MAX);
    assert!(whole.iter().all(|(_, text)| text.len() <= MAX_RECORD_BYTES));
    assert_eq!(decode(&log, usize::from(cut) + 1 + log.len() / 256), whole);
});
