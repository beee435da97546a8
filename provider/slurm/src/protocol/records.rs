//! The JSON records in a pod's folder.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Event, Manifest, PastSpan, PodReport, Timestamp};
use serde::{Deserialize, Serialize};

use super::gang::GangJob;
use super::images::ImageQuery;
use super::inputs::InputSnapshot;

/// All that the agent needs to run the pod. The node writes it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DesiredState {
    pub(crate) manifest: Manifest,
    pub(crate) start_time: Timestamp,
    pub(crate) stop_by: Option<Timestamp>,
    /// What was left until `stop_by` when this was written. It holds whatever the compute node's clock says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stop_within: Option<Duration>,
    pub(crate) traceparent: Option<Arc<str>>,
    pub(crate) inputs: InputSnapshot,
}

/// Written before `sbatch` is called, and again with the id that it printed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Submission {
    pub(crate) at: Timestamp,
    pub(crate) job: Option<u64>,
    /// An earlier call may have made a job too.
    pub(crate) repeated: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) gang: Option<GangJob>,
}

/// Who may run the pod. It is set once and never changed, so at most one job ever runs the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Owner {
    Job(u64),
    /// Nobody: the node has withdrawn the pod before any job started it.
    Withdrawn,
}

/// The pod's status, as its agent writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AgentStatus {
    pub(crate) started: Timestamp,
    /// The job's folder on its compute node.
    pub(crate) scratch: PathBuf,
    /// Slurm's name for that compute node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) compute_node: Option<String>,
    pub(crate) report: PodReport,
    /// The job was sent SIGTERM.
    pub(crate) signalled: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tunnel: Option<super::tunnel::TunnelUse>,
    /// By name, the images that the agent waits for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) image_queries: BTreeMap<String, ImageQuery>,
    /// The latest events and spans, numbered from 1.
    #[serde(rename = "notes")]
    pub(crate) events_and_spans: Vec<(u64, Timestamp, EventOrSpan)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum EventOrSpan {
    Event(Event),
    Span(PastSpan),
}

/// The records that show how far a pod has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PodRecords {
    pub(crate) submission: Option<Submission>,
    #[serde(rename = "claim")]
    pub(crate) owner: Option<Owner>,
    pub(crate) status: Option<AgentStatus>,
    /// The file [`UNSTARTED`](super::pod_folder::UNSTARTED) is there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_unstarted: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_desired_state: bool,
}

impl PodRecords {
    /// Whether it is certain that no job has started the pod, and that none can.
    pub(crate) fn is_withdrawn_unstarted(&self) -> bool {
        self.is_unstarted && self.owner == Some(Owner::Withdrawn)
    }

    /// The job that runs or ran the pod.
    pub(crate) fn owning_job(&self) -> Option<u64> {
        if let Some(Owner::Job(id)) = self.owner { Some(id) } else { None }
    }

    /// The id that the last `sbatch` printed.
    pub(crate) fn submitted_job(&self) -> Option<u64> {
        self.submission.as_ref()?.job
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn records_keep_the_names_of_release_0_1() {
        let at = "2026-01-01T00:00:00Z";
        let entries = json!([[1, at, {"Event": Event::warning("Reason", "message")}]]);
        let released = json!({
            "submission": {"at": at, "job": 7, "repeated": false},
            "claim": {"Job": 7},
            "status": {"started": at, "scratch": "/tmp", "report": PodReport::default(), "signalled": true, "notes": entries},
        });
        let record: PodRecords = serde_json::from_value(released.clone()).unwrap();
        assert_eq!(serde_json::to_value(record).unwrap(), released);
    }
}
