//! Serves Nodes that others create, as kwok does. Each is served only while this process holds its Lease.

mod heartbeat;
mod tenure;

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::tenure::Holder;
pub(super) use self::tenure::Tenure;
use super::fleet::Selection;
use super::lease::Leases;
use super::object::{DesiredNode, Origin};
use super::reconciler::{NodeReconciler, NodeWriter, WatchedNode};
use super::{NodeHandle, NodeSet, NodeSnapshot, NodeTemplate};

const MAX_NODES: usize = 10_000;

struct Selected {
    versions: watch::Sender<WatchedNode>,
    _task: AbortOnDropHandle<()>,
}

pub(super) struct Adopter {
    selection: Selection,
    holder: Arc<Holder>,
    writer: Arc<NodeWriter>,
    leases: Arc<Leases>,
    template: Arc<NodeTemplate>,
    selected: HashMap<Arc<str>, Selected>,
    has_been_full: bool,
}

impl Adopter {
    pub(super) fn new(
        selection: Selection,
        fleet: &str,
        writer: Arc<NodeWriter>,
        leases: Arc<Leases>,
        template: Arc<NodeTemplate>,
    ) -> Self {
        let holder = Arc::new(Holder::new(fleet, &leases));
        Self { selection, holder, writer, leases, template, selected: HashMap::new(), has_been_full: false }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.selected.keys()
    }

    /// Takes a version of a Node that the process has not registered.
    pub(super) fn observe(&mut self, node: Node) {
        let name: Arc<str> = node.name_any().into();
        if !(self.selection)(&node.metadata) {
            return self.release(&name);
        }
        let node = NodeSnapshot::of(node);
        let is_same = |known: &&Selected| known.versions.borrow().node().is_some_and(|last| last.uid() == node.uid());
        if let Some(known) = self.selected.get(&name).filter(is_same) {
            known.versions.send_replace(WatchedNode::Exists(node));
            return;
        }
        self.release(&name);
        if self.selected.len() >= MAX_NODES {
            if !std::mem::replace(&mut self.has_been_full, true) {
                let remedy = "run several, each with its own --nodename and selector";
                tracing::warn!("node {name} is not adopted, as one process takes at most {MAX_NODES}: {remedy}");
            }
            return;
        }
        let desired = DesiredNode::new(self.template.clone(), name.clone(), Origin::Adopted { uid: node.uid().into() });
        let reconciler = NodeReconciler::new(self.writer.clone(), desired);
        let (versions, receiver) = watch::channel(WatchedNode::Exists(node));
        let task = serve(self.holder.clone(), self.leases.clone(), self.writer.nodes.clone(), reconciler, receiver);
        self.selected.insert(name, Selected { versions, _task: AbortOnDropHandle::new(tokio::spawn(task)) });
    }

    /// Nothing more is written for the Node. Its Lease goes with it, or else expires.
    pub(super) fn release(&mut self, name: &str) {
        self.selected.remove(name);
    }
}

/// Keeps a node in the set for as long as it lives.
struct Membership<'a>(&'a NodeSet, Arc<NodeHandle>);

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        self.0.remove(&self.1);
    }
}

async fn serve(
    holder: Arc<Holder>,
    leases: Arc<Leases>,
    nodes: Arc<NodeSet>,
    mut reconciler: NodeReconciler,
    versions: watch::Receiver<WatchedNode>,
) {
    while let Some((tenure, node)) = Box::pin(holder.acquire(&versions)).await {
        let Membership(_, handle) = &Membership(&nodes, nodes.insert(node));
        tracing::debug!("node {} is adopted", handle.name);
        tokio::select! {
            () = leases.renew(handle, Some(tenure)) => {}
            () = reconciler.run(handle, versions.clone()) => {}
        }
        tracing::warn!("node {} is given up, since another program renews its lease", handle.name);
    }
}
