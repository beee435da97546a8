//! The command line.

pub(crate) mod backends;
mod documents;
pub(crate) mod duration;
#[cfg(feature = "local")]
mod image;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context as _;
use clap::{CommandFactory, Parser, Subcommand};
use outrigger_contract::Provider;
use tokio::signal::unix::{SignalKind, signal};

use self::backends::{BackendName, Setup};
use crate::node::{self, NodeOptions};
use crate::telemetry::{self, LogOptions};

/// A login host may have hundreds of cores, and each thread would keep a heap of its own.
const MOST_THREADS: usize = 4;

/// A virtual kubelet. With no command, it runs a node.
#[derive(Parser)]
#[command(name = "outrigger", version, args_conflicts_with_subcommands = true, args_override_self = true)]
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
    Dev(crate::dev::DevOptions),
    /// Force-deletes pods that hold a shared volume on a dead node, so that they are replaced.
    Failover(crate::failover::FailoverOptions),
    /// Manages the images of a `local` node.
    #[cfg(feature = "local")]
    #[command(subcommand)]
    Image(image::ImageCommand),
    /// Writes the manual pages into a folder.
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
    /// Runs a pod's manifest with no cluster, prints its output and exits with its code.
    Run(crate::run::RunOptions),
    /// Prints the version.
    Version,
}

/// A virtual kubelet.
#[derive(Parser)]
#[command(args_override_self = true)]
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
    execute(&log, threads, async move {
        match command {
            None => serve(node, provider.keeps_state(), |setup| provider.open(setup)).await,
            Some(Command::Completion { shell }) => documents::print_completion(Arguments::command(), shell),
            Some(Command::Dev(options)) => crate::dev::run(options).await,
            Some(Command::Failover(options)) => crate::failover::run(options).await,
            #[cfg(feature = "local")]
            Some(Command::Image(command)) => image::run(command).await,
            Some(Command::Manual { folder }) => documents::write_manual(Arguments::command(), &folder),
            Some(Command::Run(options)) => crate::run::run(options).await,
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
    execute(&log, MOST_THREADS, serve(node, true, |setup| Ok(Arc::new(open(setup)?))))
}

async fn serve(
    options: NodeOptions,
    keeps_state: bool,
    open: impl FnOnce(&Setup) -> anyhow::Result<Arc<dyn Provider>>,
) -> anyhow::Result<ExitCode> {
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

fn parse<T: Parser>() -> T {
    T::try_parse().unwrap_or_else(|error| {
        if !error.use_stderr() || error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            error.exit();
        }
        let text = error.render().to_string();
        let cause = text.split("\nUsage:").next().and_then(|text| text.split("\nFor more information").next());
        eprintln!("{} (see --help)", one_line(cause.unwrap_or(&text)));
        std::process::exit(error.exit_code())
    })
}

fn execute(log: &LogOptions, threads: usize, work: impl Future<Output = anyhow::Result<ExitCode>>) -> ExitCode {
    let run = || {
        // It fails only if the embedding program has chosen a provider already.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds in seconds with a C compiler alone"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        raise_open_file_limit();
        crate::memory::share_heaps();
        let threads = threads.min(std::thread::available_parallelism().map_or(1, usize::from));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        let runtime = runtime.context("cannot start threads")?;
        let telemetry = telemetry::start(log, runtime.handle())?;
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

fn one_line(text: &str) -> String {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_collide() {
        Arguments::command().debug_assert();
        CustomArguments::command().debug_assert();
    }
}
