//! Reads a log across all its kept files, from the start or the tail, and follows it.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`, or once as the node starts")]

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use futures::StreamExt;
use futures::future::BoxFuture;
use outrigger_contract::{Error, LogBatches, LogRecord, LogRequest, Result};
use outrigger_fs::unless_missing;

use super::line::Decoder;
use super::watch::Changes;
use crate::protocol::log_files::{generations, rotated_path};

/// The most that is read ahead of the consumer.
const CHUNK_BYTES: u64 = 256 * 1024;
/// The step by which a tail searches backwards.
const TAIL_STEP_BYTES: u64 = 32 * 1024;

/// The records of the log at `path`. One that was never written is empty.
///
/// `ended` resolves once the writer has finished. It is polled only when following.
pub(crate) fn read(path: PathBuf, request: LogRequest, ended: BoxFuture<'static, ()>) -> Result<LogBatches> {
    // Subscribed before the first read, so that no write falls between the two.
    let live = request.follow.then(|| Live { changes: Changes::of(&path), ended });
    let parts = open_parts(&path).map_err(|error| unreadable(&path, &error))?;
    let cursor = Cursor { path, parts, offset: 0, request, decoder: Decoder::default() };
    Ok(futures::stream::try_unfold((cursor, live), next_batch).boxed())
}

/// What a follower waits for while the container runs.
struct Live {
    changes: Changes,
    ended: BoxFuture<'static, ()>,
}

type State = (Cursor, Option<Live>);

async fn next_batch((mut cursor, mut live): State) -> Result<Option<(Vec<LogRecord>, State)>> {
    loop {
        let step = tokio::task::spawn_blocking(move || (cursor.advance(), cursor));
        let batch;
        (batch, cursor) = step.await.map_err(io::Error::from)?;
        match (batch.map_err(|error| unreadable(&cursor.path, &error))?, &mut live) {
            (Some(batch), _) if batch.is_empty() => {}
            (Some(batch), _) => return Ok(Some((batch, (cursor, live)))),
            (None, None) => return Ok(None),
            (None, Some(Live { changes, ended })) => tokio::select! {
                () = changes.next() => {}
                () = ended => live = None,
            },
        }
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::retry(format!("cannot read log {}: {error}", path.display()))
}

/// One file of a log. Holding it open keeps it readable, and its inode number unique, when rotation deletes it.
struct Part {
    file: File,
    inode: u64,
    /// As last seen. A reader that does not follow stops here, so that it ends however fast the container writes.
    size: u64,
}

impl Part {
    fn open(path: &Path) -> io::Result<Option<Self>> {
        let Some(file) = unless_missing(File::open(path))? else { return Ok(None) };
        let metadata = file.metadata()?;
        Ok(Some(Self { file, inode: metadata.ino(), size: metadata.len() }))
    }

    /// Where the last `wanted` records begin. If the file has too few, takes their number from `wanted`.
    fn find_tail(&self, wanted: &mut u64) -> io::Result<Option<u64>> {
        let mut end = self.size;
        while end > 0 {
            let start = end.saturating_sub(TAIL_STEP_BYTES);
            for newline in memchr::memrchr_iter(b'\n', &self.read(start, end - start)?) {
                match wanted.checked_sub(1) {
                    Some(fewer) => *wanted = fewer,
                    None => return Ok(Some(start + newline as u64 + 1)),
                }
            }
            end = start;
        }
        Ok(None)
    }

    fn read(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}

/// The log's files, oldest first and with no gap.
fn open_parts(path: &Path) -> io::Result<VecDeque<Part>> {
    // Opened first: if it is rotated meanwhile it shows up in the list, and marks where to stop.
    let current = Part::open(path)?;
    let mut parts = VecDeque::new();
    for generation in unless_missing(generations(path))?.unwrap_or_default() {
        match Part::open(&rotated_path(path, generation))? {
            Some(part) if current.as_ref().is_some_and(|current| current.inode == part.inode) => break,
            part => parts.extend(part),
        }
    }
    parts.extend(current);
    Ok(parts)
}

struct Cursor {
    path: PathBuf,
    /// The file being read, then those after it.
    parts: VecDeque<Part>,
    offset: u64,
    /// Its `tail` is cleared once the cursor stands there.
    request: LogRequest,
    decoder: Decoder,
}

impl Cursor {
    /// The records of the next chunk, or `None` at the end of what has been written. Blocks.
    fn advance(&mut self) -> io::Result<Option<Vec<LogRecord>>> {
        if let Some(wanted) = self.request.tail.take() {
            self.seek_tail(wanted)?;
        }
        loop {
            if self.request.follow {
                self.refresh()?;
            }
            let Some(part) = self.parts.front() else { return Ok(None) };
            if self.offset < part.size {
                let chunk = part.read(self.offset, CHUNK_BYTES.min(part.size - self.offset))?;
                self.offset += chunk.len() as u64;
                let mut batch = Vec::new();
                self.decoder.feed(&chunk.into(), |time, text| batch.push(LogRecord::new(time, text)));
                return Ok(Some(batch));
            }
            if self.parts.len() == 1 {
                return Ok(None);
            }
            self.parts.pop_front();
            (self.offset, self.decoder) = Default::default();
        }
    }

    fn seek_tail(&mut self, mut wanted: u64) -> io::Result<()> {
        for index in (0..self.parts.len()).rev() {
            if let Some(offset) = self.parts[index].find_tail(&mut wanted)? {
                self.parts.drain(..index);
                self.offset = offset;
                break;
            }
        }
        Ok(())
    }

    /// Looks for newer files, and only then at the size of the present one, which is final once it has a successor.
    fn refresh(&mut self) -> io::Result<()> {
        let held = self.parts.back().map(|part| part.inode);
        if self.parts.len() <= 1 && unless_missing(self.path.metadata())?.is_none_or(|now| Some(now.ino()) != held) {
            let mut found = open_parts(&self.path)?;
            let known = found.iter().position(|part| Some(part.inode) == held).map_or(0, |index| index + 1);
            self.parts.extend(found.drain(known..));
        }
        if let Some(part) = self.parts.front_mut() {
            part.size = part.file.metadata()?.len();
            // Someone emptied the file to free space.
            if part.size < self.offset {
                (self.offset, self.decoder) = Default::default();
            }
        }
        Ok(())
    }
}
