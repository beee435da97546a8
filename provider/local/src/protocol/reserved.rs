//! A file of two JSON lines. The first is written with room for the second, which so needs no free space.

#![expect(
    clippy::disallowed_methods,
    reason = "the shim has no async threads, and the node calls these through `blocking`"
)]

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use outrigger_fs::{Context, unless_missing};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// With a usual first line, the file takes two blocks of 4 KiB.
const ROOM_BYTES: usize = 7 << 10;

pub(super) struct ReservedFile(pub(super) PathBuf);

fn line_of(record: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(record)?;
    line.push(b'\n');
    Ok(line)
}

impl ReservedFile {
    pub(super) fn exists(&self) -> io::Result<bool> {
        self.0.try_exists().context(self.0.display())
    }

    /// Makes the file anew, and its folder if that is missing. A failure leaves no file.
    pub(super) fn create(&self, first: &impl Serialize) -> io::Result<()> {
        let create = || {
            let line = line_of(first)?;
            self.0.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = File::create(&self.0)?;
            match fallocate(&file, FallocateFlags::empty(), 0, (line.len() + ROOM_BYTES) as u64) {
                Err(Errno::OPNOTSUPP) => file.write_all_at(&vec![0; ROOM_BYTES], line.len() as u64)?,
                other => other?,
            }
            file.write_all_at(&line, 0)
        };
        create().inspect_err(|_| drop(self.remove())).context(format_args!("cannot write {}", self.0.display()))
    }

    /// Writes the second line in place, and returns the file for those who must sync it.
    pub(super) fn complete(&self, second: &impl Serialize) -> io::Result<File> {
        let complete = || {
            let first_end = memchr::memchr(b'\n', &fs::read(&self.0)?).ok_or(io::ErrorKind::InvalidData)?;
            let file = File::options().write(true).open(&self.0)?;
            file.write_all_at(&line_of(second)?, first_end as u64 + 1).map(|()| file)
        };
        complete().context(format_args!("cannot write {}", self.0.display()))
    }

    pub(super) fn first<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        self.line(0)
    }

    pub(super) fn second<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        self.line(1)
    }

    /// `None` if the line is missing or torn.
    fn line<T: DeserializeOwned>(&self, index: usize) -> io::Result<Option<T>> {
        let text = unless_missing(fs::read(&self.0)).context(self.0.display())?.unwrap_or_default();
        Ok(text.split(|byte| *byte == b'\n').nth(index).and_then(|line| serde_json::from_slice(line).ok()))
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        unless_missing(fs::remove_file(&self.0)).map(drop).context(self.0.display())
    }
}
