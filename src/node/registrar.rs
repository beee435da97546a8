//! Keeps the Node object in being and its status true.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Resource};
use outrigger_contract::Provider;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::object::{Blueprint, Health, REPORT_PERIOD};
use crate::client;
use crate::client::retry::Backoff;
use crate::telemetry::metrics::Metrics;

const PERIOD: Duration = Duration::from_secs(10);
const REPORT_JITTER: Duration = Duration::from_secs(30);
const PROFILE_LIMIT: Duration = Duration::from_secs(30);
/// Bounds the rate of writes, should another controller fight over a field.
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);

pub(super) struct Registrar {
    pub(super) api: Api<Node>,
    pub(super) blueprint: Blueprint,
    /// The name of the ClusterRole that a new Node goes with.
    pub(super) owner: Option<String>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) reported: Timestamp,
    /// Shared by the nodes of a fleet.
    pub(super) turns: Arc<Semaphore>,
}

/// Asks the backend how it is, and notes the answer in `health`.
pub(super) async fn examine(provider: &dyn Provider, health: &mut Health) {
    match timeout(PROFILE_LIMIT, provider.profile()).await {
        Ok(Ok(profile)) => *health = Health { profile: Some(profile), outage: None },
        Ok(Err(error)) => health.outage = Some(error.to_string()),
        Err(_) => health.outage = Some("the backend does not answer".into()),
    }
}

pub(super) async fn examine_forever(
    provider: Arc<dyn Provider>,
    publisher: watch::Sender<Health>,
    inventory_failure: watch::Receiver<Option<String>>,
) {
    loop {
        sleep(PERIOD).await;
        let mut health = publisher.borrow().clone();
        let was_out = health.outage.is_some();
        examine(&*provider, &mut health).await;
        health.outage = health.outage.or_else(|| inventory_failure.borrow().clone());
        match &health.outage {
            Some(message) if !was_out => tracing::warn!("the backend is out, so the node takes no new pods: {message}"),
            None if was_out => tracing::info!("the backend is back"),
            _ => {}
        }
        publisher.send_if_modified(|last| std::mem::replace(last, health) != *last);
    }
}

/// A Node as it is kept: `managedFields` would be most of its memory.
pub(super) fn lean(mut node: Node) -> Arc<Node> {
    node.metadata.managed_fields = None;
    Arc::new(node)
}

impl Registrar {
    /// Creates the Node, or takes over the one of its name.
    pub(super) async fn register(&mut self, health: &Health) -> kube::Result<Arc<Node>> {
        let Some(mut node) = self.api.get_opt(&self.blueprint.name).await? else {
            self.reported = Timestamp::now();
            let mut node: Node =
                serde_json::from_value(self.blueprint.node(health, self.reported)).map_err(kube::Error::SerdeError)?;
            // Read anew each time, so that a Node that went with its owner is not made again.
            if let Some(name) = &self.owner {
                let role = Api::<ClusterRole>::all(self.api.clone().into_client()).get_metadata(name).await?;
                node.metadata.owner_references = role.owner_ref(&()).map(|owner| vec![owner]);
            }
            return self.api.create(&PostParams::default(), &node).await.map(lean);
        };
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        if let Some(wanted) = self.blueprint.taint.as_ref().filter(|wanted| !taints.any(|has| has.key == wanted.key)) {
            let name = &self.blueprint.name;
            tracing::warn!(
                "node {name} lacks the taint {}, so any pod may come; add it with kubectl taint",
                wanted.key
            );
        }
        if let Some(patch) = self.blueprint.label_patch(health, &node) {
            node = self.api.patch(&self.blueprint.name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        self.report(health, lean(node)).await
    }

    async fn report(&mut self, health: &Health, node: Arc<Node>) -> kube::Result<Arc<Node>> {
        let now = Timestamp::now();
        let Some(patch) = self.blueprint.status_patch(health, &node, self.reported, now) else { return Ok(node) };
        let node =
            self.api.patch_status(&self.blueprint.name, &PatchParams::default(), &Patch::Strategic(patch)).await?;
        self.reported = now;
        Ok(lean(node))
    }

    async fn repair(&mut self, health: &Health, known: Option<Arc<Node>>) -> kube::Result<Arc<Node>> {
        let turns = self.turns.clone();
        let _turn = turns.acquire().await;
        match known {
            Some(node) => client::in_time(self.report(health, node)).await,
            None => client::in_time(self.register(health)).await,
        }
    }

    /// A little after a report is due, so that a fleet's reports drift apart.
    fn next_report(&self) -> Instant {
        let left = REPORT_PERIOD.saturating_sub(Timestamp::now().duration_since(self.reported)).min(REPORT_PERIOD);
        Instant::now() + left.try_into().unwrap_or(Duration::ZERO) + REPORT_JITTER.mul_f32(fastrand::f32())
    }

    /// Repairs the Node whenever it or the backend's health changes, and passes each version to `publish`.
    pub(super) async fn maintain(
        mut self,
        mut versions: watch::Receiver<Option<Arc<Node>>>,
        mut health: watch::Receiver<Health>,
        publish: impl Fn(&Node),
    ) {
        let mut has_profile = health.borrow().profile.is_some();
        let (mut current, mut backoff, mut retry_at) = (versions.borrow_and_update().clone(), Backoff::api(), None);
        loop {
            tokio::select! {
                Ok(()) = versions.changed() => current = versions.borrow_and_update().clone(),
                Ok(()) = health.changed() => {}
                () = sleep_until(retry_at.unwrap_or_else(|| self.next_report())) => {}
            }
            current.iter().for_each(|node| publish(node));
            let (health, reported) = (health.borrow_and_update().clone(), self.reported);
            // A backend that was out at start says only now what the Node's labels are.
            let known = current.clone().filter(|_| has_profile || health.profile.is_none());
            let outcome = Box::pin(self.repair(&health, known)).await;
            has_profile |= outcome.is_ok() && health.profile.is_some();
            retry_at = match outcome {
                Ok(node) => {
                    publish(current.insert(node));
                    backoff.reset();
                    None
                }
                Err(error) => {
                    self.metrics.count_error("node");
                    if client::code(&error) == Some(404) {
                        current = None;
                    } else if !client::is_outage(&error) {
                        tracing::warn!("cannot update node {}: {}", self.blueprint.name, client::explain(&error));
                    }
                    Some(Instant::now() + backoff.next())
                }
            };
            if self.reported != reported {
                sleep(SHORTEST_PERIOD).await;
            }
        }
    }
}
