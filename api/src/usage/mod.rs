//! CPU and memory, in the forms that monitoring reads.

mod prometheus;
mod summary;

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{AttemptId, PodUid, Timestamp, Usage, UsageReport};

pub(crate) use self::summary::CpuRates;
use crate::error::HttpError;
use crate::routes::{Api, PROMETHEUS_TEXT, Shared};
use crate::target;

pub(crate) async fn summary(State(api): Shared) -> Result<Response, HttpError> {
    render(api, |api, reading| Json(api.cpu_rates.summarize(api.node.name(), reading)).into_response()).await
}

pub(crate) async fn resource_metrics(State(api): Shared) -> Result<Response, HttpError> {
    render(api, |_, reading| ([(CONTENT_TYPE, PROMETHEUS_TEXT)], prometheus::resource(reading)).into_response()).await
}

pub(crate) async fn cadvisor_metrics(State(api): Shared) -> Result<Response, HttpError> {
    render(api, |_, reading| ([(CONTENT_TYPE, PROMETHEUS_TEXT)], prometheus::cadvisor(reading)).into_response()).await
}

async fn render(api: Arc<Api>, form: fn(&Api, &Reading) -> Response) -> Result<Response, HttpError> {
    let report = api.node.access().usage().await?;
    let time = Timestamp::now();
    Ok(api.render_pods(move |api, pods| form(api, &Reading::new(time, report, &pods))).await)
}

/// The backend's figures, joined with the names and start times that the node knows.
struct Reading<'a> {
    time: Timestamp,
    node: Usage,
    pods: Vec<PodReading<'a>>,
}

struct PodReading<'a> {
    uid: PodUid,
    namespace: &'a str,
    name: &'a str,
    start_time: Option<Timestamp>,
    containers: Vec<ContainerReading<'a>>,
}

struct ContainerReading<'a> {
    attempt: AttemptId,
    image: &'a str,
    start_time: Timestamp,
    usage: Usage,
}

impl<'a> Reading<'a> {
    fn new(time: Timestamp, report: UsageReport, pods: &'a [Pod]) -> Self {
        let by_uid: HashMap<_, _> = pods.iter().filter_map(|pod| Some((pod.metadata.uid.as_deref()?, pod))).collect();
        let pods = report.pods.into_iter().filter_map(|used| {
            let pod = *by_uid.get(used.uid.as_str())?;
            // A figure without its own attempt's start time would pass for a counter that has run backwards.
            let containers = used.containers.into_iter().filter_map(|used| {
                let status = target::status(pod, &used.attempt.container)?;
                let start_time = status.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0;
                (target::latest_attempt(status) == used.attempt).then_some(ContainerReading {
                    attempt: used.attempt,
                    image: &status.image,
                    start_time,
                    usage: used.usage,
                })
            });
            Some(PodReading {
                uid: used.uid,
                namespace: pod.metadata.namespace.as_deref()?,
                name: pod.metadata.name.as_deref()?,
                start_time: pod.status.as_ref()?.start_time.as_ref().map(|time| time.0),
                containers: containers.collect(),
            })
        });
        Self { time, node: report.node, pods: pods.filter(|pod| !pod.containers.is_empty()).collect() }
    }
}

impl PodReading<'_> {
    fn usage(&self) -> Usage {
        self.containers.iter().fold(Usage::default(), |sum, ContainerReading { usage, .. }| {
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

    use outrigger_contract::{ContainerUsage, PodUsage};
    use serde_json::json;

    use super::*;
    use crate::testing::pod;

    /// At `second`, attempt `number` has used `cpu_seconds`, and so have a pod that is gone and the node.
    fn reading(pods: &[Pod], second: i64, number: u32, cpu_seconds: u64) -> Reading<'_> {
        let usage = Usage::new(Duration::from_secs(cpu_seconds), 4096);
        let container = ContainerUsage::new(AttemptId { container: "main".into(), number }, usage);
        let used = |uid| PodUsage::new(PodUid::new(uid).unwrap(), vec![container.clone()]);
        let mut report = UsageReport::default();
        (report.node, report.pods) = (usage, vec![used("u-1"), used("gone")]);
        Reading::new(Timestamp::from_second(second).unwrap(), report, pods)
    }

    #[test]
    fn series_are_what_metrics_server_reads() {
        let text = prometheus::resource(&reading(&[pod()], 20, 0, 3));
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
        let (cpu_rates, pods) = (CpuRates::new(), [pod()]);
        for (scraped, sampled) in [(25, 20), (40, 40), (55, 50)] {
            let mut reading = reading(&pods, scraped, 0, sampled as u64 - 10);
            reading.pods[0].containers[0].usage.time = Timestamp::from_second(sampled).ok();
            assert_eq!(cpu_rates.summarize("node", &reading)["pods"][0]["cpu"]["usageNanoCores"], 1_000_000_000);
            assert!(prometheus::resource(&reading).contains(&format!(r#"pod="p"}} {} {sampled}000"#, sampled - 10)));
        }
    }

    #[test]
    fn an_attempt_that_the_node_has_not_heard_of_is_left_out() {
        assert!(reading(&[pod()], 20, 1, 3).pods.is_empty());
    }

    #[test]
    fn the_rate_is_since_the_last_reading_or_else_the_start() {
        let (cpu_rates, pods) = (CpuRates::new(), [pod()]);
        let cores = |second, cpu_seconds| {
            let summary = json!(cpu_rates.summarize("node", &reading(&pods, second, 0, cpu_seconds)));
            summary["pods"][0]["containers"][0]["cpu"]["usageNanoCores"].clone()
        };
        assert_eq!(cores(20, 1), 100_000_000);
        assert_eq!(cores(30, 21), 2_000_000_000);
        assert_eq!(cores(30, 21), 2_000_000_000, "a second caller at the same moment");
    }
}
