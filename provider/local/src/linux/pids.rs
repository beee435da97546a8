//! The limit on a pod's processes and threads.

use std::fs;
use std::io;

use outrigger_fs::Context;

use crate::linux::cgroup::Cgroup;

/// No kernel has more, and `pids.max` refuses a larger number.
const KERNEL_MAX: u64 = 1 << 22;

/// Limits a pod's cgroup to `max`, or else to half of what the machine can have. False without a pids controller.
pub(crate) fn limit(pod: &Cgroup, max: Option<u64>) -> io::Result<bool> {
    let found = pod.0.iter().find(|it| pod.unified() || it.controllers.split(',').any(|name| name == "pids"));
    let Some(dir) = found.map(|hierarchy| &hierarchy.dir) else { return Ok(false) };
    let file = dir.join("pids.max");
    if pod.unified() && !file.exists() {
        // The node's cgroup passes the controller on, if it has it, and then the one that all pods share.
        for above in [2, 1].into_iter().filter_map(|levels| dir.ancestors().nth(levels)) {
            let _ = fs::write(above.join("cgroup.subtree_control"), "+pids");
        }
    }
    let Some(max) = max.or_else(half_of_machine).filter(|_| file.exists()) else { return Ok(false) };
    fs::write(&file, max.min(KERNEL_MAX).to_string()).context(file.display()).map(|()| true)
}

fn half_of_machine() -> Option<u64> {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    ["pid_max", "threads-max"].into_iter().filter_map(read).min().map(|most| most / 2)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::cgroup::Hierarchy;

    #[test]
    fn a_missing_controller_is_asked_for_and_is_no_error() {
        let node = tempfile::tempdir().unwrap();
        let dir = node.path().join("pods/pod");
        fs::create_dir_all(&dir).unwrap();
        let cgroup = |controllers: &str| {
            Cgroup(vec![Hierarchy { controllers: controllers.into(), dir: dir.clone(), lacks_cpu: false }])
        };
        let read = |path: &str| fs::read_to_string(node.path().join(path)).unwrap();
        assert!(!limit(&cgroup(""), Some(9)).unwrap());
        assert_eq!(["cgroup.subtree_control", "pods/cgroup.subtree_control"].map(read), ["+pids"; 2]);

        fs::write(dir.join("pids.max"), "max").unwrap();
        assert!(!limit(&cgroup("cpu,cpuacct"), Some(9)).unwrap());
        for (controllers, max, written) in [("", 9, "9"), ("pids", u64::MAX, "4194304")] {
            assert!(limit(&cgroup(controllers), Some(max)).unwrap());
            assert_eq!(read("pods/pod/pids.max"), written);
        }
    }
}
