//! A pod as the API server sent it, cut down to what the node acts on.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use outrigger_contract::{Manifest, PodReport, Result};

use super::status::{self, Gates, Phase, Transitions};

/// Longer grace periods are cut to this, so that no deadline overflows.
const LONGEST_GRACE: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A state of the pod's status in the API server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Revision {
    /// The `resourceVersion`, which tells the echo of an old write from someone else's newer one.
    pub(super) version: u64,
    pub(super) fingerprint: u64,
}

impl Revision {
    pub(super) fn new(resource_version: Option<&str>, fingerprint: u64) -> Self {
        Self { version: resource_version.and_then(|version| version.parse().ok()).unwrap_or_default(), fingerprint }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Deletion {
    pub(super) grace: Duration,
    /// The end of the grace period on the API server's clock.
    pub(super) ends_at: Timestamp,
}

pub(super) struct Observed {
    pub(super) manifest: Manifest,
    pub(super) revision: Revision,
    pub(super) phase: Phase,
    pub(super) deletion: Option<Deletion>,
    pub(super) gates: Gates,
    /// Its Job has not counted it yet.
    pub(super) is_tracked: bool,
    /// The pod's own grace period.
    pub(super) grace: Duration,
}

/// What is read only from a pod that this process sees for the first time.
pub(super) struct Past {
    pub(super) prior: Option<PodReport>,
    pub(super) created: Option<Timestamp>,
    pub(super) start_time: Option<Timestamp>,
    pub(super) transitions: Transitions,
    pub(super) place: Option<u64>,
}

pub(super) fn grace(seconds: Option<i64>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(30).try_into().unwrap_or_default()).min(LONGEST_GRACE)
}

impl Observed {
    pub(super) fn new(mut pod: Pod) -> Result<Self> {
        let gates = Gates::of(&pod);
        let status = pod.status.take().unwrap_or_default();
        let meta = &pod.metadata;
        let left = grace(meta.deletion_grace_period_seconds);
        Ok(Self {
            revision: Revision::new(meta.resource_version.as_deref(), status::fingerprint(&status)),
            phase: Phase::of(&status),
            deletion: meta.deletion_timestamp.as_ref().map(|at| Deletion { grace: left, ends_at: at.0 }),
            gates,
            is_tracked: meta.finalizers.iter().flatten().any(|name| name == "batch.kubernetes.io/job-tracking"),
            grace: grace(pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds)),
            manifest: Manifest::new(pod)?,
        })
    }
}

impl Past {
    pub(super) fn of(pod: &Pod) -> Self {
        let status = pod.status.as_ref();
        Self {
            prior: status.and_then(status::prior),
            created: pod.metadata.creation_timestamp.as_ref().map(|at| at.0),
            start_time: status.and_then(|status| status.start_time.as_ref()).map(|at| at.0),
            place: status.and_then(status::place),
            transitions: status.map(Transitions::of).unwrap_or_default(),
        }
    }
}
