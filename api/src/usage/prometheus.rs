//! Usage as Prometheus series. Each sample carries its time, from which metrics-server computes rates.

use std::iter::once;
use std::sync::Arc;

use outrigger_contract::{Timestamp, Usage};

use super::{PodReading, Reading};

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Container { has_image: bool },
    Pod,
    Node,
}

#[derive(Clone, Copy)]
enum Metric {
    Cpu,
    Memory,
    StartTime,
}

/// `/metrics/resource`.
pub(super) fn resource(reading: Arc<Reading>) -> impl Iterator<Item = String> {
    let others = [Subject::Node, Subject::Pod].map(|subject| [(subject, Metric::Cpu), (subject, Metric::Memory)]);
    families(reading, of_containers(false).into_iter().chain(others.into_iter().flatten()))
}

/// `/metrics/cadvisor`: the same figures, with the image label that the usual dashboards filter on.
pub(super) fn cadvisor(reading: Arc<Reading>) -> impl Iterator<Item = String> {
    families(reading, of_containers(true).into_iter())
}

fn of_containers(has_image: bool) -> [(Subject, Metric); 3] {
    [Metric::Cpu, Metric::Memory, Metric::StartTime].map(|metric| (Subject::Container { has_image }, metric))
}

fn families(reading: Arc<Reading>, all: impl Iterator<Item = (Subject, Metric)>) -> impl Iterator<Item = String> {
    all.flat_map(move |(subject, metric)| {
        let (mut head, family) = Family::new(subject, metric, reading.time);
        let mut pods = 0..reading.pods.len();
        if subject == Subject::Node {
            head += &family.sample("", reading.node, reading.time);
            pods = 0..0;
        }
        let reading = reading.clone();
        once(head).chain(pods.map(move |index| family.samples_of(&reading.pods[index])))
    })
}

fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs: Vec<_> = pairs.into_iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

struct Family {
    name: String,
    subject: Subject,
    metric: Metric,
    /// For a sample that has no time of its own.
    time: Timestamp,
}

impl Family {
    /// With its `HELP` and `TYPE` lines.
    fn new(subject: Subject, metric: Metric, time: Timestamp) -> (String, Self) {
        let noun = match subject {
            Subject::Container { .. } => "container",
            Subject::Pod => "pod",
            Subject::Node => "node",
        };
        let (suffix, kind, help) = match metric {
            Metric::Cpu => {
                ("cpu_usage_seconds_total", "counter", format!("CPU time that the {noun} has used, over all cores."))
            }
            Metric::Memory => {
                ("memory_working_set_bytes", "gauge", format!("Memory of the {noun} that cannot readily be reclaimed."))
            }
            Metric::StartTime => ("start_time_seconds", "gauge", format!("When the {noun} started, in Unix time.")),
        };
        let name = format!("{noun}_{suffix}");
        (format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"), Self { name, subject, metric, time })
    }

    fn samples_of(&self, pod: &PodReading) -> String {
        let id = pod.manifest.id();
        let of_pod = [("namespace", &*id.namespace), ("pod", &*id.name)];
        let Subject::Container { has_image } = self.subject else {
            return self.sample(&labels(of_pod), pod.usage(), pod.start_time);
        };
        let samples = pod.containers.iter().map(|(container, usage)| {
            let own = once(("container", &*container.attempt.container));
            let labels = labels(own.chain(has_image.then_some(("image", &*container.image))).chain(of_pod));
            self.sample(&labels, *usage, container.start_time)
        });
        samples.collect()
    }

    fn sample(&self, labels: &str, usage: Usage, start_time: Timestamp) -> String {
        let value = match self.metric {
            Metric::Cpu => usage.cpu.as_secs_f64(),
            Metric::Memory => usage.working_set_bytes as f64,
            Metric::StartTime => start_time.as_second() as f64,
        };
        format!("{}{labels} {value} {}\n", self.name, usage.time.unwrap_or(self.time).as_millisecond())
    }
}
