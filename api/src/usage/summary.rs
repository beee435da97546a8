//! Usage as the kubelet's `Summary`.

use std::collections::HashMap;
use std::time::Duration;

use jiff::SignedDuration;
use outrigger_contract::{AttemptId, PodUid, Timestamp, Usage};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Reading;

/// A rate over less time than this is mostly noise.
const SHORTEST_WINDOW: SignedDuration = SignedDuration::from_secs(1);

/// Remembers the last reading, since a summary holds rates and backends give totals.
pub(crate) struct CpuRates {
    start_time: Timestamp,
    /// By container, and `None` for the node.
    samples: Mutex<HashMap<Option<(PodUid, AttemptId)>, Sample>>,
}

#[derive(Clone, Copy)]
struct Sample {
    time: Timestamp,
    cpu: Duration,
    nano_cores: u64,
}

impl Sample {
    fn first(time: Timestamp, cpu: Duration) -> Self {
        Self { time, cpu, nano_cores: 0 }
    }

    fn followed_by(self, time: Timestamp, cpu: Duration) -> Self {
        let window = time.duration_since(self.time);
        if window < SHORTEST_WINDOW {
            return self;
        }
        Self { time, cpu, nano_cores: (cpu.saturating_sub(self.cpu).as_nanos() as f64 / window.as_secs_f64()) as u64 }
    }
}

impl CpuRates {
    pub(crate) fn new() -> Self {
        Self { start_time: Timestamp::now(), samples: Mutex::default() }
    }

    /// The summary's `node`, and its `pods`.
    pub(super) fn summarize(&self, node_name: &str, reading: Reading) -> (Value, impl Iterator<Item = Value> + use<>) {
        let Reading { time, node, pods } = reading;
        let mut samples = self.samples.lock();
        let earlier = std::mem::replace(&mut *samples, HashMap::with_capacity(pods.len() + 1));
        let mut rate = |key, first: Sample, usage: Usage| {
            let sample = earlier.get(&key).unwrap_or(&first).followed_by(usage.time.unwrap_or(time), usage.cpu);
            samples.insert(key, sample);
            sample.nano_cores
        };
        let node_cores = rate(None, Sample::first(node.time.unwrap_or(time), node.cpu), node);
        let mut rates = Vec::new();
        for pod in &pods {
            for (container, usage) in &pod.containers {
                let key = Some((pod.manifest.id().uid.clone(), container.attempt.clone()));
                rates.push(rate(key, Sample::first(container.start_time, Duration::ZERO), *usage));
            }
        }

        let entry = move |mut entry: Value, start_time: Timestamp, usage: Usage, nano_cores: u64| {
            let time = format!("{:.0}", usage.time.unwrap_or(time));
            let total = u64::try_from(usage.cpu.as_nanos()).unwrap_or(u64::MAX);
            entry["startTime"] = format!("{start_time:.0}").into();
            entry["cpu"] = json!({"time": time, "usageNanoCores": nano_cores, "usageCoreNanoSeconds": total});
            entry["memory"] = json!({"time": time, "workingSetBytes": usage.working_set_bytes});
            entry
        };
        let mut rates = rates.into_iter();
        let pods = pods.into_iter().map(move |pod| {
            let (mut containers, mut pod_cores) = (Vec::new(), 0_u64);
            for ((container, usage), cores) in pod.containers.iter().zip(&mut rates) {
                pod_cores = pod_cores.saturating_add(cores);
                containers.push(entry(
                    json!({"name": container.attempt.container}),
                    container.start_time,
                    *usage,
                    cores,
                ));
            }
            let names = json!({"podRef": pod.manifest.id(), "containers": containers});
            entry(names, pod.start_time, pod.usage(), pod_cores)
        });
        (entry(json!({"nodeName": node_name}), self.start_time, node, node_cores), pods)
    }
}
