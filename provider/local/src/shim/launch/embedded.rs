//! Making a container with one fork, where the node can write cgroups.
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
use oci_spec::runtime::{Linux, Spec};
use outrigger_fs::Context;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::mount::{self, MountFlags, MoveMountFlags};
use rustix::process::{self, DumpableBehavior, WaitOptions};
use rustix::stdio;
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};

use super::program::{exec_program, outcome};
use super::rootfs::{ROOT, detached};
use super::{Launch, Started};
use crate::linux::cgroup::Cgroup;
use crate::linux::paths;
use crate::linux::sys;
use crate::protocol::wire;
use crate::protocol::{ContainerConfig, PidNamespace};

/// Builds the container while `commit` runs, and starts its program only once that has succeeded.
pub(super) fn start(
    launch: &Launch<'_>,
    container: &ContainerConfig,
    spec: &Spec,
    commit: impl FnOnce() -> io::Result<()>,
) -> io::Result<Started> {
    // Other containers must not reach the machine through the child's `/proc` entries.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    match launch.processes {
        _ if launch.sandbox.processes == PidNamespace::Machine => {}
        Some(shared) => thread::move_into_link_name_space(shared, Some(LinkNameSpaceType::ProcessID))
            .context("cannot join the PID namespace")?,
        None => sys::unshare(UnshareFlags::NEWPID).context("cannot make a PID namespace")?,
    }
    let (ours, theirs) = wire::pair()?;
    let pid = sys::fork(|| {
        exec_program(&container.program, container.tty, false, theirs.as_fd(), || {
            let built = build(launch.cgroup, container, spec);
            // Even after a failure: a socket that closes with a message unread loses what it has sent.
            wire::receive::<()>(&theirs)?.map_or_else(|| Err(io::Error::other("the launch was given up")), |_| built)
        })
    })?;
    drop(theirs);
    if let Err(error) = commit() {
        sys::kill(pid, libc::SIGKILL);
        process::waitpid(Some(pid), WaitOptions::empty())?;
        return Err(error);
    }
    // A child that has been killed meanwhile is reaped as any container is.
    let _ = wire::send(&ours, &(), &[]);
    Ok((pid, outcome(ours.as_fd())?))
}

/// Takes this process from the stage into the container.
fn build(cgroup: Option<&Cgroup>, container: &ContainerConfig, spec: &Spec) -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS).context("cannot make a mount namespace")?;
    let root = std::path::absolute(ROOT)?;
    RootFS::new().prepare_rootfs(spec, &root, false, false).map_err(|error| with_causes(&error))?;
    // Late, so that a small CPU limit does not slow the launch.
    if let Some(cgroup) = cgroup {
        cgroup.join()?;
        if cgroup.unified() {
            sys::unshare(UnshareFlags::NEWCGROUP).context("cannot make a cgroup namespace")?;
        }
    }
    create_syscall().pivot_rootfs(&root).map_err(|error| with_causes(&error))?;
    let null = reopen_dev_null()?;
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

/// Opens the container's null device, and puts it on the streams that have the machine's, whose mode it could change.
fn reopen_dev_null() -> io::Result<OwnedFd> {
    let is_null = |fd: BorrowedFd<'_>| {
        let found = rustix::fs::fstat(fd)?;
        let device = FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice;
        io::Result::Ok(device && found.st_rdev == rustix::fs::makedev(1, 3))
    };
    let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
    let null = rustix::fs::open("/dev/null", flags, Mode::empty()).context("/dev/null")?;
    // A volume may have put anything there, and it is about to be mounted over the kernel's files.
    if !is_null(null.as_fd())? {
        return Err(io::Error::other("the container's /dev/null is not the null device"));
    }
    if is_null(stdio::stdin())? {
        stdio::dup2_stdin(&null)?;
    }
    if is_null(stdio::stdout())? {
        stdio::dup2_stdout(&null)?;
    }
    if is_null(stdio::stderr())? {
        stdio::dup2_stderr(&null)?;
    }
    Ok(null)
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
