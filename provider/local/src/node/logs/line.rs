//! Decodes `TIME STREAM TAG TEXT` records from chunks that are cut anywhere.

use bytes::Bytes;
use jiff::Timestamp;

/// A longer record is skipped. The writer's are a quarter of this.
pub const MAX_RECORD_BYTES: usize = 64 * 1024;

/// Holds the unfinished record between chunks, and never more than [`MAX_RECORD_BYTES`].
#[derive(Default)]
pub struct Decoder {
    unfinished: Vec<u8>,
    oversized: bool,
    /// Lines that were written together share a time, so most need no parsing.
    last_time: Option<(Vec<u8>, Timestamp)>,
}

impl Decoder {
    /// Calls `emit` with each record's time and text, which ends in a newline unless the record is partial.
    ///
    /// A malformed record is skipped, as the kubelet does.
    pub fn feed(&mut self, chunk: &Bytes, mut emit: impl FnMut(Timestamp, Bytes)) {
        let mut start = 0;
        for newline in memchr::memchr_iter(b'\n', chunk) {
            let mut record = chunk.slice(start..=newline);
            start = newline + 1;
            if !self.unfinished.is_empty() {
                self.hold(&record);
                record = std::mem::take(&mut self.unfinished).into();
            }
            if std::mem::take(&mut self.oversized) || record.len() > MAX_RECORD_BYTES {
                continue;
            }
            if let Some((time, text)) = self.decode(record) {
                emit(time, text);
            }
        }
        self.hold(&chunk[start..]);
    }

    fn hold(&mut self, piece: &[u8]) {
        self.oversized |= self.unfinished.len() + piece.len() > MAX_RECORD_BYTES;
        if self.oversized {
            self.unfinished = Vec::new();
        } else {
            self.unfinished.extend_from_slice(piece);
        }
    }

    fn decode(&mut self, mut record: Bytes) -> Option<(Timestamp, Bytes)> {
        let (stamp, rest) = record.split_at(memchr::memchr(b' ', &record)?);
        let rest = rest.strip_prefix(b" stdout ").or_else(|| rest.strip_prefix(b" stderr "))?;
        let (tags, text) = rest.split_at(memchr::memchr(b' ', rest)? + 1);
        let partial = matches!(tags, [b'P', b' ' | b':', ..]);
        let time = self.time(stamp)?;
        let mut text = record.split_off(record.len() - text.len());
        text.truncate(text.len() - usize::from(partial));
        Some((time, text))
    }

    fn time(&mut self, stamp: &[u8]) -> Option<Timestamp> {
        if let Some((known, time)) = &self.last_time
            && known == stamp
        {
            return Some(*time);
        }
        let time = jiff::fmt::temporal::DateTimeParser::new().parse_timestamp(stamp).ok()?;
        self.last_time = Some((stamp.to_vec(), time));
        Some(time)
    }
}
