//! Creates one Node object, creates it again if it is deleted, and keeps its status up to date.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::{Api, Resource};
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::BackendHealth;
use super::object::{NodeTemplate, REPORT_PERIOD};
use crate::client;
use crate::client::retry::Backoff;
use crate::telemetry::metrics::Metrics;

const REPORT_JITTER: Duration = Duration::from_secs(30);
/// Bounds the rate of writes, should another controller fight over a field.
const MIN_PERIOD: Duration = Duration::from_millis(200);
/// How long a Node that a write has found gone waits for the watch, which tells whether it was cordoned when it went.
const WATCH_TIMEOUT: Duration = Duration::from_secs(10);

/// What the watch has last told of a Node.
#[derive(Clone)]
pub(super) enum WatchedNode {
    Exists(Arc<Node>),
    Deleted { was_cordoned: bool },
}

impl WatchedNode {
    pub(super) fn deleted(node: &Node) -> Self {
        Self::Deleted { was_cordoned: is_cordoned(node) }
    }

    pub(super) fn is_cordoned(&self) -> bool {
        match self {
            Self::Exists(node) => is_cordoned(node),
            Self::Deleted { was_cordoned } => *was_cordoned,
        }
    }

    fn node(&self) -> Option<Arc<Node>> {
        match self {
            Self::Exists(node) => Some(node.clone()),
            Self::Deleted { .. } => None,
        }
    }
}

fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

pub(super) struct NodeReconciler {
    pub(super) api: Api<Node>,
    pub(super) template: NodeTemplate,
    /// The name of the ClusterRole that owns a new Node.
    pub(super) owner: Option<String>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) reported: Timestamp,
    /// A Node that is created again keeps its cordon, or the pods that were drained from it would return.
    pub(super) is_cordoned: bool,
    /// Limits the writes in flight. The nodes of a fleet share it.
    pub(super) permits: Arc<Semaphore>,
}

/// `managedFields` would be most of a cached Node's memory.
pub(super) fn without_managed_fields(mut node: Node) -> Arc<Node> {
    node.metadata.managed_fields = None;
    Arc::new(node)
}

impl NodeReconciler {
    /// Creates the Node, or takes over the one of its name.
    pub(super) async fn register(&mut self, health: &BackendHealth) -> kube::Result<Arc<Node>> {
        let Some(mut node) = self.api.get_opt(&self.template.name).await? else {
            self.reported = Timestamp::now();
            // As JSON, since it has fields that are newer than the types.
            let mut node = self.template.node(health, self.reported);
            // Read anew each time, so that a Node that was garbage-collected with its owner is not created again.
            if let Some(name) = &self.owner {
                let role = Api::<ClusterRole>::all(self.api.clone().into_client()).get_metadata(name).await?;
                node["metadata"]["ownerReferences"] = json!(role.owner_ref(&()).as_slice());
            }
            node["spec"]["unschedulable"] = self.is_cordoned.into();
            let request = Request::new(self.api.resource_url()).create(&PostParams::default(), node.to_string().into());
            let node = self.api.clone().into_client().request(request.map_err(kube::Error::BuildRequest)?).await?;
            if self.is_cordoned {
                let name = &self.template.name;
                tracing::warn!(
                    "node {name} was deleted while cordoned, so it is registered again cordoned and takes no pods. To \
                     undo that, run kubectl uncordon {name}. To remove the node, stop this process and then delete it"
                );
            }
            return Ok(without_managed_fields(node));
        };
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        if let Some(wanted) = self.template.taint.as_ref().filter(|wanted| !taints.any(|has| has.key == wanted.key)) {
            let name = &self.template.name;
            tracing::warn!(
                "node {name} lacks the taint {}, so any pod may come; add it with kubectl taint",
                wanted.key
            );
        }
        if let Some(patch) = self.template.label_patch(health, &node) {
            node = self.api.patch(&self.template.name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        self.update_status(health, without_managed_fields(node)).await
    }

    async fn update_status(&mut self, health: &BackendHealth, node: Arc<Node>) -> kube::Result<Arc<Node>> {
        let now = Timestamp::now();
        let Some(patch) = self.template.status_patch(health, &node, self.reported, now) else { return Ok(node) };
        let node =
            self.api.patch_status(&self.template.name, &PatchParams::default(), &Patch::Strategic(patch)).await?;
        self.reported = now;
        Ok(without_managed_fields(node))
    }

    async fn reconcile(&mut self, health: &BackendHealth, known: Option<Arc<Node>>) -> kube::Result<Arc<Node>> {
        let permits = self.permits.clone();
        let _permit = permits.acquire().await;
        match known.filter(|node| !self.template.lacks_annotation(node)) {
            Some(node) => client::with_deadline(self.update_status(health, node)).await,
            None => client::with_deadline(self.register(health)).await,
        }
    }

    /// A little after a report is due, so that a fleet's reports drift apart.
    fn next_report(&self) -> Instant {
        let left = REPORT_PERIOD.saturating_sub(Timestamp::now().duration_since(self.reported)).min(REPORT_PERIOD);
        Instant::now() + left.try_into().unwrap_or(Duration::ZERO) + REPORT_JITTER.mul_f32(fastrand::f32())
    }

    /// Reconciles the Node whenever it or the backend's health changes, and passes each version to `publish`.
    pub(super) async fn run(
        mut self,
        mut versions: watch::Receiver<WatchedNode>,
        mut health: watch::Receiver<BackendHealth>,
        publish: impl Fn(&Node),
    ) {
        let mut endpoint = self.template.endpoint.clone();
        let mut has_profile = health.borrow().profile.is_some();
        let (mut current, mut backoff, mut retry_at) = (versions.borrow_and_update().node(), Backoff::api(), None);
        loop {
            tokio::select! {
                Ok(()) = versions.changed() => current = versions.borrow_and_update().node(),
                Ok(()) = health.changed() => {}
                Ok(()) = endpoint.changed() => {}
                () = sleep_until(retry_at.unwrap_or_else(|| self.next_report())) => {}
            }
            self.is_cordoned = versions.borrow().is_cordoned();
            current.iter().for_each(|node| publish(node));
            let (health, reported) = (health.borrow_and_update().clone(), self.reported);
            // If the backend was unavailable at start, its labels are known only now, and registering again sets them.
            let known = current.clone().filter(|_| has_profile || health.profile.is_none());
            let outcome = Box::pin(self.reconcile(&health, known)).await;
            has_profile |= outcome.is_ok() && health.profile.is_some();
            retry_at = match outcome {
                Ok(node) => {
                    publish(current.insert(node));
                    backoff.reset();
                    None
                }
                Err(error) => {
                    self.metrics.count_error("node");
                    if client::status_code(&error) == Some(404) {
                        current = None;
                        let deletion = async { versions.wait_for(|version| version.node().is_none()).await.is_ok() };
                        let _ = timeout(WATCH_TIMEOUT, deletion).await;
                    } else if !client::is_outage(&error) {
                        tracing::warn!("cannot update node {}: {}", self.template.name, client::explain(&error));
                    }
                    Some(Instant::now() + backoff.next())
                }
            };
            if self.reported != reported {
                sleep(MIN_PERIOD).await;
            }
        }
    }
}
