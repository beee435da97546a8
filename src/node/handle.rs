//! What the rest of the process knows of its Nodes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use outrigger_contract::Resources;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

/// How long a read counts as fresh.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// Admission reads the Node before it rejects a pod for good. The watch of pods waits meanwhile, so the read is bounded.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// The Node as the API server has it, with what others have added.
#[derive(Clone)]
pub(crate) struct NodeSnapshot(pub(super) Arc<Node>);

impl NodeSnapshot {
    /// `managedFields` and the list of images would be most of its memory.
    pub(super) fn of(mut node: Node) -> Self {
        node.metadata.managed_fields = None;
        if let Some(status) = &mut node.status {
            status.images = None;
            status.conditions.iter_mut().for_each(Vec::shrink_to_fit);
        }
        Self(Arc::new(node))
    }

    pub(super) fn uid(&self) -> &str {
        self.0.metadata.uid.as_deref().unwrap_or_default()
    }

    /// Whether it is a version of the same object from before `other`.
    pub(super) fn is_before(&self, other: &Self) -> bool {
        let version = |node: &Self| node.0.metadata.resource_version.as_ref()?.parse::<u64>().ok();
        self.uid() == other.uid() && version(self).zip(version(other)).is_some_and(|(own, other)| own < other)
    }

    pub(crate) fn labels(&self) -> &BTreeMap<String, String> {
        self.0.labels()
    }

    pub(crate) fn allocatable(&self) -> &Resources {
        static NOTHING: Resources = Resources::new();
        self.0.status.as_ref().and_then(|status| status.allocatable.as_ref()).unwrap_or(&NOTHING)
    }
}

pub(crate) struct NodeHandle {
    pub(crate) name: Arc<str>,
    pub(super) snapshot: watch::Sender<NodeSnapshot>,
    is_ready: AtomicBool,
    last_read: Mutex<Option<(Instant, NodeSnapshot)>>,
}

impl NodeHandle {
    pub(crate) fn snapshot(&self) -> NodeSnapshot {
        self.snapshot.borrow().clone()
    }
}

/// Whether the process serves a node's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Served {
    Now,
    /// It is NotReady by its script, or may yet be adopted.
    Later,
    Never,
}

/// The nodes that the process serves.
pub(crate) struct NodeSet {
    api: Api<Node>,
    adopts: bool,
    handles: RwLock<HashMap<Arc<str>, Arc<NodeHandle>>>,
    /// Those that have become Ready, until [`Self::newly_ready`] takes them.
    newly_ready: Mutex<HashSet<Arc<str>>>,
    has_newly_ready: Notify,
}

impl NodeSet {
    pub(super) fn new(api: Api<Node>, adopts: bool) -> Self {
        Self { api, adopts, handles: RwLock::default(), newly_ready: Mutex::default(), has_newly_ready: Notify::new() }
    }

    /// It is not Ready until it is [published](Self::publish) as that.
    pub(super) fn insert(&self, node: NodeSnapshot) -> Arc<NodeHandle> {
        let (name, snapshot) = (node.0.name_any().into(), watch::Sender::new(node));
        let handle = Arc::new(NodeHandle { name, snapshot, is_ready: false.into(), last_read: Mutex::default() });
        self.handles.write().insert(handle.name.clone(), handle.clone());
        handle
    }

    /// Leaves a newer Node of the same name.
    pub(super) fn remove(&self, handle: &Arc<NodeHandle>) {
        let mut handles = self.handles.write();
        if handles.get(&handle.name).is_some_and(|known| Arc::ptr_eq(known, handle)) {
            handles.remove(&handle.name);
        }
    }

    pub(super) fn publish(&self, handle: &NodeHandle, node: &NodeSnapshot, is_ready: bool) {
        handle.snapshot.send_replace(node.clone());
        if !handle.is_ready.swap(is_ready, Ordering::SeqCst) && is_ready {
            self.newly_ready.lock().insert(handle.name.clone());
            self.has_newly_ready.notify_one();
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<NodeHandle>> {
        self.handles.read().get(name).cloned()
    }

    /// The node's name, if there is one and will never be another.
    pub(crate) fn only(&self) -> Option<Arc<str>> {
        let handles = self.handles.read();
        handles.keys().next().filter(|_| handles.len() == 1 && !self.adopts).cloned()
    }

    pub(crate) fn served(&self, name: &str) -> Served {
        match self.handles.read().get(name) {
            Some(handle) if handle.is_ready.load(Ordering::SeqCst) => Served::Now,
            None if !self.adopts => Served::Never,
            _ => Served::Later,
        }
    }

    /// Waits for nodes that have become Ready since the last call. It is safe to cancel.
    pub(crate) async fn newly_ready(&self) -> HashSet<Arc<str>> {
        self.has_newly_ready.notified().await;
        std::mem::take(&mut self.newly_ready.lock())
    }

    /// The Node as it was read just now, or as last seen if it cannot be read.
    pub(crate) async fn fresh_snapshot(&self, handle: &NodeHandle) -> NodeSnapshot {
        if let Some((_, snapshot)) = handle.last_read.lock().as_ref().filter(|(at, _)| at.elapsed() <= FRESH_FOR) {
            return snapshot.clone();
        }
        let read = timeout(READ_TIMEOUT, self.api.get(&handle.name)).await.ok().and_then(Result::ok);
        let snapshot = read.map_or_else(|| handle.snapshot(), NodeSnapshot::of);
        handle.last_read.lock().insert((Instant::now(), snapshot)).1.clone()
    }
}
