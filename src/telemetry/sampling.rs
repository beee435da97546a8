//! What the SDK needs so that a pod's UID can be its trace id.

use std::cell::Cell;
use std::sync::Arc;

use opentelemetry::trace::{Link, SpanKind};
use opentelemetry::{Context, KeyValue, SpanId, TraceId};
use opentelemetry_sdk::trace::{Config, IdGenerator, RandomIdGenerator, Sampler, SamplingResult, ShouldSample};

thread_local! {
    static NEXT_TRACE_ID: Cell<Option<TraceId>> = const { Cell::new(None) };
}

/// Root spans that start inside `start` get `id`. The SDK offers no other way to choose it.
pub(super) fn with_trace_id<T>(id: TraceId, start: impl FnOnce() -> T) -> T {
    NEXT_TRACE_ID.set(Some(id));
    let started = start();
    NEXT_TRACE_ID.set(None);
    started
}

#[derive(Debug, Default)]
pub(super) struct PodIdGenerator(RandomIdGenerator);

impl IdGenerator for PodIdGenerator {
    fn new_trace_id(&self) -> TraceId {
        NEXT_TRACE_ID.get().unwrap_or_else(|| self.0.new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        self.0.new_span_id()
    }
}

/// Ratio samplers read the top of an id's lower half, where a UUID has its two fixed variant bits: a ratio under 0.5
/// would keep no pod at all. This wrapper shifts the id, so that they read random bits.
#[derive(Clone, Debug)]
pub(super) struct UuidSampler(Arc<dyn ShouldSample>);

impl UuidSampler {
    /// With no sampler, the one that the variables name.
    pub(super) fn new(sampler: Option<Sampler>) -> Self {
        Self(sampler.map_or_else(|| Config::default().sampler.into(), |sampler| Arc::new(sampler) as _))
    }
}

impl ShouldSample for UuidSampler {
    fn should_sample(
        &self,
        parent: Option<&Context>,
        id: TraceId,
        name: &str,
        kind: &SpanKind,
        attributes: &[KeyValue],
        links: &[Link],
    ) -> SamplingResult {
        let id = TraceId::from(u128::from_be_bytes(id.to_bytes()).rotate_left(2));
        self.0.should_sample(parent, id, name, kind, attributes, links)
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_sdk::trace::SamplingDecision;

    use super::*;

    #[test]
    fn a_ratio_keeps_its_share_of_uuids() {
        let sampler = UuidSampler(Arc::new(Sampler::TraceIdRatioBased(0.1)));
        let mut random = fastrand::Rng::with_seed(1);
        let kept = (0..10_000)
            .map(|_| TraceId::from(random.u128(..) & !(0b11 << 62) | 0b10 << 62))
            .map(|id| sampler.should_sample(None, id, "", &SpanKind::Internal, &[], &[]).decision)
            .filter(|decision| *decision == SamplingDecision::RecordAndSample)
            .count();
        assert!((900..1100).contains(&kept), "{kept}");
    }
}
