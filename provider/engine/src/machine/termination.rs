//! Stopping a container, and the end of a pod.

use std::time::Duration;

use outrigger_contract::{Cause, Event, Result, Signal, Timestamp};

use super::Machine;
use super::container::Container;
use super::plan::{RestartPolicy, Role};
use super::sandbox::Phase;
use super::time::Tick;
use super::turn::{Action, Lane, Task, Turn};
use crate::check::Verdict;

/// What a container gets between TERM and KILL even when its grace period is spent.
const LEAST_GRACE: Duration = Duration::from_secs(2);

pub(super) struct Ending {
    deadline: Tick,
    pub(super) fault: Option<Cause>,
    /// The cluster has already been told that the pod has finished, and must not hear otherwise.
    pub(super) silent: bool,
}

pub(super) struct Stopping {
    deadline: Tick,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Ordered,
    PreStop,
    /// Waiting for the containers that stop before it.
    Queued,
    Asked {
        at: Tick,
    },
    Killed,
}

impl Container {
    /// Stops a running container by `deadline`, or brings the deadline of its stop forward.
    pub(super) fn stop(&mut self, why: String, deadline: Tick, turn: &mut Turn) {
        let Some(run) = self.run_mut() else { return };
        if let Some(stopping) = &mut run.stopping {
            stopping.deadline = stopping.deadline.min(deadline);
            return;
        }
        run.stopping = Some(Box::new(Stopping { deadline, stage: Stage::Ordered }));
        self.end_fatal_probes();
        self.cancel(Lane::Hook, turn);
        self.note("Killing", why, turn);
        self.order(Task::Stopping, turn);
    }

    pub(super) fn pre_stop_ended(&mut self, verdict: &Verdict, turn: &mut Turn) {
        if !verdict.passed() {
            self.warn("FailedPreStopHook", "PreStopHook failed", turn);
        }
        if let Some(stopping) = self.run_mut().and_then(|run| run.stopping.as_mut()) {
            stopping.stage = Stage::Queued;
        }
    }

    fn advance_stop(&mut self, its_turn: bool, turn: &mut Turn) {
        let Some(&Stopping { deadline, mut stage }) = self.run().and_then(|run| run.stopping.as_deref()) else {
            return;
        };
        if stage == Stage::Ordered {
            stage = Stage::Queued;
            if let Some(hook) = self.plan.extras.as_ref().and_then(|extras| extras.pre_stop.clone())
                && turn.now.tick < deadline
            {
                stage = Stage::PreStop;
                self.order(Task::Hook(hook), turn);
            }
        }
        if stage == Stage::PreStop && turn.is_due(deadline) {
            stage = Stage::Queued;
            self.cancel(Lane::Hook, turn);
        }
        if stage == Stage::Queued && (its_turn || turn.is_due(deadline)) {
            stage = Stage::Asked { at: turn.now.tick };
            self.order(Task::Signal(Signal::Stop), turn);
        }
        if let Stage::Asked { at } = stage
            && turn.is_due(deadline.max(at + LEAST_GRACE))
        {
            stage = Stage::Killed;
            self.order(Task::Signal(Signal::Kill), turn);
        }
        if let Some(stopping) = self.run_mut().and_then(|run| run.stopping.as_mut()) {
            stopping.stage = stage;
        }
    }
}

impl Machine {
    /// The pod is being deleted.
    pub(crate) fn handle_stop(&mut self, deadline: Timestamp, turn: &mut Turn) {
        self.end(turn.now.tick_of(deadline), None, turn);
    }

    /// From here on nothing starts. The first call gives the verdict; later ones can only bring the deadline forward.
    pub(super) fn end(&mut self, deadline: Tick, fault: Option<Cause>, turn: &mut Turn) {
        let ending = self.ending.get_or_insert_with(|| Box::new(Ending { deadline, fault, silent: false }));
        ending.deadline = ending.deadline.min(deadline);
        self.containers.iter_mut().for_each(|container| container.abandon_launch(turn));
    }

    /// Whether the pod has done all that it will do, but for its sidecars and ephemeral containers.
    pub(super) fn has_run_its_course(&self) -> bool {
        let policy = self.plan.restart;
        let of_role = |role| self.containers.iter().filter(move |container| container.plan.role == role);
        let failed = |init: &Container| init.is_done(policy) && !init.passed;
        (policy == RestartPolicy::Never && of_role(Role::Init).any(failed))
            || of_role(Role::Regular).all(|container| container.is_done(policy))
    }

    pub(super) fn active_deadline(&self) -> Option<Tick> {
        self.plan.active_for.map(|span| self.born + span)
    }

    pub(super) fn notice_end(&mut self, turn: &mut Turn) {
        if self.ending.is_some() {
            return;
        }
        if self.has_run_its_course() {
            self.end(turn.now.tick + self.plan.grace, None, turn);
        } else if self.active_deadline().is_some_and(|deadline| turn.is_due(deadline)) {
            self.exceed_deadline(turn);
        }
    }

    pub(super) fn exceed_deadline(&mut self, turn: &mut Turn) {
        let cause = Cause::new("DeadlineExceeded", "Pod was active on the node longer than the specified deadline");
        turn.event(Event::normal(&cause.reason, cause.message.clone()));
        self.end(turn.now.tick + self.plan.grace, Some(cause), turn);
    }

    /// Every preStop hook starts at once. Sidecars are signalled when all else has ended, the last one first.
    pub(super) fn advance_stops(&mut self, turn: &mut Turn) {
        let lost = (self.sandbox.phase == Phase::Lost).then_some(turn.now.tick);
        let deadline = lost.or(self.ending.as_ref().map(|ending| ending.deadline));
        let is_sidecar = |container: &Container| container.plan.role == Role::Sidecar;
        let mut others_alive = self.containers.iter().any(|container| !is_sidecar(container) && container.is_alive());
        for container in self.containers.iter_mut().rev() {
            if let Some(deadline) = deadline
                && container.run().is_some()
            {
                container.stop(format!("Stopping container {}", container.plan.name), deadline, turn);
            }
            container.advance_stop(deadline.is_none() || !is_sidecar(container) || !others_alive, turn);
            others_alive |= container.is_alive();
        }
    }

    pub(super) fn finish_if_still(&mut self, turn: &mut Turn) {
        if self.ending.is_none() || self.containers.iter().any(Container::is_alive) {
            return;
        }
        match self.sandbox.phase {
            Phase::Open | Phase::Lost => {
                self.sandbox.phase = Phase::Destroying;
                turn.act(Action::DestroySandbox);
            }
            Phase::Closed { stands: false, .. } => self.finished = true,
            Phase::Closed { stands: true, .. } | Phase::Opening { .. } | Phase::Destroying => {}
        }
    }

    /// What could not be destroyed goes when the pod is removed.
    pub(super) fn sandbox_destroyed(&mut self, result: Result<()>, turn: &mut Turn) {
        if let Err(error) = result {
            turn.event(Event::warning("FailedKillPod", format!("error killing pod: {error}")));
        }
        self.finished = true;
    }
}
