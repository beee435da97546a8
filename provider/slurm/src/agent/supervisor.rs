//! A job's first process. It becomes the pod's owner, runs the agent, and leaves nothing behind however that ends.
//!
//! Not every site tracks a job's processes with cgroups, and shims are made to outlive their parent.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures::{Stream, StreamExt};
use outrigger_contract::{Error, Result};
use outrigger_fs::{blocking, remove_tree};
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::fs::DirBuilder;
use tokio::signal::unix::{SignalKind, signal};

use super::{full_disk, processes};
use crate::protocol::job_settings::JobSettings;
use crate::protocol::mode;
use crate::protocol::pod_folder::{self, PodFolder};
use crate::protocol::records::Owner;

pub(crate) async fn supervise(pod: PodFolder) -> Result<()> {
    let mut signals = signals()?;
    let scratch = scratch_folder(&pod).await?;
    if !claim(&pod, &mut signals).await? {
        return Ok(());
    }
    take_unstarted(&pod).await?;
    make_scratch(&scratch).await?;
    let ran = run_agent(&pod, &scratch, signals).await;
    clean_up(scratch).await.and(ran)
}

/// SIGTERM, which stops the pod, and SIGURG, which says that its desired state has changed.
pub(super) fn signals() -> Result<impl Stream<Item = Signal> + Unpin> {
    let stream = |number: Signal| {
        let mut listener = signal(SignalKind::from_raw(number.as_raw()))?;
        Ok::<_, Error>(futures::stream::poll_fn(move |cx| listener.poll_recv(cx)).map(move |()| number))
    };
    Ok(futures::stream::select(stream(Signal::TERM)?, stream(Signal::URG)?))
}

pub(super) async fn terminated(signals: &mut (impl Stream<Item = Signal> + Unpin)) -> Error {
    while signals.next().await.is_some_and(|signal| signal != Signal::TERM) {}
    Error::rejected("the job was ended before its pod started")
}

pub(super) fn slurm_number(variable: &str) -> Result<u64> {
    let number = std::env::var(variable).ok().and_then(|number| number.parse().ok());
    number.ok_or_else(|| Error::rejected(format!("{variable} is not set: this mode is for the inside of a Slurm job")))
}

/// Returns whether this job has become the pod's owner.
pub(super) async fn claim(pod: &PodFolder, signals: &mut (impl Stream<Item = Signal> + Unpin)) -> Result<bool> {
    let id = slurm_number("SLURM_JOB_ID")?;
    let set_owner = async || {
        let folder = pod.clone();
        blocking(move || folder.try_set_owner(Owner::Job(id))).await
    };
    let is_owner = tokio::select! {
        is_owner = full_disk::retry(set_owner) => is_owner?,
        error = terminated(signals) => return Err(error),
    };
    if !is_owner {
        let _ = writeln!(std::io::stderr(), "job {id} ends: the pod is another job's, or is no longer wanted");
    }
    Ok(is_owner)
}

pub(super) async fn take_unstarted(pod: &PodFolder) -> Result<()> {
    let (folder, path) = (pod.clone(), pod.path(pod_folder::UNSTARTED));
    let gone = || Error::rejected(format!("{} is gone, so the pod may have run already", path.display()));
    blocking(move || folder.take_unstarted()).await?.then_some(()).ok_or_else(gone)
}

pub(super) async fn scratch_folder(pod: &PodFolder) -> Result<PathBuf> {
    let (id, folder) = (slurm_number("SLURM_JOB_ID")?, pod.clone());
    let settings: Option<JobSettings> = blocking(move || folder.read(pod_folder::SETTINGS)).await?;
    let missing =
        || Error::rejected(format!("{} is missing on this compute node", pod.path(pod_folder::SETTINGS).display()));
    let parent = settings.ok_or_else(missing)?.scratch_dir.unwrap_or_else(std::env::temp_dir);
    Ok(parent.join(format!("outrigger-{id}-{}", pod.0.file_name().unwrap_or_default().display())))
}

/// It must be new: others can write to the folder around it.
pub(super) async fn make_scratch(scratch: &Path) -> Result<()> {
    DirBuilder::new().mode(0o700).create(scratch).await.map_err(|error| {
        let remedy = "set scratchDir to a folder on a local disk";
        Error::rejected(format!("cannot make {}: {error}; {remedy}", scratch.display())).with_source(error)
    })
}

/// Passes `signals` on to it.
pub(super) async fn run_agent(pod: &PodFolder, scratch: &Path, signals: impl Stream<Item = Signal>) -> Result<()> {
    process::set_child_subreaper(Some(process::getpid())).map_err(std::io::Error::from)?;
    let mut agent = tokio::process::Command::new(std::env::current_exe()?);
    // In a gang, this process's own input and output carry the gang's messages.
    agent.arg(mode::AGENT).arg(&pod.0).current_dir(scratch).stdin(Stdio::null()).stdout(std::io::stderr());
    let (mut agent, mut signals) = (agent.spawn()?, std::pin::pin!(signals));
    let status = loop {
        tokio::select! {
            status = agent.wait() => break status?,
            Some(signal) = signals.next() => if let Some(pid) = agent.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
                let _ = process::kill_process(pid, signal);
            },
        }
    };
    if status.success() { Ok(()) } else { Err(Error::retry(format!("the agent ended with {status}"))) }
}

pub(super) async fn clean_up(scratch: PathBuf) -> Result<()> {
    blocking(move || {
        kill_descendants();
        Ok(remove_tree(&scratch)?)
    })
    .await
}

fn kill_descendants() {
    // An error means that there is no child left.
    while let Ok(reaped) = process::wait(WaitOptions::NOHANG) {
        if reaped.is_none() {
            for (pid, _) in processes::descendants(process::getpid()) {
                let _ = process::kill_process(pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
