//! The protocol between the node and the relay.
//!
//! The relay's standard streams carry HTTP/2, which gives flow control and pings. Each `CONNECT` stream carries one
//! [`Request`] and its responses, as [frames](super::frames).

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use outrigger_contract::{AttemptId, LogRequest, PodRef, PodUid};
use serde::{Deserialize, Serialize};

use super::gang::GangJob;
use super::images::ImageCall;
use super::job_settings::JobSettings;
use super::pod_folder::PodFolder;
use super::records::DesiredState;

/// What the relay prints first, followed by its [`VERSION`].
pub(crate) const GREETING: &str = "outrigger-relay";
/// Node and relay are the same program, so the protocol between them has the program's version. The suffix counts
/// the protocol's changes within one version.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "-4");
/// The relay's variable that names the Slurm cluster, if it is not the login host's own.
pub(crate) const CLUSTER_VARIABLE: &str = "OUTRIGGER_SLURM_CLUSTER";
/// What a stream may hold unread. The connection's own window is the largest there is, so none can stall the others.
pub(crate) const STREAM_WINDOW: u32 = 1 << 20;
pub(crate) const CONNECTION_WINDOW: u32 = u32::MAX >> 1;
/// The upper limit of `maxPods`. Each pod holds one stream open.
pub(crate) const MAX_PODS: u32 = 10_000;

/// What the node asks of the relay. Each comment begins with the type of the response, which is sent as a `Result`.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// `Vec<PodRef>`: the pods in a node's folder.
    #[serde(rename = "Inventory")]
    ListPods(PathBuf),
    /// [`Capacity`], of some partitions or of all.
    #[serde(rename = "Capacity")]
    Sinfo(Option<String>),
    /// `Vec<Job>`: the account's jobs that stand for pods.
    #[serde(rename = "Queue")]
    Squeue,
    /// `Option<Job>`: what accounting remembers.
    #[serde(rename = "History")]
    Sacct(PodUid, u64),
    /// `bool`: whether accounting knows any job of a pod of this age.
    SacctByName(PodUid, Duration),
    /// `()`: sends SIGTERM to the first process of the pod's running job, which stops the pod gracefully.
    SignalJob(PodUid),
    /// `()`: makes the folder of a pod that has never been submitted.
    CreatePodFolder(PodFolder, PodRef),
    /// `()`: cancels jobs of the pod.
    #[serde(rename = "Cancel")]
    Scancel(PodUid, JobFilter),
    /// `Result<()>`, whose error is the file system's: replaces the desired state.
    #[serde(rename = "Put")]
    WriteDesiredState(PodFolder, Box<DesiredState>),
    /// `()`: makes the pod's agent, if it runs, read the desired state now. It does so every few seconds anyway.
    WakeAgent(PodFolder),
    /// [`PodRecords`](super::records::PodRecords) now, and again at each change.
    Watch(PodFolder),
    /// [`SbatchOutcome`]: submits a job.
    #[serde(rename = "Submit")]
    Sbatch(Box<SbatchRequest>),
    /// [`PodRecords`](super::records::PodRecords), after a try at withdrawing the pod if it had no owner.
    Withdraw(PodFolder),
    /// `String`: the end of the job's own output.
    #[serde(rename = "Output")]
    JobOutput(PodFolder),
    /// `Result<()>`, likewise: deletes the desired state, which ends an agent that still runs.
    #[serde(rename = "Close")]
    DeleteDesiredState(PodFolder),
    /// `()`: deletes the folder and releases the pod's images.
    #[serde(rename = "Delete")]
    DeletePod(PodFolder, PodUid, Box<JobSettings>),
    /// Log records in `STDOUT` frames, then `()`.
    Logs(PodFolder, AttemptId, LogRequest),
    /// `Vec<PodUsage>`.
    Usage(Vec<(PodUid, PodFolder)>),
    /// `()`, after which the stream leads to the agent.
    #[serde(rename = "Enter")]
    ConnectToAgent(PodFolder),
    /// `()`: makes a persistent volume's folder.
    #[serde(rename = "MakeVolume")]
    CreateVolume(PathBuf),
    /// `()`: deletes it.
    DeleteVolume(PathBuf),
    /// As each call says.
    Images(Box<JobSettings>, ImageCall),
}

/// Which of a pod's jobs to cancel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum JobFilter {
    Queued,
    All,
}

/// A job to submit.
#[derive(Serialize, Deserialize)]
pub(crate) struct SbatchRequest {
    pub(crate) pods: Vec<PodFolder>,
    pub(crate) gang: Option<GangJob>,
    pub(crate) options: Vec<String>,
    pub(crate) script: String,
    pub(crate) settings: JobSettings,
}

/// The outcome of `sbatch`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum SbatchOutcome {
    Job(u64),
    /// There is no job, and a later try may be accepted.
    Later(String),
    /// There is no job, and there will be none.
    Refused(String),
    /// There may be a job.
    Unsure(String),
}

/// What the compute nodes that take jobs have, together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Capacity {
    pub(crate) cpus: u64,
    pub(crate) mebibytes: u64,
    /// Under `gpu` and, where it has a type, under `gpu:a100` too.
    pub(crate) gres: BTreeMap<String, u64>,
}
