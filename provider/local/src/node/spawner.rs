//! The node's handle on the process that shims are forked from.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::process::Stdio;

use outrigger_fs::Context;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::linux::sys;
use crate::protocol::wire::{self, Channel};
use crate::protocol::{SPAWNER_NAME, SandboxConfig};

const OWN_PROGRAM: &str = "/proc/self/exe";

/// The node's handle on the spawner, which is started at first need and again if it has died.
#[derive(Default)]
pub(crate) struct Spawner(tokio::sync::Mutex<Option<Channel>>);

impl Spawner {
    /// Has a shim serve `listener`.
    pub(crate) async fn spawn(&self, sandbox_config: &SandboxConfig, listener: BorrowedFd<'_>) -> io::Result<()> {
        let mut running = self.0.lock().await;
        if let Some(channel) = &*running
            && channel.send(sandbox_config, &[listener]).await.is_ok()
        {
            return Ok(());
        }
        running.insert(start().context("cannot start the spawner of shims")?).send(sandbox_config, &[listener]).await
    }
}

/// This program on a read-only mount, and that mount. A container can get at the file that it was forked from through
/// `/proc`, and could otherwise change it. Fails without root, and for a program that has been replaced.
#[expect(clippy::disallowed_methods, reason = "reading a link in /proc cannot block")]
fn read_only_program() -> io::Result<(OwnedFd, OwnedFd)> {
    let path = std::fs::read_link(OWN_PROGRAM)?;
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::NotFound)?;
    // Of the folder, not the file, so that process lists still show the program's name.
    let mount = open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    sys::restrict_mount(mount.as_fd(), libc::MOUNT_ATTR_RDONLY, false)?;
    let program = rustix::fs::openat(&mount, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let (found, own) = (rustix::fs::fstat(&program)?, rustix::fs::stat(OWN_PROGRAM)?);
    let is_own = (found.st_dev, found.st_ino) == (own.st_dev, own.st_ino);
    is_own.then_some((program, mount)).ok_or(io::ErrorKind::NotFound.into())
}

fn start() -> io::Result<Channel> {
    let (ours, theirs) = wire::pair()?;
    let guarded = read_only_program();
    let program = guarded.as_ref().map_or(OWN_PROGRAM.into(), |(fd, _)| format!("/proc/self/fd/{}", fd.as_raw_fd()));
    let mut command = tokio::process::Command::new(program);
    command.arg0(SPAWNER_NAME).env_clear().current_dir("/").stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn()?;
    Channel::new(ours)
}
