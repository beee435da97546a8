//! The Go virtual-kubelet's flags for traces, in OpenTelemetry's terms.

use opentelemetry::KeyValue;
use opentelemetry_sdk::trace::Sampler;

const OWN_TAGS: [&str; 3] = ["nodeName", "operatingSystem", "provider"];

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Traces")]
pub(crate) struct TraceOptions {
    /// The service that spans belong to [default: $OTEL_SERVICE_NAME, else outrigger]
    #[arg(long, value_name = "NAME")]
    pub(super) trace_service_name: Option<String>,
    /// An attribute of the resource of all spans. Repeat it for more.
    #[arg(long, value_name = "KEY=VALUE", value_parser = tag)]
    pub(super) trace_tag: Vec<KeyValue>,
    /// Which traces are kept: always, never, or a whole percentage [default: $OTEL_TRACES_SAMPLER, else all]
    #[arg(long, value_name = "RATE", value_parser = sampler)]
    pub(super) trace_sample_rate: Option<Sampler>,
    #[arg(long, hide = true, value_enum, value_delimiter = ',')]
    trace_exporter: Vec<IgnoredExporter>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum IgnoredExporter {
    Jaeger,
    Ocagent,
    Zpages,
}

impl TraceOptions {
    /// With the tags that every node's spans have.
    pub(crate) fn of_node(&self, name: &str, os: &str, provider: Option<&str>) -> Self {
        let own = OWN_TAGS.into_iter().zip([Some(name), Some(os), provider]);
        let mut all = self.clone();
        all.trace_tag.extend(own.filter_map(|(key, value)| Some(KeyValue::new(key, value?.to_owned()))));
        all
    }

    /// What replaces each exporter that was asked for.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.trace_exporter.iter().map(|exporter| {
            let (name, variables, target) = match exporter {
                IgnoredExporter::Jaeger => ("jaeger", "JAEGER_*", "Jaeger's OTLP port, as in http://jaeger:4318"),
                IgnoredExporter::Ocagent => ("ocagent", "OCAGENT_*", "an OpenTelemetry Collector"),
                IgnoredExporter::Zpages => ("zpages", "ZPAGES_PORT", "a trace viewer such as Jaeger"),
            };
            format!(
                "--trace-exporter {name} and {variables} have no effect: set OTEL_EXPORTER_OTLP_ENDPOINT to {target}"
            )
        })
    }
}

fn tag(text: &str) -> Result<KeyValue, String> {
    match text.split_once('=') {
        None | Some(("", _)) => Err("write KEY=VALUE".into()),
        Some((key, _)) if OWN_TAGS.contains(&key) => Err(format!("the node sets {key} itself")),
        Some((key, value)) => Ok(KeyValue::new(key.to_owned(), value.to_owned())),
    }
}

fn sampler(text: &str) -> Result<Sampler, &'static str> {
    match (text.to_ascii_lowercase().as_str(), text.parse::<u8>()) {
        ("always", _) => Ok(Sampler::AlwaysOn),
        ("never", _) => Ok(Sampler::AlwaysOff),
        (_, Ok(percent @ 0..=100)) => {
            Ok(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(f64::from(percent) / 100.0))))
        }
        _ => Err("write always, never, or a whole percentage from 0 to 100"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_a_percentage() {
        let read = |text| sampler(text).map(|sampler| format!("{sampler:?}"));
        assert_eq!(read("1").unwrap(), "ParentBased(TraceIdRatioBased(0.01))");
        assert_eq!([read("Always").unwrap(), read("never").unwrap()], ["AlwaysOn", "AlwaysOff"]);
        assert!(["0.5", "101", "-1"].map(read).iter().all(Result::is_err));
    }

    #[test]
    fn a_tag_keeps_its_whole_value_and_cannot_replace_the_nodes_own() {
        assert_eq!(tag("a=b=c,d"), Ok(KeyValue::new("a", "b=c,d")));
        assert!(["a", "=b", "nodeName=n"].map(tag).iter().all(Result::is_err));
    }
}
