//! An Outrigger backend that runs each pod as a job of a Slurm cluster.
//!
//! [`Slurm`] lives in the node. It copies the running program to the cluster, where that serves as a relay on the login
//! host and as an agent in each job. So a program that uses this crate must call [`dispatch`], and
//! [`outrigger_local::dispatch`], first in its `main`.

mod agent;
mod apptainer;
mod folder;
mod inputs;
mod job;
mod logs;
mod node;
mod processes;
mod queue;
mod relay;
mod session;
mod settings;
mod wire;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use outrigger_contract::{Error, Result};
use outrigger_local::files::{blocking, unless_missing};

pub use self::node::{Slurm, examine};
pub use self::settings::Settings;

/// The first argument that selects each mode.
mod mode {
    pub(crate) const RELAY: &str = "slurm-relay";
    pub(crate) const JOB: &str = "slurm-job";
    pub(crate) const AGENT: &str = "slurm-agent";
    pub(crate) const BRIDGE: &str = "slurm-bridge";
}

/// Runs this process as the relay or as a part of a job, if it was started as one.
///
/// Call it in a synchronous `main`, and exit with the code if there is one.
pub fn dispatch() -> Option<ExitCode> {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let (mode, path) = (arguments.first()?.to_str()?, arguments.get(1).map(PathBuf::from));
    Some(match (mode, path) {
        (mode::RELAY, None) => run(relay::run()),
        (mode::JOB, Some(pod)) => run(agent::keep(folder::PodFolder(pod))),
        (mode::AGENT, Some(pod)) => run(agent::run(folder::PodFolder(pod))),
        (mode::BRIDGE, Some(scratch)) => run(agent::bridge(scratch)),
        _ => return None,
    })
}

/// On one thread: login hosts count a user's threads, and a job's cores are the pod's.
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
            eprintln!("outrigger: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

trait AtPath<T>: Sized {
    /// Names the path in the error.
    fn at(self, path: &Path) -> Result<T>;

    /// The same, except that a missing file is `None`.
    fn if_present(self, path: &Path) -> Result<Option<T>>;
}

impl<T> AtPath<T> for std::io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::retry(format!("{}: {error}", path.display())))
    }

    fn if_present(self, path: &Path) -> Result<Option<T>> {
        unless_missing(self).at(path)
    }
}

/// One word of a POSIX shell. Only for the operator's paths: no text of a pod gets near a shell.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
