//! Watches the pods that are bound to the node. [`reconcile`] has the logic, and this file connects it.

mod reconcile;
#[cfg(test)]
mod tests;
mod watched_pod;
mod watched_spec;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Context as _;
use futures::StreamExt;
use kube::Api;
use kube::runtime::watcher;
use outrigger_contract::{PodRef, PodUid, Reporter, Result};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use self::reconcile::{NewPod, PodManager, Reconciler, Scope};
use self::watched_pod::WatchedPod;
use super::state::{DeletionStage, InBackend, UpdateSource};
use super::update::PodUpdate;
use super::{Now, Synchronizer, admission, orphans};
use crate::node::Served;
use crate::telemetry::readiness::Readiness;
use crate::{client, heap};

/// A page is parsed whole, so its size sets the peak of memory.
const PAGE_SIZE: u32 = 100;

impl Synchronizer {
    /// Runs without end, unless the backend rejects the node.
    pub(crate) fn run(self: Arc<Self>, readiness: &Readiness) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let scope = Scope {
            name: self.deps.identity.node.clone(),
            namespace: self.deps.namespace.clone(),
            extension_conditions: self.status_context.extension_conditions.clone(),
        };
        let reconciler = Reconciler::new(self.clone(), scope, readiness);
        async move {
            let activity = Arc::new(Notify::new());
            let _trimming = AbortOnDropHandle::new(tokio::spawn(heap::trim_after(activity.clone())));
            let config = watcher::Config::default().fields(&self.field_selector()).page_size(PAGE_SIZE);
            let events = client::watch(self.api(), config).inspect(|event| {
                activity.notify_one();
                if event.is_err() {
                    self.deps.metrics.count_error("watch");
                }
            });
            reconciler.run(events).await.context("the backend cannot serve this node")
        }
    }

    fn api(&self) -> Api<WatchedPod> {
        let client = self.deps.client.clone();
        match &self.deps.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        }
    }

    fn field_selector(&self) -> String {
        match self.deps.nodes.only() {
            Some(only) => format!("spec.nodeName={only}"),
            // No selector takes a set of names, so a fleet gets every pod that has a node.
            None => "spec.nodeName!=".to_owned(),
        }
    }
}

impl PodManager for Arc<Synchronizer> {
    async fn inventory(&self) -> Result<Vec<PodRef>> {
        orphans::inventory(self).await
    }

    fn served(&self, node: &str) -> Served {
        self.deps.nodes.served(node)
    }

    async fn newly_ready(&self) -> HashSet<Arc<str>> {
        let names = self.deps.nodes.newly_ready().await;
        // Their pods' writes have waited.
        names.iter().flat_map(|name| self.pods_on(name)).for_each(|pod| pod.update(|_| ()));
        names
    }

    fn contains(&self, uid: &PodUid) -> bool {
        self.pods.read().get(uid).is_some()
    }

    fn uids(&self) -> Vec<PodUid> {
        self.pods.read().uids()
    }

    async fn add(&self, pod: NewPod, in_backend: InBackend) {
        admission::admit(self, &self.node(&pod.node), pod.update, pod.history, in_backend).await;
    }

    fn update(&self, mut update: PodUpdate, source: UpdateSource) {
        let Some(pod) = self.pod(&update.manifest.id().uid) else { return };
        let warning = admission::newer_fields_warning(&self.support, &update.newer_fields);
        let has_changed = pod.allocate(Some(update.manifest.clone()), |state, allocated| {
            update.manifest = allocated;
            state.handle_update(update, source, Now::read())
        });
        warning.into_iter().filter(|_| has_changed).for_each(|event| pod.event(event));
    }

    fn mark_gone(&self, uid: &PodUid) {
        if let Some(pod) = self.pod(uid) {
            pod.update(|locked| locked.state.handle_deletion(DeletionStage::Gone, Now::read()));
        }
    }

    fn mark_synced(&self) {
        self.deps.extensions.iter().for_each(|extension| extension.clone().on_synced());
        self.has_synced.send_replace(true);
    }

    fn remove_orphan(&self, pod: PodRef) {
        tokio::spawn(orphans::remove(self.clone(), pod));
    }
}
