//! An Outrigger backend that runs nothing.
//!
//! Its pods go through the same engine as real ones, so init containers, restarts, probes and deletion behave as on a
//! kubelet. Annotations under `mock.outrigger/` say how a pod's containers pretend to behave.

mod access;
mod address;
mod annotations;
mod pod;
mod settings;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use outrigger_contract::{
    Backend, Error, Feature, Image, ImageRequest, NodeIdentity, NodeProfile, PodRef, PodUid, Result, Runtime, Sandbox,
    SandboxSpec, Support,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::pod::MockPod;
pub use crate::settings::Settings;

/// The mock backend of one node. It stores nothing: after a restart it adopts its pods from their status in the
/// cluster.
pub struct Mock {
    profile: NodeProfile,
    opened: Instant,
    pods: Mutex<HashMap<PodUid, Arc<MockPod>>>,
}

impl Mock {
    /// The backend of the node `node_name`, with that node's entry in `settings`.
    pub fn new(settings: &Settings, node_name: &str) -> Result<Self> {
        Ok(Self { profile: settings.profile(node_name)?, opened: Instant::now(), pods: Mutex::default() })
    }

    fn pod(&self, uid: &PodUid) -> Result<Arc<MockPod>> {
        self.pods.lock().get(uid).cloned().ok_or_else(|| Error::not_found(format!("pod {uid} is not on this node")))
    }
}

#[async_trait]
impl Backend for Mock {
    fn name(&self) -> &str {
        "mock"
    }

    fn support(&self) -> Support {
        Support::all().allow(Feature::Resize).allow(Feature::NewerFields)
    }

    fn is_simulated(&self) -> bool {
        true
    }

    async fn recover(&self, _: &NodeIdentity) -> Result<Vec<PodRef>> {
        Ok(self.pods.lock().values().map(|pod| pod.id.clone()).collect())
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let removed = self.pods.lock().remove(uid);
        removed.inspect(|pod| pod.kill_all());
        Ok(())
    }

    async fn profile(&self) -> Result<NodeProfile> {
        Ok(self.profile.clone())
    }

    /// A path that no pod will open.
    async fn create_volume(&self, name: &str) -> Result<std::path::PathBuf> {
        Ok(format!("/mock/volumes/{name}").into())
    }

    async fn delete_volume(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Runtime for Mock {
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        let pod = Arc::new(MockPod::new(&spec.manifest, spec.prior.as_deref())?);
        Ok(self.pods.lock().entry(pod.id.uid.clone()).or_insert(pod).clone())
    }

    /// The `start-after` delay is spent here, where a deletion can cancel it.
    async fn image(&self, request: &ImageRequest) -> Result<Option<Image>> {
        self.pull(request).await.map(Some)
    }

    async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        if let Some(time) = self.pod(&request.pod).ok().and_then(|pod| pod.start_at) {
            tokio::time::sleep_until(time).await;
        }
        Ok(Image::new(request.name.as_str()))
    }

    fn needs_inputs(&self) -> bool {
        false
    }
}
