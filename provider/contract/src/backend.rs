//! The methods that every backend has.

use std::path::PathBuf;

use async_trait::async_trait;

use crate::{Error, NodeIdentity, NodeProfile, PodRef, PodUid, Result, Support};

/// The part that a [`Provider`](crate::Provider) and a [`Runtime`](crate::Runtime) have in common.
///
/// ```
/// # use outrigger_contract::*;
/// struct Cloud;
///
/// #[async_trait]
/// impl Backend for Cloud {
///     fn name(&self) -> &str {
///         "cloud"
///     }
///
///     fn support(&self) -> Support {
///         Support::none().allow(Feature::HostNetwork)
///     }
///
///     async fn remove(&self, uid: &PodUid) -> Result<()> {
///         println!("deleting everything tagged {uid}");
///         Ok(())
///     }
/// }
/// ```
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

    /// Lists every pod of `node` for which the backend still holds anything, finished pods included.
    ///
    /// Called before any pod is handed over, and retried until it succeeds; a [rejection](crate::Error::rejected) stops
    /// the node. Called again, while pods run, whenever the node lists its pods again. Return a complete list or an
    /// error. The node removes each listed pod that the cluster no longer has.
    async fn recover(&self, node: &NodeIdentity) -> Result<Vec<PodRef>> {
        let _ = node;
        Ok(Vec::new())
    }

    /// Kills a pod's containers and deletes everything of it, logs included. `Ok` means that nothing is left.
    ///
    /// May be called again for the same pod, for a pod that only `recover` has listed, or for an unknown one.
    async fn remove(&self, uid: &PodUid) -> Result<()>;

    /// The backend's capacity and condition. Asked at start, then every ten seconds.
    ///
    /// An error is an outage: the node takes no new pods and keeps those it has.
    async fn profile(&self) -> Result<NodeProfile> {
        Ok(NodeProfile::default())
    }

    /// Deletes what no pod needs, such as unused images. Called when disk space is short, before any pod is evicted.
    async fn reclaim_disk(&self) -> Result<()> {
        Ok(())
    }

    /// Creates the folder of the persistent volume `name`, writable by any user, and returns the path that
    /// [`Inputs::claim`](crate::Inputs::claim) will give for it. Idempotent: the data stays, and outlives every pod.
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
