//! Turns a container's output into records, and rotates the files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::protocol::log_files::{Rotation, generations, rotated_path};

/// A longer line is cut into partial records, as containerd does.
pub(crate) const MAX_TEXT_BYTES: usize = 16 * 1024;
/// Records are written once this many bytes have gathered, which bounds the shim's memory under a flood of short lines.
const FLUSH_BYTES: usize = 32 * 1024;

/// Which output of the container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

/// One attempt's log. Once open it never fails: what the disk does not take is lost, and the container runs on.
pub(crate) struct LogWriter {
    files: Files,
    /// By stream, the start of a line whose end has not come yet.
    unfinished: [Vec<u8>; 2],
}

impl LogWriter {
    /// Creates the file, or appends to it.
    pub(crate) fn open(path: &Path, rotation: Rotation) -> io::Result<Self> {
        let current = Current::open(path)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot open log {}: {error}", path.display())))?;
        let files = Files { path: path.to_owned(), rotation, current: Some(current) };
        Ok(Self { files, unfinished: Default::default() })
    }

    /// Logs the whole lines in `output` at once, and holds the rest back until its line ends or fills a record.
    pub(crate) fn write(&mut self, stream: Stream, mut output: &[u8]) {
        let unfinished = &mut self.unfinished[stream as usize];
        let mut batch = Batch::new(stream);
        while !output.is_empty() {
            let room = MAX_TEXT_BYTES - unfinished.len();
            // One byte past the room, so that a line of exactly a record's length is one record.
            if let Some(end) = memchr::memchr(b'\n', &output[..output.len().min(room + 1)]) {
                batch.push_line(unfinished, &output[..end]);
                output = &output[end + 1..];
            } else if output.len() > room {
                batch.push(b"P ", unfinished, &output[..room]);
                output = &output[room..];
            } else {
                unfinished.extend_from_slice(output);
                break;
            }
            *unfinished = Vec::new();
            if batch.records.len() >= FLUSH_BYTES {
                self.files.append(&batch.records);
                batch.records.clear();
            }
        }
        self.files.append(&batch.records);
    }

    /// Logs what was held back. Call it when the output has ended.
    pub(crate) fn finish(&mut self) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            let unfinished = std::mem::take(&mut self.unfinished[stream as usize]);
            if !unfinished.is_empty() {
                let mut batch = Batch::new(stream);
                batch.push(b"P ", &unfinished, &[]);
                self.files.append(&batch.records);
            }
        }
    }
}

/// Records of one stream and one time.
struct Batch {
    prefix: String,
    records: Vec<u8>,
}

impl Batch {
    fn new(stream: Stream) -> Self {
        let name = match stream {
            Stream::Stdout => "stdout",
            Stream::Stderr => "stderr",
        };
        Self { prefix: format!("{:.9} {name} ", Timestamp::now()), records: Vec::new() }
    }

    fn push(&mut self, tag: &[u8; 2], head: &[u8], tail: &[u8]) {
        for part in [self.prefix.as_bytes(), tag, head, tail, b"\n"] {
            self.records.extend_from_slice(part);
        }
    }

    /// Like containerd, takes `\r\n` as the end of a line, which is what a terminal writes.
    fn push_line(&mut self, head: &[u8], tail: &[u8]) {
        let (head, tail) = if tail.is_empty() { (tail, head) } else { (head, tail) };
        self.push(b"F ", head, tail.strip_suffix(b"\r").unwrap_or(tail));
    }
}

struct Files {
    path: PathBuf,
    rotation: Rotation,
    /// `None` while a new file cannot be made.
    current: Option<Current>,
}

impl Files {
    fn append(&mut self, records: &[u8]) {
        if records.is_empty() {
            return;
        }
        if self.current.as_ref().is_some_and(|current| current.size >= self.rotation.max_bytes) {
            // Dropping the records keeps the log within its limit until rotating works again.
            if self.rotate().is_err() {
                return;
            }
            self.current = None;
        }
        // A file is opened again after a failure, to learn where the write stopped.
        let current = self.current.take().map_or_else(|| Current::open(&self.path), Ok);
        self.current = current.and_then(|current| current.append(records)).ok();
    }

    fn rotate(&self) -> io::Result<()> {
        let mut kept = generations(&self.path)?;
        let next = kept.last().map_or(1, |last| last.saturating_add(1));
        match fs::rename(&self.path, rotated_path(&self.path, next)) {
            // Someone deleted the file to free space.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            renamed => renamed?,
        }
        kept.push(next);
        let surplus = (kept.len() + 1).saturating_sub(self.rotation.max_files as usize);
        // What cannot be deleted now is tried again at the next rotation.
        let _ = kept.iter().take(surplus).try_for_each(|old| fs::remove_file(rotated_path(&self.path, *old)));
        Ok(())
    }
}

struct Current {
    file: File,
    size: u64,
    /// The file ends within a record, which the next must not be joined to.
    torn: bool,
}

impl Current {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).mode(0o640).open(path)?;
        let size = file.metadata()?.len();
        let mut last = [b'\n'];
        if size > 0 {
            file.read_exact_at(&mut last, size - 1)?;
        }
        Ok(Self { file, size, torn: last != [b'\n'] })
    }

    fn append(mut self, records: &[u8]) -> io::Result<Self> {
        if std::mem::take(&mut self.torn) {
            self.file.write_all(b"\n")?;
        }
        self.file.write_all(records)?;
        self.size += records.len() as u64;
        Ok(self)
    }
}
