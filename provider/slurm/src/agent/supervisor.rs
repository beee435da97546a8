//! A job's first process. It becomes the pod's owner, runs the agent, and leaves nothing behind however that ends.
//!
//! Not every site tracks a job's processes with cgroups, and shims are made to outlive their parent.

use std::io::Write;
use std::time::Duration;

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
    let id = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok());
    let id = id.ok_or_else(|| Error::rejected("this mode is for the inside of a Slurm job"))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let folder = pod.clone();
    let settings: Option<JobSettings> = blocking(move || folder.read(pod_folder::SETTINGS)).await?;
    let missing =
        || Error::rejected(format!("{} is missing on this compute node", pod.path(pod_folder::SETTINGS).display()));
    let parent = settings.ok_or_else(missing)?.scratch_dir.unwrap_or_else(std::env::temp_dir);
    let set_owner = async || {
        let folder = pod.clone();
        blocking(move || folder.try_set_owner(Owner::Job(id))).await
    };
    let is_owner = tokio::select! {
        is_owner = full_disk::retry(set_owner) => is_owner?,
        _ = terminate.recv() => return Err(Error::rejected("the job was ended before its pod started")),
    };
    if !is_owner {
        let _ = writeln!(std::io::stderr(), "job {id} ends: the pod is another job's, or is no longer wanted");
        return Ok(());
    }
    let folder = pod.clone();
    if !blocking(move || folder.take_unstarted()).await? {
        let path = pod.path(pod_folder::UNSTARTED);
        return Err(Error::rejected(format!("{} is gone, so the pod may have run already", path.display())));
    }
    let scratch = parent.join(format!("outrigger-{id}-{}", pod.0.file_name().unwrap_or_default().display()));
    // It must be new: others can write to the folder around it.
    DirBuilder::new().mode(0o700).create(&scratch).await.map_err(|error| {
        Error::rejected(format!(
            "cannot make {}: {error}; set scratchDir to a folder on a local disk",
            scratch.display()
        ))
        .with_source(error)
    })?;
    process::set_child_subreaper(Some(process::getpid())).map_err(std::io::Error::from)?;
    let run_agent = async {
        let mut agent = tokio::process::Command::new(std::env::current_exe()?);
        let mut agent = agent.arg(mode::AGENT).arg(&pod.0).current_dir(&scratch).spawn()?;
        loop {
            tokio::select! {
                status = agent.wait() => return status,
                _ = terminate.recv() => if let Some(pid) = agent.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
                    let _ = process::kill_process(pid, Signal::TERM);
                },
            }
        }
    };
    let status = run_agent.await;
    blocking(move || {
        kill_descendants();
        remove_tree(&scratch)
    })
    .await?;
    let status = status?;
    if status.success() { Ok(()) } else { Err(Error::retry(format!("the agent ended with {status}"))) }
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
