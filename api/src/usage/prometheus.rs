//! Usage as Prometheus series. Each sample carries its time, from which metrics-server computes rates.

use std::fmt::Write;

use outrigger_contract::{Timestamp, Usage};

use super::{ContainerReading, PodReading, Reading};

/// `/metrics/resource`.
pub(super) fn resource(reading: &Reading) -> String {
    let mut page = Exposition::new(reading);
    page.containers(reading, |pod, container| {
        labels(&[("container", &container.attempt.container), ("namespace", pod.namespace), ("pod", pod.name)])
    });
    page.usage("node", &[(String::new(), reading.node)]);
    let pod = |pod: &PodReading| (labels(&[("namespace", pod.namespace), ("pod", pod.name)]), pod.usage());
    page.usage("pod", &reading.pods.iter().map(pod).collect::<Vec<_>>());
    page.text
}

/// `/metrics/cadvisor`: the same figures, with the image label that the usual dashboards filter on.
pub(super) fn cadvisor(reading: &Reading) -> String {
    let mut page = Exposition::new(reading);
    page.containers(reading, |pod, container| {
        let name = &*container.attempt.container;
        labels(&[("container", name), ("image", container.image), ("namespace", pod.namespace), ("pod", pod.name)])
    });
    page.text
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

struct Exposition {
    text: String,
    time: Timestamp,
}

impl Exposition {
    fn new(reading: &Reading) -> Self {
        Self { text: String::new(), time: reading.time }
    }

    fn containers(&mut self, reading: &Reading, label: impl Fn(&PodReading, &ContainerReading) -> String) {
        let all = || reading.pods.iter().flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)));
        let used: Vec<_> = all().map(|(pod, container)| (label(pod, container), container.usage)).collect();
        self.usage("container", &used);
        let starts = used.iter().zip(all()).map(|(used, (_, it))| (used, it.start_time.as_second() as f64));
        self.family("container_start_time_seconds", "gauge", "When the container started, in Unix time.", starts);
    }

    fn usage(&mut self, subject: &str, used: &[(String, Usage)]) {
        self.family(
            &format!("{subject}_cpu_usage_seconds_total"),
            "counter",
            &format!("CPU time that the {subject} has used, over all cores."),
            used.iter().map(|used| (used, used.1.cpu.as_secs_f64())),
        );
        self.family(
            &format!("{subject}_memory_working_set_bytes"),
            "gauge",
            &format!("Memory of the {subject} that cannot readily be reclaimed."),
            used.iter().map(|used| (used, used.1.working_set_bytes as f64)),
        );
    }

    fn family<'a>(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl Iterator<Item = (&'a (String, Usage), f64)>,
    ) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for ((labels, usage), value) in samples {
            let _ = writeln!(self.text, "{name}{labels} {value} {}", usage.time.unwrap_or(self.time).as_millisecond());
        }
    }
}
