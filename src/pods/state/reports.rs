//! Taking in the backend's reports, and ending a pod.

use std::net::IpAddr;
use std::sync::Arc;

use outrigger_contract::{Cause, ContainerState, PodReport};

use super::stage::{FinalStatus, Stage, Terminated};
use super::{Now, PodState};
use crate::pods::status::{self, Ending, Phase};

/// Where the pod's current report came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReportSource {
    /// It was read from the status that an earlier process of the node wrote.
    Adopted,
    ThisProcess,
}

impl PodState {
    /// Takes in the backend's report, unless the pod is terminated already.
    pub(in crate::pods) fn handle_report(&mut self, report: PodReport, host_ips: &[IpAddr], now: Now) {
        let was_adopting = self.is_adopting();
        if !self.replace_report(report, host_ips) {
            return;
        }
        if !was_adopting && self.only_sandbox_is_changing() {
            self.writes.mark_minor(now);
        } else {
            self.writes.mark_changed();
        }
    }

    /// Fails a pod that was not admitted.
    pub(in crate::pods) fn reject(&mut self, cause: Cause) {
        self.terminate_without_report(Some(cause));
        if let Stage::Terminated(terminated) = &mut self.stage
            && self.report.containers.is_empty()
        {
            terminated.ending = Ending::Rejected;
        }
    }

    /// Ends a pod that the backend will not report on. Nothing of it may be running.
    pub(super) fn terminate_without_report(&mut self, fault: Option<Cause>) {
        let mut report = PodReport::clone(&self.report);
        (report.finished, report.sandbox_ready) = (true, false);
        report.fault = fault.or(report.fault);
        if self.replace_report(report, &[]) {
            self.writes.mark_changed();
        }
    }

    /// The only way into [`Stage::Terminated`]. Returns whether the report was taken.
    fn replace_report(&mut self, mut report: PodReport, host_ips: &[IpAddr]) -> bool {
        if self.is_terminated() {
            return false;
        }
        if report.ips.is_empty() {
            report.ips = if report.sandbox_ready { host_ips.to_vec() } else { self.report.ips.clone() };
        }
        let pod = self.manifest.parse();
        let Some(spec) = &pod.spec else { return false };
        let mut phase = status::phase(spec, &report);
        report.finished |= phase.is_terminal();

        // By the report before this one, since a container that a stop ends may exit with 0.
        let ending_now =
            || if status::is_initialized(spec, &self.report) { Ending::AfterInit } else { Ending::DuringInit };
        if let Stage::Terminating(_, termination) = &mut self.stage
            && termination.ending == Ending::AfterInit
        {
            termination.ending = ending_now();
        }
        if report.finished {
            let ending = match &self.stage {
                Stage::Terminating(_, termination) => termination.ending,
                _ => ending_now(),
            };
            let deadline = self.stage.deadline();
            self.stage = Stage::Terminated(Terminated { ending, final_status: FinalStatus::Unwritten, deadline });
            let had_ended_by = |at| status::had_ended_by(spec, &report, at);
            self.object.resolve_missed_deletion(had_ended_by);
            if let Some((cause, _)) = self.overrides().fail.as_ref().filter(|(_, at)| !had_ended_by(*at)) {
                (report.fault, phase) = (Some(cause.clone()), Phase::Failed);
            }
        }
        if !self.phase.is_terminal() {
            self.phase = phase;
        }
        report.containers.shrink_to_fit();
        (self.report, self.report_source) = (Arc::new(report), ReportSource::ThisProcess);
        true
    }

    pub(in crate::pods) fn report(&self) -> &Arc<PodReport> {
        &self.report
    }

    /// Whether the report is still the one that was read from an earlier process's status.
    pub(in crate::pods) fn is_adopting(&self) -> bool {
        self.report_source == ReportSource::Adopted
    }

    /// What is wrong with the pod as a whole: a failed call to the backend, or the fault in its report.
    pub(in crate::pods) fn fault(&self) -> Option<&Cause> {
        self.stage.apply_failure().or(self.report.fault.as_ref())
    }

    pub(super) fn any_container_runs(&self) -> bool {
        self.report.containers.iter().any(|container| matches!(container.state, ContainerState::Running { .. }))
    }

    /// Whether the sandbox is being set up before the first container, or torn down after the last, with nothing amiss.
    pub(super) fn only_sandbox_is_changing(&self) -> bool {
        let has_no_container_work =
            match self.stage {
                Stage::Syncing(_) => self.report.containers.iter().all(|container| {
                    matches!((&container.state, &container.last), (ContainerState::Waiting(None), None))
                }),
                Stage::Terminating(..) => !self.any_container_runs(),
                Stage::Terminated(_) => false,
            };
        has_no_container_work && self.fault().is_none() && self.overrides().hold_start.is_none()
    }
}
