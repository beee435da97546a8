//! The node's own metrics.

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
};

const BUCKET_SECONDS: [f64; 13] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0];

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) pods: IntGaugeVec,
    pub(crate) queue_depth: IntGaugeVec,
    pub(crate) pod_start: Histogram,
    pub(crate) provider_calls: HistogramVec,
    pub(crate) api_requests: HistogramVec,
    errors: IntCounterVec,
    pub(crate) open_streams: IntGauge,
}

impl Metrics {
    pub(crate) fn new() -> prometheus::Result<Self> {
        fn add<C: Collector + Clone + 'static>(registry: &Registry, metric: C) -> prometheus::Result<C> {
            registry.register(Box::new(metric.clone()))?;
            Ok(metric)
        }
        let registry = Registry::new_custom(Some("outrigger".into()), None)?;
        let timing = |name: &str, help: &str| HistogramOpts::new(name, help).buckets(BUCKET_SECONDS.into());
        let queues = Opts::new("queue_depth", "Pods that wait for a worker (backend) or for a write (api).");
        let start = timing("pod_start_duration_seconds", "Time from first seeing a pod until it left Pending.");
        let calls = timing("provider_call_duration_seconds", "Calls to the backend.");
        let requests = timing("api_request_duration_seconds", "Requests to the API server, until the reply's head.");
        let errors = Opts::new("errors_total", "Failed operations, whether or not they were retried.");
        Ok(Self {
            pods: add(&registry, IntGaugeVec::new(Opts::new("pods", "Pods on the node."), &["phase"])?)?,
            queue_depth: add(&registry, IntGaugeVec::new(queues, &["queue"])?)?,
            pod_start: add(&registry, Histogram::with_opts(start)?)?,
            provider_calls: add(&registry, HistogramVec::new(calls, &["call"])?)?,
            api_requests: add(&registry, HistogramVec::new(requests, &["method", "code"])?)?,
            errors: add(&registry, IntCounterVec::new(errors, &["operation"])?)?,
            open_streams: add(
                &registry,
                IntGauge::new("open_streams", "Open logs, exec, attach and port-forward calls.")?,
            )?,
            registry,
        })
    }

    pub(crate) fn count_error(&self, operation: &str) {
        self.errors.with_label_values(&[operation]).inc();
    }

    /// Everything, in Prometheus's text format.
    pub(crate) fn encode(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
