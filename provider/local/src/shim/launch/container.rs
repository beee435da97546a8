//! Making a container from its bundle.
//!
//! libcontainer builds the root from the bundle, which is where an image's own paths must be resolved with care. Its
//! container life cycle is not used: that would double the time of a launch, with a third process and a machine-wide
//! cgroup lock.

use std::error::Error;
use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use libcontainer::rootfs::RootFS;
use libcontainer::syscall::syscall::create_syscall;
use oci_spec::runtime::{Linux, Mount, Spec};
use outrigger_fs::Context;
use rustix::fs::FileType;
use rustix::mount::{self, MountFlags, MoveMountFlags};
use rustix::thread::UnshareFlags;

use super::account::AccountNamespace;
use super::child::{Child, Plan};
use super::pre_exec::{open_dev_null, replace_null_streams};
use super::rootfs::{ROOT, detached};
use super::{Launch, SharedPids, Started, hooks};
use crate::linux::paths;
use crate::linux::pod_users::PodUsers;
use crate::linux::sys;
use crate::protocol::{ContainerConfig, PidNamespace};

const DEFAULT_DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/urandom", "/dev/random"];

/// Builds the container while `commit` runs, and starts its program only once that has succeeded.
pub(super) fn start(
    launch: &Launch<'_>,
    container: &ContainerConfig,
    spec: &Spec,
    commit: impl FnOnce() -> io::Result<()>,
) -> io::Result<Started> {
    if launch.processes.is_none() && launch.sandbox.processes != PidNamespace::Machine {
        sys::unshare(UnshareFlags::NEWPID).context("cannot make a PID namespace")?;
    }
    let keep: Vec<_> = launch.namespace_fds().collect();
    let (program, rootless) = (&container.program, launch.sandbox.rootless);
    let plan = Plan { program, tty: container.tty, rootless, joins: launch.processes.is_some(), keep: &keep };
    let child = Child::spawn(&plan, || {
        let account =
            AccountNamespace::prepare(program, if launch.processes.is_some() { launch.siblings } else { &[] })?;
        let users = launch.sandbox.users.as_ref();
        PodUsers::owning_new_files(users, || build(launch, container, spec))?;
        launch.processes.map_or(Ok(()), SharedPids::enter)?;
        users.map_or(Ok(()), PodUsers::enter).context("cannot enter the pod's user namespace")?;
        account.map_or(Ok(()), AccountNamespace::enter)
    })?;
    match commit() {
        Ok(()) => child.run(),
        Err(error) => child.cancel().and(Err(error)),
    }
}

/// Takes this process from the stage into the container.
fn build(launch: &Launch<'_>, container: &ContainerConfig, spec: &Spec) -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS).context("cannot make a mount namespace")?;
    let root = std::path::absolute(ROOT)?;
    // Without root no device can be made, so the machine's are mounted.
    let bind_devices = launch.sandbox.rootless;
    // libcontainer makes these after the mounts, and fails if a volume is in the place of one.
    let is_device = |mount: &Mount| DEFAULT_DEVICES.iter().any(|path| mount.destination() == Path::new(path));
    let (over_devices, others): (Vec<_>, _) = spec.mounts().iter().flatten().cloned().partition(is_device);
    let mut first = spec.clone();
    RootFS::new()
        .prepare_rootfs(first.set_mounts(Some(others)), &root, bind_devices, false)
        .map_err(|error| with_causes(&error))?;
    for volume in over_devices {
        let tree = detached(paths::handle(volume.source().as_deref().unwrap_or(Path::new("")))?.as_fd())?;
        let target = paths::in_root(paths::handle(&root)?.as_fd(), volume.destination())?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        mount::move_mount(&tree, "", &target, "", flags).context(volume.destination().display())?;
    }
    hooks::run(&container.hooks, launch.name, spec)?;
    // Late, so that a small CPU limit does not slow the launch.
    if let Some(cgroup) = launch.cgroup {
        cgroup.join()?;
        if cgroup.unified() {
            sys::unshare(UnshareFlags::NEWCGROUP).context("cannot make a cgroup namespace")?;
        }
    }
    create_syscall().pivot_rootfs(&root).map_err(|error| with_causes(&error))?;
    let null = open_dev_null()?;
    replace_null_streams(null.as_fd())?;
    spec.linux().iter().try_for_each(|linux| mask_paths(linux, null.as_fd()))?;
    let cwd = &container.program.cwd;
    fs::create_dir_all(cwd).context(format_args!("working directory {}", cwd.display()))?;
    let restrict = |path: &str, flags| sys::restrict_mount(paths::handle(Path::new(path))?.as_fd(), flags, false);
    if !container.privileged {
        // Each standard device gets a mount of its own, and any other that is made in `/dev` will not open.
        for device in ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"] {
            mount::mount_bind(device, device).context(device)?;
        }
        restrict("/dev", libc::MOUNT_ATTR_NODEV)?;
    }
    if container.read_only { restrict("/", libc::MOUNT_ATTR_RDONLY) } else { Ok(()) }
}

/// Applies the bundle's read-only and masked paths, of which a kernel may lack any.
fn mask_paths(linux: &Linux, null: BorrowedFd<'_>) -> io::Result<()> {
    let cover = |target: &OwnedFd, tree: OwnedFd| {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        mount::move_mount(tree, "", target, "", flags)
    };
    for path in linux.readonly_paths().iter().flatten() {
        let Some(target) = outrigger_fs::unless_missing(paths::handle(Path::new(path)))? else { continue };
        let flags =
            libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
        let copy = detached(target.as_fd()).context(path)?;
        sys::restrict_mount(copy.as_fd(), flags, true).context(path)?;
        cover(&target, copy).context(path)?;
    }
    for path in linux.masked_paths().iter().flatten() {
        let Some(target) = outrigger_fs::unless_missing(paths::handle(Path::new(path)))? else { continue };
        match paths::kind(&target)? {
            FileType::Directory => mount::mount("tmpfs", path.as_str(), "tmpfs", MountFlags::RDONLY, None),
            _ => cover(&target, detached(null)?),
        }
        .context(format_args!("cannot mask {path}"))?;
    }
    Ok(())
}

/// An error with each cause that its own text leaves out.
fn with_causes(error: &(dyn Error + 'static)) -> io::Error {
    let mut text = String::from("cannot create the container");
    for cause in std::iter::successors(Some(error), |error| (*error).source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    io::Error::other(text)
}
