//! The seam for features that live beside the synchronizer: they watch a pod and steer it, and hold no part of its life.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use outrigger_contract::{Cause, Event, PodRef, PodReport, Reporter};
use tokio::sync::watch;
use tracing::Span;

use super::entry::Entry;
use super::state::Object;
use super::status::Phase;

pub(crate) trait Extension: Send + Sync {
    /// Called for a new pod before any work on it, and again whenever its manifest changes. Must not block.
    fn observe(self: Arc<Self>, handle: &PodHandle, pod: &Pod);

    /// Called when every pod of the first list has been observed.
    fn listed(self: Arc<Self>) {}
}

/// What extensions want of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Steering {
    /// The backend does not get the pod yet, for this reason.
    pub(crate) wait: Option<Cause>,
    /// The pod is not Ready, for this reason.
    pub(crate) unready: Option<Cause>,
    /// A graceful deletion does not reach the running containers yet. The deadline stays.
    pub(crate) hold_stop: bool,
    /// The pod's final status is not published yet.
    pub(crate) hold_end: bool,
    /// Stops the pod and fails it, unless its containers had all ended by that time.
    pub(crate) verdict: Option<(Cause, Timestamp)>,
    /// The pod's place in its group, kept in a condition so that it outlasts the process.
    pub(crate) place: Option<u64>,
}

/// A pod at one moment.
pub(crate) struct PodView {
    /// With the status that the node gives it.
    pub(crate) pod: Box<Pod>,
    pub(crate) report: Arc<PodReport>,
    pub(crate) phase: Phase,
    /// The backend has or has had it.
    pub(crate) has_begun: bool,
    pub(crate) is_deleted: bool,
    /// It was deleted before it ended.
    pub(crate) is_aborted: bool,
    /// It is deleted, and the backend has nothing left of it.
    pub(crate) is_cleared: bool,
    /// Its Job has not counted it yet.
    pub(crate) is_tracked: bool,
    /// The API server has its final status.
    pub(crate) is_end_published: bool,
    pub(crate) start_time: Timestamp,
    pub(crate) stop_by: Option<Timestamp>,
    /// The `resourceVersion` of its status in the API server.
    pub(crate) version: u64,
    pub(crate) place: Option<u64>,
}

impl PodView {
    pub(crate) fn is_ready(&self) -> bool {
        let mut conditions = self.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }
}

#[derive(Clone)]
pub(crate) struct PodHandle(pub(super) Arc<Entry>);

impl PodHandle {
    pub(crate) fn id(&self) -> &PodRef {
        &self.0.id
    }

    pub(crate) fn node(&self) -> &Arc<str> {
        self.0.node()
    }

    pub(crate) fn view(&self) -> PodView {
        let parts = &self.0.sync.parts;
        self.0.with(|inner| {
            let state = &mut inner.state;
            PodView {
                pod: state.pod(parts.provider.name(), &parts.ips, Timestamp::now()),
                report: state.report.clone(),
                phase: state.phase,
                has_begun: state.has_begun(),
                is_deleted: state.object != Object::Live,
                is_aborted: state.is_aborted,
                is_cleared: state.is_cleared(),
                is_tracked: state.is_tracked,
                is_end_published: state.end_published,
                start_time: state.start_time,
                stop_by: state.stop_by,
                version: state.version(),
                place: state.steering().place,
            }
        })
    }

    /// Fires when the view may have changed.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.0.with(|inner| inner.followers.get_or_insert_default().subscribe())
    }

    /// Returns whether that changed anything.
    pub(crate) fn steer(&self, change: impl FnOnce(&mut Steering)) -> bool {
        let has_changed = self.0.with(|inner| inner.state.steer(change, Timestamp::now()));
        if has_changed {
            self.0.update(|_| ());
        }
        has_changed
    }

    pub(crate) fn event(&self, event: Event) {
        self.0.event(event);
    }

    /// Starts a [`pod_span!`](crate::telemetry::pod_span) in the pod's trace.
    pub(crate) fn step(&self, span: Span) -> Span {
        self.trace().step(span, self.id(), self.node())
    }

    pub(crate) fn trace(&self) -> crate::telemetry::PodTrace {
        self.0.with(|inner| inner.steps.trace)
    }
}

/// Waits until `at`, or without end.
pub(crate) async fn sleep_until(at: Option<Timestamp>) {
    match at {
        Some(at) => tokio::time::sleep(at.duration_since(Timestamp::now()).try_into().unwrap_or_default()).await,
        None => std::future::pending().await,
    }
}
