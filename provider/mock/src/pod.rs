//! A simulated pod. Each container is only a start time and a planned exit.

use std::net::IpAddr;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use outrigger_contract::k8s::{Container, Pod};
use outrigger_contract::{
    AttemptId, Check, ContainerReport, ContainerSpec, ContainerState, Exit, Manifest, PodRef, PodReport, Result,
    Sandbox, Signal, Started,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::address::Address;
use crate::annotations::{Annotations, Behaviour};

const SIGKILL_EXIT_CODE: u8 = 137;

pub(crate) struct MockPod {
    pub(crate) id: PodRef,
    /// No container starts before this.
    pub(crate) start_at: Option<Instant>,
    address: Option<Address>,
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
    pub(crate) fn new(manifest: &Manifest, prior: Option<&PodReport>) -> Result<Self> {
        let (id, pod) = (manifest.id().clone(), manifest.parse());
        let reported = prior.map_or(&[][..], |prior| &prior.containers);
        let has_started =
            reported.iter().any(|one| one.last.is_some() || !matches!(one.state, ContainerState::Waiting(_)));
        let annotations = match Annotations::of(&pod) {
            // An annotation that became invalid after the start must not fail the pod when the node restarts.
            Err(_) if has_started => Annotations::of(&Pod { spec: pod.spec.clone(), ..Pod::default() }),
            annotations => annotations,
        }?;
        let own_network = pod.spec.as_ref().is_some_and(|spec| spec.host_network != Some(true));
        let address = own_network.then(|| match prior.and_then(|prior| prior.ips.first()) {
            Some(ip) => Address::reserve(*ip),
            None => Address::allocate(&id.uid),
        });
        let start_at = annotations.start_after.filter(|_| !has_started).map(|delay| Instant::now() + delay);
        let behaviours = annotations.containers;
        let pod = Self { id, start_at, address, behaviours, attempts: Mutex::default(), signalled: Notify::new() };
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
                let planned_exit = self.behaviour(&container.name).and_then(Behaviour::planned_exit);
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

    fn behaviour(&self, container: &str) -> Option<&Behaviour> {
        self.behaviours.iter().find(|(name, _)| **name == *container).map(|(_, behaviour)| behaviour)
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
        self.end(|_| true, SIGKILL_EXIT_CODE);
    }

    fn end(&self, chosen: impl Fn(&AttemptId) -> bool, code: u8) {
        for run in self.attempts.lock().iter_mut().filter(|run| chosen(&run.attempt) && run.exit().is_none()) {
            run.planned_exit = Some((run.age(), code));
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
        let planned_exit = self.behaviour(&spec.attempt.container).and_then(Behaviour::planned_exit);
        Ok(Started::at(self.begin(spec.attempt.clone(), Timestamp::now(), Duration::ZERO, planned_exit)))
    }

    async fn resize(&self, _: &Manifest, _: &[(AttemptId, Container)]) -> Result<()> {
        Ok(())
    }

    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        Ok(self.ended(attempt).await)
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        self.end(|candidate| candidate == attempt, if signal == Signal::Stop { 0 } else { SIGKILL_EXIT_CODE });
        Ok(())
    }

    fn verdict(&self, attempt: &AttemptId, check: Check) -> Option<bool> {
        Some(!self.behaviour(&attempt.container).is_some_and(|behaviour| behaviour.fails(check)))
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
