//! `outrigger` with no subcommand: runs a node.

mod adoption;
mod ignored_flags;
mod network;
mod options;
mod startup;

use std::process::ExitCode;
use std::sync::Arc;

use outrigger_contract::Provider;

pub(crate) use self::adoption::AdoptionOptions;
pub(crate) use self::options::{NodeOptions, dns_name};
use crate::cli::signals::interrupted;
use crate::config::Setup;
use crate::node::Fleet;

/// Runs a node until SIGTERM or SIGINT. Its pods keep running.
///
/// `keeps_state` says whether the backend that `open` makes needs the root folder.
pub(crate) async fn run(
    options: NodeOptions,
    fleet: Fleet,
    keeps_state: bool,
    open: impl FnOnce(&Setup) -> anyhow::Result<Arc<dyn Provider>>,
) -> anyhow::Result<ExitCode> {
    for warning in options.warnings() {
        tracing::warn!("{warning}");
    }
    let mut stop = std::pin::pin!(interrupted()?);
    let mut node = tokio::select! {
        node = startup::start(options, fleet, keeps_state, open) => node?,
        () = &mut stop => return Ok(ExitCode::SUCCESS),
    };
    let outcome = tokio::select! {
        Some(ended) = node.tasks.join_next() => ended?,
        () = stop => Ok(()),
    };
    node.tasks.shutdown().await;
    node.pods.close_spans();
    if let Some(leadership) = node.leadership {
        leadership.release().await;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}
