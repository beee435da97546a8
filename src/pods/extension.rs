//! How features outside the synchronizer take part in a pod's life. An extension reads a pod through a [`PodView`], and
//! changes it only through [`Overrides`]: it can hold a start or a stop, and give a message that says why.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use outrigger_contract::{Cause, Event, PodRef, PodReport, Reporter};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::Span;

use super::clock::Now;
use super::managed_pod::ManagedPod;
use super::state::Overrides;
use super::status::Phase;

pub(crate) trait Extension: Send + Sync {
    /// Decides on a new pod that has not started, before the node's other checks.
    fn admit(&self, _spec: &PodSpec) -> Result<(), Cause> {
        Ok(())
    }

    /// Called for a new pod before any work on it, and again whenever its manifest changes. Must not block.
    fn observe(self: Arc<Self>, handle: &PodHandle, pod: &Pod);

    /// Called when every pod of the first list has been observed.
    fn on_synced(self: Arc<Self>) {}

    /// The type of a pod condition that the extension owns, and sets with [`Overrides::set_condition`].
    ///
    /// The node keeps it in the pod's status, so the extension finds its message again after a restart.
    fn condition_type(&self) -> Option<&'static str> {
        None
    }
}

/// A pod at one moment.
pub(crate) struct PodView {
    /// With the status that the node gives it.
    pub(crate) pod: Box<Pod>,
    pub(crate) report: Arc<PodReport>,
    pub(crate) phase: Phase,
    /// The backend has or has had it.
    pub(crate) has_reached_backend: bool,
    /// The backend still has something of it.
    pub(crate) is_in_backend: bool,
    /// The node is evicting it, or has.
    pub(crate) is_evicted: bool,
    pub(crate) is_deleted: bool,
    /// It was deleted before it ended.
    pub(crate) was_deleted_before_end: bool,
    /// It is deleted, and the backend has nothing left of it.
    pub(crate) is_torn_down: bool,
    /// Its Job has not counted it yet.
    pub(crate) has_job_finalizer: bool,
    /// The API server has its final status.
    pub(crate) is_final_status_written: bool,
    pub(crate) start_time: Timestamp,
    pub(crate) stop_by: Option<Instant>,
    /// The `resourceVersion` of its status in the API server.
    pub(crate) resource_version: u64,
}

impl PodView {
    pub(crate) fn is_ready(&self) -> bool {
        let mut conditions = self.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }
}

#[derive(Clone)]
pub(crate) struct PodHandle(pub(super) Arc<ManagedPod>);

impl PodHandle {
    pub(crate) fn id(&self) -> &PodRef {
        self.0.id()
    }

    pub(crate) fn node(&self) -> &Arc<str> {
        self.0.node_name()
    }

    pub(crate) fn start_time(&self) -> Timestamp {
        self.0.with_lock(|locked| locked.state.start_time())
    }

    pub(crate) fn is_terminated(&self) -> bool {
        self.0.with_lock(|locked| locked.state.is_terminated())
    }

    pub(crate) fn view(&self) -> PodView {
        self.0.with_lock(|locked| {
            let state = &mut locked.state;
            PodView {
                pod: state.pod_with_status(&self.0.sync.status_context, Now::read()),
                report: state.report().clone(),
                phase: state.phase(),
                has_reached_backend: state.has_reached_backend(),
                is_in_backend: state.is_in_backend(),
                is_evicted: state.eviction().is_some(),
                is_deleted: state.is_deleted(),
                was_deleted_before_end: state.was_deleted_before_end(),
                is_torn_down: state.is_torn_down(),
                has_job_finalizer: state.has_job_finalizer(),
                is_final_status_written: state.is_final_status_written(),
                start_time: state.start_time(),
                stop_by: state.stop_by(),
                resource_version: state.resource_version(),
            }
        })
    }

    /// The message of a condition that an extension owns, if the pod has it.
    pub(crate) fn condition_message(&self, type_: &str) -> Option<Box<str>> {
        self.0.with_lock(|locked| {
            let mut conditions = locked.state.overrides().conditions.iter();
            conditions.find(|condition| condition.type_ == type_).map(|condition| condition.message.clone())
        })
    }

    /// Fires when the view may have changed.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.0.with_lock(|locked| locked.subscribers.get_or_insert_default().subscribe())
    }

    /// Returns whether that changed anything.
    pub(crate) fn set_overrides(&self, change: impl FnOnce(&mut Overrides)) -> bool {
        let has_changed = self.0.with_lock(|locked| locked.state.set_overrides(change, Now::read()));
        if has_changed {
            self.0.update(|_| ());
        }
        has_changed
    }

    pub(crate) fn event(&self, event: Event) {
        self.0.event(event);
    }

    /// Starts a [`pod_span!`](crate::telemetry::pod_span) in the pod's trace.
    pub(crate) fn start_span(&self, span: Span) -> Span {
        self.trace().step(span, self.id(), self.node())
    }

    pub(crate) fn trace(&self) -> crate::telemetry::PodTrace {
        self.0.with_lock(|locked| locked.spans.trace)
    }
}
