//! What pods use: CPU and memory, as `kubectl top` shows them, and disk space.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AttemptId, PodUid, Timestamp};

/// CPU and memory at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// CPU time since the start, over all cores.
    pub cpu: Duration,
    /// Memory in use that the kernel cannot readily reclaim.
    pub working_set_bytes: u64,
    /// When it was read, if that was before the node asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<Timestamp>,
}

impl Usage {
    /// A reading.
    pub fn new(cpu: Duration, working_set_bytes: u64) -> Self {
        Self { cpu, working_set_bytes, time: None }
    }
}

/// The usage of a node and its pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UsageReport {
    /// The whole machine.
    pub node: Usage,
    /// The pods that have a running container.
    pub pods: Vec<PodUsage>,
}

/// The usage of a pod's running containers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PodUsage {
    /// The pod.
    pub uid: PodUid,
    /// Its running containers.
    pub containers: Vec<ContainerUsage>,
    /// How many processes and threads it has, if the backend can tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub processes: Option<u64>,
}

impl PodUsage {
    /// The usage of the pod `uid`.
    pub fn new(uid: PodUid, containers: Vec<ContainerUsage>) -> Self {
        Self { uid, containers, processes: None }
    }
}

/// The usage of a running container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ContainerUsage {
    /// The attempt that runs.
    pub attempt: AttemptId,
    /// What it uses.
    pub usage: Usage,
}

impl ContainerUsage {
    /// The usage of `attempt`.
    pub fn new(attempt: AttemptId, usage: Usage) -> Self {
        Self { attempt, usage }
    }
}

/// What one pod keeps on the node's disk: its ephemeral storage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DiskUsage {
    /// The bytes of each container's writable layer and logs, by its name.
    pub containers: BTreeMap<String, u64>,
    /// The bytes of each `emptyDir` that is on disk, by its name.
    pub volumes: BTreeMap<String, u64>,
    /// The number of files and folders in all of those.
    pub inodes: u64,
}
