//! The flags for logs, and what is printed on standard error.

use tracing::{Level, Metadata};
use tracing_subscriber::Registry;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::Layer;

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

pub(super) fn layer(options: &LogOptions) -> impl Layer<Registry> + use<> {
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
    lines.with_filter(printed)
}

/// Libraries' debug output can hold request bodies, and so secrets. The libraries named here are left out
/// altogether, since the node logs their failures itself, with more context.
pub(super) fn is_wanted(meta: &Metadata<'_>) -> bool {
    let target = meta.target();
    let is_duplicate = ["kube_", "oci_client", "rustls"].iter().any(|library| target.starts_with(library));
    target.starts_with("outrigger") || (*meta.level() <= Level::INFO && !is_duplicate)
}
