//! Keeps one Node's status up to date. Unless it is adopted, it also creates it, and does so again if it is deleted.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::core::{Request, Status};
use kube::{Api, Resource};
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::fleet::Script;
use super::object::{DesiredNode, GROUP, REPORT_PERIOD};
use super::{BackendHealth, NodeHandle, NodeSet, NodeSnapshot, Simulated};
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
    Exists(NodeSnapshot),
    Deleted { was_cordoned: bool },
}

impl WatchedNode {
    pub(super) fn deleted(node: &Node) -> Self {
        Self::Deleted { was_cordoned: is_cordoned(node) }
    }

    pub(super) fn is_cordoned(&self) -> bool {
        match self {
            Self::Exists(node) => is_cordoned(&node.0),
            Self::Deleted { was_cordoned } => *was_cordoned,
        }
    }

    pub(super) fn node(&self) -> Option<NodeSnapshot> {
        match self {
            Self::Exists(node) => Some(node.clone()),
            Self::Deleted { .. } => None,
        }
    }
}

fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

/// What the nodes of a fleet share.
pub(super) struct NodeWriter {
    pub(super) api: Api<Node>,
    /// The name of the ClusterRole that owns a new Node.
    pub(super) owner: Option<String>,
    pub(super) metrics: Arc<Metrics>,
    /// Limits the writes in flight.
    pub(super) permits: Semaphore,
    pub(super) script: Option<Script>,
    pub(super) health: watch::Receiver<BackendHealth>,
    pub(super) nodes: Arc<NodeSet>,
}

pub(super) struct NodeReconciler {
    writer: Arc<NodeWriter>,
    desired: DesiredNode,
    reported: Timestamp,
    /// When the script may next change its verdict.
    script_due: Option<Timestamp>,
    /// A Node that is created again keeps its cordon, or the pods that were drained from it would return.
    is_cordoned: bool,
}

impl NodeReconciler {
    pub(super) fn new(writer: Arc<NodeWriter>, desired: DesiredNode) -> Self {
        Self { writer, desired, reported: Timestamp::UNIX_EPOCH, script_due: None, is_cordoned: false }
    }

    fn follow_script(&mut self, node: &ObjectMeta) {
        if let Some(script) = &self.writer.script {
            (self.desired.simulated, self.script_due) = script(node, Timestamp::now());
        }
    }

    /// Tells the rest of the process of this version, and whether the node serves pods now.
    pub(super) fn publish(&mut self, handle: &NodeHandle, node: &NodeSnapshot) {
        self.follow_script(&node.0.metadata);
        self.writer.nodes.publish(handle, node, !matches!(self.desired.simulated, Simulated::NotReady(_)));
    }

    /// Creates the Node, or takes over the one of its name.
    pub(super) async fn register(&mut self, health: &BackendHealth) -> kube::Result<NodeSnapshot> {
        let name = self.desired.name.clone();
        let Some(mut node) = self.writer.api.get_opt(&name).await? else { return self.create(health).await };
        if self.desired.is_foreign(&node) {
            let message =
                format!("a Node of that name exists without its group's label {GROUP}: change the name in nodeGroups");
            return Err(kube::Error::Api(Status::failure(&message, "Invalid").with_code(422).boxed()));
        }
        let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default();
        for wanted in self.desired.taints().filter(|wanted| !taints.iter().any(|has| has.key == wanted.key)) {
            tracing::warn!(
                "node {name} lacks the taint {}, so any pod may come; add it with kubectl taint",
                wanted.key
            );
        }
        if let Some(patch) = self.desired.label_patch(health, &node) {
            node = self.writer.api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        self.update_status(health, NodeSnapshot::of(node)).await
    }

    async fn create(&mut self, health: &BackendHealth) -> kube::Result<NodeSnapshot> {
        let (name, client) = (self.desired.name.clone(), self.writer.api.clone().into_client());
        let labels = Some(self.desired.labels(health));
        self.follow_script(&ObjectMeta { name: Some(name.to_string()), labels, ..ObjectMeta::default() });
        self.reported = Timestamp::now();
        // As JSON, since it has fields that are newer than the types.
        let mut node = self.desired.node(health, self.reported);
        // Read anew each time, so that a Node that was garbage-collected with its owner is not created again.
        if let Some(name) = &self.writer.owner {
            let role = Api::<ClusterRole>::all(client.clone()).get_metadata(name).await?;
            node["metadata"]["ownerReferences"] = json!(role.owner_ref(&()).as_slice());
        }
        node["spec"]["unschedulable"] = self.is_cordoned.into();
        let request =
            Request::new(self.writer.api.resource_url()).create(&PostParams::default(), node.to_string().into());
        let node = client.request(request.map_err(kube::Error::BuildRequest)?).await?;
        if self.is_cordoned {
            tracing::warn!(
                "node {name} was deleted while cordoned, so it is registered again cordoned and takes no pods. To \
                 undo that, run kubectl uncordon {name}. To remove the node, stop this process and then delete it"
            );
        }
        Ok(NodeSnapshot::of(node))
    }

    async fn update_status(&mut self, health: &BackendHealth, node: NodeSnapshot) -> kube::Result<NodeSnapshot> {
        self.follow_script(&node.0.metadata);
        let now = Timestamp::now();
        let Some(patch) = self.desired.status_patch(health, &node.0, self.reported, now) else { return Ok(node) };
        let patch = Patch::Strategic(patch);
        let node = self.writer.api.patch_status(&self.desired.name, &PatchParams::default(), &patch).await?;
        self.reported = now;
        Ok(NodeSnapshot::of(node))
    }

    async fn reconcile(&mut self, health: BackendHealth, known: Option<NodeSnapshot>) -> kube::Result<NodeSnapshot> {
        let writer = self.writer.clone();
        let _permit = writer.permits.acquire().await;
        let write = async {
            match known.filter(|node| !self.desired.lacks_annotation(&node.0)) {
                Some(node) => self.update_status(&health, node).await,
                None if self.desired.is_adopted() => {
                    let node = writer.api.get(&self.desired.name).await?;
                    self.update_status(&health, NodeSnapshot::of(node)).await
                }
                None => self.register(&health).await,
            }
        };
        // Boxed only now, since thousands of nodes may wait for a permit.
        Box::pin(client::with_deadline(write)).await
    }

    /// When the script is due, or else a little after a report is, so that a fleet's reports drift apart.
    fn next_turn(&self) -> Instant {
        let now = Timestamp::now();
        let left = REPORT_PERIOD.saturating_sub(now.duration_since(self.reported)).min(REPORT_PERIOD);
        let report = left.try_into().unwrap_or(Duration::ZERO) + REPORT_JITTER.mul_f32(fastrand::f32());
        let script = self.script_due.map(|due| due.duration_since(now).try_into().unwrap_or_default());
        Instant::now() + script.map_or(report, |script| report.min(script))
    }

    /// Reconciles the Node whenever it, its script's verdict or the backend's health changes. Never returns.
    pub(super) async fn run(&mut self, handle: &NodeHandle, mut versions: watch::Receiver<WatchedNode>) {
        let (mut endpoint, mut health) = (self.desired.template.endpoint.clone(), self.writer.health.clone());
        let mut has_profile = health.borrow().profile.is_some();
        let (mut current, mut backoff) = (versions.borrow_and_update().node(), Backoff::api());
        let mut retry_at = Some(Instant::now());
        loop {
            tokio::select! {
                Ok(()) = versions.changed() => {
                    // The watch may bring a version from before the last write, which would cause the same write again.
                    let watched = versions.borrow_and_update().node();
                    current = watched.map(|node| current.filter(|known| node.is_before(known)).unwrap_or(node));
                }
                Ok(()) = health.changed() => {}
                Ok(()) = endpoint.changed() => {}
                () = sleep_until(retry_at.unwrap_or_else(|| self.next_turn())) => {}
            }
            self.is_cordoned = versions.borrow().is_cordoned();
            current.iter().for_each(|node| self.publish(handle, node));
            let (health, reported) = (health.borrow_and_update().clone(), self.reported);
            // If the backend was unavailable at start, its labels are known only now, and registering again sets them.
            let sees_profile = health.profile.is_some();
            let known = current.clone().filter(|_| has_profile || !sees_profile);
            let outcome = Box::pin(self.reconcile(health, known)).await.map_err(|error| self.note_failure(&error));
            has_profile |= outcome.is_ok() && sees_profile;
            retry_at = match outcome {
                Ok(node) => {
                    let written = self.desired.simulated.clone();
                    self.publish(handle, current.insert(node));
                    backoff.reset();
                    // The script may have moved on during the write.
                    (written != self.desired.simulated).then(Instant::now)
                }
                Err(is_gone) => {
                    if is_gone {
                        current = None;
                        let deletion = async { versions.wait_for(|version| version.node().is_none()).await.is_ok() };
                        let _ = Box::pin(timeout(WATCH_TIMEOUT, deletion)).await;
                    }
                    Some(Instant::now() + backoff.next())
                }
            };
            if self.reported != reported {
                sleep(MIN_PERIOD).await;
            }
        }
    }

    /// Returns whether the Node is gone.
    fn note_failure(&self, error: &kube::Error) -> bool {
        self.writer.metrics.count_error("node");
        let is_gone = client::status_code(error) == Some(404);
        if !is_gone && !client::is_outage(error) {
            tracing::warn!("cannot update node {}: {}", self.desired.name, client::explain(error));
        }
        is_gone
    }
}
