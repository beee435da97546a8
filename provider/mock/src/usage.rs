//! Scripted CPU and memory. CPU time is a counter, so a change of rate counts only from the reading that finds it.

use std::collections::HashMap;
use std::time::Duration;

use outrigger_contract::{AttemptId, ContainerUsage, Manifest, Timestamp, Usage};
use tokio::time::Instant;

use crate::pod::MockAttempt;
use crate::pod_script::PodScripts;
use crate::values::{Load, parse_quantity};

const CONTAINER: Rates = Rates { cores: 0.01, bytes: 8 << 20 };
/// What a node uses beside its pods.
pub(crate) const SYSTEM: Rates = Rates { cores: 0.1, bytes: 80 << 20 };
/// metrics-server drops a reading of zero.
const FIRST_CPU: Duration = Duration::from_millis(1);
/// A node that has not been read for this long may be gone.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub(crate) struct Rates {
    cores: f64,
    bytes: u64,
}

impl Rates {
    fn add(&mut self, other: Self) {
        *self = Self { cores: self.cores + other.cores, bytes: self.bytes.saturating_add(other.bytes) };
    }

    /// Advances `cpu` by `elapsed`.
    fn read(self, cpu: &mut Duration, elapsed: Duration) -> Usage {
        let used = Duration::try_from_secs_f64(elapsed.as_secs_f64() * self.cores).unwrap_or(Duration::MAX);
        *cpu = cpu.saturating_add(used);
        let mut usage = Usage::new(*cpu, self.bytes.max(1));
        usage.time = Some(Timestamp::now());
        usage
    }
}

struct Counter {
    attempt: AttemptId,
    rates: Rates,
    /// The attempt's age at the last reading.
    age: Duration,
    cpu: Duration,
}

/// It has no counters until it is read.
pub(crate) struct PodCounters {
    /// The one that the rates are from.
    pub(crate) manifest: Manifest,
    containers: Box<[Counter]>,
}

impl PodCounters {
    pub(crate) fn new(manifest: Manifest) -> Self {
        Self { manifest, containers: Box::default() }
    }

    fn find(&self, attempt: &AttemptId) -> Option<&Counter> {
        self.containers.iter().find(|counter| counter.attempt == *attempt)
    }

    /// Also adds the containers' rates to `total`.
    pub(crate) fn read(
        &mut self,
        (scripts, latest): (&PodScripts, &Manifest),
        running: &[MockAttempt],
        total: &mut Rates,
    ) -> Vec<ContainerUsage> {
        let is_current = self.containers.iter().map(|it| &it.attempt).eq(running.iter().map(|it| &it.attempt));
        if !is_current || self.manifest != *latest {
            self.plan(scripts, latest, running);
        }
        let read = |(counter, run): (&mut Counter, &MockAttempt)| {
            total.add(counter.rates);
            let before = std::mem::replace(&mut counter.age, run.age());
            let usage = counter.rates.read(&mut counter.cpu, counter.age.saturating_sub(before));
            ContainerUsage::new(run.attempt.clone(), usage)
        };
        self.containers.iter_mut().zip(running).map(read).collect()
    }

    fn plan(&mut self, scripts: &PodScripts, manifest: &Manifest, running: &[MockAttempt]) {
        let pod = manifest.parse();
        let plan = scripts.plan(&pod);
        let counter = |MockAttempt { attempt, .. }: &MockAttempt| {
            let mut rates = CONTAINER;
            if let Some((container, script)) = plan.containers.iter().find(|(it, _)| *it.name == *attempt.container) {
                let requests = container.resources.as_ref().and_then(|resources| resources.requests.as_ref());
                let choose = |load: Option<Load>, name: &str| {
                    let request = requests.and_then(|requests| parse_quantity(&requests.get(name)?.0));
                    load?.choose(plan.seed.with(name), request)
                };
                rates.cores = choose(script.cpu, "cpu").unwrap_or(rates.cores);
                rates.bytes = choose(script.memory, "memory").map_or(rates.bytes, |bytes| bytes as u64);
            }
            let (age, cpu) = self.find(attempt).map_or((Duration::ZERO, FIRST_CPU), |last| (last.age, last.cpu));
            Counter { attempt: attempt.clone(), rates, age, cpu }
        };
        *self = Self { containers: running.iter().map(counter).collect(), manifest: manifest.clone() };
    }
}

/// By node, its CPU time and when that was read. A sum over its pods would fall whenever one ends.
#[derive(Default)]
pub(crate) struct NodeCounters(HashMap<Box<str>, (Instant, Duration)>);

impl NodeCounters {
    pub(crate) fn read(&mut self, node: &str, rates: Rates) -> Usage {
        let now = Instant::now();
        if self.0.len() == self.0.capacity() && !self.0.contains_key(node) {
            self.0.retain(|_, (read_at, _)| now - *read_at < FORGET_AFTER);
        }
        let (read_at, cpu) = self.0.entry(node.into()).or_insert((now, FIRST_CPU));
        rates.read(cpu, now - std::mem::replace(read_at, now))
    }
}
