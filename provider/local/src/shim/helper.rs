//! A short-lived child that starts a process for the shim, so that the shim neither blocks nor grows.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{self, Pid, Signal};
use serde::{Deserialize, Serialize};

use crate::linux::sys;
use crate::protocol::wire;
use crate::protocol::{Failure, StdioFds};

/// A start that takes longer than this hangs.
const TIMEOUT_SECONDS: u32 = 120;

/// A process that has started. It becomes the shim's child when the helper ends.
pub(crate) struct Launched {
    pub(crate) pid: Pid,
    pub(crate) ends: StdioFds,
    pub(crate) stdin_once: bool,
    /// A descriptor for the shim to keep.
    pub(crate) kept: Option<OwnedFd>,
}

impl Launched {
    pub(crate) fn new(pid: Pid) -> Self {
        Self { pid, ends: StdioFds::default(), stdin_once: false, kept: None }
    }
}

#[derive(Serialize, Deserialize)]
struct Report {
    pid: i32,
    present: [bool; 4],
    stdin_once: bool,
}

pub(super) struct Helper {
    pub(super) pid: Pid,
    /// Readable as soon as the job is done, which is well before the helper has ended.
    pub(super) report: OwnedFd,
}

impl Helper {
    /// Runs `job` in a child that has no descriptor of the shim's but `keep`.
    pub(super) fn spawn(keep: &[BorrowedFd<'_>], job: impl FnOnce() -> io::Result<Launched>) -> io::Result<Self> {
        let (report, theirs) = wire::pair()?;
        rustix::io::ioctl_fionbio(&report, true)?;
        let pid = sys::fork(|| {
            sys::close_all_but(&[keep, &[theirs.as_fd()]].concat());
            sys::reset_signals(&[libc::SIGPIPE]);
            sys::die_after(TIMEOUT_SECONDS);
            let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
            let _ = match job() {
                Ok(Launched { pid, ends, stdin_once, kept }) => {
                    let (present, mut fds) = ends.to_message();
                    fds.extend(kept.as_ref().map(AsFd::as_fd));
                    wire::send(&theirs, &Ok::<_, Failure>(Report { pid: pid.as_raw_pid(), present, stdin_once }), &fds)
                }
                Err(error) => wire::send(&theirs, &Err::<Report, _>(Failure::from(error)), &[]),
            };
        })?;
        Ok(Self { pid, report })
    }

    /// What the helper said, or `None` if it was killed.
    pub(super) fn result(&self) -> Option<Result<Launched, Failure>> {
        let (report, fds) = wire::receive::<Result<Report, Failure>>(&self.report).ok()??;
        let Report { pid, present, stdin_once } = match report {
            Ok(report) => report,
            Err(failure) => return Some(Err(failure)),
        };
        let mut fds = fds.into_iter();
        let ends = StdioFds::take(present, &mut fds);
        Some(Ok(Launched { pid: Pid::from_raw(pid)?, ends, stdin_once, kept: fds.next() }))
    }
}
