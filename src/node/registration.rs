//! Registers the process's Node, or each Node of a fleet, and starts the tasks that keep it up to date.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::{Semaphore, watch};

use super::labels::Labels;
use super::lease::{LeaseGate, Leases};
use super::reconciler::{NodeReconciler, WatchedNode, without_managed_fields};
use super::{BackendHealth, NodeHandle, NodeSnapshot, NodeTemplate, StartupRetry, Tasks, infallible};
use crate::client;
use crate::telemetry::metrics::Metrics;

/// Writes to Nodes in flight.
const MAX_IN_FLIGHT: usize = 8;
const PAGE_SIZE: u32 = 50;

/// Where each Node's versions go.
type NodeSenders = HashMap<Arc<str>, watch::Sender<WatchedNode>>;

pub(crate) struct Registration {
    pub(crate) client: Client,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) lease: LeaseGate,
    pub(crate) owner: Option<String>,
    pub(crate) health: watch::Receiver<BackendHealth>,
}

impl Registration {
    /// Registers each node, and adds the tasks that look after it and its lease from then on.
    pub(crate) async fn register(
        self,
        templates: impl Iterator<Item = NodeTemplate>,
        retry: impl Fn() -> StartupRetry,
        tasks: &mut Tasks,
    ) -> anyhow::Result<Vec<NodeHandle>> {
        let (api, permits) = (Api::<Node>::all(self.client.clone()), Arc::new(Semaphore::new(MAX_IN_FLIGHT)));
        let leases = Leases::new(self.client, self.lease, self.metrics.clone());
        let health = self.health.borrow().clone();
        let register_one = async |template: NodeTemplate| {
            let (api, metrics, permits) = (api.clone(), self.metrics.clone(), permits.clone());
            let what = format!("register node {}", template.name);
            let (owner, reported) = (self.owner.clone(), Timestamp::UNIX_EPOCH);
            let mut reconciler =
                NodeReconciler { api, template, owner, metrics, reported, is_cordoned: false, permits };
            let node = retry().run(&what, async || reconciler.register(&health).await).await?;
            anyhow::Ok((reconciler, node))
        };
        let mut registered = futures::stream::iter(templates).map(register_one).buffered(MAX_IN_FLIGHT);
        let (mut handles, mut senders) = (Vec::new(), NodeSenders::new());
        while let Some((reconciler, node)) = registered.try_next().await? {
            let name: Arc<str> = reconciler.template.name.as_str().into();
            let snapshot = watch::Sender::new(NodeSnapshot::of(&node));
            tasks.spawn(infallible(leases.clone().renew_forever(name.clone(), snapshot.subscribe())));
            let ((sender, versions), publisher) = (watch::channel(WatchedNode::Exists(node)), snapshot.clone());
            let publish = move |node: &Node| drop(publisher.send_replace(NodeSnapshot::of(node)));
            tasks.spawn(infallible(reconciler.run(versions, self.health.clone(), publish)));
            senders.insert(name.clone(), sender);
            handles.push(NodeHandle { name, api: api.clone(), snapshot, last_read: Default::default() });
        }
        tasks.spawn(infallible(watch_nodes(api.clone(), senders)));
        Ok(handles)
    }
}

/// One watch serves all. A node's own identity may watch only the Node of its name.
async fn watch_nodes(api: Api<Node>, senders: NodeSenders) {
    let config = match senders.keys().next().filter(|_| senders.len() == 1) {
        Some(only) => Config::default().fields(&format!("metadata.name={only}")),
        None => Config::default().page_size(PAGE_SIZE),
    };
    let mut events = client::watch_logging_errors(api, config, None);
    let mut unlisted = HashSet::<Arc<str>>::new();
    let send = |name: &str, version: WatchedNode| {
        senders.get(name).map(|sender| sender.send_replace(version));
    };
    while let Some(event) = events.next().await {
        match event {
            Event::Init => unlisted = senders.keys().cloned().collect(),
            Event::InitApply(node) | Event::Apply(node) => {
                let name = node.name_any();
                unlisted.remove(name.as_str());
                send(&name, WatchedNode::Exists(without_managed_fields(node)));
            }
            Event::InitDone => {
                for sender in std::mem::take(&mut unlisted).iter().filter_map(|name| senders.get(name)) {
                    sender.send_modify(|last| *last = WatchedNode::Deleted { was_cordoned: last.is_cordoned() });
                }
            }
            Event::Delete(node) => send(&node.name_any(), WatchedNode::deleted(&node)),
        }
    }
}

/// Asks whether such a Node could be created, and writes nothing. Admission decides that, so no access review can tell.
pub(crate) async fn dry_run_create(
    client: &Client,
    name: &str,
    labels: Labels,
    taint: Option<Taint>,
) -> kube::Result<()> {
    let metadata = ObjectMeta { name: Some(name.into()), labels: Some(labels), ..ObjectMeta::default() };
    let mut node = Node { metadata, ..Node::default() };
    node.spec.get_or_insert_default().taints = taint.map(|taint| vec![taint]);
    match Api::all(client.clone()).create(&PostParams { dry_run: true, field_manager: None }, &node).await {
        // Admission runs before the check for an existing name, so it has passed.
        Err(error) if client::status_code(&error) == Some(409) => Ok(()),
        outcome => outcome.map(drop),
    }
}
