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

    pub(super) fn summarize(&self, node_name: &str, reading: &Reading) -> Value {
        let mut samples = self.samples.lock();
        let earlier = std::mem::take(&mut *samples);
        let mut rate = |key, first: Sample, usage: Usage| {
            let sample = earlier.get(&key).unwrap_or(&first).followed_by(usage.time.unwrap_or(reading.time), usage.cpu);
            samples.insert(key, sample);
            sample.nano_cores
        };
        let entry = |mut entry: Value, start_time: Option<Timestamp>, usage: Usage, nano_cores: u64| {
            let time = format!("{:.0}", usage.time.unwrap_or(reading.time));
            let total = u64::try_from(usage.cpu.as_nanos()).unwrap_or(u64::MAX);
            entry["startTime"] = json!(start_time.map(|start| format!("{start:.0}")));
            entry["cpu"] = json!({"time": time, "usageNanoCores": nano_cores, "usageCoreNanoSeconds": total});
            entry["memory"] = json!({"time": time, "workingSetBytes": usage.working_set_bytes});
            entry
        };

        let mut pods = Vec::new();
        for pod in &reading.pods {
            let (mut containers, mut pod_cores) = (Vec::new(), 0_u64);
            for container in &pod.containers {
                let key = Some((pod.uid.clone(), container.attempt.clone()));
                let cores = rate(key, Sample::first(container.start_time, Duration::ZERO), container.usage);
                pod_cores = pod_cores.saturating_add(cores);
                let name = json!({"name": container.attempt.container});
                containers.push(entry(name, Some(container.start_time), container.usage, cores));
            }
            let mut names = json!({"podRef": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid}});
            names["containers"] = containers.into();
            pods.push(entry(names, pod.start_time, pod.usage(), pod_cores));
        }
        let node_cores =
            rate(None, Sample::first(reading.node.time.unwrap_or(reading.time), reading.node.cpu), reading.node);
        let node = entry(json!({"nodeName": node_name}), Some(self.start_time), reading.node, node_cores);
        Value::from_iter([("node", node), ("pods", pods.into())])
    }
}
