//! Adopting a pod from an earlier process of the node.
//!
//! There are two sources: the runtime's record of attempts, and the pod's last status in the cluster. An attempt that
//! appears in either has been started. The record says how it ended, and the status says what the probes had found.

use outrigger_contract::{Attempt, Cause, ContainerReport, ContainerState, Exit, PodReport};

use super::PodLifecycle;
use super::actions::ProbeKind;
use super::container::{Container, LatestAttempt, RunningAttempt, State};
use super::spec::Role;
use super::step::Step;
use super::termination_message::limit_message;

const LOST_MESSAGE: &str =
    "The container could not be located when the node restarted. The container used to be Running";

impl PodLifecycle {
    /// Restores the state of a pod that may have run before. `record` is `None` for a runtime that keeps none.
    ///
    /// With a `failure`, such as a recorded eviction, the pod is stopped and nothing starts.
    pub(crate) fn handle_history(
        &mut self,
        record: Option<&[Attempt]>,
        prior: Option<&PodReport>,
        failure: Option<Cause>,
        step: &mut Step,
    ) {
        let (count, mut is_resized) = (self.containers.len(), false);
        self.has_record = record.is_some();
        let status_shows_sandbox =
            record.is_none() && prior.is_some_and(|prior| prior.sandbox_ready && !prior.finished);
        let mut ran_in_sandbox = Vec::with_capacity(count);
        for container in &mut self.containers {
            let name = &container.spec.name;
            let status = prior.and_then(|prior| prior.containers.iter().find(|status| status.name == *name));
            let mut attempts: Vec<_> = record.into_iter().flatten().filter(|it| it.id.container == *name).collect();
            attempts.sort_by_key(|attempt| attempt.id.number);
            container.restore(&attempts, status, record.is_none(), step);
            if let Some(size) = status.and_then(|status| status.size.clone()).filter(|it| *it != container.spec.size) {
                container.old_size = container.is_alive().then(|| Box::new(size));
                is_resized = true;
            }
            container.exit.iter_mut().chain(&mut container.earlier_exit).for_each(|exit| limit_message(exit, count));
            let recorded_in_sandbox = attempts.last().is_some_and(|attempt| !attempt.sandbox_gone);
            ran_in_sandbox.push(
                recorded_in_sandbox || container.is_alive() || (status_shows_sandbox && container.latest.is_some()),
            );
        }
        if is_resized {
            self.request_resize();
        }
        if ran_in_sandbox.contains(&true) {
            self.sandbox.adopt(prior.map_or(&[], |prior| &prior.ips));
            self.restore_init_progress(&ran_in_sandbox);
        }
        if let Some(prior) = prior.filter(|prior| prior.finished) {
            self.terminate(step.now.tick + self.spec.grace, prior.fault.clone(), step);
            self.termination.iter_mut().for_each(|termination| termination.already_reported = true);
        } else if let Some(cause) = failure {
            self.fail(cause, step);
        } else if self.ended_past_deadline(step) {
            self.exceed_deadline(step);
        } else if !ran_in_sandbox.contains(&true) {
            self.terminate_unless_restartable(step);
        }
    }

    /// Works out which init containers and sidecars need not run again in the existing sandbox.
    fn restore_init_progress(&mut self, ran_in_sandbox: &[bool]) {
        let mut a_later_one_ran = false;
        for (container, &ran) in self.containers.iter_mut().zip(ran_in_sandbox).rev() {
            let succeeded = !container.is_alive() && container.exit.as_ref().is_some_and(|exit| exit.code == 0);
            container.initialized |= a_later_one_ran || (container.spec.role == Role::Init && ran && succeeded);
            a_later_one_ran |= ran && container.spec.role != Role::Ephemeral;
        }
    }

    /// Whether the pod ran past `activeDeadlineSeconds` before it exited, which can happen while the node is down.
    fn ended_past_deadline(&self, step: &Step) -> bool {
        let regular = self.containers.iter().filter(|container| container.spec.role == Role::Regular);
        let last_end = regular.filter_map(|container| container.exit.as_ref()?.finished_at).max();
        last_end.zip(self.active_deadline()).is_some_and(|(end, deadline)| step.now.tick_of_past(end) >= deadline)
    }
}

impl Container {
    /// `attempts` are sorted by number.
    fn restore(
        &mut self,
        attempts: &[&Attempt],
        status: Option<&ContainerReport>,
        trust_status: bool,
        step: &mut Step,
    ) {
        let status = status.filter(|status| {
            status.attempt > 0 || status.last.is_some() || !matches!(status.state, ContainerState::Waiting(_))
        });
        let numbers =
            attempts.last().map(|attempt| attempt.id.number).into_iter().chain(status.map(|status| status.attempt));
        let Some(number) = numbers.max() else { return };
        let recorded = |number| attempts.iter().find(|attempt| attempt.id.number == number);
        // The status is preferred: its message may have come from a log that is gone.
        let exit_of = |number| {
            let status = status.and_then(|status| exit_in_status(status, number)).cloned();
            status.or_else(|| recorded(number)?.exit.clone()).map(Box::new)
        };
        let current = status.filter(|status| status.attempt == number);
        // A partly written record names no image, which must not count as a change of image.
        self.latest = Some(match recorded(number).filter(|it| !it.image.is_empty()) {
            Some(it) => LatestAttempt { number, image: it.image.clone(), image_id: Some(it.image_id.clone()) },
            None => LatestAttempt {
                number,
                image: current.and_then(|status| status.image.clone()).unwrap_or_else(|| self.spec.image.clone()),
                image_id: current.and_then(|status| status.image_id.clone()),
            },
        });
        let succeeded =
            |status: &&ContainerReport| matches!(&status.state, ContainerState::Terminated(end) if end.code == 0);
        self.success_report = status.filter(succeeded).filter(|_| self.spec.role == Role::Init).cloned().map(Box::new);
        // The status shows it waiting for a restart, so that restart must still happen.
        self.restart_required = self.spec.role == Role::Regular
            && current.is_some_and(|status| matches!(status.state, ContainerState::Waiting(_)));
        self.exit = number.checked_sub(1).and_then(exit_of);
        let running_since = match (recorded(number), current.map(|status| &status.state)) {
            (Some(attempt), _) => attempt.exit.is_none().then_some(attempt.started_at),
            (None, Some(ContainerState::Running { since })) if trust_status => Some(*since),
            (None, _) => None,
        };
        match running_since {
            Some(since) => {
                self.state = State::Running(RunningAttempt::new(since, step.now.tick_of_past(since)));
                self.resume(current, step);
            }
            None => self.record_exit(exit_of(number).unwrap_or_else(|| Box::new(Exit::unknown(LOST_MESSAGE))), step),
        }
    }

    /// Resumes a running attempt with the readiness that the cluster last saw. Its postStart hook is not run again.
    fn resume(&mut self, status: Option<&ContainerReport>, step: &mut Step) {
        let Some(status) = status.filter(|status| status.started) else { return self.start_probes(step) };
        self.mark_started(step);
        let has_readiness_probe = self.spec.has_probe(ProbeKind::Readiness);
        if let Some(running) = self.running_mut() {
            running.ready = status.ready || !has_readiness_probe;
        }
    }
}

/// The exit of attempt `number`, if the status has it.
fn exit_in_status(status: &ContainerReport, number: u32) -> Option<&Exit> {
    match (&status.state, status.attempt.checked_sub(number)?) {
        (ContainerState::Terminated(exit), 0) => Some(exit),
        (ContainerState::Waiting(_), 0) | (ContainerState::Running { .. } | ContainerState::Terminated(_), 1) => {
            status.last.as_deref()
        }
        _ => None,
    }
}
