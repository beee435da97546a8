//! What `/proc` says about processes.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use outrigger_contract::Usage;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

/// The number after `key` in a file of `key value` lines.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == key).and(words.next())?.parse().ok()
    })
}

pub(crate) fn ticks(count: u64) -> Duration {
    Duration::from_millis(count.saturating_mul(1000) / rustix::param::clock_ticks_per_second())
}

/// A number of `/proc/PID/stat`, counted as in proc(5). The name before it may hold spaces and brackets.
fn stat_field(stat: &str, number: usize) -> u64 {
    let field = stat.rsplit_once(')').and_then(|(_, rest)| rest.split_whitespace().nth(number - 3));
    field.and_then(|field| field.parse().ok()).unwrap_or_default()
}

/// Names one process for good, which a pid alone does not.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProcessIdentity {
    boot: String,
    pub(crate) pid: i32,
    start: u64,
}

impl ProcessIdentity {
    /// `process` is a pid or `self`. The pid is the one in the namespace that `/proc` belongs to.
    pub(crate) fn of(process: &str) -> io::Result<Self> {
        let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
        let pid = stat.split(' ').next().unwrap_or_default().parse().map_err(io::Error::other)?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into();
        Ok(Self { boot, pid, start: stat_field(&stat, 22) })
    }

    /// A pidfd of the process, unless it is gone.
    pub(crate) fn open(&self) -> io::Result<Option<OwnedFd>> {
        let Some(pid) = Pid::from_raw(self.pid.max(0)) else { return Ok(None) };
        let pidfd = match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            other => other?,
        };
        Ok(Self::of(&self.pid.to_string()).is_ok_and(|now| now == *self).then_some(pidfd))
    }
}

/// Tells a container's processes from others where there is no cgroup to do so.
pub(crate) fn mount_namespace(pid: Pid) -> io::Result<fs::File> {
    fs::File::open(format!("/proc/{}/ns/mnt", pid.as_raw_pid()))
}

pub(crate) fn network_namespace(pid: i32) -> io::Result<fs::File> {
    fs::File::open(format!("/proc/{pid}/ns/net"))
}

/// The processes in a mount namespace.
pub(crate) fn members(namespace: &fs::File) -> io::Result<Vec<Pid>> {
    let wanted = namespace.metadata()?.ino();
    let inside = |entry: &fs::DirEntry| fs::metadata(entry.path().join("ns/mnt")).is_ok_and(|ns| ns.ino() == wanted);
    let pid = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    Ok(fs::read_dir("/proc")?.flatten().filter(inside).filter_map(pid).collect())
}

/// The resident memory of some processes, and their CPU time with that of the children they have reaped.
pub(crate) fn usage(pids: &[Pid]) -> Usage {
    let (mut cpu, mut pages) = (0, 0);
    for stat in pids.iter().filter_map(|pid| fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()) {
        cpu += (14..=17).map(|number| stat_field(&stat, number)).sum::<u64>();
        pages += stat_field(&stat, 24);
    }
    Usage::new(ticks(cpu), pages * rustix::param::page_size() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_or_another_boot_is_another_process() {
        let own = || ProcessIdentity::of("self").unwrap();
        assert!(own().open().unwrap().is_some());
        assert!(ProcessIdentity { start: own().start + 1, ..own() }.open().unwrap().is_none());
        assert!(ProcessIdentity { boot: "other".into(), ..own() }.open().unwrap().is_none());
    }

    #[test]
    fn a_process_name_cannot_shift_the_fields() {
        assert_eq!(stat_field("7 (a) 9 (b) S 42 5", 4), 42);
    }
}
