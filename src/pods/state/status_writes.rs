//! When the pod's status is written and its object deleted. What nobody waits for is delayed, to save requests.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodIP, PodStatus};
use tokio::time::Instant;

use super::stage::{FinalStatus, Stage};
use super::{Now, PodState, UpdateSource, later};
use crate::pods::status::{self, Phase, StatusContext, StatusInputs};
use crate::pods::update::StatusVersion;

/// A first `Pending` is delayed this long, so that a quick start costs one write.
pub(super) const FIRST_PENDING_DELAY: Duration = Duration::from_millis(500);
/// A change that nobody waits for is delayed this long, so that it can go with the next. A first `Pending` that would
/// say no more than `ContainerCreating` gets both delays.
pub(super) const MINOR_CHANGE_DELAY: Duration = Duration::from_secs(2);

/// What the status manager does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::pods) enum ApiAction {
    /// Write the status, if it differs from the API server's.
    WriteStatus,
    Delete,
    WaitUntil(Instant),
    Idle,
}

/// A status on its way to the API server.
pub(in crate::pods) struct StatusWrite {
    pub(in crate::pods) status: PodStatus,
    /// The API server's status may have conditions about a resize that are over.
    pub(in crate::pods) was_resized: bool,
    fingerprint: u64,
    is_final: bool,
}

pub(super) struct StatusWrites {
    first: FirstWrite,
    unwritten: Unwritten,
    /// The API server's status, as far as the node knows.
    server: StatusVersion,
}

/// The first status that any process of the node writes for the pod.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FirstWrite {
    Delayed { until: Instant },
    Due,
    Done,
}

/// What has changed since the last write began.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unwritten {
    Nothing,
    /// Only what nobody waits for. It is written at this time, unless another write takes it along.
    Minor {
        due: Instant,
    },
    Change,
}

impl StatusWrites {
    pub(super) fn new(server: StatusVersion, has_status: bool, now: Now) -> Self {
        let first = if has_status {
            FirstWrite::Done
        } else {
            FirstWrite::Delayed { until: later(now.instant, FIRST_PENDING_DELAY) }
        };
        Self { first, unwritten: Unwritten::Nothing, server }
    }

    pub(super) fn mark_changed(&mut self) {
        self.unwritten = Unwritten::Change;
    }

    pub(super) fn mark_minor(&mut self, now: Now) {
        if self.unwritten == Unwritten::Nothing {
            self.unwritten = Unwritten::Minor { due: later(now.instant, MINOR_CHANGE_DELAY) };
        }
    }

    /// Ignores the echoes of the node's own writes, and restores a status that someone else has overwritten.
    pub(super) fn handle_server_version(&mut self, version: StatusVersion, source: UpdateSource) {
        if source == UpdateSource::List || version.resource_version > self.server.resource_version {
            if version.fingerprint != self.server.fingerprint {
                self.mark_changed();
            }
            self.server = version;
        }
    }

    fn end_first_delay(&mut self) {
        if let FirstWrite::Delayed { .. } = self.first {
            self.first = FirstWrite::Due;
        }
    }
}

impl PodState {
    pub(in crate::pods) fn next_api_action(&self, now: Now) -> ApiAction {
        if !self.object_exists() || self.is_final_status_held() {
            return ApiAction::Idle;
        }
        let deletion_due = self.final_deletion_due(now);
        match self.writes.unwritten {
            Unwritten::Change => self
                .first_pending_due()
                .filter(|due| now.instant < *due)
                .map_or(ApiAction::WriteStatus, ApiAction::WaitUntil),
            _ if deletion_due.is_some_and(|due| due <= now.instant) => ApiAction::Delete,
            Unwritten::Minor { due } if now.instant < due => ApiAction::WaitUntil(due),
            Unwritten::Minor { .. } => ApiAction::WriteStatus,
            Unwritten::Nothing => deletion_due.map_or(ApiAction::Idle, ApiAction::WaitUntil),
        }
    }

    /// When to write a first status that is a plain `Pending`. `None` for any other status.
    fn first_pending_due(&self) -> Option<Instant> {
        let FirstWrite::Delayed { until } = self.writes.first else { return None };
        let due = if self.only_sandbox_is_changing() { later(until, MINOR_CHANGE_DELAY) } else { until };
        (self.phase == Phase::Pending && self.fault().is_none()).then_some(due)
    }

    /// Makes what was delayed due now, because someone is likely to look at the pod.
    pub(in crate::pods) fn end_write_delays(&mut self) {
        self.writes.end_first_delay();
        if let Unwritten::Minor { .. } = self.writes.unwritten {
            self.writes.mark_changed();
        }
    }

    /// The status to write, or `None` if the API server has it or an extension holds it.
    pub(in crate::pods) fn begin_write(&mut self, context: &StatusContext, now: Now) -> Option<StatusWrite> {
        if self.is_final_status_held() {
            return None;
        }
        self.writes.end_first_delay();
        self.writes.unwritten = Unwritten::Nothing;
        let status = self.status(context, now);
        let fingerprint = status::fingerprint(&status, &context.extension_conditions);
        if fingerprint == self.writes.server.fingerprint {
            self.mark_final_status_written();
            return None;
        }
        Some(StatusWrite { status, was_resized: self.resize.is_some(), fingerprint, is_final: self.is_terminated() })
    }

    pub(in crate::pods) fn handle_written(&mut self, write: &StatusWrite, resource_version: Option<&str>) {
        let written = StatusVersion::new(resource_version, write.fingerprint);
        if written.resource_version >= self.writes.server.resource_version {
            self.writes.server = written;
        } else if written.fingerprint != self.writes.server.fingerprint {
            // The watch has already brought a newer status, which is someone else's.
            self.writes.mark_changed();
        }
        self.writes.first = FirstWrite::Done;
        if write.is_final {
            self.mark_final_status_written();
        }
    }

    /// A write that failed may still have arrived, so nothing is known of the API server's status.
    pub(in crate::pods) fn handle_write_error(&mut self) {
        self.writes.server.fingerprint = 0;
        self.writes.mark_changed();
    }

    fn mark_final_status_written(&mut self) {
        if let Stage::Terminated(terminated) = &mut self.stage {
            terminated.final_status = FinalStatus::Written;
        }
    }

    pub(in crate::pods) fn is_final_status_written(&self) -> bool {
        matches!(&self.stage, Stage::Terminated(terminated) if terminated.final_status == FinalStatus::Written)
    }

    fn is_final_status_held(&self) -> bool {
        self.is_terminated() && self.overrides().hold_final_status
    }

    /// Whether the API server is yet to get any status for the pod.
    pub(in crate::pods) fn awaits_first_status(&self) -> bool {
        self.writes.first != FirstWrite::Done && self.object_exists()
    }

    /// The `resourceVersion` of the pod's status in the API server.
    pub(in crate::pods) fn resource_version(&self) -> u64 {
        self.writes.server.resource_version
    }

    /// The pod with the status that the node gives it.
    pub(in crate::pods) fn pod_with_status(&mut self, context: &StatusContext, now: Now) -> Box<Pod> {
        let status = Some(self.status(context, now));
        Box::new(Pod { status, ..Pod::clone(&self.manifest.parse()) })
    }

    fn status(&mut self, context: &StatusContext, now: Now) -> PodStatus {
        let (overrides, mut transitions) = (self.overrides(), self.transitions);
        let inputs = StatusInputs {
            context,
            report: &self.report,
            phase: self.phase,
            ending: self.stage.ending(),
            start_time: self.start_time,
            readiness_gates: &self.readiness_gates,
            not_ready: overrides.not_ready.as_ref(),
            extension_conditions: &overrides.conditions,
            has_pending_resize: self.has_pending_resize(),
        };
        let pod = self.manifest.parse();
        let mut status = status::generate(&pod, &inputs, &mut transitions, now.wall);
        if let Some((conditions, spec)) = status.conditions.as_mut().zip(pod.spec.as_ref()) {
            conditions.extend(self.resize_conditions(spec));
        }
        let hold = overrides.hold_start.as_ref().filter(|_| !self.is_terminated());
        if let Some(cause) = self.stage.apply_failure().or(hold) {
            (status.reason, status.message) = (Some(cause.reason.to_string()), Some(cause.message.to_string()));
        }
        if let Some(ip) = overrides.pod_ip.map(|ip| ip.to_string()) {
            (status.pod_ips, status.pod_ip) = (Some(vec![PodIP { ip: ip.clone() }]), Some(ip));
        }
        let by_backend = self.report.fault.as_ref().filter(|_| self.report.is_disrupted).map(|cause| (cause, now.wall));
        let disruption = self.eviction().map(|(cause, at)| (cause, *at)).or(by_backend);
        if let Some((cause, at)) = disruption.filter(|_| self.is_terminated()) {
            let condition = status::disruption_target(cause, self.start_time.max(at), status.observed_generation);
            status.conditions.get_or_insert_default().push(condition);
        }
        self.transitions = transitions;
        status
    }
}
