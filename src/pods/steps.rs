//! The spans of a pod's steps.
//!
//! `pod.create` lasts until the pod leaves `Pending` or first fails to, and `pod.delete` until nothing is left of it, so
//! both show what a user waits for, not only the call that began it.

use jiff::Timestamp;
use outrigger_contract::{Cause, ContainerState};
use tracing::Span;

use super::state::{Object, State};
use super::status::Phase;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::{self, PodTrace, pod_span};

pub(super) struct Steps {
    pub(super) trace: PodTrace,
    create: Option<Box<Span>>,
    delete: Option<Box<Span>>,
    deletion_begun: bool,
    starting: bool,
}

impl Steps {
    pub(super) fn new(state: &State, traceparent: Option<&str>, node: &str) -> Self {
        let pod = state.manifest.id();
        let mut trace = PodTrace::new(&pod.uid, traceparent);
        let starting = !state.adopting;
        let create = starting.then(|| Box::new(trace.step(pod_span!("pod.create"), pod, node)));
        create.iter().for_each(|span| trace.lead_with(span));
        Self { trace, create, delete: None, deletion_begun: false, starting }
    }

    /// The step that work on the backend now belongs to: an open one, or else a new `pod.update`.
    pub(super) fn current(&mut self, state: &State, node: &str) -> Span {
        if let Some(open) = self.delete.as_deref().or(self.create.as_deref()) {
            return open.clone();
        }
        let span = self.trace.step(pod_span!("pod.update"), state.manifest.id(), node);
        self.trace.lead_with(&span);
        describe(&span, state);
        span
    }

    pub(super) fn status(&self, state: &State, node: &str) -> Span {
        let span = self.trace.step(pod_span!("pod.status"), state.manifest.id(), node);
        describe(&span, state);
        span
    }

    /// Opens and ends the lasting spans as `state` moves on.
    pub(super) fn follow(&mut self, state: &State, node: &str, metrics: &Metrics) {
        let is_deleted = state.object != Object::Live;
        if let Some(span) =
            self.create.take_if(|_| state.phase != Phase::Pending || is_deleted || trouble(state).is_some())
        {
            describe(&span, state);
            match trouble(state) {
                Some(Cause { reason, message }) => {
                    telemetry::fail(&span, &format!("{reason}: {message}"));
                    // Only the reason: a container's message can hold its own output.
                    span.in_scope(|| tracing::info!("the pod has not started: {reason}"));
                }
                None => span.in_scope(|| tracing::debug!("the pod is {}", state.phase.name())),
            }
        }
        if self.starting && state.phase != Phase::Pending {
            self.starting = false;
            if !is_deleted && state.fault().is_none() {
                metrics.pod_start.observe(Timestamp::now().duration_since(state.start_time).as_secs_f64());
            }
        }
        if is_deleted && !std::mem::replace(&mut self.deletion_begun, true) {
            let span = self.trace.step(pod_span!("pod.delete"), state.manifest.id(), node);
            self.trace.lead_with(&span);
            self.delete = Some(Box::new(span));
        }
        if let Some(span) = self.delete.take_if(|_| state.is_cleared()) {
            describe(&span, state);
            span.in_scope(|| tracing::debug!("the pod is removed"));
        }
    }

    pub(super) fn close(&mut self) {
        (self.create, self.delete) = (None, None);
    }
}

fn describe(span: &Span, state: &State) {
    span.record("k8s.pod.phase", state.phase.name());
    span.record("k8s.pod.status.reason", trouble(state).as_ref().map(|cause| &*cause.reason));
}

/// What keeps the pod from running, if that is more than the usual wait.
fn trouble(state: &State) -> Option<Cause> {
    let of_containers = || {
        state.report.containers.iter().find_map(|container| match &container.state {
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
