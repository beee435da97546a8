//! An Outrigger backend that runs each pod as a job of a Slurm cluster.
//!
//! [`Slurm`] lives in the node. It copies the running program to the cluster, where that serves as a relay on the login
//! host and as an agent in each job. So a program that uses this crate must call [`dispatch`], and
//! [`outrigger_local::dispatch`], first in its `main`.
//!
//! The source is laid out by process:
//!
//! | Module | Runs | Job |
//! |---|---|---|
//! | `node` | in the node | Reads the settings, turns pods into jobs, and turns the jobs' states into pod status |
//! | `relay` | on the login host | Runs Slurm's commands, and reads and writes the pods' folders for the node |
//! | `agent` | in each job | Runs the pod's containers, on the backend `local` or on Apptainer |
//! | `protocol` | in all three | What they exchange: frames, requests, and a pod's folder with its records and logs |
//!
//! `node`, `relay` and `agent` never import one another. Each may import `protocol` and the helpers in `paths`, which
//! import none of the three.

mod agent;
mod node;
mod paths;
mod protocol;
mod relay;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use outrigger_contract::{Error, Result};

pub use self::node::{Settings, Slurm, diagnose, diagnose_with_job, list_volumes};
use self::protocol::mode;
use self::protocol::pod_folder::PodFolder;

/// Runs this process as the relay or as a part of a job, if it was started as one.
///
/// Call it in a synchronous `main`, and exit with the code if there is one.
pub fn dispatch() -> Option<ExitCode> {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let (mode, arguments) = arguments.split_first()?;
    let (mode, path) = (mode.to_str()?, arguments.first().map(PathBuf::from));
    Some(match (mode, path) {
        (mode::RELAY, None) => run(relay::run()),
        (mode::JOB, Some(pod)) => run(agent::supervise(PodFolder(pod))),
        (mode::GANG, Some(_)) => run(agent::gang::launch(arguments)),
        (mode::MEMBER, Some(_)) => run(agent::gang::supervise(arguments)),
        (mode::MEMBER_CLEANUP, Some(_)) => run(agent::gang::clean_up(arguments)),
        (mode::AGENT, Some(pod)) => run(agent::run(PodFolder(pod))),
        (mode::BRIDGE, Some(scratch)) => run(agent::bridge(scratch)),
        _ => return None,
    })
}

/// Uses one async thread, because login hosts limit a user's threads and a job's cores belong to its pod.
fn run(work: impl Future<Output = Result<()>>) -> ExitCode {
    const BLOCKING_THREADS: usize = 16;
    #[allow(deprecated, reason = "the node uses the same provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let outcome = runtime.enable_all().max_blocking_threads(BLOCKING_THREADS).build().map(|runtime| {
        let outcome = runtime.block_on(work);
        runtime.shutdown_background();
        outcome
    });
    outcome.map_err(Error::from).flatten().map_or_else(
        |error| {
            // `eprintln!` would panic if the job's output is on a full disk.
            let _ = writeln!(std::io::stderr(), "outrigger: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
