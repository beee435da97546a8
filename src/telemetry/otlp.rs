//! The export of spans, as OpenTelemetry's variables configure it.

use anyhow::{Context as _, bail};
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;

use super::{TraceOptions, sampling};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn otlp_variable(suffix: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
}

/// Export is on once an endpoint is given or `OTEL_TRACES_EXPORTER` asks for it.
#[expect(clippy::disallowed_methods, reason = "it runs before the runtime has any task")]
pub(super) fn exporter(runtime: &tokio::runtime::Handle) -> anyhow::Result<Option<SpanExporter>> {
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

pub(super) fn tracer_provider(exporter: SpanExporter, options: TraceOptions) -> SdkTracerProvider {
    let named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|attributes| attributes.contains("service.name="));
    let mut resource = Resource::builder().with_attributes(options.trace_tag);
    if let Some(name) = options.trace_service_name.or_else(|| (!named).then(|| "outrigger".into())) {
        resource = resource.with_service_name(name);
    }
    SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_resource(resource.build())
        .with_id_generator(sampling::PodIdGenerator::default())
        .with_sampler(sampling::UuidSampler::new(options.trace_sample_rate))
        .build()
}
