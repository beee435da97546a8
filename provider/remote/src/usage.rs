//! What the remote containers use. A tenant may not ask their kubelets, so it comes from the other cluster's metrics API,
//! or else from each container's own cgroup.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::{ListParams, ObjectMeta};
use outrigger_contract::{
    AttemptId, ContainerState, ContainerUsage, ErrorKind, PodUid, PodUsage, Resources, Result, Streams, Timestamp,
    Usage, UsageReport, quantity,
};
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout};

use crate::cluster::{Cluster, within_deadline};
use crate::exec;
use crate::names::{self, Owner};
use crate::remote_pod::RemotePod;

/// A container is asked no more often.
const MAX_AGE: Duration = Duration::from_secs(10);
/// Containers that are not reached in this time keep their last figures, and go first in the next round.
const ROUND_TIME: Duration = Duration::from_secs(8);
const EXECS_AT_ONCE: usize = 8;
const MAX_OUTPUT_BYTES: u64 = 64 << 10;
/// Of cgroup v2, then of v1.
const FILES: &str =
    "cpu.stat memory.current memory.stat cpuacct/cpuacct.usage memory/memory.usage_in_bytes memory/memory.stat";

type Key = (PodUid, AttemptId);

#[derive(Default)]
struct Sample {
    usage: Option<Usage>,
    asked_at: Option<Instant>,
    /// It has no `grep`, or no cgroup files.
    is_unreadable: bool,
}

#[derive(Default)]
pub(crate) struct Sampler {
    samples: HashMap<Key, Sample>,
    /// Of all containers since the start, so that it never falls.
    cpu: Duration,
}

#[derive(Deserialize)]
struct MetricsList {
    items: Vec<PodMetrics>,
}

#[derive(Deserialize)]
struct PodMetrics {
    metadata: ObjectMeta,
    timestamp: Timestamp,
    containers: Vec<ContainerMetrics>,
}

#[derive(Deserialize)]
struct ContainerMetrics {
    name: String,
    usage: Resources,
}

/// The metrics API gives a rate, and the kubelet API a total.
fn integrate(last: Option<Usage>, used: &Resources, at: Timestamp) -> Option<Usage> {
    let (millis, bytes) = (quantity::millis(&used.get("cpu")?.0).ok()?, quantity::units(&used.get("memory")?.0).ok()?);
    let since = last.and_then(|last| last.time).map(|time| at.duration_since(time).try_into().unwrap_or_default());
    let spent = (since.unwrap_or(MAX_AGE) / 1000).saturating_mul(millis.try_into().ok()?);
    let mut usage = Usage::new(last.unwrap_or_default().cpu.saturating_add(spent), bytes);
    usage.time = Some(at);
    Some(usage)
}

/// Reads the lines `FILE:[KEY ]NUMBER` that `grep` prints.
fn parse_cgroup(output: &str) -> Option<Usage> {
    let value = |start: &str| {
        output.lines().find_map(|line| line.strip_prefix("/sys/fs/cgroup/")?.strip_prefix(start)?.parse::<u64>().ok())
    };
    let cpu = value("cpu.stat:usage_usec ").map(Duration::from_micros);
    let cpu = cpu.or(value("cpuacct/cpuacct.usage:").map(Duration::from_nanos))?;
    let used = value("memory.current:").or(value("memory/memory.usage_in_bytes:"))?;
    let inactive = value("memory.stat:inactive_file ").or(value("memory/memory.stat:total_inactive_file "));
    let mut usage = Usage::new(cpu, used.saturating_sub(inactive.unwrap_or_default()));
    usage.time = Some(Timestamp::now());
    Some(usage)
}

async fn read_cgroup(cluster: &Cluster, pod: &RemotePod, attempt: &AttemptId) -> Result<Option<Usage>> {
    let files = FILES.split(' ').map(|file| format!("/sys/fs/cgroup/{file}"));
    let command: Vec<_> = ["grep", "-s", "."].map(String::from).into_iter().chain(files).collect();
    let process =
        exec::open(cluster, pod, attempt, Some(&command), Streams { stdout: true, ..Streams::default() }).await?;
    let mut output = String::new();
    let read = async {
        let stdout = process.stdout?;
        stdout.take(MAX_OUTPUT_BYTES).read_to_string(&mut output).await.ok()
    };
    match tokio::join!(process.exit, read).0 {
        Err(error) if error.kind() != ErrorKind::Rejected => Err(error),
        _ => Ok(parse_cgroup(&output)),
    }
}

impl Sampler {
    fn record(&mut self, key: &Key, usage: Usage) {
        let Some(sample) = self.samples.get_mut(key) else { return };
        let last = sample.usage.replace(usage).unwrap_or_default();
        self.cpu = self.cpu.saturating_add(usage.cpu.saturating_sub(last.cpu));
    }

    async fn ask_metrics_api(&mut self, cluster: &Cluster, owner: &Owner) -> Result<()> {
        let running: HashMap<_, _> =
            self.samples.keys().map(|key| ((names::pod(&key.0), key.1.container.to_string()), key.clone())).collect();
        for namespace in &cluster.namespaces {
            let pods = kube::core::Request::new(format!("/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods"));
            let request =
                pods.list(&ListParams::default().labels(&owner.selector())).map_err(kube::Error::BuildRequest);
            let list = async { cluster.client.request::<MetricsList>(request?).await };
            for pod in within_deadline("read pods' metrics", list).await?.items {
                for container in pod.containers {
                    let Some(key) = running.get(&(pod.metadata.name.clone().unwrap_or_default(), container.name))
                    else {
                        continue;
                    };
                    let last = self.samples.get(key).and_then(|sample| sample.usage);
                    integrate(last, &container.usage, pod.timestamp)
                        .into_iter()
                        .for_each(|usage| self.record(key, usage));
                }
            }
        }
        Ok(())
    }

    async fn ask_containers(&mut self, cluster: &Cluster, pods: &HashMap<PodUid, Arc<RemotePod>>) {
        let is_due = |sample: &Sample| !sample.is_unreadable && sample.asked_at.is_none_or(|at| at.elapsed() > MAX_AGE);
        let mut due: Vec<_> =
            self.samples.iter().filter(|it| is_due(it.1)).map(|(key, it)| (it.asked_at, key.clone())).collect();
        due.sort();
        let mut reads = Vec::new();
        for (key, pod) in due.iter().filter_map(|(_, key)| Some((key, pods.get(&key.0)?))).collect::<Vec<_>>() {
            reads.push(async move { (key, timeout(ROUND_TIME / 2, read_cgroup(cluster, pod, &key.1)).await) });
        }
        let mut reads =
            Box::pin(stream::iter(reads).buffer_unordered(EXECS_AT_ONCE).take_until(tokio::time::sleep(ROUND_TIME)));
        while let Some((key, outcome)) = reads.next().await {
            if let Some(sample) = self.samples.get_mut(key) {
                (sample.asked_at, sample.is_unreadable) = (Some(Instant::now()), matches!(outcome, Ok(Ok(None))));
            }
            if let Ok(Ok(Some(usage))) = outcome {
                self.record(key, usage);
            }
        }
    }

    pub(crate) async fn sample(
        &mut self,
        cluster: &Cluster,
        owner: &Owner,
        pods: Vec<Arc<RemotePod>>,
    ) -> Result<UsageReport> {
        let mut earlier = std::mem::take(&mut self.samples);
        for pod in &pods {
            for container in
                pod.status.containers.iter().filter(|it| matches!(it.state, ContainerState::Running { .. }))
            {
                let key =
                    (pod.id.uid.clone(), AttemptId { container: container.name.clone(), number: container.attempt });
                self.samples.insert(key.clone(), earlier.remove(&key).unwrap_or_default());
            }
        }
        match self.ask_metrics_api(cluster, owner).await {
            // Where there is no such API, no role grants it either.
            Err(_) if cluster.settings.usage_by_exec != Some(false) => {
                self.ask_containers(cluster, &pods.into_iter().map(|pod| (pod.id.uid.clone(), pod)).collect()).await;
            }
            other => other?,
        }
        let (mut by_pod, mut bytes) = (BTreeMap::<_, Vec<_>>::new(), 0u64);
        for ((uid, attempt), usage) in self.samples.iter().filter_map(|(key, sample)| Some((key, sample.usage?))) {
            bytes = bytes.saturating_add(usage.working_set_bytes);
            by_pod.entry(uid.clone()).or_default().push(ContainerUsage::new(attempt.clone(), usage));
        }
        let mut report = UsageReport::default();
        // metrics-server drops a node that uses nothing.
        report.node = Usage::new(self.cpu.max(Duration::from_millis(1)), bytes.max(1));
        report.pods = by_pod.into_iter().map(|(uid, containers)| PodUsage::new(uid, containers)).collect();
        Ok(report)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_of_cgroups_are_read() {
        let read = |lines: &str| {
            let output: String = lines.split(',').map(|line| format!("/sys/fs/cgroup/{line}\n")).collect();
            parse_cgroup(&output).map(|usage| (usage.cpu.as_micros(), usage.working_set_bytes))
        };
        assert_eq!(read("cpu.stat:usage_usec 7,memory.current:90,memory.stat:inactive_file 10"), Some((7, 80)));
        let first =
            "cpuacct/cpuacct.usage:7000,memory/memory.usage_in_bytes:90,memory/memory.stat:total_inactive_file 10";
        assert_eq!(read(first), Some((7, 80)));
        assert_eq!(read("cpu.stat:usage_usec 7"), None);
    }

    #[test]
    fn a_rate_adds_up_over_the_time_between_readings() {
        let item = r#"{"metadata": {"name": "p"}, "timestamp": "2026-01-01T00:00:00Z", "window": "15s",
            "containers": [{"name": "main", "usage": {"cpu": "500000000n", "memory": "1Ki"}}]}"#;
        let PodMetrics { timestamp, containers, .. } = serde_json::from_str(item).unwrap();
        let first = integrate(None, &containers[0].usage, timestamp);
        assert_eq!(integrate(first, &containers[0].usage, timestamp), first);
        let later = integrate(first, &containers[0].usage, timestamp + Duration::from_secs(30)).unwrap();
        assert_eq!((later.cpu - first.unwrap().cpu, later.working_set_bytes), (Duration::from_secs(15), 1024));
    }
}
