//! What a node and its backend tell each other about the node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};

/// Amounts by resource name, such as `cpu`, `memory`, `pods` or `nvidia.com/gpu`.
pub type Resources = BTreeMap<String, Quantity>;

/// Identifies a node to its backend. Tag what you create with it, and list only what has that tag.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeIdentity {
    /// An opaque id that stays the same for the life of a cluster.
    pub cluster: String,
    /// The node's name.
    pub node: String,
}

impl NodeIdentity {
    /// The node `node` of the cluster `cluster`.
    pub fn new(cluster: impl Into<String>, node: impl Into<String>) -> Self {
        Self { cluster: cluster.into(), node: node.into() }
    }
}

/// What a backend says about itself on the Node object.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NodeProfile {
    /// The node's capacity. Where `cpu`, `memory` or `pods` is missing, the node assumes 20, 100Gi and 110.
    pub capacity: Resources,
    /// More labels for the node.
    pub labels: BTreeMap<String, String>,
    /// The node's `spec.providerID`.
    pub provider_id: Option<String>,
    /// The architecture that pods run on, as Kubernetes names it (`amd64`), if it differs from this machine's.
    pub architecture: Option<String>,
    /// The pressure conditions that hold right now.
    pub pressure: Vec<Pressure>,
    /// What is left of the resources that the node evicts pods to free. It evicts for none that is left out.
    pub availability: BTreeMap<EvictionSignal, Availability>,
}

/// A resource that `--eviction-hard` can set a threshold for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum EvictionSignal {
    /// `memory.available`, in bytes.
    Memory,
    /// `nodefs.available`: bytes on the file system that holds pods' logs, writable layers and `emptyDir` volumes.
    NodeFs,
    /// `nodefs.inodesFree`.
    NodeFsInodes,
    /// `imagefs.available`: bytes on the file system that holds images.
    ImageFs,
    /// `imagefs.inodesFree`.
    ImageFsInodes,
    /// `pid.available`.
    Pids,
}

/// How much of a resource is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Availability {
    /// What is free.
    pub available: u64,
    /// All there is.
    pub capacity: u64,
}

/// A node condition that keeps new pods away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pressure {
    /// The condition `MemoryPressure`.
    Memory,
    /// The condition `DiskPressure`.
    Disk,
    /// The condition `PIDPressure`.
    Pids,
}

/// The settings of a pod's node that its variables and files depend on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeFacts {
    /// The node's name.
    pub name: String,
    /// The node's addresses, the primary one first.
    pub ips: Vec<IpAddr>,
    /// The downward API uses these for a container that has no limits.
    pub allocatable: Resources,
    /// The cluster's DNS servers.
    pub cluster_dns: Vec<IpAddr>,
    /// The cluster's DNS domain, such as `cluster.local`.
    pub cluster_domain: String,
    /// The text of the node's own `resolv.conf`.
    pub resolv_conf: String,
    /// The text of the node's own `/etc/hosts`.
    pub hosts: String,
    /// The node's own host name, which pods on the host's network have.
    pub hostname: String,
    /// The node's `--pod-max-pids`, as [`SandboxSpec::max_pids`](crate::SandboxSpec::max_pids).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_max_pids: Option<u64>,
}
