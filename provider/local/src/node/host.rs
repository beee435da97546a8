//! The machine: what it lets this process do, what it has, and what is in use.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`, or once as the node starts")]

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::{Availability, EvictionSignal, Feature, NodeProfile, Pressure, Result, Support, Usage};
use outrigger_fs::Context;

use crate::linux::cgroup::Cgroup;
use crate::linux::ids::IdRange;
use crate::linux::procfs::{field, ticks};
use crate::node::settings::Settings;

/// The kubelet's threshold for memory.
const LOW_MEMORY_KIB: u64 = 100 << 10;
/// A disk is short when under a tenth of it is free, as for the kubelet, unless that is still more than this.
const PLENTY_OF_DISK: u64 = 2 << 30;

/// What this machine offers for running containers.
pub(crate) struct Host {
    pub(crate) rootless: bool,
    pub(crate) ids: IdRange,
    /// The cgroup beneath which pods get theirs.
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) cpuset: Option<PathBuf>,
    pub(crate) memory_bytes: u64,
}

fn read(path: &str) -> io::Result<String> {
    fs::read_to_string(path).context(path)
}

/// Allows the settings of SELinux and AppArmor where they mean nothing. Where they do, none can be applied. Blocks.
pub fn allow_absent_security_modules(support: Support) -> Support {
    let lacks = |path, value| !read(path).is_ok_and(|found| found.trim() == value);
    let remedy = |name| format!("this machine enforces {name}, whose settings the node cannot apply");
    support.allow_if(lacks("/sys/fs/selinux/enforce", "1"), Feature::SeLinux, &remedy("SELinux")).allow_if(
        lacks("/sys/module/apparmor/parameters/enabled", "Y"),
        Feature::AppArmor,
        &remedy("AppArmor"),
    )
}

/// The ids that this process can give to files and containers.
pub(crate) fn own_ids(settings: &Settings) -> IdRange {
    // A kernel without user namespaces has no maps.
    let ids = IdRange::of("self").unwrap_or(IdRange::ALL);
    let may_set_groups = || read("/proc/self/setgroups").is_ok_and(|policy| policy.trim() == "allow");
    let is_usable = ids == IdRange::ALL || ids.is_subordinate() && settings.subordinate_ids && may_set_groups();
    if rustix::process::geteuid().is_root() && is_usable { ids } else { IdRange::SINGLE }
}

impl Host {
    pub(crate) fn probe(settings: &Settings) -> Result<Self> {
        let ids = own_ids(settings);
        // Root of a user namespace has no more power over the machine than the user behind it.
        let rootless = ids != IdRange::ALL;
        let memory_bytes = field(&read("/proc/meminfo")?, "MemTotal:").unwrap_or_default() << 10;
        let cgroup = if rootless && !settings.delegated_cgroup { None } else { Cgroup::of_node(rootless) };
        Ok(Self { rootless, ids, cgroup, cpuset: Cgroup::own_cpuset(), memory_bytes })
    }

    /// Whether the node's account has supplementary groups that a container would lose with its own.
    pub(crate) fn has_unmapped_groups(&self) -> bool {
        let groups = || rustix::process::getgroups().unwrap_or_default();
        self.ids.is_subordinate() && groups().iter().any(|group| !group.is_root())
    }

    pub(crate) fn profile(&self, root: &Path, images: &Path, max_pods: u32) -> io::Result<NodeProfile> {
        let disk = rustix::fs::statvfs(root).context(root.display())?;
        let (size, free) = (disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize);
        let capacity = [
            ("cpu", rustix::thread::sched_getaffinity(None)?.count().to_string()),
            ("memory", format!("{}Ki", self.memory_bytes >> 10)),
            ("ephemeral-storage", format!("{}Ki", size >> 10)),
            ("pods", max_pods.to_string()),
        ];
        let memory = read("/proc/meminfo")?;
        let available = field(&memory, "MemAvailable:");
        let tasks = read("/proc/loadavg")?.split([' ', '/']).nth(4).and_then(|count| count.parse::<u64>().ok());
        let most_tasks = read("/proc/sys/kernel/pid_max")?.trim().parse::<u64>().ok();
        let shortages = [
            (Pressure::Memory, available.is_some_and(|available| available < LOW_MEMORY_KIB)),
            (Pressure::Disk, free < (size / 10).min(PLENTY_OF_DISK) || disk.f_favail < disk.f_files / 20),
            (Pressure::Pids, tasks.zip(most_tasks).is_some_and(|(tasks, most)| tasks > most / 20 * 19)),
        ];
        let mut profile = NodeProfile::default();
        profile.capacity = capacity.into_iter().map(|(name, amount)| (name.into(), Quantity(amount))).collect();
        profile.pressure = shortages.into_iter().filter_map(|(pressure, short)| short.then_some(pressure)).collect();
        let inodes = (disk.f_favail, disk.f_files);
        let image_disk = rustix::fs::statvfs(images).unwrap_or(disk);
        let left = |used: u64, capacity: u64| (capacity.saturating_sub(used), capacity);
        let most_threads = read("/proc/sys/kernel/threads-max")?.trim().parse::<u64>().ok();
        let signals = [
            (EvictionSignal::Memory, left(working_set_bytes(&memory), self.memory_bytes)),
            (EvictionSignal::NodeFs, (free, size)),
            (EvictionSignal::NodeFsInodes, inodes),
            (
                EvictionSignal::ImageFs,
                (image_disk.f_bavail * image_disk.f_frsize, image_disk.f_blocks * image_disk.f_frsize),
            ),
            (EvictionSignal::ImageFsInodes, (image_disk.f_favail, image_disk.f_files)),
            (EvictionSignal::Pids, left(tasks.unwrap_or_default(), most_tasks.min(most_threads).unwrap_or_default())),
        ];
        // A file system that makes its inodes on demand counts none.
        let known = signals.into_iter().filter(|(_, (_, capacity))| *capacity > 0);
        profile.availability =
            known.map(|(signal, (available, capacity))| (signal, Availability { available, capacity })).collect();
        Ok(profile)
    }
}

/// The whole machine's usage.
pub(crate) fn usage() -> io::Result<Usage> {
    Ok(parse_usage(&read("/proc/stat")?, &read("/proc/meminfo")?))
}

fn parse_usage(stat: &str, memory: &str) -> Usage {
    // User, nice, system, idle, iowait, irq and softirq.
    let times = stat.split_whitespace().skip(1).take(7).map(|time| time.parse::<u64>().unwrap_or_default());
    let busy = times.enumerate().filter(|(index, _)| !matches!(index, 3 | 4)).map(|(_, time)| time).sum();
    Usage::new(ticks(busy), working_set_bytes(memory))
}

fn working_set_bytes(memory: &str) -> u64 {
    let kib = |key| field(memory, key).unwrap_or_default();
    kib("MemTotal:").saturating_sub(kib("MemFree:") + kib("Inactive(file):")) << 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_leaves_out_idle_time_and_idle_cache() {
        let memory = "MemTotal: 1000 kB\nMemFree: 100 kB\nInactive: 7 kB\nInactive(file): 200 kB\n";
        assert_eq!(parse_usage("cpu  1 2 3 4000 5000 6 7 80\ncpu0 9", memory), Usage::new(ticks(19), 700 << 10));
    }
}
