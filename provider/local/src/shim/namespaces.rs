//! The namespaces and mounts that a pod's containers share.
//!
//! The shim is the first process of a PID namespace that holds all of the pod, and every mount is in its own mount
//! namespace. However the shim ends, the kernel then kills the containers and drops the mounts.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use outrigger_fs::Context;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, Pid};
use rustix::thread::UnshareFlags;

use super::helper::{Helper, Launched};
use crate::linux::cgroup::Limits;
use crate::linux::ids::{self, IdRange};
use crate::linux::paths;
use crate::linux::pod_users::PodUsers;
use crate::linux::procfs::ProcessIdentity;
use crate::linux::sys;
use crate::protocol::records::PodDir;
use crate::protocol::wire;
use crate::protocol::{PidNamespace, Program, SandboxConfig};
use crate::shim::launch::{self, SharedPids};

const NO_USER_NAMESPACE: &str = "cannot make a user namespace (`outrigger doctor` says how to allow them)";
/// The user of a pod's pause process, as in the kubelet's pause image.
const PAUSE_USER: u32 = 65535;
/// The pause process needs next to nothing, but a container that traces it could make it do work.
const PAUSE_LIMITS: Limits = Limits { memory_bytes: Some(16 << 20), cpu_millis: Some(100), requested_millis: 0 };

pub(crate) fn tmpfs(path: &Path, options: &str) -> io::Result<()> {
    fs::create_dir_all(path).context(path.display())?;
    mount::mount("tmpfs", path, "tmpfs", MountFlags::NODEV, CString::new(options)?.as_c_str())
        .context(format_args!("cannot mount a tmpfs on {}", path.display()))
}

fn mount_procfs(path: &Path) -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("proc", path, "proc", flags, None).context(format_args!("cannot mount {}", path.display()))
}

/// Makes the namespaces. The next child is the first in the PID namespace.
pub(super) fn unshare(sandbox: &mut SandboxConfig) -> io::Result<()> {
    if sandbox.ids == IdRange::SINGLE {
        ids::unshare_as_root().context(NO_USER_NAMESPACE)?;
    }
    let mut namespaces = UnshareFlags::NEWUTS;
    namespaces.set(UnshareFlags::NEWNET, sandbox.own_network);
    namespaces.set(UnshareFlags::NEWIPC, sandbox.own_ipc);
    if sandbox.own_users {
        let owned = std::mem::replace(&mut namespaces, UnshareFlags::empty());
        sandbox.users = Some(PodUsers::create(sandbox.id, owned).context("cannot make the pod's user namespace")?);
    }
    namespaces.insert(UnshareFlags::NEWNS);
    namespaces.set(UnshareFlags::NEWPID, sandbox.processes != PidNamespace::Machine);
    sys::unshare(namespaces).context("cannot make the pod's namespaces (the node needs CAP_SYS_ADMIN)")
}

/// Sets the namespaces up, and returns the shim's pid as the node sees it.
pub(super) fn set_up(sandbox: &SandboxConfig, dir: &PodDir) -> io::Result<i32> {
    let identity = ProcessIdentity::of("self")?;
    // In this order, the node can kill a new shim at any moment: with the spawner's process group, or by its pid.
    dir.write_shim(&identity)?;
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC).context("/")?;
    if sandbox.processes != PidNamespace::Machine {
        mount_procfs(Path::new("/proc"))?;
    }
    tmpfs(&dir.memory(), "mode=700")?;
    // Containers may write to their hosts and resolver files.
    tmpfs(&dir.memory().join("etc"), "mode=700,size=64m")?;
    let shm = dir.memory().join("shm");
    tmpfs(&shm, "mode=1777,size=64m")?;
    sys::restrict_mount(paths::handle(&shm)?.as_fd(), libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC, false)?;
    rustix::system::sethostname(sandbox.hostname.as_bytes()).context("cannot set the host name")?;
    if sandbox.own_network {
        sys::raise_loopback().context("cannot bring up the loopback interface")?;
    }
    for (name, value) in &sandbox.sysctls {
        let of_groups = sandbox.users.as_ref().filter(|_| name == "net/ipv4/ping_group_range");
        let value = of_groups.map_or_else(|| value.clone(), |users| users.ids_outside(value));
        let set = || fs::write(Path::new("/proc/sys").join(name), &value);
        let of_ipc = sandbox.users.as_ref().filter(|_| name.starts_with("kernel/"));
        of_ipc.map_or_else(set, |users| users.as_root(set)).context(format_args!("cannot set the sysctl {name}"))?;
    }
    // If memory runs out, the containers should go first. Only a privileged shim may ask for that.
    let _ = fs::write("/proc/self/oom_score_adj", "-998");
    Ok(identity.pid)
}

/// The first process of a PID namespace that the pod's containers share.
pub(super) struct Pause {
    pub(super) pid: Pid,
    pub(super) namespace: OwnedFd,
}

impl Pause {
    pub(super) fn start(sandbox: &SandboxConfig, dir: &PodDir) -> io::Result<Self> {
        let helper = Helper::spawn(&[], || {
            sys::unshare(UnshareFlags::NEWPID)?;
            let (ours, theirs) = wire::pair()?;
            let pid = sys::fork(|| match isolate_pause_process(sandbox, dir) {
                Ok(()) => {
                    sys::reset_signals(&[libc::SIGCHLD]);
                    sys::close_all();
                    loop {
                        rustix::event::pause();
                    }
                }
                Err(error) => drop(wire::send(&theirs, &Some(error.to_string()), &[])),
            })?;
            drop(theirs);
            launch::receive(ours.as_fd())?;
            let namespace = File::open("/proc/self/ns/pid_for_children")?.into();
            Ok(Launched { kept: Some(namespace), ..Launched::new(pid) })
        })?;
        process::waitpid(Some(helper.pid), process::WaitOptions::empty())?;
        match helper.result() {
            Some(Ok(Launched { pid, kept: Some(namespace), .. })) => Ok(Self { pid, namespace }),
            Some(Err(message)) => Err(io::Error::other(format!("cannot start the pause process: {message}"))),
            _ => Err(io::Error::other("the pause process was killed")),
        }
    }
}

/// Gives up all files and privileges, since containers can see the pause process and may trace it.
fn isolate_pause_process(sandbox: &SandboxConfig, dir: &PodDir) -> io::Result<()> {
    rustix::thread::set_name(c"pause")?;
    let procfs = SharedPids::procfs_of_pause(dir);
    fs::create_dir(&procfs).context(procfs.display())?;
    mount_procfs(&procfs)?;
    sys::unshare(UnshareFlags::NEWNS)?;
    if let Some(pod) = &sandbox.cgroup {
        let cgroup = pod.child("pause");
        // Version 1 refuses a CPU limit above the pod's, which then covers the pause process anyway.
        cgroup
            .create_leaf(PAUSE_LIMITS)
            .or_else(|_| cgroup.create_leaf(Limits { cpu_millis: None, ..PAUSE_LIMITS }))?;
        cgroup.join()?;
    }
    mount::mount("tmpfs", dir.memory(), "tmpfs", MountFlags::RDONLY, None)?;
    process::chdir(dir.memory())?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    let as_account = !(sandbox.ids.has_user(PAUSE_USER) && sandbox.ids.has_group(PAUSE_USER));
    let program =
        Program { uid: PAUSE_USER, gid: PAUSE_USER, as_account, no_new_privileges: true, ..Program::default() };
    launch::drop_privileges(&program, sandbox.rootless)?;
    Ok(process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?)
}
