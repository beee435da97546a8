//! Registers the process's Node, or each Node of a fleet, and starts the tasks that keep it up to date.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::{Semaphore, watch};

use super::adoption::Adopter;
use super::labels::Labels;
use super::lease::{LeaseGate, Leases};
use super::object::{DesiredNode, Origin};
use super::reconciler::{NodeReconciler, NodeWriter, WatchedNode};
use super::{BackendHealth, Fleet, Member, NodeSet, NodeSnapshot, NodeTemplate, StartupRetry, Tasks, infallible};
use crate::client;
use crate::telemetry::metrics::Metrics;

/// Writes to Nodes in flight.
const MAX_IN_FLIGHT: usize = 8;
const PAGE_SIZE: u32 = 50;

/// Where the versions of each registered Node go.
type NodeSenders = HashMap<Arc<str>, watch::Sender<WatchedNode>>;

pub(crate) struct Registration {
    pub(crate) client: Client,
    pub(crate) metrics: Arc<Metrics>,
    /// Of the node, or of the fleet.
    pub(crate) name: String,
    pub(crate) template: NodeTemplate,
    pub(crate) lease: LeaseGate,
    pub(crate) lease_duration: Duration,
    pub(crate) owner: Option<String>,
    pub(crate) health: watch::Receiver<BackendHealth>,
}

impl Registration {
    /// Registers each member, and adds the tasks that look after all nodes and their leases from then on.
    pub(crate) async fn register(
        self,
        Fleet { members, adopts, script }: Fleet,
        retry: impl Fn() -> StartupRetry,
        tasks: &mut Tasks,
    ) -> anyhow::Result<Arc<NodeSet>> {
        let Self { client, metrics, name, template, lease, lease_duration, owner, health } = self;
        let (api, permits) = (Api::<Node>::all(client.clone()), Semaphore::new(MAX_IN_FLIGHT));
        let leases = Leases::new(client, lease, lease_duration, metrics.clone());
        let (nodes, template) = (Arc::new(NodeSet::new(api.clone(), adopts.is_some())), Arc::new(template));
        let first_health = health.borrow().clone();
        let writer =
            Arc::new(NodeWriter { api: api.clone(), owner, metrics, permits, script, health, nodes: nodes.clone() });
        let register_one = async |Member { name, number, group }| {
            let what = format!("register node {name}");
            let desired = DesiredNode::new(template.clone(), name.into(), Origin::Registered { number, group });
            let mut reconciler = NodeReconciler::new(writer.clone(), desired);
            let node = retry().run(&what, async || reconciler.register(&first_health).await).await?;
            anyhow::Ok((reconciler, node))
        };
        let mut registered = futures::stream::iter(members).map(register_one).buffered(MAX_IN_FLIGHT);
        let mut senders = NodeSenders::new();
        while let Some((mut reconciler, node)) = registered.try_next().await? {
            let handle = nodes.insert(node.clone());
            reconciler.publish(&handle, &node);
            let (sender, versions) = watch::channel(WatchedNode::Exists(node));
            senders.insert(handle.name.clone(), sender);
            let (leases, leased) = (leases.clone(), handle.clone());
            tasks.spawn(async move {
                tokio::select! {
                    () = leases.renew(&leased, None) => Ok(()),
                    () = reconciler.run(&handle, versions) => Ok(()),
                }
            });
        }
        let adopter = adopts.map(|selection| Adopter::new(selection, &name, writer.clone(), leases, template.clone()));
        tasks.spawn(infallible(watch_nodes(api, nodes.only(), senders, adopter)));
        Ok(nodes)
    }
}

/// One watch serves all. A node's own identity may watch only the Node of its name.
async fn watch_nodes(api: Api<Node>, only: Option<Arc<str>>, senders: NodeSenders, mut adopter: Option<Adopter>) {
    let config = match only {
        Some(only) => Config::default().fields(&format!("metadata.name={only}")),
        None => Config::default().page_size(PAGE_SIZE),
    };
    let mut events = client::watch_logging_errors(api, config, None);
    let mut unlisted = HashSet::<Arc<str>>::new();
    while let Some(event) = events.next().await {
        match event {
            Event::Init => unlisted = senders.keys().chain(adopter.iter().flat_map(Adopter::names)).cloned().collect(),
            Event::InitApply(node) | Event::Apply(node) => {
                let name = node.name_any();
                unlisted.remove(name.as_str());
                match (senders.get(name.as_str()), &mut adopter) {
                    (Some(sender), _) => drop(sender.send_replace(WatchedNode::Exists(NodeSnapshot::of(node)))),
                    (None, Some(adopter)) => adopter.observe(node),
                    (None, None) => {}
                }
            }
            Event::InitDone => {
                for name in std::mem::take(&mut unlisted) {
                    if let Some(sender) = senders.get(&name) {
                        sender.send_modify(|last| *last = WatchedNode::Deleted { was_cordoned: last.is_cordoned() });
                    }
                    adopter.iter_mut().for_each(|adopter| adopter.release(&name));
                }
            }
            Event::Delete(node) => {
                let name = node.name_any();
                senders.get(name.as_str()).map(|sender| sender.send_replace(WatchedNode::deleted(&node)));
                adopter.iter_mut().for_each(|adopter| adopter.release(&name));
            }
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
