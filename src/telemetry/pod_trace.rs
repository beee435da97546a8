//! Keeps all the spans of one pod in one trace. The trace's id follows from the pod, so it survives a restart.
//!
//! A step is a span at the top of that trace, such as `pod.create`. The backend's spans go beneath the latest step.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, SpanContext, Status, TraceContextExt, TraceState, Tracer};
use opentelemetry::{Context, KeyValue, SpanId, TraceFlags, TraceId};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use outrigger_contract::{PastSpan, PodRef, PodUid};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// A span with the fields that the node records on a pod's steps. It has no parent until a [`PodTrace`] gives it one.
macro_rules! pod_span {
    ($name:literal) => {
        tracing::info_span!(
            parent: None,
            $name,
            pod = tracing::field::Empty,
            trace_id = tracing::field::Empty,
            k8s.pod.phase = tracing::field::Empty,
            k8s.pod.status.reason = tracing::field::Empty,
            otel.status_description = tracing::field::Empty,
        )
    };
}
pub(crate) use pod_span;

type Parent = (SpanId, TraceFlags);

/// Where a pod's spans go: the trace whose id is its UID, or the one that its `traceparent` annotation names.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PodTrace {
    id: [u8; 16],
    caller: Option<Parent>,
    latest: Option<Parent>,
}

impl PodTrace {
    pub(crate) fn new(uid: &PodUid, traceparent: Option<&str>) -> Self {
        let caller = traceparent.map(|header| {
            let carrier = HashMap::from([("traceparent".to_owned(), header.to_owned())]);
            TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier).span().span_context().clone()
        });
        match caller.filter(SpanContext::is_valid) {
            Some(caller) => {
                let parent = Some((caller.span_id(), caller.trace_flags()));
                Self { id: caller.trace_id().to_bytes(), caller: parent, latest: parent }
            }
            None => Self { id: trace_id_of(uid).to_be_bytes(), caller: None, latest: None },
        }
    }

    /// Starts a [`pod_span!`] at the top of the pod's trace.
    pub(crate) fn step(&self, span: Span, pod: &PodRef, node: &str) -> Span {
        span.record("pod", format_args!("{}/{}", pod.namespace, pod.name));
        span.record("trace_id", format_args!("{}", TraceId::from_bytes(self.id)));
        self.start_span(span, self.caller, pod, node)
    }

    /// Makes `step` the parent of the backend's spans from now on.
    pub(crate) fn set_latest_step(&mut self, step: &Span) {
        if super::is_exporting() {
            let context = step.context();
            let span = context.span();
            self.latest = Some((span.span_context().span_id(), span.span_context().trace_flags()));
        }
    }

    /// Starts a backend's span beneath the latest step.
    pub(crate) fn start_child(&self, span: Span, pod: &PodRef, node: &str) -> Span {
        self.start_span(span, self.latest, pod, node)
    }

    /// Exports a span that another process has timed, beneath the latest step.
    pub(crate) fn export_child(&self, past: PastSpan, pod: &PodRef, node: &str) {
        let Some(tracer) = super::TRACER.get() else { return };
        let own = past.attributes.into_iter().map(|(key, value)| KeyValue::new(key, value));
        let attributes = own.chain(identity(pod, node).map(|(key, value)| KeyValue::new(key, value)));
        let builder = SpanBuilder::from_name(past.name).with_start_time(past.start).with_attributes(attributes);
        let start = || tracer.build_with_context(builder, &self.context(self.latest));
        let mut span = super::sampling::with_trace_id(TraceId::from_bytes(self.id), start);
        span.set_status(past.error.map_or(Status::Unset, Status::error));
        span.end_with_timestamp(past.end.into());
    }

    /// What the pod's containers get as `TRACEPARENT`, if the pod joins a caller's trace.
    pub(crate) fn for_containers(&self) -> Option<String> {
        self.caller.map(|_| self.traceparent())
    }

    /// Names the latest step. While no spans are exported there is none, and the header names the trace alone.
    pub(crate) fn traceparent(&self) -> String {
        let (span, flags) = self.latest.unwrap_or((SpanId::from(1), TraceFlags::SAMPLED));
        format!("00-{}-{span}-{:02x}", TraceId::from_bytes(self.id), flags.to_u8())
    }

    fn context(&self, parent: Option<Parent>) -> Context {
        parent.map_or_else(Context::new, |(span, flags)| {
            let (id, remote) = (TraceId::from_bytes(self.id), parent == self.caller);
            Context::new().with_remote_span_context(SpanContext::new(id, span, flags, remote, TraceState::NONE))
        })
    }

    fn start_span(&self, span: Span, parent: Option<Parent>, pod: &PodRef, node: &str) -> Span {
        if super::is_exporting() {
            // It fails only for a span that is disabled or has been entered, which then keeps its own place.
            let _ = span.set_parent(self.context(parent));
            super::sampling::with_trace_id(TraceId::from_bytes(self.id), || span.context());
        }
        identify(span, pod, node)
    }
}

fn identity(pod: &PodRef, node: &str) -> [(&'static str, String); 4] {
    [
        ("k8s.pod.uid", pod.uid.to_string()),
        ("k8s.pod.name", pod.name.to_string()),
        ("k8s.namespace.name", pod.namespace.to_string()),
        ("k8s.node.name", node.to_owned()),
    ]
}

/// Names the pod and its node on `span`.
pub(crate) fn identify(span: Span, pod: &PodRef, node: &str) -> Span {
    if super::is_exporting() {
        identity(pod, node).into_iter().for_each(|(key, value)| span.set_attribute(key, value));
    }
    span
}

/// The 128 bits of the UID, or a hash of it if it is not a UUID.
fn trace_id_of(uid: &PodUid) -> u128 {
    let folded = || uid.as_str().bytes().fold(1u128, |id, byte| id.wrapping_mul(257).wrapping_add(byte.into())) | 1;
    u128::from_str_radix(&uid.as_str().replace('-', ""), 16).ok().filter(|id| *id != 0).unwrap_or_else(folded)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

    fn trace(traceparent: Option<&str>) -> PodTrace {
        PodTrace::new(&PodUid::new("0b7ad6a8-1f0c-4c55-9d2e-5a1b2c3d4e5f").unwrap(), traceparent)
    }

    #[test]
    fn the_trace_id_is_the_uid_unless_a_valid_annotation_names_another() {
        for annotation in [None, Some("nonsense")] {
            assert_eq!(TraceId::from_bytes(trace(annotation).id).to_string(), "0b7ad6a81f0c4c559d2e5a1b2c3d4e5f");
            assert_eq!(trace(annotation).for_containers(), None);
        }
        assert_eq!(trace(Some(HEADER)).for_containers().as_deref(), Some(HEADER));
    }
}
