//! The user namespace of a pod with `hostUsers: false`, whose ids are no other pod's and none of the machine's.
//!
//! It owns the pod's network, IPC and host name. The shim stays the machine's root, and a container enters last, once
//! its mounts are made. Files keep their owners on disk: idmapped mounts shift them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};

use nix::unistd;
use outrigger_fs::Context;
use rustix::fs::FileType;
use rustix::process::{self, Gid, Pid, PidfdFlags, Uid, WaitOptions};
use rustix::stdio;
use rustix::thread::{self, LinkNameSpaceType, ThreadNameSpaceType, UnshareFlags};

use crate::linux::{paths, sys};

const IDS_PER_POD: u32 = 65536;
/// Above the subordinate ids that `useradd` gives out, and within those that systemd leaves to containers.
const FIRST_ID: u32 = 1 << 30;
const RANGES: u32 = 8192;

#[derive(Debug)]
pub(crate) struct PodUsers {
    namespace: OwnedFd,
    /// The machine's number for the pod's root, as a user and as a group.
    pub(crate) root: u32,
    /// Its abstract name keeps the range from every other pod of the machine, for just as long as the shim lives.
    _reservation: UnixDatagram,
}

fn reserve(seed: u64) -> io::Result<(u32, UnixDatagram)> {
    for range in (0..RANGES).map(|step| (seed as u32).wrapping_add(step) % RANGES) {
        let root = FIRST_ID + range * IDS_PER_POD;
        match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("outrigger-ids-{root}"))?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => {
                return bound.and_then(|socket| socket.shutdown(std::net::Shutdown::Both).map(|()| (root, socket)));
            }
        }
    }
    Err(io::Error::other(format!("all {RANGES} ranges of ids are in use")))
}

impl PodUsers {
    /// Makes the namespace, and takes this process into new `owned` ones that belong to it.
    pub(crate) fn create(seed: u64, owned: UnshareFlags) -> io::Result<Self> {
        let (root, _reservation) = reserve(seed)?;
        let (mut ours, mut theirs) = UnixStream::pair()?;
        let child = sys::fork(|| {
            sys::close_all_but(&[theirs.as_fd()]);
            let failure = sys::unshare(UnshareFlags::NEWUSER | owned).err().and_then(|error| error.raw_os_error());
            // It keeps the namespaces until its parent hangs up.
            let _ = theirs.write_all(&failure.unwrap_or(0).to_ne_bytes()).and_then(|()| theirs.read(&mut [0]));
        })?;
        drop(theirs);
        let mut failure = [0; size_of::<i32>()];
        let namespace = ours.read_exact(&mut failure).and_then(|()| match i32::from_ne_bytes(failure) {
            0 => map_and_join(child, root, owned),
            errno => Err(io::Error::from_raw_os_error(errno)),
        });
        drop(ours);
        process::waitpid(Some(child), WaitOptions::empty())?;
        Ok(Self { namespace: namespace?, root, _reservation })
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    /// Makes the files of a mount that is not attached yet look to the pod as they do to the machine.
    pub(crate) fn idmap(&self, mount: BorrowedFd<'_>) -> io::Result<()> {
        sys::idmap_mount(mount, self.fd())
            .context("hostUsers: false needs Linux 6.3, and file systems that have idmapped mounts")
    }

    /// Runs `work` with all privileges, and the files that it makes belong to the pod's root.
    pub(crate) fn owning_new_files<T>(users: Option<&Self>, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let Some(users) = users else { return work() };
        let capabilities = thread::capabilities(None)?;
        let switch = |id: u32| {
            let _ = (unistd::setfsgid(id.into()), unistd::setfsuid(id.into()));
            thread::set_capabilities(None, capabilities)
        };
        switch(users.root)?;
        let outcome = work();
        switch(0)?;
        outcome
    }

    /// Runs `work` as the pod's root, who alone may set the limits of its IPC.
    pub(crate) fn as_root(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        unistd::seteuid(self.root.into())?;
        let outcome = work();
        unistd::seteuid(0.into())?;
        outcome
    }

    /// The machine's numbers for a list of the pod's ids. What is not a number stays, for the kernel to refuse.
    pub(crate) fn ids_outside(&self, ids: &str) -> String {
        let outside =
            |id: &str| id.parse().map_or(id.into(), |id: u32| (self.root + id.min(IDS_PER_POD - 1)).to_string());
        ids.split_whitespace().map(outside).collect::<Vec<_>>().join(" ")
    }

    /// Gives the pod's root the pipes on this process's standard streams, so that it can give them to its user.
    pub(crate) fn give_streams(&self) -> io::Result<()> {
        for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
            if paths::kind(stream)? == FileType::Fifo {
                rustix::fs::fchown(stream, Some(Uid::from_raw(self.root)), Some(Gid::from_raw(self.root)))?;
            }
        }
        Ok(())
    }

    /// Makes this process the pod's root, with a copy of its mounts that it may add to but not undo.
    pub(crate) fn enter(&self) -> io::Result<()> {
        thread::move_into_link_name_space(self.fd(), Some(LinkNameSpaceType::User))?;
        become_root()?;
        sys::unshare(UnshareFlags::NEWNS)
    }
}

/// For a process that has just entered the namespace, in which it is nobody so far.
pub(crate) fn become_root() -> io::Result<()> {
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    Ok(thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?)
}

fn map_and_join(child: Pid, root: u32, owned: UnshareFlags) -> io::Result<OwnedFd> {
    let folder = format!("/proc/{}", child.as_raw_pid());
    for map in ["uid_map", "gid_map"] {
        fs::write(format!("{folder}/{map}"), format!("0 {root} {IDS_PER_POD}")).context(map)?;
    }
    let pidfd = process::pidfd_open(child, PidfdFlags::empty())?;
    thread::move_into_thread_name_spaces(pidfd.as_fd(), ThreadNameSpaceType::from_bits_retain(owned.bits()))?;
    Ok(File::open(format!("{folder}/ns/user"))?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_pods_never_share_a_range() {
        let seed = std::process::id().into();
        let (first, second) = (reserve(seed).unwrap(), reserve(seed).unwrap());
        assert!(first.0.abs_diff(second.0) >= IDS_PER_POD && first.0.min(second.0) >= FIRST_ID);
    }
}
