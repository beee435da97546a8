//! What a node and its backend tell each other about themselves.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use async_trait::async_trait;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};

use crate::{Error, PodRef, PodUid, Result, Support};

/// Amounts by resource name, such as `cpu`, `memory`, `pods` or `nvidia.com/gpu`.
pub type Resources = BTreeMap<String, Quantity>;

/// The part that a [`Provider`](crate::Provider) and a [`Runtime`](crate::Runtime) have in common.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// A short lower-case name. It is the value of the node's taint and the scheme of container ids.
    fn name(&self) -> &str;

    /// What pods may ask for. The node refuses the rest by field name, before the backend sees the pod.
    fn support(&self) -> Support {
        Support::none()
    }

    /// Whether the backend only simulates pods, and runs nothing.
    ///
    /// If so, one process may serve many nodes (`--nodes`), Normal events are off by default, and the node is labelled so
    /// that load balancers leave it out.
    fn is_simulated(&self) -> bool {
        false
    }

    /// Whether the backend runs Linux containers only. If so, the node refuses to start with another `--os`.
    fn is_linux_only(&self) -> bool {
        false
    }

    /// Lists every pod that the backend still holds anything of for `node`, finished ones too.
    ///
    /// Runs before any pod is handed over, and is repeated until it succeeds; a [rejection](crate::Error::rejected) ends
    /// the node. Asked again, while pods run, whenever the node has had to list its pods anew. Return a complete inventory
    /// or an error: what is listed and no longer wanted gets removed.
    async fn recover(&self, node: &NodeIdentity) -> Result<Vec<PodRef>> {
        let _ = node;
        Ok(Vec::new())
    }

    /// Kills and deletes all there is of a pod, logs included. `Ok` means that nothing is left.
    ///
    /// May be repeated, and may name a pod that only `recover` has mentioned, or none at all.
    async fn remove(&self, uid: &PodUid) -> Result<()>;

    /// The backend's capacity and condition. Asked at start, then every ten seconds.
    ///
    /// An error is an outage: the node takes no new pods and keeps those it has.
    async fn profile(&self) -> Result<NodeProfile> {
        Ok(NodeProfile::default())
    }

    /// Makes the folder of the persistent volume `name`, open to any user of a pod, and returns the path that
    /// [`Inputs::claim`](crate::Inputs::claim) is to give for it. Idempotent: data stays, and outlives every pod.
    async fn create_volume(&self, name: &str) -> Result<PathBuf> {
        let _ = name;
        Err(Error::unsupported("provisioning volumes"))
    }

    /// Deletes what `create_volume` made, with its data. Succeeds if it is gone already.
    async fn delete_volume(&self, name: &str) -> Result<()> {
        let _ = name;
        Err(Error::unsupported("provisioning volumes"))
    }
}

/// Whose pods a backend holds. Tag what you create with it, and list only what bears the tag.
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
    /// Where pods run, in Go's spelling (`amd64`), if that is not this machine's architecture.
    pub architecture: Option<String>,
    /// The shortages that the backend has right now.
    pub pressure: Vec<Pressure>,
}

/// A shortage that keeps new pods away from the node.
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

/// The settings of a pod's node that shape its variables and files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeFacts {
    /// The node's name.
    pub name: String,
    /// The node's addresses, the primary one first.
    pub ips: Vec<IpAddr>,
    /// Stands in for a container's missing limits in the downward API.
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
}
