//! Starting a container, or a command in one. All of it runs after a fork, in a helper of the shim or its child.

mod account;
mod bundle;
mod child;
mod container;
mod executable;
mod hooks;
mod pid_slot;
mod pre_exec;
mod rootfs;
mod shared_pids;
mod user;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use jiff::Timestamp;
use outrigger_contract::Streams;
use outrigger_fs::Context;
use rustix::fs::MemfdFlags;
use rustix::process::Pid;
use rustix::thread::{ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces};

pub(crate) use self::child::receive;
use self::child::{Child, Plan};
pub(crate) use self::pre_exec::drop_privileges;
use self::rootfs::Stage;
pub(crate) use self::shared_pids::SharedPids;
use crate::linux::cgroup::Cgroup;
use crate::linux::pod_users::{self, PodUsers};
use crate::linux::sys;
use crate::protocol::records::{AttemptDir, Intent, PodDir};
use crate::protocol::wire;
use crate::protocol::{ContainerConfig, Program, SandboxConfig};
use crate::shim::helper::Launched;

/// The container's first process, and its terminal if it has one.
type Started = (Pid, Option<OwnedFd>);

/// Where an attempt is to run.
pub(crate) struct Launch<'a> {
    pub(crate) sandbox: &'a SandboxConfig,
    pub(crate) pod: &'a PodDir,
    pub(crate) dir: &'a AttemptDir,
    pub(crate) name: &'a str,
    pub(crate) cgroup: Option<&'a Cgroup>,
    /// The PID namespace to join.
    pub(crate) processes: Option<&'a SharedPids>,
    /// The first processes of the pod's running containers.
    pub(crate) siblings: &'a [Pid],
}

impl Launch<'_> {
    /// Starts the container. A failure before the intent is written leaves the attempt free to start again.
    pub(crate) fn run(&self, mut container: ContainerConfig, at: Timestamp) -> io::Result<Launched> {
        let procfs = self.processes.map(SharedPids::copy_procfs).transpose()?;
        // What is mounted from here on lasts only as long as this process or the container.
        sys::unshare(UnshareFlags::NEWNS).context("cannot make a mount namespace")?;
        if let Some(cgroup) = self.cgroup {
            cgroup.create_leaf(container.limits)?;
            if !cgroup.unified() && !container.privileged && !self.sandbox.rootless {
                cgroup.restrict_devices(container.binds.iter().filter(|bind| bind.device).map(|it| &*it.source))?;
            }
        }
        let mut stage = Stage::new(self, &container)?;
        user::apply(&container.user, &stage.accounts()?, self.sandbox.ids, &mut container.program)?;
        procfs.map(|procfs| stage.add_procfs(&procfs)).transpose()?;
        stage.stage_mounts(self, &container)?;
        let config = bundle::config(self.sandbox, &container, &stage.mounts)?;

        let kept = wire::pack(&container.program)?;
        let streams = Streams { stdin: container.stdin, stdout: true, stderr: true, tty: container.tty };
        let mut ends = pre_exec::open_streams(streams)?;
        self.sandbox.users.iter().try_for_each(PodUsers::give_streams)?;
        pre_exec::set_oom_score(&container.program);

        let (pid, terminal) = container::start(self, &container, &config, || self.commit(&container, at))?;
        pre_exec::add_terminal(&mut ends, terminal, streams)?;
        Ok(Launched { pid, ends, stdin_once: container.stdin_once, kept: Some(kept) })
    }

    /// The descriptors of the namespaces that the container joins.
    pub(crate) fn namespace_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.processes.into_iter().flat_map(SharedPids::fds).chain(self.sandbox.users.as_ref().map(PodUsers::fd))
    }

    /// Records that the attempt has begun, after which it can never start again.
    fn commit(&self, container: &ContainerConfig, at: Timestamp) -> io::Result<()> {
        let (image, image_id) = (container.image.as_str().into(), container.image_id.as_str().into());
        self.dir.begin(&Intent { image, image_id, at, sandbox: self.sandbox.id })?;
        // The value is not quoted, since it may be secret.
        match container.program.env.iter().find(|(_, value)| value.contains('\0')) {
            Some((name, _)) => {
                Err(io::Error::other(format!("the variable {name} holds a NUL byte, which no variable can")))
            }
            None => Ok(()),
        }
    }
}

/// Starts `program` in a running container. The pod's other namespaces are the shim's own.
pub(crate) fn exec(
    sandbox: &SandboxConfig,
    container: BorrowedFd<'_>,
    cgroup: Option<&Cgroup>,
    program: &Program,
    streams: Streams,
) -> io::Result<Launched> {
    let mut ends = pre_exec::open_streams(streams)?;
    sandbox.users.iter().try_for_each(PodUsers::give_streams)?;
    pre_exec::set_oom_score(program);
    let plan = Plan { program, tty: streams.tty, rootless: sandbox.rootless, joins: true, keep: &[container] };
    let child = Child::spawn(&plan, || {
        cgroup.map(Cgroup::join).transpose()?;
        let mut namespaces = ThreadNameSpaceType::MOUNT | ThreadNameSpaceType::PROCESS_ID;
        namespaces.set(ThreadNameSpaceType::CONTROL_GROUP, cgroup.is_some_and(Cgroup::unified));
        namespaces.set(ThreadNameSpaceType::USER, account::is_needed(program) || sandbox.own_users);
        move_into_thread_name_spaces(container, namespaces).context("cannot enter the container")?;
        sandbox.own_users.then(pod_users::become_root).transpose()?;
        // A container that has replaced its `/dev/null` still runs commands, with an empty file in its place.
        let null = pre_exec::open_dev_null().or_else(|_| rustix::fs::memfd_create("null", MemfdFlags::CLOEXEC))?;
        pre_exec::replace_null_streams(null.as_fd())
    })?;
    let (pid, terminal) = child.run()?;
    pre_exec::add_terminal(&mut ends, terminal, streams)?;
    Ok(Launched { ends, ..Launched::new(pid) })
}
