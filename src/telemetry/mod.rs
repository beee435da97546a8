//! Logs, spans, metrics and readiness.

mod errors;
mod logs;
pub(crate) mod metrics;
mod otlp;
mod pod_trace;
pub(crate) mod readiness;
mod sampling;
mod trace_options;

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context as _;
use opentelemetry::trace::TracerProvider as _;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tracing::{Level, Span};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

pub(crate) use self::errors::{error_chain, one_line};
pub(crate) use self::logs::LogOptions;
pub(crate) use self::pod_trace::{PodTrace, identify, pod_span};
pub(crate) use self::trace_options::TraceOptions;

/// How long a dead collector may delay the exit.
const FLUSH_LIMIT: Duration = Duration::from_secs(3);

/// Set if spans are exported.
static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub(crate) struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    pub(crate) fn flush(self) {
        if let Some(Err(error)) = self.0.map(|provider| provider.shutdown_with_timeout(FLUSH_LIMIT)) {
            tracing::warn!("the last spans did not reach the collector: {error}");
        }
    }
}

/// Installs the process's logger and exporter. Call it outside `runtime`: the HTTP exporter blocks.
pub(crate) fn start(
    options: &LogOptions,
    traces: TraceOptions,
    runtime: &tokio::runtime::Handle,
) -> anyhow::Result<Telemetry> {
    let provider = otlp::exporter(runtime).context("the OTEL_EXPORTER_OTLP variables cannot be used")?;
    let provider = provider.map(|exporter| otlp::tracer_provider(exporter, traces));
    let spans = provider.as_ref().map(|provider| {
        let tracer = TRACER.get_or_init(|| provider.tracer("outrigger"));
        let layer = tracing_opentelemetry::layer().with_tracer(tracer.clone());
        let layer = layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
        layer.with_filter(filter_fn(|meta| *meta.level() <= Level::INFO && logs::is_wanted(meta)))
    });
    let subscriber = tracing_subscriber::registry().with(logs::layer(options)).with(spans);
    // A program that embeds the node may have installed its own, which then stays.
    let _ = subscriber.try_init();
    Ok(Telemetry(provider))
}

fn is_exporting() -> bool {
    TRACER.get().is_some()
}

/// Gives the error status to a span that has declared the field `otel.status_description`.
pub(crate) fn fail(span: &Span, message: &str) {
    span.record("otel.status_description", message);
}
