//! A pod's Slurm job: its name, its state, and the amounts that it is sized by.

use outrigger_contract::k8s::ResourceRequirements;
use outrigger_contract::{PodUid, Timestamp, quantity};
use serde::{Deserialize, Serialize};

/// How the name of every pod's job begins.
pub(crate) const NAME_PREFIX: &str = "outrigger-";

/// The name that a pod's job is known by, whatever its id. For a gang, `uid` is its job's key.
pub(crate) fn name(uid: &PodUid) -> String {
    format!("{NAME_PREFIX}{uid}")
}

/// The limit, or else the request, in thousandths. An unreadable quantity counts as too large for any cluster.
pub(crate) fn amount(resources: Option<&ResourceRequirements>, name: &str) -> Option<u128> {
    let text = [&resources?.limits, &resources?.requests].into_iter().flatten().find_map(|list| list.get(name))?;
    Some(quantity::millis(&text.0).unwrap_or(u128::MAX))
}

/// A line of `squeue` or `sacct`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) id: u64,
    pub(crate) name: String,
    /// As Slurm prints it. Branch on [`Job::classify`] instead.
    pub(crate) state: String,
    /// For a queued job, Slurm's estimate.
    pub(crate) start: Option<Timestamp>,
    pub(crate) nodes: String,
    pub(crate) reason: String,
}

/// Slurm's job states, grouped by what they mean for a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobState {
    Queued,
    /// Running, or in any state that is not known to be an end.
    Active,
    Ended(JobEnd),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobEnd {
    /// `COMPLETED` or `FAILED`: the job's script returned or was killed. In all other cases Slurm ended the job.
    Exited,
    Timeout,
    OutOfMemory,
    NodeFail,
    BootFail,
    Preempted,
    Cancelled,
    Deadline,
}

impl Job {
    pub(crate) fn classify(&self) -> JobState {
        // sacct prints "CANCELLED by 1000".
        JobState::Ended(match self.state.split(' ').next().unwrap_or_default() {
            "COMPLETED" | "FAILED" => JobEnd::Exited,
            "TIMEOUT" => JobEnd::Timeout,
            "OUT_OF_MEMORY" => JobEnd::OutOfMemory,
            "NODE_FAIL" => JobEnd::NodeFail,
            "BOOT_FAIL" => JobEnd::BootFail,
            "PREEMPTED" => JobEnd::Preempted,
            "CANCELLED" => JobEnd::Cancelled,
            "DEADLINE" => JobEnd::Deadline,
            "PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "SPECIAL_EXIT" => return JobState::Queued,
            _ => return JobState::Active,
        })
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.classify(), JobState::Ended(_))
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.state == "COMPLETED"
    }

    pub(crate) fn is_queued(&self) -> bool {
        self.classify() == JobState::Queued
    }

    /// The message of a pod that waits for this job.
    pub(crate) fn describe(&self) -> String {
        let Self { id, state, reason, nodes, .. } = self;
        if !self.is_queued() {
            return format!("Slurm job {id} is {state} on {nodes}");
        }
        // To the minute: each change of the text is a write to the API server.
        let start = self.start.map_or("unknown".into(), |start| start.strftime("%Y-%m-%d %H:%M UTC").to_string());
        format!("Slurm job {id} is {state}, reason: {reason}, expected start: {start}")
    }
}
