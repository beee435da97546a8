//! The stages of a pod's life, named as a kubelet's pod worker names them, each with the data that only it has.

use outrigger_contract::Cause;
use tokio::time::Instant;

use crate::pods::status::Ending;

pub(super) enum Stage {
    /// The pod is to run.
    Syncing(Apply),
    /// The pod is to stop, and may still run.
    Terminating(Apply, Termination),
    /// No container runs, and none will again.
    Terminated(Terminated),
}

/// Whether the backend has the pod's latest desired state.
#[derive(Default)]
pub(super) enum Apply {
    #[default]
    Due,
    /// It has it, or the call is under way.
    Sent,
    /// The last call failed. The status shows the cause until a call succeeds.
    RetryDue(Box<Cause>),
    /// The call after a failed one is under way.
    Retrying(Box<Cause>),
    /// The last call failed for good. The pod is removed from the backend, and only then shown as `Failed`.
    Refused(Box<Cause>),
}

pub(super) struct Termination {
    /// The end of the grace period.
    pub(super) deadline: Instant,
    pub(super) request: StopRequest,
    /// How the pod will have ended, as far as the reports since the stop began tell.
    pub(super) ending: Ending,
}

/// Whether the backend has been told to stop the pod. Until then an extension can hold the stop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StopRequest {
    Unsent,
    Sent,
}

pub(super) struct Terminated {
    pub(super) ending: Ending,
    pub(super) final_status: FinalStatus,
    /// The end of the grace period. When a deletion moves it, a removal that has failed is retried at once.
    pub(super) deadline: Option<Instant>,
}

/// Whether the API server has the status that the pod ends with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FinalStatus {
    Unwritten,
    Written,
}

impl Stage {
    /// Sets the deadline by which the pod must stop, unless it has an earlier one.
    pub(super) fn terminate_by(&mut self, deadline: Instant) {
        if self.deadline().is_some_and(|current| current <= deadline) {
            return;
        }
        match self {
            Self::Syncing(apply) => {
                apply.request();
                let termination = Termination { deadline, request: StopRequest::Unsent, ending: Ending::AfterInit };
                *self = Self::Terminating(std::mem::take(apply), termination);
            }
            Self::Terminating(apply, termination) => {
                apply.request();
                termination.deadline = deadline;
            }
            Self::Terminated(terminated) => terminated.deadline = Some(deadline),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Syncing(_) => None,
            Self::Terminating(_, termination) => Some(termination.deadline),
            Self::Terminated(terminated) => terminated.deadline,
        }
    }

    pub(super) fn apply_mut(&mut self) -> Option<&mut Apply> {
        match self {
            Self::Syncing(apply) | Self::Terminating(apply, _) => Some(apply),
            Self::Terminated(_) => None,
        }
    }

    /// Why the last call to apply the pod failed, if it did.
    pub(super) fn apply_failure(&self) -> Option<&Cause> {
        let (Self::Syncing(apply) | Self::Terminating(apply, _)) = self else { return None };
        match apply {
            Apply::Due | Apply::Sent => None,
            Apply::RetryDue(cause) | Apply::Retrying(cause) | Apply::Refused(cause) => Some(cause),
        }
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        match self {
            Self::Syncing(_) | Self::Terminating(..) => None,
            Self::Terminated(terminated) => Some(terminated.ending),
        }
    }
}

impl Apply {
    /// The desired state has changed.
    pub(super) fn request(&mut self) {
        *self = match std::mem::take(self) {
            Self::Due | Self::Sent => Self::Due,
            Self::RetryDue(cause) | Self::Retrying(cause) | Self::Refused(cause) => Self::RetryDue(cause),
        };
    }

    pub(super) fn begin(&mut self) {
        *self = match std::mem::take(self) {
            Self::Due | Self::Sent => Self::Sent,
            Self::RetryDue(cause) | Self::Retrying(cause) | Self::Refused(cause) => Self::Retrying(cause),
        };
    }

    /// The call has succeeded. A change that came while it was under way is still due.
    pub(super) fn succeed(&mut self) {
        *self = match self {
            Self::Due | Self::RetryDue(_) => Self::Due,
            Self::Sent | Self::Retrying(_) | Self::Refused(_) => Self::Sent,
        };
    }
}
