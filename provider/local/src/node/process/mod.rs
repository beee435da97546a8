//! What a program without root does as it starts, while it has one thread, so that its pods behave as under root.

#![expect(clippy::disallowed_methods, reason = "runs before any async thread exists")]

mod scope;
mod subordinate_ids;

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::time::Duration;

use outrigger_fs::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

pub use self::scope::request_delegated_scope;
pub use self::subordinate_ids::enter_user_namespace;
pub(crate) use self::subordinate_ids::refusal;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs a program that must succeed, and prints little.
fn run(command: &mut Command) -> io::Result<()> {
    let name = command.get_program().display().to_string();
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().context(&name)?;
    let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    if poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Timespec::try_from(TIMEOUT).ok().as_ref()) != Ok(1) {
        child.kill()?;
    }
    let (status, mut errors) = (child.wait()?, String::new());
    if status.success() {
        return Ok(());
    }
    child.stderr.take().map(|mut pipe| pipe.read_to_string(&mut errors));
    Err(io::Error::other(format!("{name} ended with {status}: {}", errors.trim())))
}
