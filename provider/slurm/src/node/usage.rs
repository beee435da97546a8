//! The node's own usage, which is that of its pods: the rest of the cluster is other people's.

use std::collections::HashMap;
use std::time::Duration;

use outrigger_contract::{AttemptId, PodUid, PodUsage, Timestamp, Usage};

/// Adds up what each container has used since the last reading, so that the total never falls.
#[derive(Default)]
pub(super) struct NodeUsage {
    total: Usage,
    /// Kept until the pod ends, since its file may be unreadable for one reading.
    last: HashMap<PodUid, HashMap<AttemptId, Duration>>,
}

impl NodeUsage {
    /// `live` are the pods that have not ended.
    pub(super) fn add(&mut self, pods: &[PodUsage], live: impl Fn(&PodUid) -> bool, now: Timestamp) -> Usage {
        self.last.retain(|uid, _| live(uid));
        for pod in pods {
            let current = pod.containers.iter().map(|it| (it.attempt.clone(), it.usage.cpu)).collect();
            let earlier = self.last.insert(pod.uid.clone(), current).unwrap_or_default();
            for container in &pod.containers {
                let before = earlier.get(&container.attempt).copied().unwrap_or_default();
                self.total.cpu = self.total.cpu.saturating_add(container.usage.cpu.saturating_sub(before));
            }
        }
        let all = || pods.iter().flat_map(|pod| &pod.containers).map(|container| container.usage);
        self.total.working_set_bytes = all().fold(0, |sum, one| one.working_set_bytes.saturating_add(sum));
        let latest = all().map(|one| one.time.unwrap_or(now)).max().unwrap_or(now);
        self.total.time = self.total.time.max(Some(latest.min(now)));
        self.total
    }
}

#[cfg(test)]
mod tests {
    use outrigger_contract::ContainerUsage;

    use super::*;

    #[test]
    fn the_total_has_its_samples_time_and_outlasts_gaps_restarts_and_ends() {
        let (mut node, at) = (NodeUsage::default(), |second| Timestamp::from_second(second).unwrap());
        let mut read = |sample: Option<(u32, u64, i64)>, now| {
            let pod = sample.map(|(number, seconds, sampled)| {
                let mut usage = Usage::new(Duration::from_secs(seconds), 1);
                usage.time = Some(at(sampled));
                let container = ContainerUsage::new(AttemptId { container: "main".into(), number }, usage);
                PodUsage::new(PodUid::new("a").unwrap(), vec![container])
            });
            let total = node.add(pod.as_slice(), |_| now < 60, at(now));
            (total.cpu.as_secs(), total.time.unwrap().as_second())
        };
        assert_eq!(read(Some((0, 10, 10)), 15), (10, 10));
        assert_eq!(read(None, 20), (10, 20));
        assert_eq!(read(Some((0, 30, 30)), 35), (30, 30));
        assert_eq!(read(Some((1, 5, 40)), 45), (35, 40));
        assert_eq!(read(None, 60), (35, 60));
    }
}
