//! Container logs in the CRI format: the shim writes and rotates them, and the node reads and follows them.
//!
//! The current file is `PATH`. Full ones become `PATH.1`, `PATH.2` and so on, and keep that name until they are deleted,
//! so a reader can always tell which file comes after the one it holds.

mod line;
mod reader;
#[cfg(test)]
mod tests;
mod watch;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

pub(crate) use reader::read;
pub(crate) use writer::{LogWriter, Rotation, Stream};

fn rotated_path(path: &Path, generation: u64) -> PathBuf {
    path.with_added_extension(generation.to_string())
}

/// The numbers of the rotated files beside `path`, oldest first.
fn generations(path: &Path) -> io::Result<Vec<u64>> {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name().and_then(|name| name.to_str())) else {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{} is not a log's path", path.display())));
    };
    let mut found = Vec::new();
    for entry in folder.read_dir()? {
        let sibling = entry?.file_name();
        let suffix = sibling.to_str().and_then(|sibling| sibling.strip_prefix(name)?.strip_prefix('.'));
        found.extend(suffix.and_then(|suffix| suffix.parse::<u64>().ok()));
    }
    found.sort_unstable();
    Ok(found)
}
