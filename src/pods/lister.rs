//! Read access to the node's pods, for the kubelet API and for eviction.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use outrigger_api::{RunningContainer, RunningPod};
use outrigger_contract::{AttemptId, ContainerReport, ContainerState, Manifest};

use super::state::PodState;
use super::{ManagedPod, PodHandle, Synchronizer};
use crate::node::Served;

/// The node's pods, each with its latest status, whether or not the API server has it yet.
#[derive(Clone)]
pub(crate) struct PodLister(Arc<Synchronizer>);

impl Synchronizer {
    pub(crate) fn lister(self: &Arc<Self>) -> PodLister {
        PodLister(self.clone())
    }
}

impl PodLister {
    /// Waits for the first complete list, before which a pod that is not found may yet exist.
    pub(crate) async fn wait_for_sync(&self) {
        // The synchronizer keeps the sender, so this cannot fail.
        let _ = self.0.has_synced.subscribe().wait_for(|has_synced| *has_synced).await;
    }

    pub(crate) fn find(&self, namespace: &str, name: &str) -> Option<Pod> {
        Some(*self.get(namespace, name)?.pod_with_status())
    }

    pub(crate) fn node_of(&self, namespace: &str, name: &str) -> Option<String> {
        Some(self.get(namespace, name)?.node_name().to_string())
    }

    /// Parses each pod only when it is asked for.
    pub(crate) fn list(&self) -> impl Iterator<Item = Pod> + Send + use<> {
        // Weak, so that a slow reader keeps no deleted pod in memory.
        let pods: Vec<_> = self.0.pods.read().with_objects().map(Arc::downgrade).collect();
        pods.into_iter().filter_map(|pod| Some(*pod.upgrade()?.pod_with_status()))
    }

    /// The pods with a running container: all, or those of the node `only`. `None` if that node is not served now.
    pub(crate) fn running(&self, only: Option<&str>) -> Option<Vec<RunningPod>> {
        let pods = match only {
            Some(node) if self.0.deps.nodes.served(node) != Served::Now => return None,
            Some(node) => self.0.pods_on(node),
            None => self.0.pods.read().with_objects().cloned().collect(),
        };
        Some(pods.iter().filter_map(|pod| pod.with_lock(|locked| as_running(&locked.state))).collect())
    }

    pub(crate) fn handles(&self) -> Vec<PodHandle> {
        self.0.pods.read().with_objects().cloned().map(PodHandle).collect()
    }

    fn get(&self, namespace: &str, name: &str) -> Option<Arc<ManagedPod>> {
        self.0.pods.read().get_by_name(namespace, name).cloned()
    }
}

fn as_running(state: &PodState) -> Option<RunningPod> {
    let running = |container: &ContainerReport| {
        let ContainerState::Running { since } = container.state else { return None };
        let image = container.image.clone().or_else(|| image_in_spec(state.manifest(), &container.name));
        let attempt = AttemptId { container: container.name.clone(), number: container.attempt };
        Some(RunningContainer { attempt, image: image.unwrap_or_default(), start_time: since })
    };
    let containers: Box<[_]> = state.report().containers.iter().filter_map(running).collect();
    let is_listed = !containers.is_empty() && state.object_exists() && !state.is_terminated();
    is_listed.then(|| RunningPod { manifest: state.manifest().clone(), start_time: state.start_time(), containers })
}

fn image_in_spec(manifest: &Manifest, container: &str) -> Option<Arc<str>> {
    let spec = manifest.to_json()["spec"].take();
    let lists = ["containers", "initContainers", "ephemeralContainers"].map(|list| spec[list].as_array());
    lists.into_iter().flatten().flatten().find(|it| it["name"] == container)?["image"].as_str().map(Into::into)
}
