//! A PID namespace in which the pod has processes already, and its `/proc`.
//!
//! A procfs shows the namespace of whoever makes it, and making one takes a privilege that nothing in there may have.
//! So a container that joins gets a copy of a procfs that was made before any of the pod's programs ran.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use outrigger_fs::Context;
use rustix::fs::{AtFlags, CWD, PROC_SUPER_MAGIC};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::linux::procfs::mount_namespace;
use crate::linux::sys;
use crate::protocol::records::PodDir;

/// A PID namespace for a container to join.
pub(crate) struct SharedPids {
    namespace: OwnedFd,
    procfs: Procfs,
}

/// Where the namespace's procfs is.
enum Procfs {
    /// At this path among the shim's mounts.
    OfPause(PathBuf),
    /// At `/proc` in this mount namespace.
    OfContainer(File),
}

impl SharedPids {
    /// Where the pause process leaves its procfs.
    pub(crate) fn procfs_of_pause(pod: &PodDir) -> PathBuf {
        pod.memory().join("proc")
    }

    pub(crate) fn of_pause(namespace: OwnedFd, pod: &PodDir) -> Self {
        Self { namespace, procfs: Procfs::OfPause(Self::procfs_of_pause(pod)) }
    }

    pub(crate) fn of_container(container: Pid) -> io::Result<Self> {
        let namespace = File::open(format!("/proc/{}/ns/pid", container.as_raw_pid()))?.into();
        Ok(Self { namespace, procfs: Procfs::OfContainer(mount_namespace(container)?) })
    }

    pub(crate) fn fds(&self) -> Vec<BorrowedFd<'_>> {
        match &self.procfs {
            Procfs::OfPause(_) => vec![self.namespace.as_fd()],
            Procfs::OfContainer(mounts) => vec![self.namespace.as_fd(), mounts.as_fd()],
        }
    }

    /// Puts this process's next children in the namespace.
    pub(super) fn enter(&self) -> io::Result<()> {
        move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::ProcessID))
            .context("cannot join the PID namespace")
    }

    /// A copy of the procfs that is not attached anywhere yet. May change the working folder.
    pub(super) fn copy_procfs(&self) -> io::Result<OwnedFd> {
        match &self.procfs {
            Procfs::OfPause(path) => copy_mount(path),
            Procfs::OfContainer(mounts) => self.copy_from(mounts),
        }
        .context("cannot share the /proc of the PID namespace")
    }

    fn copy_from(&self, mounts: &File) -> io::Result<OwnedFd> {
        let enter = |mounts: &File| move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount));
        let own = File::open("/proc/self/ns/mnt")?;
        enter(mounts)?;
        let copy = copy_mount(Path::new("/proc"))?;
        enter(&own)?;
        let wanted = rustix::fs::fstat(&self.namespace)?.st_ino;
        if rustix::fs::fstatfs(&copy)?.f_type != PROC_SUPER_MAGIC
            || rustix::fs::statat(&copy, "1/ns/pid", AtFlags::empty())?.st_ino != wanted
        {
            return Err(io::Error::other("the target container has something else mounted there"));
        }
        let restrictions = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
        sys::restrict_mount(copy.as_fd(), restrictions, false).map(|()| copy)
    }
}

/// Without the mounts beneath it, since each container masks its own files, unless a user namespace has locked them.
fn copy_mount(path: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    match open_tree(CWD, path, flags) {
        Err(rustix::io::Errno::INVAL) => Ok(open_tree(CWD, path, flags | OpenTreeFlags::AT_RECURSIVE)?),
        copy => Ok(copy?),
    }
}
