//! Makes the node root of a user namespace that holds its account's subordinate ids.
//!
//! There it can give files to containers' users and delete what they have made, with the same code as under root.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use nix::unistd::{Uid, User};
use outrigger_fs::Context;
use rustix::process::{WaitOptions, getegid, geteuid, waitpid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::run;
use crate::linux::ids::IdRange;
use crate::linux::sys;
use crate::protocol::records::{self, PodDir};
use crate::protocol::wire;

/// The kernel takes 340 lines in a map.
const MAX_RANGES: usize = 32;

static REFUSAL: OnceLock<String> = OnceLock::new();

/// Why this process has no subordinate ids, and the remedy, if it has asked for them.
pub(crate) fn refusal() -> Option<&'static str> {
    REFUSAL.get().map(String::as_str)
}

/// Enters a user namespace with the account's subordinate ids, if it has any. Call it before threads start.
///
/// It is the namespace of the pods that run in the backend's folder `root`, since only from there can their processes
/// be inspected.
pub fn enter_user_namespace(root: Option<&Path>) {
    if geteuid().is_root() {
        return;
    }
    let enter = |namespace: File| Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?);
    if let Some(Ok(())) = root.and_then(namespace_of_pods).map(enter) {
        return;
    }
    if let Err(error) = create_namespace().and_then(enter) {
        let _ = REFUSAL.set(error.to_string());
    }
}

fn namespace_of_pods(root: &Path) -> Option<File> {
    let pods = root.join(records::PODS);
    records::uids(&pods).ok()?.into_iter().find_map(|uid| {
        let shim = PodDir(pods.join(uid.as_str())).shim().ok()??;
        let namespace = File::open(format!("/proc/{}/ns/user", shim.pid)).ok()?;
        let has_ids = IdRange::of(&shim.pid.to_string()).ok()?.is_subordinate();
        // Checked last, so that the pid was the shim's all along.
        (has_ids && shim.open().ok()?.is_some()).then_some(namespace)
    })
}

/// A child makes the namespace, so that this process stays as it is if the ids cannot be mapped.
fn create_namespace() -> io::Result<File> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let name = User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name);
    let map = |file: &str, own: u32| {
        let ranges = ranges(&fs::read_to_string(file).unwrap_or_default(), &name, uid);
        let remedy = format!("usermod --add-subuids FIRST-LAST --add-subgids FIRST-LAST {name}");
        let missing = || io::Error::other(format!("{file} has no ids for {name}: as root, run `{remedy}`"));
        if ranges.is_empty() { Err(missing()) } else { Ok(map_arguments(own, &ranges)) }
    };
    let maps = [("newuidmap", map("/etc/subuid", uid)?), ("newgidmap", map("/etc/subgid", gid)?)];
    let (ours, theirs) = wire::pair()?;
    let child = sys::fork(|| hold_namespace(&theirs))?;
    drop(theirs);
    let pid = child.as_raw_pid().to_string();
    let map_ids = || {
        if let Some((Some(failure), _)) = wire::receive::<Option<String>>(&ours)? {
            return Err(io::Error::other(format!("cannot make a user namespace: {failure}")));
        }
        for (program, arguments) in maps {
            run(Command::new(program).arg(&pid).args(arguments))
                .context("newuidmap and newgidmap must be installed (the package uidmap or shadow-utils) and work")?;
        }
        File::open(format!("/proc/{pid}/ns/user"))
    };
    let namespace = map_ids();
    drop(ours);
    waitpid(Some(child), WaitOptions::empty())?;
    namespace
}

/// Says whether it has made a namespace, and stays in it until the socket closes.
fn hold_namespace(parent: &OwnedFd) {
    sys::close_all_but(&[parent.as_fd()]);
    // A security module may grant the namespace and no capability in it, which the second call shows.
    let made = sys::unshare(UnshareFlags::NEWUSER).and_then(|()| sys::unshare(UnshareFlags::NEWNS));
    if wire::send(parent, &made.err().map(|error| error.to_string()), &[]).is_ok() {
        let _ = wire::receive::<()>(parent);
    }
}

/// The first id and the length of each range that a subuid(5) file gives the account.
fn ranges(file: &str, name: &str, uid: u32) -> Vec<(u32, u32)> {
    let mut found: Vec<(u32, u32)> = Vec::new();
    for line in file.lines() {
        if let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..]
            && (owner == name || owner.parse() == Ok(uid))
            && let (Ok(first), Ok(count @ 1..)) = (first.parse::<u32>(), count.parse())
            && let Some(end) = first.checked_add(count)
            // The kernel refuses ranges that overlap, as when an account is listed by both name and number.
            && found.iter().all(|(other, length)| end <= *other || other + length <= first)
            && found.len() < MAX_RANGES
        {
            found.push((first, count));
        }
    }
    found
}

/// The account becomes id 0, and its ranges follow without a gap.
fn map_arguments(own: u32, ranges: &[(u32, u32)]) -> Vec<String> {
    let (mut arguments, mut next) = (Vec::new(), 0u32);
    for (first, count) in [(own, 1)].iter().chain(ranges) {
        arguments.extend([next, *first, *count].map(|number| number.to_string()));
        next = next.saturating_add(*count);
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_accounts_ranges_follow_its_own_id() {
        let file = "# note\nother:100000:65536\nann:200000:65536\r\n1000:200000:65536\nann:x:1\nann:9:0\n\
            ann:4294967295:2\n1000:400000:10\n";
        assert_eq!(
            map_arguments(1000, &ranges(file, "ann", 1000)).join(" "),
            "0 1000 1 1 200000 65536 65537 400000 10"
        );
    }
}
