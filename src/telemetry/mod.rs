//! Logs, and the export of spans over OTLP.

pub(crate) mod metrics;
mod options;
mod pod_trace;
pub(crate) mod readiness;
mod sampling;

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context as _, bail};
use opentelemetry::trace::TracerProvider as _;
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tracing::{Level, Metadata, Span};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

pub(crate) use self::options::TraceOptions;
pub(crate) use self::pod_trace::{PodTrace, identify, pod_span};

/// How long a dead collector may delay the exit.
const FLUSH_LIMIT: Duration = Duration::from_secs(3);

/// Set if spans are exported.
static TRACER: OnceLock<SdkTracer> = OnceLock::new();

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Logs")]
pub(crate) struct LogOptions {
    /// The least severe messages to print.
    #[arg(long, global = true, value_enum, ignore_case = true, default_value = "info")]
    log_level: LogLevel,
    /// How messages are printed on standard error.
    #[arg(long, global = true, value_enum, default_value = "text")]
    log_format: LogFormat,
}

impl LogOptions {
    /// Prints errors only, unless debugging is on.
    pub(crate) fn quieter(self) -> Self {
        if matches!(self.log_level, LogLevel::Debug) { self } else { Self { log_level: LogLevel::Error, ..self } }
    }
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum LogLevel {
    #[value(alias = "fatal", alias = "panic")]
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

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
    let level = match options.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let printed = filter_fn(move |meta| {
        if meta.is_span() {
            // Spans give a message its pod and trace id, at any level.
            *meta.level() <= Level::INFO
        } else {
            *meta.level() <= level && is_wanted(meta)
        }
    });
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match options.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_current_span(false).boxed(),
    };
    let provider = exporter(runtime).context("the OTEL_EXPORTER_OTLP variables cannot be used")?;
    let provider = provider.map(|exporter| tracer_provider(exporter, traces));
    let spans = provider.as_ref().map(|provider| {
        let tracer = TRACER.get_or_init(|| provider.tracer("outrigger"));
        let layer = tracing_opentelemetry::layer().with_tracer(tracer.clone());
        let layer = layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
        layer.with_filter(filter_fn(|meta| *meta.level() <= Level::INFO && is_wanted(meta)))
    });
    let subscriber = tracing_subscriber::registry().with(lines.with_filter(printed)).with(spans);
    // A program that embeds the node may have installed its own, which then stays.
    let _ = subscriber.try_init();
    Ok(Telemetry(provider))
}

/// Libraries' debug output can hold request bodies, and so secrets. Those named repeat what we log with more context.
fn is_wanted(meta: &Metadata<'_>) -> bool {
    let target = meta.target();
    let repeats = ["kube_", "oci_client", "rustls"].iter().any(|library| target.starts_with(library));
    target.starts_with("outrigger") || (*meta.level() <= Level::INFO && !repeats)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn otlp_variable(suffix: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
}

/// Export is on once an endpoint is given or `OTEL_TRACES_EXPORTER` asks for it.
fn exporter(runtime: &tokio::runtime::Handle) -> anyhow::Result<Option<SpanExporter>> {
    let endpoint = otlp_variable("ENDPOINT");
    let wanted = match variable("OTEL_TRACES_EXPORTER").as_deref() {
        None => endpoint.is_some(),
        Some("otlp") => true,
        Some("none") => false,
        Some(other) => bail!("OTEL_TRACES_EXPORTER is {other:?}: use otlp or none"),
    };
    if !wanted || variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    let exporter = match otlp_variable("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => SpanExporter::builder().with_http().build()?,
        Some("grpc") => {
            let _inside = runtime.enter();
            let mut builder = SpanExporter::builder().with_tonic();
            if endpoint.is_some_and(|endpoint| endpoint.starts_with("https:")) {
                use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig};
                let tls = match otlp_variable("CERTIFICATE") {
                    Some(path) => ClientTlsConfig::new()
                        .ca_certificate(Certificate::from_pem(std::fs::read(&path).context(path)?)),
                    None => ClientTlsConfig::new().with_enabled_roots(),
                };
                builder = builder.with_tls_config(tls);
            }
            builder.build()?
        }
        Some(other) => bail!("the protocol {other:?} is not supported: use grpc or http/protobuf"),
    };
    Ok(Some(exporter))
}

fn tracer_provider(exporter: SpanExporter, options: TraceOptions) -> SdkTracerProvider {
    let named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|attributes| attributes.contains("service.name="));
    let mut resource = Resource::builder().with_attributes(options.trace_tag);
    if let Some(name) = options.trace_service_name.or_else(|| (!named).then(|| "outrigger".into())) {
        resource = resource.with_service_name(name);
    }
    SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_resource(resource.build())
        .with_id_generator(sampling::ChosenIds::default())
        .with_sampler(sampling::Evenly::new(options.trace_sample_rate))
        .build()
}

fn is_exporting() -> bool {
    TRACER.get().is_some()
}

/// Gives the error status to a span that has declared the field `otel.status_description`.
pub(crate) fn fail(span: &Span, message: &str) {
    span.record("otel.status_description", message);
}
