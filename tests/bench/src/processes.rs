//! What a node's processes use, from `/proc`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};

/// All processes whose program matches a pattern: a file name or a whole path, which may end with `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Processes(Vec<String>);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Their own, and that of the children that they have waited for.
    pub(crate) cpu_seconds: f64,
    /// The proportional set size: a shared page counts once in the sum.
    pub(crate) memory_kib: f64,
    /// The largest resident set that any one of them has had.
    pub(crate) peak_kib: f64,
}

impl Processes {
    pub(crate) fn of(patterns: Vec<String>) -> Self {
        Self(patterns)
    }

    pub(crate) fn usage(&self) -> Result<Usage> {
        let (mut total, mut found) = (Usage::default(), false);
        // Shims run the node's program from a mount of their own, where it has another path.
        let paths = self.0.iter().filter(|pattern| pattern.contains('/'));
        let files: Vec<_> = paths.filter_map(|path| identity(Path::new(path))).collect();
        for entry in fs::read_dir("/proc")?.flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            let program = entry.path().join("exe");
            let is_ours = fs::read_link(&program).is_ok_and(|path| self.matches(&path.to_string_lossy()))
                || identity(&program).is_some_and(|file| files.contains(&file));
            // A process may end at any moment.
            if let Some(usage) = is_ours.then(|| usage_of(pid, &entry.path())).flatten() {
                total.cpu_seconds += usage.cpu_seconds;
                total.memory_kib += usage.memory_kib;
                total.peak_kib = total.peak_kib.max(usage.peak_kib);
                found = true;
            }
        }
        ensure!(found, "no process runs {}; only root can see those of other users", self.0.join(" or "));
        Ok(total)
    }

    fn matches(&self, program: &str) -> bool {
        let path = program.trim_end_matches(" (deleted)");
        self.0.iter().any(|pattern| {
            let name = if pattern.contains('/') { path } else { path.rsplit('/').next().unwrap_or(path) };
            pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
        })
    }
}

fn identity(file: &Path) -> Option<(u64, u64)> {
    fs::metadata(file).ok().map(|found| (found.dev(), found.ino()))
}

fn usage_of(pid: libc::pid_t, folder: &Path) -> Option<Usage> {
    let read = |file| fs::read_to_string(folder.join(file)).ok();
    let children = children_ticks(&read("stat")?)? / rustix::param::clock_ticks_per_second() as f64;
    Some(Usage {
        cpu_seconds: own_cpu_seconds(pid)? + children,
        memory_kib: kib(&read("smaps_rollup")?, "Pss")?,
        peak_kib: kib(&read("status")?, "VmHWM")?,
    })
}

/// From the process's clock, as `stat` rounds down to 10 ms, which is more than a shim uses in all.
#[expect(unsafe_code)]
fn own_cpu_seconds(pid: libc::pid_t) -> Option<f64> {
    let (mut clock, mut time) = (0, libc::timespec::default());
    // SAFETY: each call writes only to the variable that it is given.
    let is_read =
        unsafe { libc::clock_getcpuclockid(pid, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0 };
    is_read.then(|| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

/// `cutime` and `cstime`, fields 16 and 17. The second field is a name that may hold anything.
fn children_ticks(stat: &str) -> Option<f64> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(13);
    Some(fields.next()?.parse::<f64>().ok()? + fields.next()?.parse::<f64>().ok()?)
}

/// The number in a line such as `Pss:  120 kB`.
pub(crate) fn kib(text: &str, key: &str) -> Option<f64> {
    field(text, key)?.strip_suffix(" kB")?.parse().ok()
}

/// The value of the first line `KEY: VALUE`.
pub(crate) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    Some(pairs.find(|(name, _)| name.trim() == key)?.1.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_a_name_a_path_or_the_start_of_one() {
        let processes = Processes::of(["kubelet", "containerd*", "/opt/outrigger"].map(String::from).into());
        for program in ["/usr/bin/kubelet", "/bin/containerd-shim-runc-v2", "/opt/outrigger (deleted)"] {
            assert!(processes.matches(program), "{program}");
        }
        for program in ["/usr/bin/kubelet2", "/containerd/sh", "/usr/bin/outrigger", "/opt/outrigger-bench"] {
            assert!(!processes.matches(program), "{program}");
        }
    }

    #[test]
    fn the_kernels_files_are_read_by_field() {
        assert_eq!(children_ticks("9 (a) b) S 1 9 9 0 -1 4194560 10 11 12 13 14 15 16 17 20 0 1"), Some(33.0));
        assert_eq!(kib("Rss:  900 kB\nPss_Anon:  7 kB\nPss:  120 kB\n", "Pss"), Some(120.0));
    }

    #[test]
    fn a_running_program_has_usage_and_an_absent_one_is_an_error() {
        let own = std::env::current_exe().unwrap().to_string_lossy().into_owned();
        let usage = Processes::of(vec![own]).usage().unwrap();
        assert!(usage.cpu_seconds > 0.0 && usage.memory_kib > 0.0 && usage.peak_kib > 0.0, "{usage:?}");
        assert!(Processes::of(vec!["/absent".into()]).usage().unwrap_err().to_string().contains("/absent"));
    }
}
