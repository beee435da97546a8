//! The pod synchronizer: each pod's desired state goes from the API server to the backend, and the backend's reports
//! go back as its status.
//!
//! [`watch`] brings the pods and [`admission`] checks the new ones. Each becomes a [`ManagedPod`], whose [`state`] says
//! what is due. Two tasks do it: the [`pod_worker`] calls the backend and the [`status_manager`] calls the API server,
//! so that trouble on one side never blocks the other. Either task exists only while its pod has work for it.

mod admission;
mod backend_calls;
mod clock;
mod extension;
mod lister;
mod managed_pod;
mod orphans;
mod pod_worker;
mod resize;
mod spans;
mod state;
pub(crate) mod status;
mod status_manager;
mod table;
mod update;
mod watch;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use kube::Client;
use outrigger_contract::{NodeIdentity, PodUid, Provider, Support};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use self::admission::Allocated;
pub(crate) use self::admission::requested;
pub(crate) use self::clock::{Now, later, sleep_until};
pub(crate) use self::extension::{Extension, PodHandle, PodView};
pub(crate) use self::lister::PodLister;
use self::managed_pod::ManagedPod;
use self::status::StatusContext;
use self::table::PodTable;
use crate::events::Events;
use crate::inputs::SharedInputs;
use crate::node::{LeaseGate, NodeSet, ResolverFiles};
use crate::telemetry::metrics::Metrics;

/// Status writes and deletions in flight, each on a connection of its own.
const MAX_API_WRITES: usize = 16;

/// What the synchronizer works with.
pub(crate) struct Dependencies {
    pub(crate) client: Client,
    /// A [`GuardedProvider`](crate::node::GuardedProvider), so no call hangs for good or panics.
    pub(crate) provider: Arc<dyn Provider>,
    /// For a fleet, it has the name that the nodes share.
    pub(crate) identity: NodeIdentity,
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) nodes: Arc<NodeSet>,
    pub(crate) lease: LeaseGate,
    /// Gets the reason why the backend cannot list its pods, which the Node shows as an outage.
    pub(crate) inventory_failure: tokio::sync::watch::Sender<Option<String>>,
    pub(crate) sources: Arc<SharedInputs>,
    /// `None` if the backend's pods resolve no names.
    pub(crate) resolver_files: Option<ResolverFiles>,
    pub(crate) events: Arc<Events>,
    pub(crate) extensions: Vec<Arc<dyn Extension>>,
    /// Whether events of the type `Normal` are recorded.
    pub(crate) normal_events: bool,
    pub(crate) metrics: Arc<Metrics>,
    /// The only namespace whose pods are run, if there is one.
    pub(crate) namespace: Option<String>,
    /// Calls to the backend in flight.
    pub(crate) workers: usize,
}

pub(crate) struct Synchronizer {
    deps: Dependencies,
    support: Support,
    status_context: StatusContext,
    /// Backends may report from threads of their own, where `tokio::spawn` would panic.
    runtime: tokio::runtime::Handle,
    backend_permits: Semaphore,
    api_permits: Semaphore,
    /// The nodes that have pods, with those pods. It may be locked under a pod's lock.
    nodes: Mutex<HashMap<Arc<str>, NodePods>>,
    pods: RwLock<PodTable<Arc<ManagedPod>>>,
    /// Whether the first complete list of pods has been taken in.
    has_synced: tokio::sync::watch::Sender<bool>,
}

type NodePods = (Arc<ManagedNode>, HashSet<PodUid>);

/// What the pods that are bound to one name have requested. They may outlast its Node.
struct ManagedNode {
    name: Arc<str>,
    allocated: Mutex<Allocated>,
    /// Fires when a pod has ended or changed its size.
    freed: Notify,
}

impl Synchronizer {
    pub(crate) fn new(deps: Dependencies) -> Arc<Self> {
        for phase in status::Phase::ALL {
            deps.metrics.pods.with_label_values(&[phase.name()]).set(0);
        }
        Arc::new(Self {
            support: deps.provider.support(),
            status_context: StatusContext {
                backend: deps.provider.name().to_owned(),
                host_ips: deps.ips.clone(),
                extension_conditions: deps
                    .extensions
                    .iter()
                    .filter_map(|extension| extension.condition_type())
                    .collect(),
            },
            runtime: tokio::runtime::Handle::current(),
            backend_permits: Semaphore::new(deps.workers),
            api_permits: Semaphore::new(MAX_API_WRITES),
            nodes: Mutex::default(),
            pods: RwLock::default(),
            has_synced: Default::default(),
            deps,
        })
    }

    /// Ends the spans that are open, so that they are exported before the process exits.
    pub(crate) fn close_spans(&self) {
        // The table's lock is taken under a pod's, so it must be released first.
        let pods: Vec<Arc<ManagedPod>> = self.pods.read().all().cloned().collect();
        pods.iter().for_each(|pod| pod.close_spans());
    }

    fn pod(&self, uid: &PodUid) -> Option<Arc<ManagedPod>> {
        self.pods.read().get(uid).cloned()
    }

    /// A new one is kept only once it has a pod.
    fn node(&self, name: &Arc<str>) -> Arc<ManagedNode> {
        let new = || Arc::new(ManagedNode { name: name.clone(), allocated: Mutex::default(), freed: Notify::new() });
        self.nodes.lock().get(name).map_or_else(new, |(node, _)| node.clone())
    }

    fn insert(&self, pod: &Arc<ManagedPod>) {
        self.pods.write().insert(pod.id(), pod.clone());
        let mut nodes = self.nodes.lock();
        let (_, uids) = nodes.entry(pod.node.name.clone()).or_insert_with(|| (pod.node.clone(), HashSet::new()));
        uids.insert(pod.id().uid.clone());
    }

    fn remove(&self, pod: &ManagedPod) {
        let mut nodes = self.nodes.lock();
        if nodes.get_mut(&pod.node.name).is_some_and(|(_, uids)| uids.remove(&pod.id().uid) && uids.is_empty()) {
            nodes.remove(&pod.node.name);
        }
        drop(nodes);
        self.pods.write().remove(&pod.id().uid);
    }

    fn pods_on(&self, node: &str) -> Vec<Arc<ManagedPod>> {
        let uids = self.nodes.lock().get(node).map(|(_, uids)| uids.clone()).unwrap_or_default();
        uids.iter().filter_map(|uid| self.pod(uid)).collect()
    }

    async fn backend_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.acquire("backend", &self.backend_permits).await
    }

    async fn api_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.acquire("api", &self.api_permits).await
    }

    /// Waits for a permit, counted in the metrics as waiting in `queue`.
    async fn acquire<'a>(&self, queue: &str, permits: &'a Semaphore) -> Option<SemaphorePermit<'a>> {
        let depth = self.deps.metrics.queue_depth.with_label_values(&[queue]);
        depth.inc();
        let permit = permits.acquire().await.ok();
        depth.dec();
        permit
    }
}
