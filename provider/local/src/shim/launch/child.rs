//! The child of a helper that becomes a container's program or a command.
//!
//! A container with `CAP_SYS_PTRACE` can take over any process that it sees. So where the pod has processes already,
//! the child stays outside their PID namespace until it has only the container's mounts, cgroup, privileges and
//! streams, and then forks once more.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{self, DumpableBehavior, Pid, WaitOptions};

use super::pid_slot::PidSlot;
use super::{Started, pre_exec};
use crate::linux::sys;
use crate::protocol::{Failure, Program, wire};

/// What a child is to run.
pub(super) struct Plan<'a> {
    pub(super) program: &'a Program,
    pub(super) tty: bool,
    pub(super) rootless: bool,
    /// Whether the child's `enter` names a PID namespace for its own children.
    pub(super) joins: bool,
    /// The descriptors that `enter` needs.
    pub(super) keep: &'a [BorrowedFd<'a>],
}

pub(super) struct Child {
    pid: Pid,
    tty: bool,
    /// Carries the go-ahead, then the terminal if there is one, then any failure. Closes when the program runs.
    status: OwnedFd,
    grandchild: Option<PidSlot>,
}

impl Child {
    /// Forks. `enter` takes the child into the container, with all its privileges, and it then waits for [`Self::run`].
    pub(super) fn spawn(plan: &Plan<'_>, enter: impl FnOnce() -> io::Result<()>) -> io::Result<Self> {
        let grandchild = plan.joins.then(PidSlot::new).transpose()?;
        let (status, theirs) = wire::pair()?;
        let pid = sys::fork(|| {
            let status = theirs.as_fd();
            sys::close_all_but(&[plan.keep, &[status]].concat());
            let entered = enter();
            // A descriptor of the machine's would be a way out, through a path such as `/proc/self/fd/7`.
            sys::close_all_but(&[status]);
            let Err(error) = finish(plan, entered, status, grandchild.as_ref());
            fail(status, error)
        })?;
        Ok(Self { pid, tty: plan.tty, status, grandchild })
    }

    /// Lets the program start, and waits until it has or the child has said why not.
    pub(super) fn run(self) -> io::Result<Started> {
        // A child that has been killed meanwhile is reaped as any container is.
        let _ = wire::send(&self.status, &(), &[]);
        // Only a message from before the second fork can be trusted with a descriptor.
        let terminal = if self.tty { receive(self.status.as_fd())? } else { None };
        receive(self.status.as_fd())?;
        Ok((self.grandchild.and_then(|slot| slot.get()).unwrap_or(self.pid), terminal))
    }

    pub(super) fn cancel(self) -> io::Result<()> {
        sys::kill(self.pid, libc::SIGKILL);
        Ok(process::waitpid(Some(self.pid), WaitOptions::empty()).map(drop)?)
    }
}

/// Waits for a child's next message, or for it to close the socket. Returns the failure or descriptor that it sent.
pub(crate) fn receive(status: BorrowedFd<'_>) -> io::Result<Option<OwnedFd>> {
    match wire::receive::<Option<String>>(status)? {
        Some((Some(failure), _)) => Err(io::Error::other(failure)),
        other => Ok(other.and_then(|(_, mut fds)| fds.pop())),
    }
}

fn finish(
    plan: &Plan<'_>,
    entered: io::Result<()>,
    status: BorrowedFd<'_>,
    grandchild: Option<&PidSlot>,
) -> io::Result<Infallible> {
    // Even after a failure: a socket that closes with a message unread loses what it has sent.
    wire::receive::<()>(status)?.ok_or_else(|| io::Error::other("the launch was given up"))?;
    entered?;
    if plan.tty {
        wire::send(status, &None::<String>, &[pre_exec::open_terminal()?.as_fd()])?;
    }
    pre_exec::confine(plan.program, plan.tty, plan.rootless)?;
    // This keeps a container without `CAP_SYS_PTRACE` from the shim's memory and program, until the `exec`.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let mut filter = pre_exec::own_filter(plan.program);
    let Some(slot) = grandchild else { return pre_exec::execute(plan.program, plan.tty, &filter) };
    let early = (!pre_exec::capability_for_filter(plan.program).is_empty()).then(|| std::mem::take(&mut filter));
    let confine = || early.map_or(Ok(()), |filter| pre_exec::install_filter_now(plan.program, &filter));
    slot.fork(confine, || {
        let Err(error) = pre_exec::execute(plan.program, plan.tty, &filter);
        fail(status, error)
    })?;
    sys::exit(0)
}

fn fail(status: BorrowedFd<'_>, error: io::Error) -> ! {
    let _ = wire::send(status, &Some(Failure::new(error).message), &[]);
    sys::exit(128)
}
