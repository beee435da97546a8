//! The whole request for a job: its script, which holds only the operator's text and paths, and its options.

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Error, Gang, PodUid, Result};

use super::{Settings, sbatch_options};
use crate::paths::quoted;
use crate::protocol::gang::GangJob;
use crate::protocol::job_settings::JobSettings;
use crate::protocol::pod_folder::{self, PodFolder};
use crate::protocol::requests::SbatchRequest;
use crate::protocol::{job, mode};

/// A profile may replace `PATH`, and the one that the job was submitted with still comes first.
const BECOME_LOGIN_SHELL: &str = r#"[ -n "$OUTRIGGER_PATH" ] || OUTRIGGER_PATH=$PATH exec /bin/bash --login "$0"
PATH=$OUTRIGGER_PATH:$PATH; unset OUTRIGGER_PATH
"#;

/// Runs `jobSetup`, and then `command`.
pub(super) fn script(settings: &Settings, command: &str) -> String {
    let setup = settings.job_setup.replace("\r\n", "\n");
    let has_commands = setup.lines().map(str::trim).any(|line| !line.is_empty() && !line.starts_with('#'));
    let login = if settings.login_shell.unwrap_or(has_commands) { BECOME_LOGIN_SHELL } else { "" };
    format!("#!/bin/bash\n{login}set -e\n{setup}\n{command}\n")
}

/// The options that are the node's own. They go last, where they win.
pub(super) fn own_options(name: &str, folder: &PodFolder, nodes: usize, tasks_per_node: usize) -> Vec<String> {
    let mut options = ["--parsable", "--no-requeue", "--open-mode=append", "--chdir=/"].map(String::from).to_vec();
    options.extend([format!("--job-name={name}"), format!("--output={}", folder.path(pod_folder::OUTPUT).display())]);
    options.extend([format!("--nodes={nodes}"), format!("--ntasks={}", nodes * tasks_per_node)]);
    options.extend((nodes > 1).then(|| format!("--ntasks-per-node={tasks_per_node}")));
    options
}

/// For one pod, or for those of `gang` in their order. `key` names the job.
pub(super) fn request(
    (settings, for_jobs): (&Settings, &JobSettings),
    key: &PodUid,
    gang: Option<GangJob>,
    pods: &[(&Pod, &PodFolder)],
) -> Result<SbatchRequest> {
    let (first, folder) = pods.first().ok_or_else(|| Error::rejected("a job needs a pod"))?;
    let mut options = sbatch_options::for_pods(&Vec::from_iter(pods.iter().map(|(pod, _)| *pod)), settings)?;
    let ranks = sbatch_options::mpi_ranks(first)?;
    if ranks > 0 && Gang::of(first)?.is_some_and(|gang| gang.size as usize > pods.len()) {
        return Err(Error::rejected("a part of the gang has succeeded, and MPI cannot run without it: create it anew"));
    }
    options.extend(own_options(&job::name(key), folder, pods.len(), ranks.max(1) as usize));
    let mode = if gang.is_some() { format!("{} {ranks}", mode::GANG) } else { mode::JOB.into() };
    let paths: Vec<_> = pods.iter().map(|(_, folder)| quoted(&folder.0)).collect();
    let command = format!("exec {} {mode} {}", quoted(&folder.path(pod_folder::AGENT)), paths.join(" "));
    let pods = pods.iter().map(|(_, folder)| (*folder).clone()).collect();
    Ok(SbatchRequest { pods, gang, options, script: script(settings, &command), settings: for_jobs.clone() })
}
