//! One pod: its state behind a lock, and all that must follow each change to it.

use std::sync::{Arc, Weak};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use outrigger_contract::{DesiredPod, Event, EventKind, PastSpan, PodRef, PodReport, Reporter, Stop};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::Span;

use super::state::{ApiStep, BackendStep, Object, State};
use super::status::Phase;
use super::steps::Steps;
use super::{Host, PodHandle, Synchronizer, api_lane, backend_lane};
use crate::events::Precedence;
use crate::inputs::PodInputs;

pub(super) struct Entry {
    pub(super) id: PodRef,
    pub(super) sync: Arc<Synchronizer>,
    host: Arc<Host>,
    this: Weak<Self>,
    inputs: Arc<PodInputs>,
    inner: Mutex<Inner>,
    pub(super) backend_news: Notify,
    pub(super) api_news: Notify,
}

pub(super) struct Inner {
    pub(super) state: State,
    pub(super) steps: Steps,
    pub(super) backend_lane_runs: bool,
    pub(super) api_lane_runs: bool,
    /// Tells extensions of each change.
    pub(super) followers: Option<tokio::sync::watch::Sender<()>>,
    /// The version of the pod that the ledger counts.
    charged: Option<outrigger_contract::Manifest>,
    /// The phase that the metrics count it under.
    counted: Option<Phase>,
    /// Until its first status is written.
    precedence: Option<Precedence>,
}

impl Entry {
    /// Enters the pod in the node's table and ledger, and starts its work.
    pub(super) fn start(sync: &Arc<Synchronizer>, host: Arc<Host>, state: State, pod: &Pod) -> Arc<Self> {
        let id = state.manifest.id().clone();
        let annotation = pod.metadata.annotations.as_ref().and_then(|annotations| annotations.get("traceparent"));
        let steps = Steps::new(&state, annotation.map(String::as_str), &host.node.name);
        let charged = pod.spec.as_ref().filter(|_| state.occupies_node()).map(|spec| {
            host.ledger.lock().add(spec);
            state.manifest.clone()
        });
        let precedence = (!state.is_introduced()).then(|| sync.parts.events.give_way());
        let entry = Arc::new_cyclic(|this| Self {
            id: id.clone(),
            sync: sync.clone(),
            host,
            this: this.clone(),
            inputs: Arc::new(PodInputs::new(sync.parts.sources.clone(), state.manifest.clone())),
            inner: Mutex::new(Inner {
                state,
                steps,
                // No lane starts until the extensions have had their say.
                backend_lane_runs: true,
                api_lane_runs: true,
                followers: None,
                charged,
                counted: None,
                precedence,
            }),
            backend_news: Notify::new(),
            api_news: Notify::new(),
        });
        let mut table = sync.table.write();
        table.by_uid.insert(id.uid, entry.clone());
        table.by_name.insert((id.namespace, id.name), entry.clone());
        drop(table);
        entry.show_extensions(pod);
        entry.update(|inner| (inner.backend_lane_runs, inner.api_lane_runs) = (false, false));
        entry
    }

    /// The name of the pod's node.
    pub(super) fn node(&self) -> &Arc<str> {
        &self.host.node.name
    }

    pub(super) fn show_extensions(self: &Arc<Self>, pod: &Pod) {
        let handle = PodHandle(self.clone());
        self.sync.parts.extensions.iter().for_each(|extension| extension.clone().observe(&handle, pod));
    }

    /// Changes the pod's state, and sets off whatever that calls for.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = self.inner.lock();
        let outcome = change(&mut inner);
        let Inner { state, steps, .. } = &mut *inner;
        steps.follow(state, self.node(), &self.sync.parts.metrics);
        self.keep_accounts(&mut inner);
        self.wake_lanes(&mut inner);
        inner.followers.iter().for_each(|followers| followers.send_replace(()));
        outcome
    }

    /// For what cannot give either lane new work.
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut Inner) -> T) -> T {
        act(&mut self.inner.lock())
    }

    fn keep_accounts(&self, inner: &mut Inner) {
        let state = &inner.state;
        if let Some(manifest) = inner.charged.take_if(|_| !state.occupies_node()) {
            manifest.parse().spec.iter().for_each(|spec| self.host.ledger.lock().subtract(spec));
        }
        if state.report.finished {
            self.inputs.release();
        }
        inner.precedence.take_if(|_| state.is_introduced());
        let phase = (state.object < Object::Missing).then_some(state.phase);
        if phase != inner.counted {
            let count = |phase: Phase| self.sync.parts.metrics.pods.with_label_values(&[phase.name()]);
            std::mem::replace(&mut inner.counted, phase).map(count).inspect(|count| count.dec());
            phase.map(count).inspect(|count| count.inc());
        }
        if state.object >= Object::Missing {
            let mut table = self.sync.table.write();
            let name = (self.id.namespace.clone(), self.id.name.clone());
            if table.by_name.get(&name).is_some_and(|entry| entry.id.uid == self.id.uid) {
                table.by_name.remove(&name);
            }
            if state.object == Object::Gone && state.is_cleared() {
                table.by_uid.remove(&self.id.uid);
            }
        }
    }

    fn wake_lanes(&self, inner: &mut Inner) {
        let Some(this) = self.this.upgrade() else { return };
        let now = Timestamp::now();
        if inner.backend_lane_runs {
            self.backend_news.notify_one();
        } else if inner.state.backend_step(now) != BackendStep::Rest {
            inner.backend_lane_runs = true;
            self.sync.runtime.spawn(backend_lane::run(this.clone()));
        }
        if inner.api_lane_runs {
            self.api_news.notify_one();
        } else if inner.state.api_step(now) != ApiStep::Rest {
            inner.api_lane_runs = true;
            self.sync.runtime.spawn(api_lane::run(this));
        }
    }

    pub(super) fn desired(self: &Arc<Self>, inner: &Inner) -> DesiredPod {
        let state = &inner.state;
        let mut desired = DesiredPod::new(state.manifest.clone(), state.start_time, self.inputs.clone(), self.clone());
        desired.stop = state.stop_order().map(Stop::by);
        desired.prior = state.adopting.then(|| state.report.clone());
        desired.traceparent = inner.steps.trace.for_containers().map(Into::into);
        desired
    }

    pub(super) fn pod(&self) -> Box<Pod> {
        let parts = &self.sync.parts;
        self.with(|inner| inner.state.pod(parts.provider.name(), &parts.ips, Timestamp::now()))
    }

    pub(super) fn close_spans(&self) {
        self.with(|inner| inner.steps.close());
    }

    /// Names the pod on a span that has its parent already.
    pub(super) fn identify(&self, span: Span) -> Span {
        crate::telemetry::identify(span, &self.id, self.node())
    }
}

/// Waits for news, or until `at`.
pub(super) async fn wait_until(news: &Notify, at: Timestamp) {
    tokio::select! {
        () = news.notified() => {}
        () = super::sleep_until(Some(at)) => {}
    }
}

impl Reporter for Entry {
    fn report(&self, report: PodReport) {
        self.update(|inner| inner.state.take_report(report, &self.sync.parts.ips, Timestamp::now()));
    }

    fn event(&self, event: Event) {
        if event.kind == EventKind::Warning || &*event.cause.reason == "Pulling" {
            self.update(|inner| inner.state.publish_now());
        }
        if event.kind == EventKind::Normal && !self.sync.parts.normal_events {
            return;
        }
        let field_path = event.container.as_deref().map(|name| {
            let pod = self.with(|inner| inner.state.manifest.clone()).parse();
            let list = match &pod.spec {
                Some(spec) if spec.init_containers.iter().flatten().any(|one| one.name == name) => "initContainers",
                Some(spec) if spec.ephemeral_containers.iter().flatten().any(|one| one.name == name) => {
                    "ephemeralContainers"
                }
                _ => "containers",
            };
            format!("spec.{list}{{{name}}}")
        });
        self.sync.parts.events.record(&self.id, Some(self.node().clone()), field_path, event);
    }

    fn trace(&self, span: Span) -> Span {
        self.with(|inner| inner.steps.trace).adopt(span, &self.id, self.node())
    }

    fn trace_past(&self, span: PastSpan) {
        self.with(|inner| inner.steps.trace).adopt_past(span, &self.id, self.node());
    }
}
