//! Replacing a file so that a reader sees the old content or the new, and never a part.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// What a loss of power may do to a file after [`write_atomic`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Nothing is synced, so the file may be old, empty or partial. The cheapest.
    Unsynced,
    /// The content is synced before the rename, so the file is whole, but it may be the old one.
    Content,
    /// The file and its folder are synced, so the new content stays.
    Full,
}

/// How [`write_atomic`] writes.
#[derive(Clone, Copy, Debug)]
pub struct WriteOptions<'a> {
    /// The file's mode, before the umask.
    pub mode: u32,
    /// What is synced.
    pub durability: Durability,
    /// Where the temporary file is made, on the same file system. `None` is beside the file.
    pub temp_dir: Option<&'a Path>,
}

impl WriteOptions<'_> {
    /// For a file that only its owner may read.
    pub const fn private(durability: Durability) -> Self {
        Self { mode: 0o600, durability, temp_dir: None }
    }
}

/// Replaces the file at `path` by renaming a temporary file over it, and returns the open file.
///
/// Each call has its own temporary file, named `.tmp` and six random characters, so of several writers the last wins.
/// A failure removes that file. Only a crash leaves it behind. The error does not name `path`.
pub fn write_atomic(path: &Path, content: &[u8], options: WriteOptions<'_>) -> io::Result<File> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let create = |path: &Path| File::options().write(true).create_new(true).mode(options.mode).open(path);
    let temporary = tempfile::Builder::new().make_in(options.temp_dir.unwrap_or(folder), create)?;
    temporary.as_file().write_all(content)?;
    match options.durability {
        Durability::Unsynced => {}
        Durability::Content => temporary.as_file().sync_data()?,
        Durability::Full => temporary.as_file().sync_all()?,
    }
    let file = temporary.persist(path)?;
    if options.durability == Durability::Full {
        sync_dir(folder)?;
    }
    Ok(file)
}

/// Makes a folder's entries survive a loss of power.
pub fn sync_dir(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const PRIVATE: WriteOptions<'_> = WriteOptions::private(Durability::Unsynced);

    fn entries(folder: &Path) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_file_is_replaced_and_gets_the_mode() {
        let top = tempfile::tempdir().unwrap();
        let path = top.path().join("file");
        for durability in [Durability::Unsynced, Durability::Content, Durability::Full] {
            fs::write(&path, "old and longer").unwrap();
            write_atomic(&path, b"new", WriteOptions::private(durability)).unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"new");
            assert_eq!((path.metadata().unwrap().mode() & 0o777, entries(top.path())), (0o600, 1));
        }
        write_atomic(&path, b"", WriteOptions { mode: 0o400, ..PRIVATE }).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o400);
    }

    #[test]
    fn a_failure_leaves_no_temporary_file() {
        let (top, temp) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let path = top.path().join("folder");
        fs::create_dir(&path).unwrap();
        for temp_dir in [None, Some(temp.path())] {
            let error = write_atomic(&path, b"new", WriteOptions { temp_dir, ..PRIVATE }).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::IsADirectory);
            assert_eq!((entries(top.path()), entries(temp.path())), (1, 0));
        }
    }

    #[test]
    fn concurrent_writers_never_mix_their_content() {
        let top = tempfile::tempdir().unwrap();
        let path = &top.path().join("file");
        std::thread::scope(|scope| {
            for byte in 0..4 {
                scope.spawn(move || {
                    for _ in 0..50 {
                        write_atomic(path, &[byte; 8192], PRIVATE).unwrap();
                        let seen = fs::read(path).unwrap();
                        assert!(seen == [seen[0]; 8192]);
                    }
                });
            }
        });
        assert_eq!(entries(top.path()), 1);
    }
}
