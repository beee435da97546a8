//! Stopping containers: the preStop hook, SIGTERM, the grace period, SIGKILL, and sidecars last.

use std::time::Duration;

use outrigger_contract::Signal;

use super::PodLifecycle;
use super::actions::{Action, CancelGroup, Operation};
use super::container::Container;
use super::sandbox::SandboxState;
use super::spec::Role;
use super::step::Step;
use crate::time::{Tick, go_duration};

/// The least time between SIGTERM and SIGKILL, even when the grace period is over.
const MIN_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// A container that has not ended this long after SIGKILL has not got the signal, or its exit has gone unnoticed.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Stopping {
    deadline: Tick,
    stage: StopStage,
}

#[derive(Clone, Copy, PartialEq)]
enum StopStage {
    Requested,
    PreStop,
    /// Waiting for the containers that stop before it.
    Queued,
    Signalled {
        at: Tick,
    },
    Killed {
        at: Tick,
        recheck: Tick,
    },
}

impl Container {
    /// Stops a running container by `deadline`, or brings the deadline of its stop forward.
    pub(super) fn stop(&mut self, why: String, deadline: Tick, step: &mut Step) {
        let Some(running) = self.running_mut() else { return };
        if let Some(stopping) = &mut running.stopping {
            stopping.deadline = stopping.deadline.min(deadline);
            return;
        }
        running.stopping = Some(Box::new(Stopping { deadline, stage: StopStage::Requested }));
        self.stop_startup_and_liveness_probes();
        self.cancel(CancelGroup::Hook, step);
        self.normal_event("Killing", why, step);
        self.begin(Operation::Stopping, step);
    }

    pub(super) fn pre_stop_ended(&mut self) {
        if let Some(stopping) = self.running_mut().and_then(|running| running.stopping.as_mut()) {
            stopping.stage = StopStage::Queued;
        }
    }

    fn advance_stop(&mut self, may_signal: bool, step: &mut Step) {
        let Some(&Stopping { deadline, mut stage }) = self.running().and_then(|running| running.stopping.as_deref())
        else {
            return;
        };
        if stage == StopStage::Requested {
            stage = StopStage::Queued;
            if let Some(hook) = self.spec.extras.as_ref().and_then(|extras| extras.pre_stop.clone())
                && step.now.tick < deadline
            {
                stage = StopStage::PreStop;
                self.begin(Operation::Hook(hook), step);
            }
        }
        if stage == StopStage::PreStop && step.is_due(deadline) {
            stage = StopStage::Queued;
            self.cancel(CancelGroup::Hook, step);
        }
        if stage == StopStage::Queued && (may_signal || step.is_due(deadline)) {
            stage = StopStage::Signalled { at: step.now.tick };
            self.begin(Operation::Signal(Signal::Stop), step);
        }
        if let StopStage::Signalled { at } = stage
            && step.is_due(deadline.max(at + MIN_GRACE_PERIOD))
        {
            stage = StopStage::Killed { at: step.now.tick, recheck: step.now.tick + KILL_TIMEOUT };
            self.begin(Operation::Signal(Signal::Kill), step);
        }
        if let Some(stopping) = self.running_mut().and_then(|running| running.stopping.as_mut()) {
            stopping.stage = stage;
        }
    }

    fn stop_stage(&mut self) -> Option<&mut StopStage> {
        Some(&mut self.running_mut()?.stopping.as_mut()?.stage)
    }

    /// Asks again for the exit of a container that has outlived SIGKILL, at doubling intervals. Returns whether it did.
    fn recheck_killed(&mut self, step: &mut Step) -> bool {
        let Some(StopStage::Killed { at, recheck }) = self.stop_stage() else { return false };
        if !step.is_due(*recheck) {
            return false;
        }
        *recheck = step.now.tick + (step.now.tick - *at);
        // This sets the step's deadline.
        step.is_due(*recheck);
        let (name, timeout) = (&self.spec.name, go_duration(KILL_TIMEOUT));
        let message = format!("error killing pod: container {name} has not ended within {timeout} of SIGKILL");
        self.warning_event("FailedKillPod", message, step);
        self.cancel(CancelGroup::Wait, step);
        self.await_exit(step);
        true
    }
}

impl PodLifecycle {
    /// All preStop hooks start at once. Sidecars are signalled in reverse order, after the other containers have
    /// exited.
    pub(super) fn advance_stops(&mut self, step: &mut Step) {
        let lost = (self.sandbox.state == SandboxState::Lost).then_some(step.now.tick);
        let deadline = lost.or(self.termination.as_ref().map(|termination| termination.deadline));
        let is_sidecar = |container: &Container| container.spec.role == Role::Sidecar;
        let mut others_alive = self.containers.iter().any(|container| !is_sidecar(container) && container.is_alive());
        for container in self.containers.iter_mut().rev() {
            if let Some(deadline) = deadline
                && container.running().is_some()
            {
                container.stop(format!("Stopping container {}", container.spec.name), deadline, step);
            }
            container.advance_stop(deadline.is_none() || !is_sidecar(container) || !others_alive, step);
            others_alive |= container.is_alive();
        }
        self.recheck_killed(step);
    }

    /// Destroying the sandbox is a second way to kill, once no container has any of its grace period left.
    fn recheck_killed(&mut self, step: &mut Step) {
        let (mut any_overdue, mut all_killed) = (false, true);
        for container in self.containers.iter_mut().filter(|container| container.is_alive()) {
            any_overdue |= container.recheck_killed(step);
            all_killed &= matches!(container.stop_stage(), Some(StopStage::Killed { .. }));
        }
        if any_overdue && all_killed && self.termination.is_some() {
            step.act(Action::KillSandbox);
        }
    }
}
