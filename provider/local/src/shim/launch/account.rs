//! The user namespace of a container whose user the sandbox lacks. It shows the node's account as that user.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use outrigger_fs::Context;
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::linux::{ids, paths};
use crate::protocol::Program;

pub(super) enum AccountNamespace {
    /// With this process's folder in `/proc`, which the container's own `/proc` may not show.
    New { own: OwnedFd, uid: u32, gid: u32 },
    /// That of another container with the same user, so that the two may inspect each other's processes.
    Shared(File),
}

/// The account is root in the shim's own namespace.
pub(super) fn is_needed(program: &Program) -> bool {
    program.as_account && (program.uid, program.gid) != (0, 0)
}

impl AccountNamespace {
    /// Call it while `/proc` is still the shim's.
    pub(super) fn prepare(program: &Program, siblings: &[Pid]) -> io::Result<Option<Self>> {
        let maps = |pid: &Pid, file: &str, id: u32| {
            let map = fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_pid())).unwrap_or_default();
            map.split_whitespace().eq([&*id.to_string(), "0", "1"])
        };
        let has_same_user = |pid: &&Pid| maps(pid, "uid_map", program.uid) && maps(pid, "gid_map", program.gid);
        let open = |pid: &Pid| File::open(format!("/proc/{}/ns/user", pid.as_raw_pid())).ok();
        let prepare = || match siblings.iter().filter(has_same_user).find_map(open) {
            Some(namespace) => Ok(Self::Shared(namespace)),
            None => Ok(Self::New { own: paths::handle(Path::new("/proc/self"))?, uid: program.uid, gid: program.gid }),
        };
        is_needed(program).then(prepare).transpose()
    }

    /// Call it last: the process has no power over its mounts afterwards.
    pub(super) fn enter(self) -> io::Result<()> {
        match self {
            Self::New { own, uid, gid } => ids::unshare_as(own.as_fd(), uid, gid),
            Self::Shared(it) => {
                move_into_link_name_space(it.as_fd(), Some(LinkNameSpaceType::User)).map_err(Into::into)
            }
        }
        .context("cannot enter a user namespace for the container's user")
    }
}
