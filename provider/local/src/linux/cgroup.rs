//! Control groups, of version 1 or 2: where they are, their limits and their readings.

mod update;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use outrigger_contract::Usage;
use outrigger_fs::Context;
use outrigger_fs::unless_missing;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::linux::procfs::field;
use crate::linux::sys;

pub(crate) const MOUNT: &str = "/sys/fs/cgroup";
/// The version 1 hierarchies that pods get. Each costs time at every start.
const CONTROLLERS: [&str; 5] = ["memory", "cpu", "cpuacct", "devices", "pids"];
/// Where the node moves itself on version 2, which allows no process in a cgroup that passes controllers on.
const LEAF: &str = "outrigger-node";
/// How often one pod's start turns the controllers on again, as systemd may turn them off in between.
const RESTORE_TRIES: usize = 3;
const PERIOD_MICROS: u64 = 100_000;
/// A container may make any device, and use null, zero, full, random, urandom, tty, console, ptmx, terminals and tun.
const DEVICES: &str = "c *:* m,b *:* m,c 1:3 rwm,c 1:5 rwm,c 1:7 rwm,c 1:8 rwm,c 1:9 rwm,c 5:0 rwm,c 5:1 rwm,\
    c 5:2 rwm,c 136:* rwm,c 10:200 rwm";

/// Keeps the last pod's end from deleting the shared cgroup while the next pod's is being made in it.
static SHARED: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) cpu_millis: Option<u64>,
    pub(crate) requested_millis: u64,
}

/// One cgroup, as its folder in each hierarchy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cgroup(pub(crate) Vec<Hierarchy>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hierarchy {
    /// Such as `cpu,cpuacct`. Empty on version 2.
    pub(crate) controllers: String,
    pub(crate) dir: PathBuf,
    /// Before version 252, systemd gives users only `memory` and `pids` on version 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) lacks_cpu: bool,
}

fn put(dir: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = dir.join(file);
    fs::write(&path, value.to_string()).context(path.display())
}

/// Whether the file is `null`, `zero`, `full`, `random` or `urandom`, which every container has anyway.
pub(crate) fn is_standard_device(file: &rustix::fs::Stat) -> bool {
    let is_character = rustix::fs::FileType::from_raw_mode(file.st_mode).is_char_device();
    is_character && matches!((rustix::fs::major(file.st_rdev), rustix::fs::minor(file.st_rdev)), (1, 3 | 5 | 7 | 8 | 9))
}

fn is_writable(dir: &Path) -> bool {
    rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
}

impl Cgroup {
    /// The one that this process is in.
    pub(crate) fn own() -> Option<Self> {
        let read = |path| fs::read_to_string(path).ok();
        Self::parse(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
    }

    /// The cgroup beneath which this process can make others, if there is one.
    pub(crate) fn of_node(rootless: bool) -> Option<Self> {
        let mut own = Self::own()?;
        // Only root may write device rules, and no device that another user makes will open.
        own.0.retain(|branch| is_writable(&branch.dir) && !(rootless && branch.controllers == "devices"));
        if !own.has(&CONTROLLERS[..if rootless { 3 } else { 4 }]) {
            return None;
        }
        if own.unified() {
            let mut dir = own.0[0].dir.clone();
            if dir.ends_with(LEAF) {
                dir.pop();
            }
            let top = dir.ancestors().take_while(|above| above.starts_with(MOUNT) && is_writable(above)).last()?;
            let offered = fs::read_to_string(top.join("cgroup.controllers")).ok()?;
            own.0[0].lacks_cpu = !offered.split_whitespace().any(|name| name == "cpu");
            // systemd cannot start a service again in a cgroup that passes controllers on.
            let service = dir.extension().is_some_and(|kind| kind == "service") && dir != top;
            let stays = !service && (own.pass_controllers(&dir).is_ok() || own.move_self_to_leaf(&dir).is_ok());
            own.0[0].dir = if stays { &dir } else { own.pass_controllers(top).ok().map(|()| top)? }.into();
        }
        Some(own)
    }

    fn pass_controllers(&self, dir: &Path) -> io::Result<()> {
        put(dir, "cgroup.subtree_control", if self.lacks_cpu() { "+memory" } else { "+cpu +memory" })
    }

    /// Passes the controllers on from the top of the hierarchy down to this cgroup's children.
    fn restore_controllers(&self) -> io::Result<()> {
        let dir = self.dir("cpu")?;
        let above: Vec<_> = dir.ancestors().skip(1).take_while(|above| above.starts_with(MOUNT)).collect();
        // A refusal matters only if it keeps a controller from `dir`, which then says so.
        above.into_iter().rev().for_each(|above| drop(self.pass_controllers(above)));
        self.pass_controllers(dir)
            .context("the node has lost its cgroup controllers; run it as a service with Delegate=yes")
    }

    /// Moves this process out of `dir`, if it is alone there, so that `dir` can pass controllers on.
    fn move_self_to_leaf(&self, dir: &Path) -> io::Result<()> {
        if fs::read_to_string(dir.join("cgroup.procs"))?.lines().count() > 1 {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        fs::create_dir_all(dir.join(LEAF))?;
        put(&dir.join(LEAF), "cgroup.procs", 0)?;
        self.pass_controllers(dir)
    }

    /// This process's folder in the version 1 hierarchy `cpuset`, unless that has other controllers too.
    pub(crate) fn own_cpuset() -> Option<PathBuf> {
        let read = |path| fs::read_to_string(path).ok();
        let all = Self::hierarchies(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?);
        all.into_iter().find(|branch| branch.controllers == "cpuset").map(|branch| branch.dir)
    }

    fn hierarchies(memberships: &str, mounts: &str) -> Vec<Hierarchy> {
        let branch = |line: &str| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let dir = mounts.lines().rev().find_map(|mount| {
                let (ours, theirs) = mount.split_once(" - ")?;
                let mut ours = ours.split(' ').skip(3);
                let (root, point) = (ours.next()?, ours.next()?);
                let matches = match theirs.split(' ').collect::<Vec<_>>()[..] {
                    ["cgroup2", ..] => controllers.is_empty() && point == MOUNT,
                    ["cgroup", _, options] => {
                        options.split(',').any(|name| Some(name) == controllers.split(',').next())
                    }
                    _ => false,
                };
                Some(Path::new(point).join(Path::new(path).strip_prefix(root).ok().filter(|_| matches)?))
            })?;
            Some(Hierarchy { controllers: controllers.into(), dir, lacks_cpu: false })
        };
        memberships.lines().filter_map(branch).collect()
    }

    fn parse(memberships: &str, mounts: &str) -> Option<Self> {
        let wanted = |branch: &Hierarchy| {
            branch.controllers.split(',').any(|name| name.is_empty() || CONTROLLERS.contains(&name))
        };
        let found = Self(Self::hierarchies(memberships, mounts).into_iter().filter(wanted).collect());
        found.has(&CONTROLLERS[..4]).then_some(found)
    }

    fn has(&self, controllers: &[&str]) -> bool {
        controllers.iter().all(|name| self.dir(name).is_ok())
    }

    pub(crate) fn lacks_cpu(&self) -> bool {
        self.0.iter().any(|branch| branch.lacks_cpu)
    }

    pub(crate) fn unified(&self) -> bool {
        matches!(&self.0[..], [only] if only.controllers.is_empty())
    }

    fn dir(&self, controller: &str) -> io::Result<&Path> {
        let has = |branch: &&Hierarchy| branch.controllers.split(',').any(|name| name.is_empty() || name == controller);
        let branch = self.0.iter().find(has).ok_or_else(|| io::Error::other(format!("no {controller} cgroup")))?;
        Ok(&branch.dir)
    }

    fn read(&self, controller: &str, file: &str) -> io::Result<String> {
        fs::read_to_string(self.dir(controller)?.join(file))
    }

    pub(crate) fn child(&self, name: &str) -> Self {
        Self(self.0.iter().map(|branch| Hierarchy { dir: branch.dir.join(name), ..branch.clone() }).collect())
    }

    /// Makes a pod's cgroup, and the one above it that all pods of the node share.
    ///
    /// That one weighs as much as the machine's cores. Without it, a pod that requests no CPU would starve beside
    /// any busy process of the machine.
    pub(crate) fn create_pod(&self, limits: Limits) -> io::Result<()> {
        let requested_millis = u64::from(rustix::thread::sched_getaffinity(None)?.count()) * 1000;
        let _shared = SHARED.lock();
        self.parent().create_shared(Limits { requested_millis, ..Limits::default() })?;
        self.create_inner(limits)
    }

    /// Destroys a pod's cgroup, and the one above it with the last pod.
    pub(crate) fn destroy_pod(&self, timeout: Duration) -> io::Result<()> {
        self.destroy(timeout)?;
        let _shared = SHARED.lock();
        self.parent().0.iter().for_each(|branch| drop(fs::remove_dir(&branch.dir)));
        Ok(())
    }

    fn parent(&self) -> Self {
        let mut parent = self.clone();
        parent.0.iter_mut().for_each(|branch| _ = branch.dir.pop());
        parent
    }

    /// Makes the cgroup that all pods share, with the controllers that may have been turned off above it.
    ///
    /// On version 2, systemd turns off those that none of its units needs, at a reload for one. The kernel refuses
    /// that while a child passes them on, so it happens only while this cgroup is absent or being made.
    fn create_shared(&self, limits: Limits) -> io::Result<()> {
        let mut created = self.create_inner(limits);
        for _ in 0..RESTORE_TRIES {
            if created.is_ok() || !self.unified() {
                break;
            }
            created = self.parent().restore_controllers().and_then(|()| self.create_inner(limits));
        }
        created
    }

    fn create_inner(&self, limits: Limits) -> io::Result<()> {
        self.create(limits)?;
        if self.unified() { self.pass_controllers(self.dir("cpu")?) } else { Ok(()) }
    }

    /// Makes a cgroup that will hold processes.
    pub(crate) fn create_leaf(&self, limits: Limits) -> io::Result<()> {
        self.create(limits)?;
        if self.unified() { put(self.dir("memory")?, "memory.oom.group", 1) } else { Ok(()) }
    }

    fn create(&self, limits: Limits) -> io::Result<()> {
        for branch in &self.0 {
            fs::create_dir_all(&branch.dir).context(branch.dir.display())?;
        }
        self.write(limits.files(self.unified()).iter())
    }

    fn write<'a>(&self, files: impl Iterator<Item = &'a (&'static str, String)>) -> io::Result<()> {
        for (file, value) in files {
            let dir = self.dir(file.split('.').next().unwrap_or_default())?;
            // A kernel that does not account for swap lacks its files.
            let is_missing = file.contains("sw") && !dir.join(file).exists();
            if !(is_missing || file.starts_with("cpu") && self.lacks_cpu()) {
                put(dir, file, value)?;
            }
        }
        Ok(())
    }

    /// Closes all but the usual devices and the device files in `more` to a cgroup of version 1.
    pub(crate) fn restrict_devices<'a>(&self, more: impl Iterator<Item = &'a Path>) -> io::Result<()> {
        let dir = self.dir("devices")?;
        put(dir, "devices.deny", "a")?;
        let mut rules = fs::File::options().write(true).open(dir.join("devices.allow")).context(dir.display())?;
        let rule = |device: fs::Metadata| {
            let kind = if device.file_type().is_block_device() { 'b' } else { 'c' };
            format!("{kind} {}:{} rw", rustix::fs::major(device.rdev()), rustix::fs::minor(device.rdev()))
        };
        let mut all = DEVICES.split(',').map(String::from).chain(more.flat_map(fs::metadata).map(rule));
        all.try_for_each(|rule| rules.write_all(rule.as_bytes())).context(dir.display())
    }

    pub(crate) fn join(&self) -> io::Result<()> {
        // Moving one thread, which is all that callers have, spares version 1 a machine-wide lock.
        let file = if self.unified() { "cgroup.procs" } else { "tasks" };
        self.0.iter().try_for_each(|branch| put(&branch.dir, file, 0))
    }

    pub(crate) fn oom_killed(&self) -> bool {
        let events = self.read("memory", if self.unified() { "memory.events" } else { "memory.oom_control" });
        events.is_ok_and(|events| field(&events, "oom_kill") > Some(0))
    }

    /// How many processes and threads are in and beneath the cgroup.
    pub(crate) fn processes(&self) -> Option<u64> {
        self.read("pids", "pids.current").ok()?.trim().parse().ok()
    }

    pub(crate) fn usage(&self) -> io::Result<Usage> {
        let number = |controller, file| self.read(controller, file)?.trim().parse::<u64>().map_err(io::Error::other);
        let memory = self.read("memory", "memory.stat")?;
        let (cpu, used, idle) = if self.unified() {
            let micros = field(&self.read("cpu", "cpu.stat")?, "usage_usec").unwrap_or_default();
            (Duration::from_micros(micros), number("memory", "memory.current")?, "inactive_file")
        } else {
            let cpu = Duration::from_nanos(number("cpuacct", "cpuacct.usage")?);
            (cpu, number("memory", "memory.usage_in_bytes")?, "total_inactive_file")
        };
        Ok(Usage::new(cpu, used.saturating_sub(field(&memory, idle).unwrap_or_default())))
    }

    /// Kills every process in and beneath the cgroup, and deletes it. Blocks for at most `timeout`.
    pub(crate) fn destroy(&self, timeout: Duration) -> io::Result<()> {
        let deadline = Instant::now() + timeout;
        loop {
            match self.0.iter().try_for_each(|branch| clear(&branch.dir)) {
                // Version 1 has no event for a cgroup that has emptied.
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                other => return other,
            }
        }
    }
}

fn clear(dir: &Path) -> io::Result<()> {
    if unless_missing(fs::remove_dir(dir)).is_ok() {
        return Ok(());
    }
    let members = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).for_each(|pid| sys::kill(pid, libc::SIGKILL));
    let children = fs::read_dir(dir).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    // A child that is still busy shows in the parent's own removal.
    children.for_each(|child| drop(clear(&child.path())));
    unless_missing(fs::remove_dir(dir)).map(drop).context(format_args!("cannot delete the cgroup {}", dir.display()))
}

impl Limits {
    fn files(self, unified: bool) -> Vec<(&'static str, String)> {
        let shares = (self.requested_millis.saturating_mul(1024) / 1000).clamp(2, 262_144);
        let quota = self.cpu_millis.map(|millis| (millis.saturating_mul(PERIOD_MICROS) / 1000).max(1000));
        let memory = self.memory_bytes.map(|bytes| bytes.to_string());
        let files = if unified {
            [
                ("cpu.weight", Some((1 + (shares - 2) * 9999 / 262_142).to_string())),
                ("cpu.max", quota.map(|quota| format!("{quota} {PERIOD_MICROS}"))),
                ("memory.max", memory.clone()),
                ("memory.swap.max", memory.map(|_| "0".into())),
            ]
        } else {
            [
                ("cpu.shares", Some(shares.to_string())),
                ("cpu.cfs_quota_us", quota.map(|quota| quota.to_string())),
                ("memory.limit_in_bytes", memory.clone()),
                ("memory.memsw.limit_in_bytes", memory),
            ]
        };
        files.into_iter().filter_map(|(file, value)| Some((file, value?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_hierarchy_of_version_1_has_its_own_path() {
        let memberships = "5:blkio:/\n4:memory:/docker/a/b\n3:cpu,cpuacct:/c\n2:devices:/\n0::/\n";
        let mounts = "1 0 0:1 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
            2 0 0:2 / /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n\
            3 0 0:3 / /sys/fs/cgroup/devices rw - cgroup cgroup rw,devices\n\
            4 0 0:4 / /sys/fs/cgroup/blkio rw - cgroup cgroup rw,blkio\n\
            5 0 0:5 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let cgroup = Cgroup::parse(memberships, mounts).unwrap();
        assert!(!cgroup.unified());
        assert_eq!(cgroup.0.len(), 3);
        assert_eq!(cgroup.dir("memory").unwrap(), Path::new("/sys/fs/cgroup/memory/b"));
        assert_eq!(cgroup.dir("cpuacct").unwrap(), Path::new("/sys/fs/cgroup/cpu,cpuacct/c"));
        assert_eq!(Cgroup::parse("4:memory:/docker/a\n", mounts), None);
    }

    #[test]
    fn version_2_is_limited_and_read_through_its_own_files() {
        let found = Cgroup::parse("0::/a.slice\n", "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n").unwrap();
        assert_eq!(found.dir("cpu").unwrap(), Path::new("/sys/fs/cgroup/a.slice"));
        let folder = tempfile::tempdir().unwrap();
        let cgroup = Cgroup(vec![Hierarchy { dir: folder.path().into(), ..Hierarchy::default() }]);
        cgroup.create_leaf(Limits { memory_bytes: Some(4096), cpu_millis: Some(250), requested_millis: 1000 }).unwrap();
        let read = |file| cgroup.read("cpu", file).unwrap();
        assert_eq!([read("cpu.max"), read("cpu.weight"), read("memory.max")], ["25000 100000", "39", "4096"]);
        let readings = [
            ("cpu.stat", "usage_usec 1500\n"),
            ("memory.current", "9000\n"),
            ("memory.stat", "active_file 1\ninactive_file 1000\n"),
            ("memory.events", "oom 2\noom_kill 1\n"),
        ];
        readings.iter().for_each(|(file, text)| put(folder.path(), file, text).unwrap());
        assert_eq!(cgroup.usage().unwrap(), Usage::new(Duration::from_micros(1500), 8000));
        assert!(cgroup.oom_killed());
    }

    #[test]
    fn memory_is_limited_where_the_cpu_controller_is_not_delegated() {
        let folder = tempfile::tempdir().unwrap();
        let cgroup = Cgroup(vec![Hierarchy { dir: folder.path().into(), lacks_cpu: true, ..Hierarchy::default() }]);
        cgroup.create_inner(Limits { memory_bytes: Some(4096), cpu_millis: Some(250), requested_millis: 1 }).unwrap();
        let read = |file| cgroup.read("cpu", file).unwrap_or_default();
        assert_eq!(["cgroup.subtree_control", "memory.max", "cpu.max"].map(read), ["+memory", "4096", ""]);
    }
}
