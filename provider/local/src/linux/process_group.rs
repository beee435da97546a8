//! A process group that cannot outlive its owner.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, kill_process_group};

/// From Linux's `asm-generic/fcntl.h`. The `libc` crate lacks it.
const F_SETSIG: i32 = 10;

/// Kills a process group when it is dropped, and also when this process is killed.
///
/// It holds both ends of a pipe, each with SIGKILL to the group as its I/O signal. Whichever the kernel closes first
/// sets the other off, so no process has to keep watch.
pub(crate) struct KillGroupOnDrop {
    leader: Option<Pid>,
    pipe: [OwnedFd; 2],
}

impl KillGroupOnDrop {
    /// `leader` must not be reaped while this lives, so that its pid names no other group.
    pub(crate) fn new(leader: Pid) -> io::Result<Self> {
        let guard = Self { leader: Some(leader), pipe: pipe_with(PipeFlags::CLOEXEC)?.into() };
        for end in &guard.pipe {
            for (command, value) in [(libc::F_SETOWN, -leader.as_raw_pid()), (F_SETSIG, libc::SIGKILL)] {
                // SAFETY: both commands take an integer.
                if unsafe { libc::fcntl(end.as_raw_fd(), command, value) } < 0 {
                    return Err(io::Error::last_os_error());
                }
            }
            fcntl_setfl(end, OFlags::ASYNC)?;
        }
        Ok(guard)
    }

    /// Lets the group live.
    pub(crate) fn disarm(mut self) -> io::Result<()> {
        self.leader = None;
        Ok(self.pipe.iter().try_for_each(|end| fcntl_setfl(end, OFlags::empty()))?)
    }
}

impl Drop for KillGroupOnDrop {
    fn drop(&mut self) {
        // A child that another thread is starting may hold the pipe open for a moment.
        if let Some(leader) = self.leader {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
