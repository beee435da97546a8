//! The process that shims are forked from.
//!
//! The node has threads, so it cannot fork, and a shim that executed the program anew would pay for its own copy of all
//! relocated data. Forked from one small process, shims share those pages and start at once.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use crate::linux::sys;
use crate::protocol::wire;
use crate::protocol::{SPAWNER_NAME, SandboxConfig};

/// Runs this process as the spawner of shims, if it was started as that.
///
/// Call it first in a synchronous `main`, before any thread exists, and exit with the code if there is one.
pub fn dispatch() -> Option<ExitCode> {
    (std::env::args_os().next()? == SPAWNER_NAME)
        .then(|| if serve().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The orders of a node that has gone are void, since its next process may have given those pods other shims.
fn has_hung_up(orders: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(orders, PollFlags::empty())], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Forks a shim for each order on standard input, until the node has gone.
fn serve() -> io::Result<()> {
    // Pods still run if this fails.
    let _ = super::read_only_program::execute();
    let orders = rustix::io::fcntl_dupfd_cloexec(io::stdin(), 3)?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    sys::close_all_but(&[orders.as_fd()]);
    rustix::process::setsid()?;
    // The node's next process must not find a socket that is held in the queue of a stopped spawner.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    rustix::thread::set_name(c"outrigger-shim")?;
    // Ended shims come here and are reaped by the kernel, even where the machine's first process reaps nothing.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    sys::reset_signals(&[libc::SIGPIPE, libc::SIGCHLD]);
    while let Some((sandbox, mut fds)) = wire::receive::<SandboxConfig>(&orders)? {
        if let Some(listener) = fds.pop().filter(|_| !has_hung_up(&orders)) {
            // On failure the listener closes, which the node sees.
            let _ = sys::fork(|| crate::shim::run(sandbox, listener));
        }
    }
    Ok(())
}
