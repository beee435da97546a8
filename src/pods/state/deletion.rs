//! How far the deletion of the pod's object has come, and whether it cut the pod's run short.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{InBackend, Now, PodState, later};
use crate::pods::update::{Deletion, Finalizers};

/// The API server deletes a pod in two writes: it sets the grace period to 0, and then removes the object. If the object
/// is still there this long after the first, the request was cut, and nobody else may repeat it.
const CUT_DELETION_DELAY: Duration = Duration::from_secs(2);

/// The pod's object in the API server.
pub(super) enum ApiObject {
    Live,
    Deleted(DeletionStage, DeletionTime),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::pods) enum DeletionStage {
    /// It has a grace period. The node deletes it for good once the pod is torn down.
    Graceful,
    /// Its grace period is 0: it is about to go, finalizers keep it, or the request to delete it was cut.
    GraceOver,
    /// The node's own request to delete it has succeeded, so only finalizers can keep it.
    Accepted,
    /// A write has found it gone. The watch may still bring older versions, so its UID must stay known.
    NotFound,
    /// The watch or a list has shown that it is gone.
    Gone,
}

/// When the object was deleted, relative to the end of the pod's containers.
#[derive(Clone, Copy)]
pub(super) enum DeletionTime {
    BeforeEnd,
    AfterEnd,
    /// At this time, before this process saw the pod. The backend's last report will tell which came first.
    Missed(Timestamp),
}

impl DeletionStage {
    pub(super) fn with_grace(grace: Duration) -> Self {
        if grace.is_zero() { Self::GraceOver } else { Self::Graceful }
    }
}

impl ApiObject {
    pub(super) fn first_seen(deletion: Option<Deletion>, is_terminated: bool) -> Self {
        let Some(Deletion { grace, ends_at }) = deletion else { return Self::Live };
        let time = match is_terminated {
            // The API server gives no grace period to a pod that has ended already.
            true if grace.is_zero() => DeletionTime::AfterEnd,
            true => DeletionTime::BeforeEnd,
            false => ends_at.checked_sub(grace).map_or(DeletionTime::BeforeEnd, DeletionTime::Missed),
        };
        Self::Deleted(DeletionStage::with_grace(grace), time)
    }

    /// Once the pod has ended, settles whether a missed deletion came before that.
    pub(super) fn resolve_missed_deletion(&mut self, had_ended_by: impl Fn(Timestamp) -> bool) {
        if let Self::Deleted(_, time) = self
            && let DeletionTime::Missed(at) = *time
        {
            *time = if had_ended_by(at) { DeletionTime::AfterEnd } else { DeletionTime::BeforeEnd };
        }
    }
}

impl PodState {
    /// Moves the deletion on to `stage`, unless it is further already. A pod with no object gets no grace period.
    pub(in crate::pods) fn handle_deletion(&mut self, stage: DeletionStage, now: Now) {
        self.object = match self.object {
            ApiObject::Live if self.is_terminated() => ApiObject::Deleted(stage, DeletionTime::AfterEnd),
            ApiObject::Live => ApiObject::Deleted(stage, DeletionTime::BeforeEnd),
            ApiObject::Deleted(current, time) => ApiObject::Deleted(current.max(stage), time),
        };
        if stage >= DeletionStage::NotFound {
            self.stage.terminate_by(now.instant);
        }
    }

    pub(in crate::pods) fn deletion_stage(&self) -> Option<DeletionStage> {
        match self.object {
            ApiObject::Live => None,
            ApiObject::Deleted(stage, _) => Some(stage),
        }
    }

    /// When the node deletes the object for good, if it has to.
    pub(super) fn final_deletion_due(&self, now: Now) -> Option<Instant> {
        match self.deletion_stage().filter(|_| self.is_final_status_written() && self.in_backend == InBackend::No)? {
            DeletionStage::Graceful => Some(now.instant),
            // The write that removes the last finalizer removes the object too.
            DeletionStage::GraceOver if self.finalizers != Finalizers::None => None,
            DeletionStage::GraceOver => self.stop_by().map(|deadline| later(deadline, CUT_DELETION_DELAY)),
            DeletionStage::Accepted | DeletionStage::NotFound | DeletionStage::Gone => None,
        }
    }

    pub(in crate::pods) fn is_deleted(&self) -> bool {
        self.deletion_stage().is_some()
    }

    pub(in crate::pods) fn object_exists(&self) -> bool {
        self.deletion_stage().is_none_or(|stage| stage < DeletionStage::NotFound)
    }

    pub(in crate::pods) fn was_deleted_before_end(&self) -> bool {
        matches!(self.object, ApiObject::Deleted(_, DeletionTime::BeforeEnd | DeletionTime::Missed(_)))
    }

    /// Whether the pod is deleted, and the node has nothing left to do for it.
    pub(in crate::pods) fn is_torn_down(&self) -> bool {
        self.is_terminated()
            && self.in_backend == InBackend::No
            && self.deletion_stage().is_some_and(|stage| stage >= DeletionStage::GraceOver)
    }
}
