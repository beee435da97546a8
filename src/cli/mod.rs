//! The command line.

pub(crate) mod backends;
mod commands;
mod documents;
#[cfg(test)]
mod manual;
pub(crate) mod parsing;
pub(crate) mod retired;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context as _;
use clap::{Parser, Subcommand};
use outrigger_contract::Provider;
use tokio::signal::unix::{SignalKind, signal};

use self::backends::{BackendName, Setup};
use self::parsing::parse;
use crate::node::{self, NodeOptions};
use crate::telemetry::{self, LogOptions, TraceOptions};

/// A login host may have hundreds of cores, and each thread costs memory.
const MOST_THREADS: usize = 4;

const VARIABLES: &str = "\
Variables that have no flag:
  VKUBELET_TAINT_KEY, VK_TAINT_KEY  The taint's key, over --taint
  VKUBELET_TAINT_VALUE              The taint's value [default: the backend's name]
  VKUBELET_TAINT_EFFECT             NoSchedule (the default), PreferNoSchedule or NoExecute
  OTEL_EXPORTER_OTLP_ENDPOINT       Where spans are sent. OpenTelemetry's other variables work too";

/// A virtual kubelet. With no command, it runs a node.
#[derive(Parser)]
#[command(name = "outrigger", version, args_override_self = true, after_long_help = VARIABLES)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// The backend that runs the pods.
    #[arg(long, value_enum, default_value = "local")]
    provider: BackendName,
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    log: LogOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Prints a script with which a shell completes commands and flags.
    Completion {
        /// The shell.
        shell: clap_complete::Shell,
    },
    /// Runs a throw-away cluster on loopback, with a node in it.
    Dev(crate::cli::commands::dev::DevOptions),
    /// Checks what would stop a node with these flags, and says the remedy.
    ///
    /// With the rights to do so, it tries the node's port through a Node that exists for a moment and takes no pods.
    Doctor(Box<crate::cli::commands::doctor::DoctorOptions>),
    /// Force-deletes pods that hold a shared volume on a dead node, so that they are replaced.
    Failover(crate::controllers::failover::FailoverOptions),
    /// Manages the images of a `local` node.
    #[cfg(feature = "local")]
    #[command(subcommand)]
    Image(commands::image::ImageCommand),
    /// Writes the manual pages into a folder.
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
    /// Lists the backends of this build.
    Providers {
        /// Prints only this one, and fails if the build lacks it.
        name: Option<String>,
    },
    /// Runs a pod's manifest with no cluster, prints its output and exits with its code.
    Run(crate::cli::commands::run::RunOptions),
    /// Prints the version.
    Version,
}

/// A virtual kubelet.
#[derive(Parser)]
#[command(args_override_self = true, after_long_help = VARIABLES)]
struct CustomArguments {
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    log: LogOptions,
}

/// The `outrigger` program, with its built-in backends. Call it first in `main`, before any thread is started.
pub fn main() -> ExitCode {
    #[cfg(feature = "local")]
    if let Some(code) = outrigger_local::dispatch() {
        return code;
    }
    #[cfg(feature = "slurm")]
    if let Some(code) = outrigger_slurm::dispatch() {
        return code;
    }
    let Arguments { command, provider, node, log } = parse();
    // The mock never waits, and one thread outruns any API server. A second would only pass work back and forth.
    let threads = if command.is_none() && provider == BackendName::Mock { 1 } else { MOST_THREADS };
    let traces = if command.is_none() { node.traces(Some(provider.name())) } else { TraceOptions::default() };
    // The doctor's lines say all that the backends would log.
    let log = if matches!(command, Some(Command::Doctor(_))) { log.quieter() } else { log };
    execute(&log, traces, threads, async move {
        match command {
            None => serve(node, provider.keeps_state(), |setup| provider.open(setup)).await,
            Some(Command::Completion { shell }) => documents::print_completion(parsing::command::<Arguments>(), shell),
            Some(Command::Dev(options)) => crate::cli::commands::dev::run(options).await,
            Some(Command::Doctor(options)) => crate::cli::commands::doctor::run(*options).await,
            Some(Command::Failover(options)) => crate::controllers::failover::run(options).await,
            #[cfg(feature = "local")]
            Some(Command::Image(command)) => commands::image::run(command).await,
            Some(Command::Manual { folder }) => documents::write_manual(parsing::command::<Arguments>(), &folder),
            Some(Command::Providers { name }) => backends::list(name.as_deref()),
            Some(Command::Run(options)) => crate::cli::commands::run::run(options).await,
            Some(Command::Version) => {
                println!("outrigger {}", env!("CARGO_PKG_VERSION"));
                Ok(ExitCode::SUCCESS)
            }
        }
    })
}

/// Runs a node on a backend of your own, with the flags of the `outrigger` program, until SIGTERM or SIGINT.
///
/// Call it from a synchronous `main`. It starts tokio, and calls `open` inside it.
pub fn main_with<P: Provider>(open: impl FnOnce(&Setup) -> outrigger_contract::Result<P>) -> ExitCode {
    let CustomArguments { node, log } = parse();
    execute(&log, node.traces(None), MOST_THREADS, serve(node, true, |setup| Ok(Arc::new(open(setup)?))))
}

async fn serve(
    options: NodeOptions,
    keeps_state: bool,
    open: impl FnOnce(&Setup) -> anyhow::Result<Arc<dyn Provider>>,
) -> anyhow::Result<ExitCode> {
    for notice in options.retired.0.iter().cloned().chain(options.trace.notices()) {
        tracing::warn!("{notice}");
    }
    node::run(options, keeps_state, open, interrupted()?).await?;
    Ok(ExitCode::SUCCESS)
}

/// Resolves at the first SIGTERM or SIGINT after this call.
pub(crate) fn interrupted() -> anyhow::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn execute(
    log: &LogOptions,
    traces: TraceOptions,
    threads: usize,
    work: impl Future<Output = anyhow::Result<ExitCode>>,
) -> ExitCode {
    let run = || {
        // It fails only if the embedding program has chosen a provider already.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds in seconds with a C compiler alone"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        raise_open_file_limit();
        crate::heap::share_heap();
        let threads = threads.min(std::thread::available_parallelism().map_or(1, usize::from));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        let runtime = runtime.context("cannot start threads")?;
        let telemetry = telemetry::start(log, traces, runtime.handle())?;
        let outcome = runtime.block_on(work);
        telemetry.flush();
        runtime.shutdown_background();
        outcome
    };
    run().unwrap_or_else(|error: anyhow::Error| {
        eprintln!("error: {}", one_line(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

/// Each watched Secret and each stream holds a socket, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // A refusal leaves the lower limit, which small nodes never reach.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

pub(crate) fn one_line(text: &str) -> String {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_collide() {
        parsing::command::<Arguments>().debug_assert();
        parsing::command::<CustomArguments>().debug_assert();
    }

    #[test]
    fn only_the_flags_for_logs_may_come_before_a_command() {
        let read = |line: &str| parsing::parse_from::<Arguments>(line.split(' ')).map_err(|error| error.to_string());
        assert!(read("outrigger --log-level warning version").is_ok());
        assert!(read("outrigger --provider mock run pod.yaml").err().unwrap().contains("write --provider after `run`"));
    }
}
