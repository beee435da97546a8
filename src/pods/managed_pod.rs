//! One pod: its state behind a lock, and all that must follow each change to it.

use std::sync::{Arc, Weak};

use k8s_openapi::api::core::v1::Pod;
use outrigger_contract::{DesiredPod, Event, EventKind, Manifest, PastSpan, PodRef, PodReport, Reporter, Stop};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Span;

use super::spans::PodSpans;
use super::state::{ApiAction, BackendAction, DeletionStage, PodState};
use super::status::Phase;
use super::{ManagedNode, Now, PodHandle, Synchronizer, pod_worker, status_manager};
use crate::events::EventPause;
use crate::inputs::PodInputs;
use crate::node::Served;

pub(super) struct ManagedPod {
    pub(super) sync: Arc<Synchronizer>,
    pub(super) node: Arc<ManagedNode>,
    this: Weak<Self>,
    inputs: Arc<PodInputs>,
    locked: Mutex<Locked>,
    pub(super) wake_pod_worker: Notify,
    pub(super) wake_status_manager: Notify,
}

/// What the pod's lock guards.
pub(super) struct Locked {
    pub(super) state: PodState,
    pub(super) spans: PodSpans,
    pub(super) pod_worker_runs: bool,
    pub(super) status_manager_runs: bool,
    pub(super) resize_retry_runs: bool,
    /// Tells extensions of each change.
    pub(super) subscribers: Option<tokio::sync::watch::Sender<()>>,
    /// The version of the pod whose requests are allocated on its node.
    pub(super) allocated: Option<Manifest>,
    /// The phase that the metrics count it under.
    counted_phase: Option<Phase>,
    /// Delays events until the pod's first status is written.
    event_pause: Option<EventPause>,
}

impl ManagedPod {
    /// Adds the pod to the table, allocates its requests, and starts its work.
    pub(super) fn start(sync: &Arc<Synchronizer>, node: Arc<ManagedNode>, state: PodState, object: &Pod) -> Arc<Self> {
        let traceparent = object.metadata.annotations.as_ref().and_then(|annotations| annotations.get("traceparent"));
        let spans = PodSpans::new(&state, traceparent.map(String::as_str), &node.name);
        let allocated = object.spec.as_ref().filter(|_| state.occupies_node()).map(|spec| {
            node.allocated.lock().add(spec);
            state.manifest().clone()
        });
        let event_pause = state.awaits_first_status().then(|| sync.deps.events.pause());
        let pod = Arc::new_cyclic(|this| Self {
            sync: sync.clone(),
            node,
            this: this.clone(),
            inputs: Arc::new(PodInputs::new(sync.deps.sources.clone(), state.manifest().clone())),
            locked: Mutex::new(Locked {
                state,
                spans,
                // Both tasks count as running, so that neither starts before the extensions have seen the pod.
                pod_worker_runs: true,
                status_manager_runs: true,
                resize_retry_runs: false,
                subscribers: None,
                allocated,
                counted_phase: None,
                event_pause,
            }),
            wake_pod_worker: Notify::new(),
            wake_status_manager: Notify::new(),
        });
        sync.insert(&pod);
        pod.notify_extensions(object);
        pod.update(|locked| (locked.pod_worker_runs, locked.status_manager_runs) = (false, false));
        pod
    }

    pub(super) fn id(&self) -> &PodRef {
        self.inputs.pod()
    }

    pub(super) fn node_name(&self) -> &Arc<str> {
        &self.node.name
    }

    pub(super) fn notify_extensions(self: &Arc<Self>, object: &Pod) {
        let handle = PodHandle(self.clone());
        self.sync.deps.extensions.iter().for_each(|extension| extension.clone().observe(&handle, object));
    }

    /// Changes the pod's state, and sets off whatever that calls for.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Locked) -> T) -> T {
        let mut locked = self.locked.lock();
        let outcome = change(&mut locked);
        let Locked { state, spans, .. } = &mut *locked;
        spans.update(state, self.node_name(), &self.sync.deps.metrics);
        self.release_unused(&mut locked);
        self.count_phase(&mut locked);
        self.update_table(&locked.state);
        self.wake_tasks(&mut locked);
        locked.subscribers.iter().for_each(|subscribers| subscribers.send_replace(()));
        outcome
    }

    /// Takes the lock and sets off nothing. For reads, and for changes that give neither task new work.
    pub(super) fn with_lock<T>(&self, act: impl FnOnce(&mut Locked) -> T) -> T {
        act(&mut self.locked.lock())
    }

    fn release_unused(&self, locked: &mut Locked) {
        let state = &locked.state;
        if let Some(manifest) = locked.allocated.take_if(|_| !state.occupies_node()) {
            manifest.parse().spec.iter().for_each(|spec| self.node.allocated.lock().subtract(spec));
            self.node.freed.notify_waiters();
        }
        if state.is_terminated() {
            self.inputs.release();
        }
        locked.event_pause.take_if(|_| !state.awaits_first_status());
    }

    fn count_phase(&self, locked: &mut Locked) {
        let phase = locked.state.object_exists().then_some(locked.state.phase());
        if phase != locked.counted_phase {
            let gauge = |phase: Phase| self.sync.deps.metrics.pods.with_label_values(&[phase.name()]);
            std::mem::replace(&mut locked.counted_phase, phase).map(gauge).inspect(|gauge| gauge.dec());
            phase.map(gauge).inspect(|gauge| gauge.inc());
        }
    }

    fn update_table(&self, state: &PodState) {
        if !state.object_exists() {
            self.sync.pods.write().release_name(self.id(), self);
            if state.deletion_stage() == Some(DeletionStage::Gone) && state.is_torn_down() {
                self.sync.remove(self);
            }
        }
    }

    fn wake_tasks(&self, locked: &mut Locked) {
        let Some(this) = self.this.upgrade() else { return };
        let now = Now::read();
        if locked.pod_worker_runs {
            self.wake_pod_worker.notify_one();
        } else if locked.state.next_backend_action(now) != BackendAction::Idle {
            locked.pod_worker_runs = true;
            self.sync.runtime.spawn(pod_worker::run(this.clone()));
        }
        if locked.status_manager_runs {
            self.wake_status_manager.notify_one();
        } else if self.next_api_action(locked, now) != ApiAction::Idle {
            locked.status_manager_runs = true;
            self.sync.runtime.spawn(status_manager::run(this));
        }
    }

    /// Nothing is written for a node that is not served.
    pub(super) fn next_api_action(&self, locked: &Locked, now: Now) -> ApiAction {
        let action = locked.state.next_api_action(now);
        let is_due = action != ApiAction::Idle && self.sync.deps.nodes.served(&self.node.name) == Served::Now;
        if is_due { action } else { ApiAction::Idle }
    }

    pub(super) fn desired_state(self: &Arc<Self>, locked: &Locked) -> DesiredPod {
        let state = &locked.state;
        let mut desired =
            DesiredPod::new(state.manifest().clone(), state.start_time(), self.inputs.clone(), self.clone());
        desired.stop = state.desired_stop().map(|deadline| Stop::by(Now::read().wall_of(deadline)));
        desired.stop.iter_mut().for_each(|stop| stop.is_deletion = state.is_deleted());
        desired.prior = state.is_adopting().then(|| state.report().clone());
        desired.traceparent = locked.spans.trace.for_containers().map(Into::into);
        desired
    }

    pub(super) fn pod_with_status(&self) -> Box<Pod> {
        self.with_lock(|locked| locked.state.pod_with_status(&self.sync.status_context, Now::read()))
    }

    pub(super) fn close_spans(&self) {
        self.with_lock(|locked| locked.spans.close());
    }

    /// Names the pod on a span that has its parent already.
    pub(super) fn identify(&self, span: Span) -> Span {
        crate::telemetry::identify(span, self.id(), self.node_name())
    }

    /// How an event names a container, such as `spec.containers{main}`.
    fn field_path(&self, container: &str) -> String {
        let pod = self.with_lock(|locked| locked.state.manifest().clone()).parse();
        let list = match &pod.spec {
            Some(spec) if spec.init_containers.iter().flatten().any(|one| one.name == container) => "initContainers",
            Some(spec) if spec.ephemeral_containers.iter().flatten().any(|one| one.name == container) => {
                "ephemeralContainers"
            }
            _ => "containers",
        };
        format!("spec.{list}{{{container}}}")
    }
}

/// Waits until `wake` is notified, or until `at`.
pub(super) async fn wait_until(wake: &Notify, at: Instant) {
    tokio::select! {
        () = wake.notified() => {}
        () = super::sleep_until(Some(at)) => {}
    }
}

impl Reporter for ManagedPod {
    fn report(&self, report: PodReport) {
        self.update(|locked| locked.state.handle_report(report, &self.sync.deps.ips, Now::read()));
    }

    fn event(&self, event: Event) {
        if event.kind == EventKind::Warning || &*event.cause.reason == "Pulling" {
            self.update(|locked| locked.state.end_write_delays());
        }
        if event.kind == EventKind::Normal && !self.sync.deps.normal_events {
            return;
        }
        let field_path = event.container.as_deref().map(|container| self.field_path(container));
        self.sync.deps.events.record(self.id(), Some(self.node_name().clone()), field_path, event);
    }

    fn trace(&self, span: Span) -> Span {
        self.with_lock(|locked| locked.spans.trace).start_child(span, self.id(), self.node_name())
    }

    fn trace_past(&self, span: PastSpan) {
        self.with_lock(|locked| locked.spans.trace).export_child(span, self.id(), self.node_name());
    }
}
