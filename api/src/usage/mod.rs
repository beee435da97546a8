//! CPU and memory, in the forms that monitoring reads.

mod prometheus;
mod summary;

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::response::Response;
use outrigger_contract::{Manifest, Timestamp, Usage, UsageReport};

pub(crate) use self::summary::CpuRates;
use crate::error::HttpError;
use crate::routes::{Api, PROMETHEUS_TEXT, Shared};
use crate::{RunningContainer, RunningPod, pieces};

/// Where metrics-server finds one of the Nodes that share a server. It is kwok's path.
pub fn resource_metrics_path(node: &str) -> String {
    format!("/metrics/nodes/{node}/metrics/resource")
}

pub(crate) async fn summary(State(api): Shared) -> Result<Response, HttpError> {
    let (node, pods) = api.cpu_rates.summarize(api.node.name(), read(&api, None).await?);
    Ok(pieces::json_list(format!(r#"{{"node":{node},"pods":"#), pods.map(Some)))
}

pub(crate) async fn resource_metrics(State(api): Shared, node: Option<Path<String>>) -> Result<Response, HttpError> {
    Ok(pieces::reply(PROMETHEUS_TEXT, prometheus::resource(Arc::new(read(&api, node).await?))))
}

pub(crate) async fn cadvisor_metrics(State(api): Shared, node: Option<Path<String>>) -> Result<Response, HttpError> {
    Ok(pieces::reply(PROMETHEUS_TEXT, prometheus::cadvisor(Arc::new(read(&api, node).await?))))
}

async fn read(api: &Api, only: Option<Path<String>>) -> Result<Reading, HttpError> {
    let name = only.as_deref().map_or(api.node.name(), String::as_str);
    let pods = api.node.running_pods(only.is_some().then_some(name));
    let pods =
        pods.ok_or_else(|| HttpError::not_found(format!("node {name:?} is not Ready, or is not served here")))?;
    let manifests: Vec<_> = pods.iter().map(|pod| pod.manifest.clone()).collect();
    let report = api.node.access().usage_of_node(name, &manifests).await?;
    Ok(Reading::new(Timestamp::now(), report, pods))
}

/// The backend's figures, joined with the names and start times that the node knows.
struct Reading {
    time: Timestamp,
    node: Usage,
    pods: Vec<PodReading>,
}

struct PodReading {
    manifest: Manifest,
    start_time: Timestamp,
    containers: Box<[(RunningContainer, Usage)]>,
}

impl Reading {
    fn new(time: Timestamp, mut report: UsageReport, pods: Vec<RunningPod>) -> Self {
        report.pods.sort_unstable_by(|one, other| one.uid.cmp(&other.uid));
        let read = |RunningPod { manifest, start_time, containers }| {
            let used = &report.pods[report.pods.binary_search_by(|it| it.uid.cmp(&manifest.id().uid)).ok()?];
            // A figure without its own attempt's start time would pass for a counter that has run backwards.
            let with_usage = |container: RunningContainer| {
                let usage = used.containers.iter().find(|used| used.attempt == container.attempt)?.usage;
                Some((container, usage))
            };
            let mut known = Vec::with_capacity(containers.len());
            known.extend(containers.into_iter().filter_map(with_usage));
            (!known.is_empty()).then(|| PodReading { manifest, start_time, containers: known.into() })
        };
        Self { time, node: report.node, pods: pods.into_iter().filter_map(read).collect() }
    }
}

impl PodReading {
    fn usage(&self) -> Usage {
        self.containers.iter().fold(Usage::default(), |sum, (_, usage)| {
            let bytes = sum.working_set_bytes.saturating_add(usage.working_set_bytes);
            let mut total = Usage::new(sum.cpu.saturating_add(usage.cpu), bytes);
            total.time = sum.time.max(usage.time);
            total
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use outrigger_contract::{AttemptId, ContainerUsage, PodUid, PodUsage};

    use super::*;
    use crate::testing::{Fixture, running_pod};

    /// At `second`, attempt `number` has used `cpu_seconds`, and so have a pod that is gone and the node.
    fn reading(second: i64, number: u32, cpu_seconds: u64) -> Reading {
        let usage = Usage::new(Duration::from_secs(cpu_seconds), 4096);
        let container = ContainerUsage::new(AttemptId { container: "main".into(), number }, usage);
        let used = |uid| PodUsage::new(PodUid::new(uid).unwrap(), vec![container.clone()]);
        let mut report = UsageReport::default();
        (report.node, report.pods) = (usage, vec![used("u-1"), used("gone")]);
        Reading::new(Timestamp::from_second(second).unwrap(), report, vec![running_pod()])
    }

    fn resource(reading: Reading) -> String {
        prometheus::resource(Arc::new(reading)).collect()
    }

    #[tokio::test]
    async fn a_node_that_is_not_served_has_no_metrics() {
        assert_eq!(Fixture::new().get(&resource_metrics_path("other")).await.0, 404);
    }

    #[test]
    fn series_are_what_metrics_server_reads() {
        let text = resource(reading(20, 0, 3));
        for line in [
            "node_cpu_usage_seconds_total 3 20000",
            "node_memory_working_set_bytes 4096 20000",
            r#"container_cpu_usage_seconds_total{container="main",namespace="n",pod="p"} 3 20000"#,
            r#"container_memory_working_set_bytes{container="main",namespace="n",pod="p"} 4096 20000"#,
            r#"container_start_time_seconds{container="main",namespace="n",pod="p"} 10 20000"#,
            r#"pod_cpu_usage_seconds_total{namespace="n",pod="p"} 3 20000"#,
        ] {
            assert_eq!(text.lines().filter(|found| *found == line).count(), 1, "{line} in {text}");
        }
    }

    #[test]
    fn a_sample_keeps_its_own_time_so_a_steady_pod_has_a_steady_rate() {
        let cpu_rates = CpuRates::new();
        for (scraped, sampled) in [(25, 20), (40, 40), (55, 50)] {
            let read = || {
                let mut reading = reading(scraped, 0, sampled as u64 - 10);
                reading.pods[0].containers[0].1.time = Timestamp::from_second(sampled).ok();
                reading
            };
            assert_eq!(cpu_rates.summarize("node", read()).1.next().unwrap()["cpu"]["usageNanoCores"], 1_000_000_000);
            assert!(resource(read()).contains(&format!(r#"pod="p"}} {} {sampled}000"#, sampled - 10)));
        }
    }

    #[test]
    fn an_attempt_that_the_node_has_not_heard_of_is_left_out() {
        assert!(reading(20, 1, 3).pods.is_empty());
    }

    #[test]
    fn the_rate_is_since_the_last_reading_or_else_the_start() {
        let cpu_rates = CpuRates::new();
        let cores = |second, cpu_seconds| {
            let (_, mut pods) = cpu_rates.summarize("node", reading(second, 0, cpu_seconds));
            pods.next().unwrap()["containers"][0]["cpu"]["usageNanoCores"].clone()
        };
        assert_eq!(cores(20, 1), 100_000_000);
        assert_eq!(cores(30, 21), 2_000_000_000);
        assert_eq!(cores(30, 21), 2_000_000_000, "a second caller at the same moment");
    }
}
