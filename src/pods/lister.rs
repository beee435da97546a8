//! Read access to the node's pods, for the kubelet API and for eviction.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::{ManagedPod, PodHandle, Synchronizer};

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

    pub(crate) fn list(&self) -> Vec<Pod> {
        let pods: Vec<Arc<ManagedPod>> = self.0.pods.read().with_objects().cloned().collect();
        pods.iter().map(|pod| *pod.pod_with_status()).collect()
    }

    pub(crate) fn handles(&self) -> Vec<PodHandle> {
        self.0.pods.read().with_objects().cloned().map(PodHandle).collect()
    }

    fn get(&self, namespace: &str, name: &str) -> Option<Arc<ManagedPod>> {
        self.0.pods.read().get_by_name(namespace, name).cloned()
    }
}
