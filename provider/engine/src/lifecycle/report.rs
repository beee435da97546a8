//! The pod's status.

use outrigger_contract::{Cause, ContainerReport, ContainerState, PodReport};

use super::PodLifecycle;
use super::container::Container;
use super::sandbox::SandboxState;
use super::spec::Role;

impl PodLifecycle {
    /// `None` between the last exit and the end of the teardown, so that the cluster learns of both at once.
    ///
    /// `slow_call` becomes the message of the containers that are being created.
    pub(crate) fn report(&self, slow_call: Option<&str>) -> Option<PodReport> {
        let tearing_down = self.termination.as_ref().is_some_and(|termination| {
            termination.already_reported
                || self.sandbox.state == SandboxState::Destroying
                || !self.containers.iter().any(Container::is_alive)
        });
        (!tearing_down || self.finished).then(|| self.status(slow_call))
    }

    /// The prior status for a lifecycle that takes over from this one.
    pub(crate) fn status_for_adoption(&self) -> PodReport {
        let mut status = self.status(None);
        if self.termination.as_ref().is_some_and(|termination| termination.already_reported) {
            (status.finished, status.fault) = (true, self.failure().cloned());
        }
        status
    }

    fn status(&self, slow_call: Option<&str>) -> PodReport {
        let slow_cause = slow_call.map(|message| {
            let has_init = self.containers.iter().any(|it| matches!(it.spec.role, Role::Init | Role::Sidecar));
            Cause::new(if has_init { "PodInitializing" } else { "ContainerCreating" }, message)
        });
        let mut report = PodReport::default();
        report.finished = self.finished;
        report.sandbox_ready = self.sandbox.reported_ready && !self.finished;
        if self.sandbox.reported_ready {
            report.ips = self.sandbox.ips.to_vec();
        }
        report.fault = match &self.termination {
            Some(termination) if self.finished => termination.fault.clone(),
            _ => self.sandbox.fault.as_deref().cloned(),
        };
        report.resize_error = self.resize.as_ref().and_then(|resize| resize.error.clone());
        let of_container = |container: &Container| match (&container.held, &container.success_report) {
            (Some(held), _) => held.report.clone(),
            // The API server lets a succeeded init container run again only under `Always`. Otherwise its rerun in a
            // new sandbox is hidden.
            (_, Some(success_report)) if !container.restarts_after(0) && !self.finished => {
                Some((**success_report).clone())
            }
            _ => container.report(self.termination.is_some(), slow_cause.as_ref()),
        };
        report.containers = self.containers.iter().filter_map(of_container).collect();
        // A pod that has failed leaves its Services at once, as a deleted one does.
        if self.termination.as_ref().is_some_and(|termination| termination.fault.is_some()) {
            report.containers.iter_mut().for_each(|container| container.ready = false);
        }
        report
    }
}

impl Container {
    /// `None` if it is only waiting for its first start.
    pub(super) fn report(&self, termination: bool, slow_cause: Option<&Cause>) -> Option<ContainerReport> {
        let cause = slow_cause.filter(|_| self.is_being_created()).or(self.waiting_cause.as_deref());
        let running = self.running().filter(|running| !running.in_post_start);
        let waiting = || ContainerState::Waiting(cause.cloned());
        let mut attempt = self.latest.as_ref().map_or(0, |latest| latest.number);
        let (state, last) = match (&self.exit, running) {
            (_, Some(running)) => (ContainerState::Running { since: running.since }, &self.exit),
            (_, None) if self.running().is_some() => (waiting(), &self.exit),
            (Some(exit), None) if (termination && !self.is_alive()) || (cause.is_none() && !self.restart_required) => {
                (ContainerState::Terminated(exit.clone()), &self.earlier_exit)
            }
            (None, None) if cause.is_none() => return None,
            (_, None) => (waiting(), &self.exit),
        };
        if self.running().is_some_and(|running| running.in_post_start) {
            attempt = attempt.saturating_sub(1);
        }
        let mut report = ContainerReport::new(self.spec.name.clone(), state);
        (report.attempt, report.last) = (attempt, last.clone());
        report.failed_pulls = self.failed_pulls.into();
        report.size = Some(self.old_size.as_deref().unwrap_or(&self.spec.size).clone());
        report.started = running.is_some_and(|running| running.started);
        report.ready = report.started && self.spec.role != Role::Init && running.is_some_and(|running| running.ready);
        if let Some(latest) = &self.latest {
            (report.image, report.image_id) = (Some(latest.image.clone()), latest.image_id.clone());
        }
        Some(report)
    }
}
