//! Container logs in the CRI format: the shim writes and rotates them, and the node reads and follows them.
//!
//! The current file is `PATH`. Full ones become `PATH.1`, `PATH.2` and so on, and keep that name until they are deleted,
//! so a reader can always tell which file comes after the one it holds.

#![expect(clippy::disallowed_methods, reason = "runs in the shim, or on a blocking thread of the node")]

use std::io;
use std::path::{Path, PathBuf};

/// When to begin a new file, and how many to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Rotation {
    /// A file that has reached this size gets no more records.
    pub(crate) max_bytes: u64,
    /// Counts the current file.
    pub(crate) max_files: u32,
}

pub(crate) fn rotated_path(path: &Path, generation: u64) -> PathBuf {
    path.with_added_extension(generation.to_string())
}

/// The numbers of the rotated files beside `path`, oldest first.
pub(crate) fn generations(path: &Path) -> io::Result<Vec<u64>> {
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
