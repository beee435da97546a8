//! The spans at the top of a pod's trace.
//!
//! `pod.create` lasts until the pod leaves `Pending` or first fails to, and `pod.delete` until nothing is left of it, so
//! both show what a user waits for, not only the call that began it.

use jiff::Timestamp;
use outrigger_contract::{Cause, ContainerState};
use tracing::Span;

use super::state::PodState;
use super::status::Phase;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::{self, PodTrace, pod_span};

pub(super) struct PodSpans {
    pub(super) trace: PodTrace,
    create: Option<Box<Span>>,
    delete: Option<Box<Span>>,
    /// `pod.delete` is opened only once.
    delete_was_opened: bool,
    /// This process saw the pod arrive, and the metric of start times does not have it yet.
    start_is_unmeasured: bool,
}

impl PodSpans {
    pub(super) fn new(state: &PodState, traceparent: Option<&str>, node: &str) -> Self {
        let pod = state.manifest().id();
        let mut trace = PodTrace::new(&pod.uid, traceparent);
        let is_new = !state.is_adopting();
        let create = is_new.then(|| Box::new(trace.step(pod_span!("pod.create"), pod, node)));
        create.iter().for_each(|span| trace.set_latest_step(span));
        Self { trace, create, delete: None, delete_was_opened: false, start_is_unmeasured: is_new }
    }

    /// The span that work on the pod now belongs to: an open one, or else a new `pod.update`.
    pub(super) fn current(&mut self, state: &PodState, node: &str) -> Span {
        if let Some(open) = self.delete.as_deref().or(self.create.as_deref()) {
            return open.clone();
        }
        let span = self.trace.step(pod_span!("pod.update"), state.manifest().id(), node);
        self.trace.set_latest_step(&span);
        record_status(&span, state);
        span
    }

    pub(super) fn status(&self, state: &PodState, node: &str) -> Span {
        let span = self.trace.step(pod_span!("pod.status"), state.manifest().id(), node);
        record_status(&span, state);
        span
    }

    /// Opens and ends `pod.create` and `pod.delete` as `state` moves on.
    pub(super) fn update(&mut self, state: &PodState, node: &str, metrics: &Metrics) {
        let is_deleted = state.is_deleted();
        if let Some(span) =
            self.create.take_if(|_| state.phase() != Phase::Pending || is_deleted || start_failure(state).is_some())
        {
            record_status(&span, state);
            match start_failure(state) {
                Some(Cause { reason, message }) => {
                    telemetry::fail(&span, &format!("{reason}: {message}"));
                    // Only the reason: a container's message can hold its own output.
                    span.in_scope(|| tracing::info!("the pod has not started: {reason}"));
                }
                None => span.in_scope(|| tracing::debug!("the pod is {}", state.phase().name())),
            }
        }
        if self.start_is_unmeasured && state.phase() != Phase::Pending {
            self.start_is_unmeasured = false;
            if !is_deleted && state.fault().is_none() {
                metrics.pod_start.observe(Timestamp::now().duration_since(state.start_time()).as_secs_f64());
            }
        }
        if is_deleted && !std::mem::replace(&mut self.delete_was_opened, true) {
            let span = self.trace.step(pod_span!("pod.delete"), state.manifest().id(), node);
            self.trace.set_latest_step(&span);
            self.delete = Some(Box::new(span));
        }
        if let Some(span) = self.delete.take_if(|_| state.is_torn_down()) {
            record_status(&span, state);
            span.in_scope(|| tracing::debug!("the pod is removed"));
        }
    }

    pub(super) fn close(&mut self) {
        (self.create, self.delete) = (None, None);
    }
}

fn record_status(span: &Span, state: &PodState) {
    span.record("k8s.pod.phase", state.phase().name());
    span.record("k8s.pod.status.reason", start_failure(state).as_ref().map(|cause| &*cause.reason));
}

/// What keeps the pod from running, if that is more than the usual wait.
fn start_failure(state: &PodState) -> Option<Cause> {
    let of_containers = || {
        state.report().containers.iter().find_map(|container| match &container.state {
            ContainerState::Waiting(Some(cause))
                if !matches!(&*cause.reason, "ContainerCreating" | "PodInitializing") =>
            {
                Some(cause.clone())
            }
            ContainerState::Terminated(exit) if &*exit.reason == "StartError" => {
                Some(Cause::new(&exit.reason, format!("container {} could not start", container.name)))
            }
            _ => None,
        })
    };
    state.fault().cloned().or_else(of_containers)
}
