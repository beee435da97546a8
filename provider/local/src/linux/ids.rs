//! The user and group ids that a user namespace has.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

use outrigger_fs::Context;
use rustix::fs::{Mode, OFlags};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::linux::{paths, sys};

/// How many users and groups there are, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct IdRange {
    pub(crate) users: u32,
    pub(crate) groups: u32,
}

impl IdRange {
    /// Those of the machine.
    pub(crate) const ALL: Self = Self { users: u32::MAX, groups: u32::MAX };
    /// Only the node's own account.
    pub(crate) const SINGLE: Self = Self { users: 1, groups: 1 };

    /// Those of a process's user namespace. `process` is a pid or `self`.
    pub(crate) fn of(process: &str) -> io::Result<Self> {
        let count = |file| fs::read_to_string(format!("/proc/{process}/{file}")).map(|map| count_from_zero(&map));
        Ok(Self { users: count("uid_map")?, groups: count("gid_map")? })
    }

    pub(crate) fn has_user(self, uid: u32) -> bool {
        uid < self.users
    }

    pub(crate) fn has_group(self, gid: u32) -> bool {
        gid < self.groups
    }

    /// Whether they are an ordinary account's and its subordinate ids.
    pub(crate) fn is_subordinate(self) -> bool {
        self != Self::ALL && self.users > 1 && self.groups > 1
    }
}

/// How many ids a `uid_map` or `gid_map` has before its first gap.
fn count_from_zero(map: &str) -> u32 {
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u32>().ok());
        numbers.next()?.zip(numbers.nth(1)?)
    };
    let mut ranges: Vec<_> = map.lines().filter_map(range).collect();
    ranges.sort_unstable();
    ranges.into_iter().fold(0, |end, (first, count)| if first == end { end.saturating_add(count) } else { end })
}

/// Enters a new user namespace whose only user and group are this process's own, under the numbers `uid` and `gid`.
///
/// `own` is this process's folder in `/proc`.
pub(crate) fn unshare_as(own: BorrowedFd<'_>, uid: u32, gid: u32) -> io::Result<()> {
    let (users, groups) = (format!("{uid} {} 1", geteuid().as_raw()), format!("{gid} {} 1", getegid().as_raw()));
    sys::unshare(UnshareFlags::NEWUSER)?;
    for (name, text) in [("setgroups", "deny"), ("uid_map", &users), ("gid_map", &groups)] {
        let file = rustix::fs::openat(own, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()).context(name)?;
        File::from(file).write_all(text.as_bytes()).context(name)?;
    }
    Ok(())
}

/// The same with the process as root.
pub(crate) fn unshare_as_root() -> io::Result<()> {
    unshare_as(paths::handle("/proc/self".as_ref())?.as_fd(), 0, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_counted_up_to_the_first_gap() {
        for (map, count) in [
            ("         0          0 4294967295\n", u32::MAX),
            ("1 100000 65536\n0 1000 1\n65537 300000 10\n", 65547),
            ("0 1000 1\n5 100000 65536\n", 1),
            ("1000 1000 1\n", 0),
            ("", 0),
        ] {
            assert_eq!(count_from_zero(map), count, "{map}");
        }
    }
}
