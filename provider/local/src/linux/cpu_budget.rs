//! How much CPU time the shim or the node may spend on the output of a container that has a CPU limit.
//!
//! Writing a byte costs a container far less than logging or sending it costs those two, which its limit does not cover.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::linux::cgroup::Cgroup;

/// What may be spent at once, so that only a lasting flood is slowed.
const BURST: Duration = Duration::from_millis(100);
/// For waking up and reading a chunk, which are not measured.
const CHUNK_COST: Duration = Duration::from_micros(20);
/// With less, one chunk could hold a container up for seconds.
const MIN_MILLIS: u32 = 5;

/// The CPU time that this thread has used.
pub(crate) fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// The CPU limit of a container's cgroup, or else of its pod's, in thousandths of a core.
pub(crate) fn limit_of(container: &Cgroup) -> Option<u64> {
    let has_cpu = |controllers: &str| controllers.split(',').any(|name| name.is_empty() || name == "cpu");
    let dir = &container.0.iter().find(|hierarchy| has_cpu(&hierarchy.controllers))?.dir;
    let file = if container.unified() { "cpu.max" } else { "cpu.cfs_quota_us" };
    // The first word is the microseconds in each period of 100 ms, or else `max` or `-1`.
    let quota = |dir: &Path| fs::read_to_string(dir.join(file)).ok()?.split_whitespace().next()?.parse::<u64>().ok();
    dir.ancestors().take(2).find_map(quota).map(|micros| micros / 100)
}

pub(crate) struct CpuBudget {
    /// In thousandths of a core.
    millis: u32,
    /// When all that has been spent will have been earned.
    earned_at: Instant,
}

impl CpuBudget {
    /// Half of the container's own limit.
    pub(crate) fn new(limit_millis: u64, now: Instant) -> Self {
        Self { millis: u32::try_from(limit_millis / 2).unwrap_or(u32::MAX).max(MIN_MILLIS), earned_at: now }
    }

    fn time_to_earn(&self, cpu: Duration) -> Duration {
        cpu.saturating_mul(1000) / self.millis
    }

    /// Counts one chunk, whose copying took `cpu`.
    pub(crate) fn spend(&mut self, cpu: Duration, now: Instant) {
        self.earned_at = self.earned_at.max(now) + self.time_to_earn(cpu + CHUNK_COST);
    }

    /// Allows a whole burst again.
    pub(crate) fn refill(&mut self, now: Instant) {
        self.earned_at = now;
    }

    /// When the output may be read again, unless it may be now.
    pub(crate) fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.earned_at.checked_sub(self.time_to_earn(BURST)).filter(|until| *until > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: Duration = Duration::from_millis(1);

    /// The CPU time that a flood takes in a minute.
    fn flood(budget: &mut CpuBudget, from: Instant) -> Duration {
        let (mut now, mut spent) = (from, Duration::ZERO);
        while now < from + Duration::from_secs(60) {
            budget.spend(CHUNK, now);
            spent += CHUNK;
            now = budget.paused_until(now).unwrap_or(now + CHUNK);
        }
        spent
    }

    #[test]
    fn a_flood_gets_half_of_the_limit_and_idle_time_saves_only_a_burst() {
        let start = Instant::now();
        for (limit, expected) in [(50, 1500..1600), (1, 300..400), (u64::MAX, 60_000..60_001)] {
            let spent = flood(&mut CpuBudget::new(limit, start), start + Duration::from_secs(3600));
            assert!(expected.contains(&spent.as_millis()), "{limit}m: {spent:?}");
        }
    }

    #[test]
    fn the_limit_is_the_containers_or_else_the_pods() {
        for (controllers, file, none, some) in
            [("", "cpu.max", "max 100000", "5000 100000"), ("cpu,cpuacct", "cpu.cfs_quota_us", "-1", "5000")]
        {
            let pod = tempfile::tempdir().unwrap();
            let dir = pod.path().join("main.0");
            fs::create_dir(&dir).unwrap();
            let cgroup = Cgroup(vec![crate::linux::cgroup::Hierarchy {
                controllers: controllers.into(),
                dir: dir.clone(),
                lacks_cpu: false,
            }]);
            for (of_pod, own, expected) in [(none, none, None), (none, some, Some(50)), (some, none, Some(50))] {
                fs::write(pod.path().join(file), of_pod).unwrap();
                fs::write(dir.join(file), own).unwrap();
                assert_eq!(limit_of(&cgroup), expected);
            }
        }
    }

    #[test]
    fn a_burst_is_not_slowed_and_a_refill_ends_a_pause() {
        let now = Instant::now();
        let mut budget = CpuBudget::new(50, now);
        budget.spend(BURST - CHUNK, now);
        assert_eq!(budget.paused_until(now), None);
        budget.spend(CHUNK, now);
        assert!(budget.paused_until(now).is_some());
        budget.refill(now);
        assert_eq!(budget.paused_until(now), None);
    }
}
