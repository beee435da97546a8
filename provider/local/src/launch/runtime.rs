//! Running the bundle in the working folder, with libcontainer or with `runc` or `crun`.
//!
//! The runtime is used for the start alone. Its state lies in the stage and goes with it.

use std::error::Error;
use std::fs;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::rc::{Rc, Weak};

use libcontainer::container::builder::ContainerBuilder;
use libcontainer::oci_spec::runtime::Spec;
use libcontainer::syscall::syscall::SyscallType;
use libcontainer::workload::{Executor, ExecutorError, ExecutorValidationError};
use rustix::mount::{self, UnmountFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::Pid;

use super::program::{become_program, outcome};
use super::{Launch, rootfs};
use crate::cgroup::{self, Cgroup};
use crate::protocol::{Plan, Program};
use crate::shim::setup::tmpfs;
use crate::sys::{self, Context};
use crate::{tree, wire};

/// The container's first process, and its terminal if it has one.
type Started = (Pid, Option<OwnedFd>);

#[derive(Clone)]
struct Handover {
    program: Rc<Program>,
    tty: bool,
    privileged: bool,
    read_only: bool,
    /// Weak, so that the launch can close its own copy whatever libcontainer holds on to.
    status: Weak<OwnedFd>,
}

impl Handover {
    fn prepare(&self) -> io::Result<()> {
        fs::create_dir_all(&self.program.cwd)
            .context(format_args!("working directory {}", self.program.cwd.display()))?;
        let restrict = |path: &str, flags| sys::restrict_mount(tree::handle(Path::new(path))?.as_fd(), flags, false);
        if !self.privileged {
            // Each standard device gets a mount of its own, and any other that is made in `/dev` will not open.
            for device in ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"] {
                mount::mount_bind(device, device).context(device)?;
            }
            restrict("/dev", libc::MOUNT_ATTR_NODEV)?;
        }
        if self.read_only { restrict("/", libc::MOUNT_ATTR_RDONLY) } else { Ok(()) }
    }
}

impl Executor for Handover {
    fn exec(&self, _: &Spec) -> Result<(), ExecutorError> {
        let status = self.status.upgrade().ok_or(ExecutorError::InvalidArg)?;
        become_program(&self.program, self.tty, false, status.as_fd(), || self.prepare())
    }

    fn validate(&self, _: &Spec) -> Result<(), ExecutorValidationError> {
        Ok(())
    }
}

pub(super) fn embedded(launch: &Launch<'_>, plan: &Plan) -> io::Result<Started> {
    launch.setup.cgroup.as_ref().map(narrow_cgroups).transpose()?;
    let (ours, theirs) = wire::pair()?;
    let theirs = Rc::new(theirs);
    let Plan { tty, privileged, read_only, .. } = *plan;
    let handover =
        Handover { program: Rc::new(plan.program.clone()), tty, privileged, read_only, status: Rc::downgrade(&theirs) };
    let bundle = std::env::current_dir()?;
    let start = || {
        let builder = ContainerBuilder::new("container".into(), SyscallType::default()).with_executor(handover);
        let mut container = builder.with_root_path(&bundle)?.as_init(&bundle).with_systemd(false).build()?;
        container.start().map(|()| container.pid())
    };
    let pid = start().map_err(|error| explain(&error))?.and_then(|pid| Pid::from_raw(pid.as_raw()));
    drop(theirs);
    Ok((pid.ok_or_else(|| io::Error::other("libcontainer gave no pid"))?, outcome(ours.as_fd())?))
}

/// Makes the pod's cgroup look like the top of each hierarchy, and hides the hierarchies that pods don't get.
///
/// libcontainer takes one path for all hierarchies, but the node's own cgroup may have another path in each.
fn narrow_cgroups(pod: &Cgroup) -> io::Result<()> {
    let trees = pod.0.iter().map(|branch| rootfs::detached(tree::handle(&branch.dir)?.as_fd()));
    let trees = trees.collect::<io::Result<Vec<_>>>()?;
    let top = Path::new(cgroup::MOUNT);
    mount::unmount(top, UnmountFlags::DETACH).context(cgroup::MOUNT)?;
    if !pod.unified() {
        tmpfs(top, "mode=755")?;
    }
    pod.0.iter().zip(&trees).try_for_each(|(branch, tree)| rootfs::attach(tree, &top.join(&branch.controllers)))
}

/// An error with each cause that its own text leaves out.
fn explain(error: &(dyn Error + 'static)) -> io::Error {
    let mut text = String::from("cannot create the container");
    for cause in std::iter::successors(Some(error), |error| (*error).source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    io::Error::other(text)
}

pub(super) fn external(runtime: &Path, launch: &Launch<'_>, plan: &Plan) -> io::Result<Started> {
    let mut command = Command::new(runtime);
    // Naming the group that it has anyway avoids `posix_spawn`, which would leave a signal ignored in the container.
    command.gid(0);
    command.args(["--root", "state", "--log", "runtime.log", "--log-format", "json"]);
    command.arg(if runtime.ends_with("crun") { "--cgroup-manager=disabled" } else { "--rootless=true" });
    // A new keyring for each container would soon use up an ordinary user's quota.
    command.args(["run", "--detach", "--no-new-keyring", "--pid-file", "pid"]);
    let console = plan.tty.then(|| UnixListener::bind("console")).transpose()?;
    if console.is_some() {
        command.args(["--console-socket", "console"]);
    }
    let pod = launch.pod.0.file_name().unwrap_or_default().to_string_lossy();
    let status = command.arg(format!("{pod}-{}", launch.name)).status().context(runtime.display())?;
    // The stage lives on in the container's mounts, and these hold its variables.
    let _ = (fs::remove_file("config.json"), fs::remove_dir_all("state"));
    if !status.success() {
        let log = fs::read_to_string("runtime.log").unwrap_or_default();
        let last = log.lines().last().and_then(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        let message = last.as_ref().and_then(|entry| entry["msg"].as_str());
        return Err(io::Error::other(message.map_or_else(|| format!("{}: {status}", runtime.display()), Into::into)));
    }
    let pid = fs::read_to_string("pid")?.trim().parse().ok().and_then(Pid::from_raw);
    let pid = pid.ok_or_else(|| io::Error::other(format!("{} gave no pid", runtime.display())))?;
    let terminal = console.as_ref().map(receive_terminal).transpose();
    Ok((pid, terminal.inspect_err(|_| sys::kill(pid, libc::SIGKILL))?))
}

fn receive_terminal(console: &UnixListener) -> io::Result<OwnedFd> {
    let (stream, _) = console.accept()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(&stream, &mut [IoSliceMut::new(&mut [0; 256])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let terminal = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    terminal.ok_or_else(|| io::Error::other("the runtime sent no terminal"))
}
