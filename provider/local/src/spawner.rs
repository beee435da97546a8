//! The process that shims are forked from.
//!
//! The node has threads, so it cannot fork, and a shim that executed the program anew would pay for its own copy of all
//! relocated data. Forked from one small process, shims share those pages and start at once.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::process::{ExitCode, Stdio};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::protocol::Setup;
use crate::sys::{self, Context};
use crate::wire::{self, Channel};

/// The program name that selects this mode, and that `ps` shows for shims.
const NAME: &str = "outrigger-shim";

const OWN_PROGRAM: &str = "/proc/self/exe";

/// Runs this process as the spawner of shims, if it was started as that.
///
/// Call it first in a synchronous `main`, before any thread exists, and exit with the code if there is one.
pub fn dispatch() -> Option<ExitCode> {
    (std::env::args_os().next()? == NAME).then(|| if serve().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Forks a shim for each order on standard input, until the node has gone.
fn serve() -> io::Result<()> {
    let orders = rustix::io::fcntl_dupfd_cloexec(io::stdin(), 3)?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    sys::close_all_but(&[orders.as_fd()]);
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    rustix::thread::set_name(c"outrigger-shim")?;
    // Ended shims come here and are reaped by the kernel, even where the machine's first process reaps nothing.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    sys::reset_signals(&[libc::SIGPIPE, libc::SIGCHLD]);
    while let Some((setup, mut fds)) = wire::receive::<Setup>(&orders)? {
        if let Some(listener) = fds.pop() {
            // On failure the listener closes, which the node sees.
            let _ = sys::fork(|| crate::shim::run(setup, listener));
        }
    }
    Ok(())
}

/// The node's handle on the spawner, which is started at first need and again if it has died.
#[derive(Default)]
pub(crate) struct Spawner(tokio::sync::Mutex<Option<Channel>>);

impl Spawner {
    /// Has a shim serve `listener`.
    pub(crate) async fn spawn(&self, setup: &Setup, listener: BorrowedFd<'_>) -> io::Result<()> {
        let mut running = self.0.lock().await;
        if let Some(channel) = &*running
            && channel.send(setup, &[listener]).await.is_ok()
        {
            return Ok(());
        }
        running.insert(start().context("cannot start the spawner of shims")?).send(setup, &[listener]).await
    }
}

/// This program on a read-only mount, and that mount. A container can get at the file that it was forked from through
/// `/proc`, and could otherwise change it. Fails without root, and for a program that has been replaced.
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
    command.arg0(NAME).env_clear().current_dir("/").stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn()?;
    Channel::new(ours)
}
