//! Measures nodes from outside, through the API server and `/proc`. See `docs/benchmark.md`.

#![expect(clippy::disallowed_methods, reason = "it reads `/proc` and its own small files, between measurements")]

mod api;
mod api_server_limit;
mod chart;
mod cluster;
mod figures;
mod first_start;
mod fleet;
mod heartbeats;
mod machine;
mod measure;
mod network;
mod options;
mod pods;
mod processes;
mod remote;
mod slurm;
mod span_counter;
mod suites;
mod table;

use std::io::Write;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

pub use self::options::Options;
use self::table::Table;

/// Takes the measurements that `options` ask for, and writes each table to `out` as soon as it is complete.
///
/// Once `stop` is cancelled it removes what it has made, and fails.
pub async fn run(options: &Options, stop: &CancellationToken, out: &mut dyn Write) -> Result<()> {
    writeln!(out, "{}", machine::describe()?)?;
    let mut chart = options.chart.as_ref();
    let mut publish = |table: Table| {
        write!(out, "\n{}", table.markdown())?;
        if let Some(path) = chart.take() {
            std::fs::write(path, chart::svg(&table)).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    };
    if options.nodes().is_empty() {
        suites::own_nodes(options, stop, &mut publish).await
    } else {
        publish(suites::given_nodes(options, stop).await?)
    }
}

/// Drops `work` at the stop, so that the caller goes on to clear up.
async fn unless_stopped<T>(stop: &CancellationToken, work: impl Future<Output = Result<T>>) -> Result<T> {
    stop.run_until_cancelled(work).await.context("interrupted")?
}

/// The outcome of some work, given that of clearing up after it. Neither failure hides the other.
fn after_cleanup<T>(work: Result<T>, cleanup: Result<()>) -> Result<T> {
    match (work, cleanup) {
        (Err(failure), Err(left)) => Err(anyhow::anyhow!("{failure:#}; and then {left:#}")),
        (work, cleanup) => cleanup.and(work),
    }
}
