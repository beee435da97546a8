//! The command line.

mod backends;
mod commands;
#[cfg(feature = "mock")]
mod mock;
mod parsing;
mod process;
mod service;
#[cfg(test)]
mod settings_page;
mod signals;
mod stored_node;
mod table;

use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use outrigger_contract::Provider;

use self::backends::BackendName;
use self::commands::node::{self, NodeOptions};
use self::parsing::parse;
use self::process::{MAX_THREADS, execute};
use self::stored_node::{NodeSelection, StoredNode};
use crate::config::Setup;
use crate::telemetry::{LogOptions, TraceOptions};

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
    Dev(commands::dev::DevOptions),
    /// Checks what would stop a node with these flags, and says the remedy.
    ///
    /// With the rights to do so, it tries the node's port through a Node that exists for a moment and takes no pods.
    Doctor(Box<commands::doctor::DoctorOptions>),
    /// Force-deletes pods that hold a shared volume on a dead node, so that they are replaced.
    Failover(commands::failover::FailoverOptions),
    /// Runs the gateway through which nodes join the cluster's network. The chart installs it.
    Gateway(commands::gateway::GatewayOptions),
    /// Manages the images of a node on this machine, which may be running. Run it as the node's user.
    #[cfg(feature = "local")]
    #[command(subcommand)]
    Image(commands::image::ImageCommand),
    /// Makes this machine a node, and installs it as a service if systemd runs. It takes the flags of a node.
    ///
    /// `outrigger token create` prints this command. The node's name is the host name, unless you pass --nodename.
    Join(Box<commands::join::JoinOptions>),
    /// Writes the manual pages into a folder.
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
    /// Lists the backends of this build.
    Providers {
        /// Prints only this one, and fails if the build lacks it.
        name: Option<String>,
    },
    /// Kills the pods of a node on this machine, and removes all that it holds but volumes. It asks first.
    Reset(commands::reset::ResetOptions),
    /// Runs a pod's manifest with no cluster, prints its output and exits with its code.
    Run(commands::run::RunOptions),
    /// Lends its pod's address to a pod of a virtual node.
    #[command(hide = true)]
    StandIn,
    /// Lists the pods of a node on this machine. It needs neither the node's process nor the API server.
    Status(NodeSelection),
    /// Manages the tokens with which machines join the cluster.
    #[command(subcommand)]
    Token(commands::token::TokenCommand),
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
    let stored = prepare_process(command.as_ref(), provider, &node);
    // A simulated backend does no work, so one thread keeps up with any API server, and a second only adds hand-overs.
    // The same holds for the gateway and its stand-ins, which only pass bytes on.
    let is_small = matches!(command, Some(Command::Gateway(_) | Command::StandIn))
        || (command.is_none() && provider.is_simulated());
    let threads = if is_small { 1 } else { MAX_THREADS };
    let traces = if command.is_none() { node.traces(Some(provider.name())) } else { TraceOptions::default() };
    // The doctor's lines say all that the backends would log.
    let log = if matches!(command, Some(Command::Doctor(_))) { log.quieter() } else { log };
    execute(&log, traces, threads, async move {
        match command {
            None => {
                let (fleet, opened) = provider.fleet(&node)?;
                if node.leader_elect && opened.is_none() {
                    // A standby would find a mistake only when it is needed.
                    provider.check_settings(&node.setup()?)?;
                }
                node::run(node, fleet, provider.keeps_state(), |setup| opened.map_or_else(|| provider.open(setup), Ok))
                    .await
            }
            Some(Command::Completion { shell }) => commands::completion::print(parsing::command::<Arguments>(), shell),
            Some(Command::Dev(options)) => commands::dev::run(options).await,
            Some(Command::Doctor(options)) => commands::doctor::run(*options).await,
            Some(Command::Failover(options)) => commands::failover::run(options).await,
            Some(Command::Gateway(options)) => commands::gateway::run(options).await,
            #[cfg(feature = "local")]
            Some(Command::Image(command)) => commands::image::run(command, stored?).await,
            Some(Command::Join(options)) => commands::join::run(*options).await,
            Some(Command::Manual { folder }) => commands::man_pages::write(parsing::command::<Arguments>(), &folder),
            Some(Command::Providers { name }) => backends::list(name.as_deref()),
            Some(Command::Reset(options)) => commands::reset::run(options, stored?).await,
            Some(Command::Run(options)) => commands::run::run(options).await,
            Some(Command::StandIn) => commands::gateway::run_stand_in().await,
            Some(Command::Status(_)) => commands::status::run(stored?).await,
            Some(Command::Token(command)) => commands::token::run(command).await,
            Some(Command::Version) => {
                println!("outrigger {}", env!("CARGO_PKG_VERSION"));
                Ok(ExitCode::SUCCESS)
            }
        }
    })
}

/// Lets the command's backend do what needs a single thread. Returns the stored node, for a command that is about one.
fn prepare_process(command: Option<&Command>, backend: BackendName, node: &NodeOptions) -> anyhow::Result<StoredNode> {
    let stored = match command {
        #[cfg(feature = "local")]
        Some(Command::Image(command)) => command.find_node(),
        Some(Command::Reset(options)) => options.node.find_existing(),
        Some(Command::Status(node)) => return node.find_existing(),
        _ => Err(anyhow::anyhow!("the command is about no stored node")),
    };
    match (command, &stored) {
        (None, _) => backend.prepare_process(node.root_dir().ok().as_deref(), true),
        (Some(Command::Doctor(options)), _) => options.provider.prepare_process(None, true),
        (Some(Command::Run(options)), _) => options.provider.prepare_process(options.root_dir.as_deref(), true),
        (_, Ok(node)) => node.backend.prepare_process(Some(&node.setup.root_dir), false),
        _ => {}
    }
    stored
}

/// Runs a node on a backend of your own, with the flags of the `outrigger` program, until SIGTERM or SIGINT.
///
/// Call it from a synchronous `main`. It starts tokio, and calls `open` inside it.
pub fn main_with<P: Provider>(open: impl FnOnce(&Setup) -> outrigger_contract::Result<P>) -> ExitCode {
    let CustomArguments { node, log } = parse();
    execute(&log, node.traces(None), MAX_THREADS, async move {
        let fleet = node.plain_fleet()?;
        node::run(node, fleet, true, |setup| Ok(Arc::new(open(setup)?))).await
    })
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
