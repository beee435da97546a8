//! The end of a pod: completion, deletion, `activeDeadlineSeconds`, eviction, and the teardown of its sandbox.

use std::time::Duration;

use outrigger_contract::{Cause, Event, Result};

use super::PodLifecycle;
use super::actions::Action;
use super::container::Container;
use super::sandbox::SandboxState;
use super::spec::Role;
use super::step::Step;
use crate::time::Tick;

/// A kubelet's grace period for an evicted pod, whatever its spec says.
const EVICTION_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long a pod in which nothing runs waits for a sandbox that is still being opened, before it finishes without it.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Termination {
    since: Tick,
    pub(super) deadline: Tick,
    pub(super) fault: Option<Cause>,
    /// The status already says that the pod has finished, and no report may contradict it.
    pub(super) already_reported: bool,
}

impl PodLifecycle {
    /// The pod is being deleted.
    pub(crate) fn handle_stop(&mut self, deadline: Tick, step: &mut Step) {
        self.terminate(deadline, None, step);
    }

    /// Why the pod has failed as a whole, even if it is still being stopped.
    pub(crate) fn failure(&self) -> Option<&Cause> {
        self.termination.as_ref()?.fault.as_ref()
    }

    pub(super) fn evict(&mut self, cause: Cause, step: &mut Step) {
        step.event(Event::warning(&cause.reason, cause.message.clone()));
        self.fail(cause, step);
    }

    /// Stops the pod as an eviction does, even if it is already being stopped with more time.
    pub(super) fn fail(&mut self, cause: Cause, step: &mut Step) {
        self.terminate(step.now.tick + EVICTION_GRACE_PERIOD, None, step);
        if let Some(termination) = self.termination.as_mut().filter(|termination| !termination.already_reported) {
            termination.fault.get_or_insert(cause);
        }
    }

    /// From here on nothing starts. The first call sets the fault; later calls can only bring the deadline forward.
    pub(super) fn terminate(&mut self, deadline: Tick, fault: Option<Cause>, step: &mut Step) {
        let begun = || Box::new(Termination { since: step.now.tick, deadline, fault, already_reported: false });
        let termination = self.termination.get_or_insert_with(begun);
        termination.deadline = termination.deadline.min(deadline);
        self.containers.iter_mut().for_each(|container| container.cancel_creation(step));
    }

    /// Whether no init or regular container will run any more.
    pub(super) fn is_complete(&self) -> bool {
        let of_role = |role| self.containers.iter().filter(move |container| container.spec.role == role);
        of_role(Role::Init).any(|init| init.is_done() && !init.initialized)
            || of_role(Role::Regular).all(Container::is_done)
    }

    pub(super) fn active_deadline(&self) -> Option<Tick> {
        self.spec.active_deadline.map(|span| self.start_time + span)
    }

    pub(super) fn terminate_if_due(&mut self, step: &mut Step) {
        if self.termination.is_some() {
            return;
        }
        if self.is_complete() {
            self.terminate(step.now.tick + self.spec.grace, None, step);
        } else if self.active_deadline().is_some_and(|deadline| step.is_due(deadline)) {
            self.exceed_deadline(step);
        }
    }

    pub(super) fn exceed_deadline(&mut self, step: &mut Step) {
        let cause = Cause::new("DeadlineExceeded", "Pod was active on the node longer than the specified deadline");
        step.event(Event::normal(&cause.reason, cause.message.clone()));
        self.terminate(step.now.tick + self.spec.grace, Some(cause), step);
    }

    pub(super) fn finish_if_stopped(&mut self, step: &mut Step) {
        let Some(since) = self.termination.as_ref().map(|termination| termination.since) else { return };
        if self.containers.iter().any(Container::is_alive) {
            return;
        }
        match self.sandbox.state {
            SandboxState::Open | SandboxState::Lost => {
                self.sandbox.state = SandboxState::Destroying;
                step.act(Action::DestroySandbox);
            }
            SandboxState::Closed { exists: false, .. } => self.finished = true,
            SandboxState::Opening { .. } => self.finished = step.is_due(since + OPENING_TIMEOUT),
            SandboxState::Closed { exists: true, .. } | SandboxState::Destroying => {}
        }
    }

    /// The pod finishes even if this failed. What is left is deleted when the pod is removed.
    pub(super) fn handle_sandbox_destroyed(&mut self, result: Result<()>, step: &mut Step) {
        if let Err(error) = result {
            step.event(Event::warning("FailedKillPod", format!("error killing pod: {error}")));
        }
        self.finished = true;
    }
}
