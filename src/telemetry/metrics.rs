//! The node's own metrics.

use outrigger_contract::Connection;
use outrigger_tunnel::{DialError, Dialed};
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder,
};
use tokio_util::io::{InspectReader, InspectWriter};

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

fn add<C: Collector + Clone + 'static>(registry: &Registry, metric: C) -> prometheus::Result<C> {
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub(crate) fn new() -> prometheus::Result<Self> {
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

    /// For a process that has tunnels: a node with a gateway, or the gateway.
    pub(crate) fn add_tunnel(&self) -> prometheus::Result<TunnelMetrics> {
        let counters =
            |name, help, labels: &[&str]| add(&self.registry, IntCounterVec::new(Opts::new(name, help), labels)?);
        Ok(TunnelMetrics {
            open: add(&self.registry, IntGauge::new("tunnels", "Tunnels that are open.")?)?,
            opened: add(&self.registry, IntCounter::new("tunnels_opened_total", "Tunnels that have been opened.")?)?,
            refusals: self.errors.with_label_values(&["tunnel_refused"]),
            bytes: counters("tunnel_bytes_total", "Bytes through tunnels.", &["direction"])?,
            flows: counters(
                "tunnel_flows_total",
                "TCP connections and UDP flows, into pods and out.",
                &["direction", "result"],
            )?,
        })
    }

    pub(crate) fn add_stand_ins(&self) -> prometheus::Result<IntGaugeVec> {
        let options =
            Opts::new("stand_ins", "Stand-ins that are starting, ready or lent, and those that pods wait for.");
        add(&self.registry, IntGaugeVec::new(options, &["state"])?)
    }

    pub(crate) fn count_error(&self, operation: &str) {
        self.errors.with_label_values(&[operation]).inc();
    }

    /// Everything, in Prometheus's text format.
    pub(crate) fn encode(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}

pub(crate) struct TunnelMetrics {
    open: IntGauge,
    opened: IntCounter,
    pub(crate) refusals: IntCounter,
    bytes: IntCounterVec,
    flows: IntCounterVec,
}

/// Counts a tunnel as open until it is dropped.
pub(crate) struct OpenTunnel(IntGauge);

impl Drop for OpenTunnel {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl TunnelMetrics {
    pub(crate) fn measure(&self, connection: Box<dyn Connection>) -> (impl Connection + use<>, OpenTunnel) {
        let counter = |direction: &str| {
            let counter = self.bytes.with_label_values(&[direction]);
            move |bytes: &[u8]| counter.inc_by(bytes.len() as u64)
        };
        self.opened.inc();
        self.open.inc();
        (
            InspectWriter::new(InspectReader::new(connection, counter("received")), counter("sent")),
            OpenTunnel(self.open.clone()),
        )
    }

    pub(crate) fn count_flow(&self, direction: &str, outcome: &Dialed) {
        let result = match outcome {
            Ok(_) => "opened",
            Err(DialError::Refused) => "refused",
            Err(_) => "failed",
        };
        self.flows.with_label_values(&[direction, result]).inc();
    }
}
