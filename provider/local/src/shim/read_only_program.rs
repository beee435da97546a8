//! Runs the spawner from a read-only mount.
//!
//! Through `/proc`, a container can get at the file that it was forked from, and could otherwise change it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{CWD, Mode, OFlags, StatVfsMountFlags};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{WaitOptions, waitpid};
use rustix::thread::UnshareFlags;

use crate::linux::{paths, sys};
use crate::protocol::{OWN_PROGRAM, SPAWNER_NAME, wire};

/// Starts this process's program again from a read-only mount. Returns if it is on one, or cannot be put on one.
pub(super) fn execute() -> io::Result<()> {
    if rustix::fs::statvfs(OWN_PROGRAM)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Ok(());
    }
    let (ours, theirs) = wire::pair()?;
    // Without root the mount takes namespaces that the spawner itself must stay out of.
    let child = sys::fork(|| {
        let in_namespaces = |_| sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS).and_then(|()| open());
        if let Ok([program, mount]) = open().or_else(in_namespaces) {
            let _ = wire::send(&theirs, &(), &[program.as_fd(), mount.as_fd()]);
        }
    })?;
    drop(theirs);
    let fds = wire::receive::<()>(&ours)?.map(|((), fds)| fds).unwrap_or_default();
    waitpid(Some(child), WaitOptions::empty())?;
    fds.first().map_or(Ok(()), |program| Err(Command::new(paths::path_of(program)).arg0(SPAWNER_NAME).exec()))
}

/// This program on a read-only mount, and that mount. Fails for a program that has been replaced.
fn open() -> io::Result<[OwnedFd; 2]> {
    let path = std::fs::read_link(OWN_PROGRAM)?;
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::NotFound)?;
    // Of the folder, not the file, so that process lists still show the program's name. A user namespace may copy a
    // folder only with the mounts beneath it.
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let mount = open_tree(CWD, folder, flags)?;
    sys::restrict_mount(mount.as_fd(), libc::MOUNT_ATTR_RDONLY, true)?;
    let program = rustix::fs::openat(&mount, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let (found, own) = (rustix::fs::fstat(&program)?, rustix::fs::stat(OWN_PROGRAM)?);
    let is_own = (found.st_dev, found.st_ino) == (own.st_dev, own.st_ino);
    is_own.then_some([program, mount]).ok_or(io::ErrorKind::NotFound.into())
}
