//! An Outrigger backend that runs nothing.
//!
//! Its pods go through the same engine as real ones, so init containers, restarts, probes and deletion behave as on a
//! kubelet. Scripts in the settings, and annotations under `mock.outrigger/`, say how pods and nodes pretend to behave.

mod access;
mod address;
mod groups;
mod kwok;
mod node_script;
mod pod;
mod pod_script;
mod selector;
mod settings;
mod usage;
mod values;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use ipnet::Ipv4Net;
use outrigger_contract::{
    Backend, Error, Feature, Image, ImageRequest, NodeIdentity, NodeProfile, PodRef, PodUid, Result, Runtime, Sandbox,
    SandboxSpec, Support,
};
use parking_lot::Mutex;

pub use crate::groups::GroupMember;
pub use crate::node_script::{NodeScripts, Readiness};
use crate::pod::MockPod;
use crate::pod_script::PodScripts;
pub use crate::selector::Selector;
pub use crate::settings::Settings;
use crate::usage::NodeCounters;

/// The mock backend of one node or a fleet. It stores nothing: after a restart it adopts its pods from their status in the
/// cluster.
pub struct Mock {
    profile: NodeProfile,
    scripts: PodScripts,
    pod_range: Option<Ipv4Net>,
    node_counters: Mutex<NodeCounters>,
    pods: Mutex<HashMap<PodUid, Arc<MockPod>>>,
}

impl Mock {
    /// The backend of the node `node_name`, with that node's entry in `settings`.
    pub fn new(settings: &Settings, node_name: &str) -> Result<Self> {
        let (profile, scripts) = (settings.profile(node_name)?, settings.pod_scripts()?);
        Ok(Self { profile, scripts, pod_range: None, node_counters: Mutex::default(), pods: Mutex::default() })
    }

    /// Whether a Job's pods end by default, as they do with kwok.
    #[must_use]
    pub fn finishing_jobs(mut self, finishes_jobs: bool) -> Self {
        self.scripts.finishes_jobs = finishes_jobs;
        self
    }

    /// Where pods' addresses come from first.
    #[must_use]
    pub fn with_pod_range(self, pod_range: Option<Ipv4Net>) -> Self {
        Self { pod_range, ..self }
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
        Ok(self.pods.lock().values().map(|pod| pod.manifest().id().clone()).collect())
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
        let pod = Arc::new(MockPod::new(self, &spec.manifest, spec.prior.as_deref())?);
        Ok(self.pods.lock().entry(spec.manifest.id().uid.clone()).or_insert(pod).clone())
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
