//! The Nodes that the process stands for: one, or a fleet.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use super::lease::{LeaseGate, Leases};
use super::object::{Blueprint, Health};
use super::registrar::{Registrar, lean};
use super::startup::Patience;
use super::{NodeHandle, NodeView, endless};
use crate::client;
use crate::telemetry::metrics::Metrics;

/// Writes to Nodes in flight.
const AT_ONCE: usize = 8;
const PAGE_SIZE: u32 = 50;

/// Where each Node's versions go: `None` while there is no such Node.
type Followers = HashMap<Arc<str>, watch::Sender<Option<Arc<Node>>>>;

pub(super) struct Roster {
    pub(super) client: Client,
    pub(super) metrics: Arc<Metrics>,
    pub(super) lease: LeaseGate,
    pub(super) owner: Option<String>,
    pub(super) health: watch::Receiver<Health>,
}

impl Roster {
    /// Registers each node, and adds the tasks that look after it and its lease from then on.
    pub(super) async fn register(
        self,
        blueprints: impl Iterator<Item = Blueprint>,
        patience: impl Fn() -> Patience,
        tasks: &mut JoinSet<anyhow::Result<()>>,
    ) -> anyhow::Result<Vec<NodeHandle>> {
        let (api, turns) = (Api::<Node>::all(self.client.clone()), Arc::new(Semaphore::new(AT_ONCE)));
        let leases = Leases::new(self.client, self.lease, self.metrics.clone());
        let health = self.health.borrow().clone();
        let enter = async |blueprint: Blueprint| {
            let (api, metrics, turns) = (api.clone(), self.metrics.clone(), turns.clone());
            let what = format!("register node {}", blueprint.name);
            let (owner, reported) = (self.owner.clone(), Timestamp::UNIX_EPOCH);
            let mut registrar = Registrar { api, blueprint, owner, metrics, reported, turns };
            let node = patience().insist(&what, async || registrar.register(&health).await).await?;
            anyhow::Ok((registrar, node))
        };
        let mut registered = futures::stream::iter(blueprints).map(enter).buffered(AT_ONCE);
        let (mut handles, mut followers) = (Vec::new(), Followers::new());
        while let Some((registrar, node)) = registered.try_next().await? {
            let name: Arc<str> = registrar.blueprint.name.as_str().into();
            let view = watch::Sender::new(NodeView::of(&node));
            tasks.spawn(endless(leases.clone().renew_forever(name.clone(), view.subscribe())));
            let ((follower, versions), publisher) = (watch::channel(Some(node)), view.clone());
            let publish = move |node: &Node| drop(publisher.send_replace(NodeView::of(node)));
            tasks.spawn(endless(registrar.maintain(versions, self.health.clone(), publish)));
            followers.insert(name.clone(), follower);
            handles.push(NodeHandle { name, api: api.clone(), view, last_read: Default::default() });
        }
        tasks.spawn(endless(follow(api.clone(), followers)));
        Ok(handles)
    }
}

/// One watch serves all. A node's own identity may watch only the Node of its name.
async fn follow(api: Api<Node>, followers: Followers) {
    let config = match followers.keys().next().filter(|_| followers.len() == 1) {
        Some(only) => Config::default().fields(&format!("metadata.name={only}")),
        None => Config::default().page_size(PAGE_SIZE),
    };
    let mut events = client::changes(api, config, None);
    let mut unlisted = HashSet::new();
    let tell = |name: &str, version: Option<Node>| {
        followers.get(name).map(|follower| follower.send_replace(version.map(lean)));
    };
    while let Some(event) = events.next().await {
        match event {
            Event::Init => unlisted = followers.keys().cloned().collect(),
            Event::InitApply(node) | Event::Apply(node) => {
                let name = node.name_any();
                unlisted.remove(name.as_str());
                tell(&name, Some(node));
            }
            Event::InitDone => std::mem::take(&mut unlisted).iter().for_each(|name| tell(name, None)),
            Event::Delete(node) => tell(&node.name_any(), None),
        }
    }
}
