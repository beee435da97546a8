//! A simulated pod. Each container is only a start time and a planned exit.

use std::net::IpAddr;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use outrigger_contract::k8s::Container;
use outrigger_contract::{
    AttemptId, Check, ContainerReport, ContainerSpec, ContainerState, Exit, Manifest, PodReport, Result, Sandbox,
    Signal, Started,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::Mock;
use crate::address::Address;
use crate::pod_script::{Behaviour, Plan};
use crate::usage::PodCounters;
use crate::values::Seed;

const SIGKILL_EXIT_CODE: u8 = 137;

pub(crate) struct MockPod {
    pub(crate) counters: Mutex<PodCounters>,
    seed: Seed,
    /// No container starts before this.
    pub(crate) start_at: Option<Instant>,
    address: Option<Address>,
    /// Only of the containers that differ from the default, which costs most pods no memory.
    behaviours: Box<[(Box<str>, Behaviour)]>,
    /// Each container's last two attempts.
    attempts: Mutex<Vec<MockAttempt>>,
    signalled: Notify,
}

#[derive(Clone)]
pub(crate) struct MockAttempt {
    pub(crate) attempt: AttemptId,
    pub(crate) started_at: Timestamp,
    /// When this process learned of it, and how old it was then.
    seen: (Instant, Duration),
    /// The age at which it exits, and its exit code.
    planned_exit: Option<(Duration, u8)>,
}

impl MockAttempt {
    pub(crate) fn age(&self) -> Duration {
        self.seen.0.elapsed() + self.seen.1
    }

    pub(crate) fn exit(&self) -> Option<Exit> {
        let (lifetime, code) = self.planned_exit.filter(|(lifetime, _)| *lifetime <= self.age())?;
        Some(Exit::new(code.into(), self.started_at, self.started_at.checked_add(lifetime).unwrap_or(self.started_at)))
    }
}

impl MockPod {
    /// A new pod, or with `prior` the one that an earlier process reported.
    pub(crate) fn new(mock: &Mock, manifest: &Manifest, prior: Option<&PodReport>) -> Result<Self> {
        let pod = manifest.parse();
        let reported = prior.map_or(&[][..], |prior| &prior.containers);
        let has_started =
            reported.iter().any(|one| one.last.is_some() || !matches!(one.state, ContainerState::Waiting(_)));
        let Plan { seed, start_after, containers, mistake } = mock.scripts.plan(&pod);
        // An annotation that became invalid after the start must not fail the pod when the node restarts.
        mistake.filter(|_| !has_started).map_or(Ok(()), Err)?;
        let own_network = pod.spec.as_ref().is_some_and(|spec| spec.host_network != Some(true));
        let address = own_network.then(|| match prior.and_then(|prior| prior.ips.first()) {
            Some(ip) => Address::reserve(*ip),
            None => Address::allocate(&manifest.id().uid, mock.pod_range),
        });
        let behaviours = containers.iter().map(|(container, script)| (&container.name, script.behaviour(seed)));
        let behaviours = behaviours.filter(|(_, behaviour)| *behaviour != Behaviour::default());
        let pod = Self {
            counters: Mutex::new(PodCounters::new(manifest.clone())),
            seed,
            start_at: start_after.filter(|_| !has_started).map(|delay| Instant::now() + delay),
            address,
            behaviours: behaviours.map(|(name, behaviour)| (name.as_str().into(), behaviour)).collect(),
            attempts: Mutex::default(),
            signalled: Notify::new(),
        };
        for container in reported {
            pod.adopt(container);
        }
        Ok(pod)
    }

    fn adopt(&self, container: &ContainerReport) {
        let attempt = |number| AttemptId { container: container.name.clone(), number };
        let ended = |number, exit: &Exit| {
            let (Some(from), Some(to)) = (exit.started_at, exit.finished_at) else { return };
            let planned_exit = (between(from, to), exit.code.try_into().unwrap_or(SIGKILL_EXIT_CODE));
            self.begin(attempt(number), from, between(from, Timestamp::now()).max(planned_exit.0), Some(planned_exit));
        };
        let is_waiting = matches!(container.state, ContainerState::Waiting(_));
        if let (Some(last), Some(number)) = (&container.last, container.attempt.checked_sub((!is_waiting).into())) {
            ended(number, last);
        }
        match &container.state {
            ContainerState::Running { since } => {
                let planned_exit = self.behaviour(&container.name).planned_exit(self.seed, container.attempt);
                self.begin(attempt(container.attempt), *since, between(*since, Timestamp::now()), planned_exit);
            }
            ContainerState::Terminated(exit) => ended(container.attempt, exit),
            ContainerState::Waiting(_) => {}
        }
    }

    /// Records an attempt unless it is known, and returns its start.
    fn begin(
        &self,
        attempt: AttemptId,
        at: Timestamp,
        age: Duration,
        planned_exit: Option<(Duration, u8)>,
    ) -> Timestamp {
        let mut attempts = self.attempts.lock();
        if let Some(known) = attempts.iter().find(|run| run.attempt == attempt) {
            return known.started_at;
        }
        attempts.retain(|run| {
            run.attempt.container != attempt.container || attempt.number.abs_diff(run.attempt.number) < 2
        });
        attempts.reserve_exact(1);
        attempts.push(MockAttempt { attempt, started_at: at, seen: (Instant::now(), age), planned_exit });
        at
    }

    fn behaviour(&self, container: &str) -> Behaviour {
        self.behaviours.iter().find(|(name, _)| **name == *container).map(|(_, own)| *own).unwrap_or_default()
    }

    pub(crate) fn manifest(&self) -> Manifest {
        self.counters.lock().manifest.clone()
    }

    pub(crate) fn run(&self, attempt: &AttemptId) -> Option<MockAttempt> {
        self.attempts.lock().iter().find(|run| run.attempt == *attempt).cloned()
    }

    pub(crate) fn running(&self) -> Vec<MockAttempt> {
        self.attempts.lock().iter().filter(|run| run.exit().is_none()).cloned().collect()
    }

    pub(crate) async fn ended(&self, attempt: &AttemptId) -> Exit {
        loop {
            let signalled = self.signalled.notified();
            let left = match self.run(attempt) {
                None => return Exit::unknown("the mock has no record of this attempt"),
                Some(run) => match run.exit() {
                    Some(exit) => return exit,
                    None => run.planned_exit.map(|(lifetime, _)| lifetime.saturating_sub(run.age())),
                },
            };
            match left {
                // Boxed, so that a container with no end of its own holds no timer.
                Some(left) => drop(Box::pin(timeout(left, signalled)).await),
                None => signalled.await,
            }
        }
    }

    pub(crate) fn kill_all(&self) {
        self.end(|_| true, Duration::ZERO, SIGKILL_EXIT_CODE);
    }

    /// An attempt that would end sooner by itself still does.
    fn end(&self, chosen: impl Fn(&AttemptId) -> bool, after: Duration, code: u8) {
        for run in self.attempts.lock().iter_mut().filter(|run| chosen(&run.attempt) && run.exit().is_none()) {
            let age = run.age() + after;
            run.planned_exit = run.planned_exit.filter(|(sooner, _)| *sooner < age).or(Some((age, code)));
        }
        self.signalled.notify_waiters();
    }
}

fn between(from: Timestamp, to: Timestamp) -> Duration {
    to.duration_since(from).try_into().unwrap_or_default()
}

#[async_trait]
impl Sandbox for MockPod {
    fn ips(&self) -> Vec<IpAddr> {
        self.address.iter().map(|address| address.ip).collect()
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let planned_exit = self.behaviour(&spec.attempt.container).planned_exit(self.seed, spec.attempt.number);
        Ok(Started::at(self.begin(spec.attempt.clone(), Timestamp::now(), Duration::ZERO, planned_exit)))
    }

    async fn resize(&self, _: &Manifest, _: &[(AttemptId, Container)]) -> Result<()> {
        Ok(())
    }

    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        Ok(self.ended(attempt).await)
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        let (after, code) = match signal {
            Signal::Stop => (self.behaviour(&attempt.container).stop_after, 0),
            Signal::Kill => (Duration::ZERO, SIGKILL_EXIT_CODE),
        };
        self.end(|candidate| candidate == attempt, after, code);
        Ok(())
    }

    fn verdict(&self, attempt: &AttemptId, check: Check) -> Option<bool> {
        Some(!self.behaviour(&attempt.container).failing.contains(check))
    }

    async fn destroy(&self) -> Result<()> {
        self.kill_all();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fleet holds tens of thousands.
    #[test]
    fn a_pod_of_one_container_stays_small() {
        let bytes = size_of::<MockPod>() + size_of::<MockAttempt>();
        assert!(bytes <= 288, "{bytes}");
    }
}
