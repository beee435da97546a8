//! An attempt's log on the shared file system: a folder of numbered files, and the file `ended` once it is whole.
//!
//! A record is its time in nanoseconds (8 bytes), its length (4 bytes, both big-endian) and its text. Every call blocks,
//! and keeps no file open: on NFS, one host sees another's writes only after a close and an open.

#![expect(clippy::disallowed_methods, reason = "`read` and the callers of `Writer` run this on a blocking thread")]

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures::{Stream, StreamExt, TryStreamExt};
use outrigger_contract::{Error, LogBatches, LogRecord, LogRequest, Result, Timestamp};
use outrigger_fs::blocking;

use super::pod_folder::{self, PodFolder};
use crate::paths::AtPath;

const ENDED: &str = "ended";
const HEADER_BYTES: usize = 12;
const MAX_RECORD_BYTES: usize = 64 << 10;
const CHUNK_BYTES: u64 = 256 << 10;
const FOLLOW_PERIOD: Duration = Duration::from_millis(200);

/// Splits the whole records off the front of `bytes`.
pub(crate) fn decode(bytes: &mut Bytes) -> Vec<LogRecord> {
    let mut records = Vec::new();
    while let Some(mut header) = bytes.get(..HEADER_BYTES) {
        let (nanoseconds, length) = (header.get_i64(), header.get_u32() as usize);
        if bytes.len() - HEADER_BYTES < length {
            break;
        }
        bytes.advance(HEADER_BYTES);
        let time = Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default();
        records.push(LogRecord::new(time, bytes.split_to(length)));
    }
    records
}

pub(crate) struct Writer {
    folder: PathBuf,
    file_bytes: u64,
    files: u32,
    current: u64,
}

impl Writer {
    pub(crate) fn new(folder: PathBuf, file_bytes: u64, files: u32) -> Self {
        Self { folder, file_bytes, files, current: 0 }
    }

    /// Makes the log's folder, but not its parents: a pod that has been removed must stay so.
    fn open(&self, path: &Path) -> Result<File> {
        let open = || File::options().create(true).append(true).open(path);
        open().or_else(|error| fs::create_dir(&self.folder).map_err(|_| error).and_then(|()| open())).at(path)
    }

    pub(crate) fn append(&mut self, records: &[LogRecord]) -> Result<()> {
        let mut bytes = Vec::new();
        for record in records {
            for piece in record.text.chunks(MAX_RECORD_BYTES) {
                bytes.put_i64(record.time.as_nanosecond().try_into().unwrap_or_default());
                bytes.put_u32(piece.len() as u32);
                bytes.put_slice(piece);
            }
        }
        let path = self.folder.join(self.current.to_string());
        let mut file = self.open(&path)?;
        let before = file.metadata().at(&path)?.len();
        // A torn record would hide all that follow it.
        file.write_all(&bytes).inspect_err(|_| drop(file.set_len(before))).at(&path)?;
        if before + bytes.len() as u64 >= self.file_bytes {
            self.current += 1;
            if let Some(oldest) = self.current.checked_sub(self.files.into()) {
                let _ = fs::remove_file(self.folder.join(oldest.to_string()));
            }
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.open(&self.folder.join(ENDED)).map(drop)
    }
}

/// The numbers of the log's files in order, and whether it has ended.
fn list(folder: &Path) -> Result<(Vec<u64>, bool)> {
    // Checked first, because a listing can miss a file that was made before `ended`.
    let ended = File::open(folder).and_then(|_| File::open(folder.join(ENDED))).if_present(folder)?.is_some();
    let mut numbers = Vec::new();
    for entry in fs::read_dir(folder).if_present(folder)?.into_iter().flatten() {
        numbers.extend(entry.at(folder)?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok((numbers, ended))
}

/// A file's number, and an offset in it.
type Position = (u64, u64);

/// Whole records from `position` on, and the length of each with its header. Empty at the end of the file.
fn read_chunk(folder: &Path, (number, offset): Position) -> Result<(Bytes, Vec<u64>)> {
    let (path, mut bytes) = (folder.join(number.to_string()), Vec::new());
    let read = |mut file: File| file.seek(SeekFrom::Start(offset)).and(file.take(CHUNK_BYTES).read_to_end(&mut bytes));
    File::open(&path).and_then(read).if_present(&path)?;
    let bytes = Bytes::from(bytes);
    let mut rest = bytes.clone();
    let lengths = decode(&mut rest).iter().map(|record| (HEADER_BYTES + record.text.len()) as u64).collect();
    Ok((bytes.slice(..bytes.len() - rest.len()), lengths))
}

/// Where the last `wanted` records begin. Reads only the files that hold them.
fn find_tail(folder: &Path, numbers: &[u64], mut wanted: u64) -> Result<Position> {
    for &number in numbers.iter().rev() {
        let mut starts = vec![0];
        loop {
            let mut offset = starts.last().copied().unwrap_or_default();
            let (_, lengths) = read_chunk(folder, (number, offset))?;
            if lengths.is_empty() {
                break;
            }
            for length in lengths {
                offset += length;
                starts.push(offset);
            }
        }
        match starts.iter().rev().nth(wanted.try_into().unwrap_or(usize::MAX)) {
            Some(&offset) => return Ok((number, offset)),
            None => wanted -= starts.len() as u64 - 1,
        }
    }
    Ok((0, 0))
}

struct Cursor {
    pod: PodFolder,
    folder: PathBuf,
    request: LogRequest,
    at: Position,
    /// A reader that does not follow stops here, so that it ends however fast the container writes.
    end: Option<Position>,
}

impl Cursor {
    /// The next records, none if there are none yet, or `None` at the end.
    fn advance(&mut self) -> Result<Option<Bytes>> {
        // A job that was killed leaves its logs unfinished, and the node then deletes the desired state.
        let abandoned = self.request.follow && self.pod.version(pod_folder::DESIRED_STATE)?.is_none();
        let (numbers, ended) = list(&self.folder)?;
        if let Some(wanted) = self.request.tail.take() {
            self.at = find_tail(&self.folder, &numbers, wanted)?;
        }
        if let (None, false, Some(&last)) = (self.end, self.request.follow, numbers.last()) {
            let size = File::open(self.folder.join(last.to_string())).and_then(|file| file.metadata());
            self.end = Some((last, size.if_present(&self.folder)?.map_or(0, |meta| meta.len())));
        }
        for number in numbers {
            self.at = self.at.max((number, 0));
            if self.at.0 == number && self.end.is_none_or(|end| self.at < end) {
                let (bytes, _) = read_chunk(&self.folder, self.at)?;
                if !bytes.is_empty() {
                    self.at.1 += bytes.len() as u64;
                    return Ok(Some(bytes));
                }
            }
        }
        Ok((self.request.follow && !ended && !abandoned).then(Bytes::new))
    }
}

/// The log in `folder`, in chunks of whole records. One that was never written is empty.
pub(crate) fn read(pod: PodFolder, folder: PathBuf, request: LogRequest) -> impl Stream<Item = Result<Bytes>> + Send {
    futures::stream::try_unfold(Cursor { pod, folder, request, at: (0, 0), end: None }, async |mut cursor| {
        loop {
            let bytes;
            (bytes, cursor) = blocking(move || Ok::<_, Error>((cursor.advance()?, cursor))).await?;
            match bytes {
                Some(bytes) if bytes.is_empty() => tokio::time::sleep(FOLLOW_PERIOD).await,
                bytes => return Ok(bytes.map(|bytes| (bytes, cursor))),
            }
        }
    })
}

pub(crate) fn batches(chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> LogBatches {
    chunks.map_ok(|mut bytes| decode(&mut bytes)).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten lines, three to a file, of which three files are kept.
    fn written() -> (tempfile::TempDir, Writer) {
        let top = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(top.path().join("log"), 40, 3);
        for line in 0..10 {
            writer.append(&[LogRecord::new(Timestamp::UNIX_EPOCH, format!("{line}\n"))]).unwrap();
        }
        (top, writer)
    }

    fn reader(top: &Path, tail: Option<u64>, follow: bool) -> LogBatches {
        let mut request = LogRequest::default();
        (request.tail, request.follow) = (tail, follow);
        batches(read(PodFolder(top.into()), top.join("log"), request))
    }

    async fn text(batches: LogBatches) -> String {
        batches.try_concat().await.unwrap().iter().map(|record| char::from(record.text[0])).collect()
    }

    #[tokio::test]
    async fn a_tail_spans_the_kept_files_and_leaves_out_a_torn_record() {
        let (top, _writer) = written();
        File::options().append(true).open(top.path().join("log/3")).unwrap().write_all(&[0; 7]).unwrap();
        for (tail, expected) in
            [(None, "3456789"), (Some(0), ""), (Some(1), "9"), (Some(5), "56789"), (Some(99), "3456789")]
        {
            assert_eq!(text(reader(top.path(), tail, false)).await, expected);
        }
    }

    #[tokio::test]
    async fn a_follower_ends_with_the_log_or_with_the_desired_state() {
        let (top, mut writer) = written();
        assert_eq!(text(reader(top.path(), Some(1), true)).await, "9");
        PodFolder(top.path().into()).write(pod_folder::DESIRED_STATE, &0).unwrap();
        let mut follower = reader(top.path(), Some(1), true);
        assert_eq!(follower.try_next().await.unwrap().unwrap().len(), 1);
        let write = async {
            tokio::time::sleep(FOLLOW_PERIOD).await;
            writer.append(&[LogRecord::new(Timestamp::UNIX_EPOCH, "x")]).unwrap();
            writer.finish().unwrap();
        };
        assert_eq!(tokio::join!(text(follower), write).0, "x");
    }
}
