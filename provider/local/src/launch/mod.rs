//! Starting a container, or a command in one. All of it runs in a helper of the shim.

mod bundle;
mod embedded;
mod executable;
mod external;
mod program;
mod rootfs;
mod user;

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use jiff::Timestamp;
use outrigger_contract::Streams;
use rustix::process::{self, DumpableBehavior, Pid};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces};

pub(crate) use self::program::{confine, outcome};
use self::rootfs::Stage;
use crate::cgroup::Cgroup;
use crate::protocol::{Plan, Program, Setup};
use crate::shim::helper::Launched;
use crate::state::{AttemptDir, Intent, PodDir};
use crate::sys::{self, Context};
use crate::{tree, wire};

/// The container's first process, and its terminal if it has one.
type Started = (Pid, Option<OwnedFd>);

/// Where an attempt is to run.
pub(crate) struct Launch<'a> {
    pub(crate) setup: &'a Setup,
    pub(crate) pod: &'a PodDir,
    pub(crate) dir: &'a AttemptDir,
    pub(crate) name: &'a str,
    pub(crate) cgroup: Option<&'a Cgroup>,
    /// The PID namespace to join.
    pub(crate) processes: Option<BorrowedFd<'a>>,
}

impl Launch<'_> {
    /// Starts the container. A failure before the intent is written leaves the attempt unspent.
    pub(crate) fn run(&self, mut plan: Plan, at: Timestamp) -> io::Result<Launched> {
        // What is mounted from here on lasts only as long as this process or the container.
        sys::unshare(UnshareFlags::NEWNS).context("cannot make a mount namespace")?;
        if let Some(cgroup) = self.cgroup {
            cgroup.create_leaf(plan.limits)?;
            if !cgroup.unified() && !plan.privileged {
                cgroup.restrict_devices()?;
            }
        }
        let mut stage = Stage::new(self, &plan)?;
        user::apply(&plan.user, &stage.accounts()?, self.setup.rootless, &mut plan.program)?;
        stage.furnish(self, &plan)?;
        let processes = self.processes.map(tree::public_path_of);
        let config = bundle::config(self.setup, &plan, &stage.mounts, processes.as_deref())?;

        let kept = wire::pack(&plan.program)?;
        let streams = Streams { stdin: plan.stdin, stdout: true, stderr: true, tty: plan.tty };
        let mut ends = program::open_streams(streams)?;
        program::expose_to_oom(&plan.program);

        let (pid, terminal) = match &self.setup.runtime {
            Some(runtime) => {
                fs::write("config.json", config.to_string()).context("cannot write the bundle")?;
                self.commit(&plan, at)?;
                external::start(runtime, self, &plan)?
            }
            None => embedded::start(self, &plan, config, || self.commit(&plan, at))?,
        };
        program::add_terminal(&mut ends, terminal, streams)?;
        Ok(Launched { pid, ends, stdin_once: plan.stdin_once, kept: Some(kept) })
    }

    /// Spends the attempt.
    fn commit(&self, plan: &Plan, at: Timestamp) -> io::Result<()> {
        let (image, image_id) = (plan.image.as_str().into(), plan.image_id.as_str().into());
        self.dir.begin(&Intent { image, image_id, at, sandbox: self.setup.id })?;
        // runc would refuse it too, but would quote the value, which may be secret.
        match plan.program.env.iter().find(|(_, value)| value.contains('\0')) {
            Some((name, _)) => {
                Err(io::Error::other(format!("the variable {name} holds a NUL byte, which no variable can")))
            }
            None => Ok(()),
        }
    }
}

/// Starts `program` in a running container. The pod's other namespaces are the shim's own.
pub(crate) fn exec(
    setup: &Setup,
    container: BorrowedFd<'_>,
    cgroup: Option<&Cgroup>,
    program: &Program,
    streams: Streams,
) -> io::Result<Launched> {
    let mut ends = program::open_streams(streams)?;
    program::expose_to_oom(program);
    cgroup.map(Cgroup::join).transpose()?;
    // The container must not reach the machine through this process's `/proc` entries.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let mut namespaces = ThreadNameSpaceType::MOUNT | ThreadNameSpaceType::PROCESS_ID;
    namespaces.set(ThreadNameSpaceType::CONTROL_GROUP, cgroup.is_some_and(Cgroup::unified));
    move_into_thread_name_spaces(container, namespaces).context("cannot enter the container")?;
    let (ours, theirs) = wire::pair()?;
    let pid = sys::fork(|| program::become_program(program, streams.tty, setup.rootless, theirs.as_fd(), || Ok(())))?;
    drop(theirs);
    program::add_terminal(&mut ends, outcome(ours.as_fd())?, streams)?;
    Ok(Launched { ends, ..Launched::new(pid) })
}
