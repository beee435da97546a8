//! Deleting a folder whose content a pod or an image controls.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::Errno;

use crate::{Context, unless_missing};

/// How many folders deep a walk goes. Each level costs a descriptor and a stack frame.
const MAX_DEPTH: usize = 128;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Deletes a folder, if there is one, however deep it is and whatever its modes are. It follows no symbolic link.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let remove = || {
        let Some(top) = unless_missing(open_writable(CWD, path))? else { return Ok(()) };
        while remove_entries(top.as_fd(), top.as_fd(), 0)? {}
        unless_missing(fs::rmdir(path)).map(drop)
    };
    remove().context(format_args!("cannot delete {}", path.display()))
}

/// Deletes all that is in a folder but its folder `kept` and the `records` about that. If `kept` is empty, all goes.
pub fn remove_all_but(path: &Path, kept: &str, records: &[&str]) -> io::Result<()> {
    let keeps = unless_missing(fs::rmdir(path.join(kept))).is_err();
    for entry in unless_missing(path.read_dir()).context(path.display())?.into_iter().flatten() {
        let entry = entry?;
        match entry.file_type()? {
            _ if keeps && records.iter().chain([&kept]).any(|name| entry.file_name() == *name) => {}
            kind if kind.is_dir() => remove_tree(&entry.path())?,
            _ => fs::unlink(entry.path()).context(entry.path().display())?,
        }
    }
    let _ = fs::rmdir(path);
    Ok(())
}

/// Opens a folder, after giving its owner full access to it.
fn open_writable(parent: impl AsFd, name: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    let handle = fs::openat(parent, name, FOLDER | OFlags::PATH, Mode::empty())?;
    if fs::fstat(&handle)?.st_mode & 0o700 != 0o700 {
        // `fchmod` refuses an `O_PATH` descriptor.
        fs::chmod(format!("/proc/self/fd/{}", handle.as_raw_fd()), Mode::RWXU)?;
    }
    Ok(fs::openat(handle, ".", FOLDER, Mode::empty())?)
}

/// Empties `current`. Folders that lie too deep are moved up into `top` for another pass. Returns whether any was.
fn remove_entries(top: BorrowedFd<'_>, current: BorrowedFd<'_>, depth: usize) -> io::Result<bool> {
    let mut moved = false;
    for entry in Dir::read_from(current)? {
        let entry = entry?;
        let name = entry.file_name();
        if matches!(name.to_bytes(), b"." | b"..") {
            continue;
        }
        match fs::unlinkat(current, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            other => {
                unless_missing(other)?;
                continue;
            }
        }
        let Some(inner) = unless_missing(open_writable(current, name))? else { continue };
        if depth == MAX_DEPTH {
            fs::renameat(current, name, top, format!("deep-{}", fs::fstat(&inner)?.st_ino))?;
            moved = true;
        } else {
            moved |= remove_entries(top, inner.as_fd(), depth + 1)?;
            unless_missing(fs::unlinkat(current, name, AtFlags::REMOVEDIR))?;
        }
    }
    Ok(moved)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn removal_copes_with_depth_and_modes_and_follows_no_link() {
        let top = tempfile::tempdir().unwrap();
        let (volume, outside) = (top.path().join("volume"), top.path().join("outside"));
        std::fs::create_dir(&volume).unwrap();
        std::fs::create_dir(&outside).unwrap();
        std::fs::write(outside.join("file"), "").unwrap();
        symlink(&outside, volume.join("absolute")).unwrap();
        symlink("../outside", volume.join("relative")).unwrap();
        let mut current = fs::open(&volume, FOLDER, Mode::empty()).unwrap();
        for _ in 0..3 * MAX_DEPTH {
            fs::mkdirat(&current, "d", Mode::RWXU).unwrap();
            current = fs::openat(&current, "d", FOLDER, Mode::empty()).unwrap();
        }
        fs::chmod(volume.join("d"), Mode::empty()).unwrap();
        remove_tree(&volume).unwrap();
        remove_tree(&volume).unwrap();
        assert!(!volume.exists() && outside.join("file").exists());
    }
}
