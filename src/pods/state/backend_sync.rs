//! When the pod is applied to the backend, stopped, and removed from it.

use std::time::Duration;

use outrigger_contract::{Cause, ErrorKind};
use tokio::time::Instant;

use super::stage::{Apply, Stage, StopRequest};
use super::{DeletionStage, Now, PodState, later};

/// A pod that the backend has not stopped this long after its grace period is removed by force.
const FORCED_REMOVAL_DELAY: Duration = Duration::from_secs(30);

/// What the pod worker does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::pods) enum BackendAction {
    Apply,
    Acknowledge,
    Remove,
    WaitUntil(Instant),
    Idle,
}

/// Whether the backend has something of the pod to remove. A call to apply it counts, even one that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::pods) enum InBackend {
    No,
    Yes,
    /// And it has been told that the final status is written.
    Acknowledged,
}

impl PodState {
    pub(in crate::pods) fn next_backend_action(&self, now: Now) -> BackendAction {
        match &self.stage {
            Stage::Syncing(Apply::Refused(_)) | Stage::Terminating(Apply::Refused(_), _) => BackendAction::Remove,
            Stage::Syncing(_) if self.overrides().hold_start.is_some() => BackendAction::Idle,
            Stage::Syncing(Apply::Due | Apply::RetryDue(_)) => BackendAction::Apply,
            Stage::Syncing(Apply::Sent | Apply::Retrying(_)) => BackendAction::Idle,
            Stage::Terminating(apply, termination) => {
                let force_at = later(termination.deadline, FORCED_REMOVAL_DELAY);
                let is_stop_due = termination.request == StopRequest::Unsent && self.desired_stop().is_some();
                match apply {
                    _ if force_at <= now.instant => BackendAction::Remove,
                    Apply::Due | Apply::RetryDue(_) => BackendAction::Apply,
                    Apply::Sent if is_stop_due => BackendAction::Apply,
                    _ => BackendAction::WaitUntil(force_at),
                }
            }
            Stage::Terminated(_) => {
                // The status goes first: once the backend has forgotten the pod, a crash would lose its exit codes.
                let is_unwanted = self.is_deleted() || self.eviction().is_some();
                let may_remove = !self.object_exists() || (is_unwanted && self.is_final_status_written());
                match self.in_backend {
                    InBackend::Yes | InBackend::Acknowledged if may_remove => BackendAction::Remove,
                    InBackend::Yes if self.is_final_status_written() => BackendAction::Acknowledge,
                    _ => BackendAction::Idle,
                }
            }
        }
    }

    /// When a pod that is to stop is removed, whether or not the backend has stopped it.
    pub(in crate::pods) fn forced_removal_at(&self) -> Option<Instant> {
        self.stop_by().filter(|_| !self.is_terminated()).map(|deadline| later(deadline, FORCED_REMOVAL_DELAY))
    }

    /// The stop deadline in the desired state that the backend gets. `None` also while an extension holds the stop.
    pub(in crate::pods) fn desired_stop(&self) -> Option<Instant> {
        let Stage::Terminating(_, termination) = &self.stage else { return self.stop_by() };
        let is_held = self.overrides().hold_stop
            && self.eviction().is_none()
            && termination.request == StopRequest::Unsent
            && self.deletion_stage() == Some(DeletionStage::Graceful)
            && self.any_container_runs();
        (!is_held).then_some(termination.deadline)
    }

    pub(in crate::pods) fn begin_apply(&mut self) {
        self.in_backend = InBackend::Yes;
        if self.desired_stop().is_some()
            && let Stage::Terminating(_, termination) = &mut self.stage
        {
            termination.request = StopRequest::Sent;
        }
        if let Some(apply) = self.stage.apply_mut() {
            apply.begin();
        }
    }

    pub(in crate::pods) fn handle_applied(&mut self) {
        if self.stage.apply_failure().is_some() {
            self.writes.mark_changed();
        }
        if let Some(apply) = self.stage.apply_mut() {
            apply.succeed();
        }
    }

    pub(in crate::pods) fn handle_apply_error(&mut self, cause: Cause, kind: ErrorKind) {
        let Some(apply) = self.stage.apply_mut() else { return };
        let cause = Box::new(cause);
        *apply = if kind == ErrorKind::Rejected { Apply::Refused(cause) } else { Apply::RetryDue(cause) };
        self.writes.mark_changed();
    }

    pub(in crate::pods) fn handle_acknowledged(&mut self) {
        self.in_backend = InBackend::Acknowledged;
    }

    pub(in crate::pods) fn handle_removed(&mut self) {
        self.in_backend = InBackend::No;
        self.terminate_without_report(self.stage.apply_failure().cloned());
    }
}
