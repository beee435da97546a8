//! The pod synchronizer: intent from the API server goes to the backend, and the backend's facts go back as status.
//!
//! Each pod has an [`entry::Entry`] and two lanes, one to the backend and one to the API server, so that trouble on one
//! side never holds the other. A lane is a task that exists only while it has work.

mod admission;
mod api_lane;
mod backend_lane;
mod entry;
mod extension;
mod listed;
mod observed;
mod orphans;
mod state;
pub(crate) mod status;
mod steps;
mod watch;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use outrigger_contract::{NodeIdentity, PodUid, Provider, Support};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Semaphore, SemaphorePermit};

use self::admission::Ledger;
use self::entry::Entry;
pub(crate) use self::extension::{Extension, PodHandle, PodView, sleep_until};
use crate::events::Events;
use crate::inputs::Sources;
use crate::node::{LeaseGate, NodeHandle};
use crate::telemetry::metrics::Metrics;

/// Status writes and deletions in flight, each on a connection of its own.
const API_WRITERS: usize = 16;

/// What the synchronizer works with.
pub(crate) struct Parts {
    pub(crate) client: Client,
    pub(crate) provider: Arc<dyn Provider>,
    /// For a fleet, it has the name that the nodes share.
    pub(crate) identity: NodeIdentity,
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) lease: LeaseGate,
    /// Why the backend cannot list its pods, which is an outage too.
    pub(crate) inventory_failure: tokio::sync::watch::Sender<Option<String>>,
    pub(crate) sources: Arc<Sources>,
    pub(crate) events: Arc<Events>,
    pub(crate) extensions: Vec<Arc<dyn Extension>>,
    pub(crate) normal_events: bool,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) namespace: Option<String>,
    pub(crate) workers: usize,
}

pub(crate) struct Synchronizer {
    parts: Parts,
    support: Support,
    /// Backends may report from threads of their own.
    runtime: tokio::runtime::Handle,
    workers: Semaphore,
    writers: Semaphore,
    hosts: HashMap<Arc<str>, Arc<Host>>,
    table: RwLock<Table>,
    is_listed: tokio::sync::watch::Sender<bool>,
}

/// A node, and what its pods hold of it.
struct Host {
    node: NodeHandle,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Table {
    by_uid: HashMap<PodUid, Arc<Entry>>,
    /// The pods whose objects exist, by namespace and name.
    by_name: HashMap<(Arc<str>, Arc<str>), Arc<Entry>>,
}

impl Synchronizer {
    pub(crate) fn new(parts: Parts, nodes: Vec<NodeHandle>) -> Arc<Self> {
        let host = |node: NodeHandle| (node.name.clone(), Arc::new(Host { node, ledger: Mutex::default() }));
        for phase in status::Phase::ALL {
            parts.metrics.pods.with_label_values(&[phase.name()]).set(0);
        }
        Arc::new(Self {
            support: parts.provider.support(),
            runtime: tokio::runtime::Handle::current(),
            workers: Semaphore::new(parts.workers),
            writers: Semaphore::new(API_WRITERS),
            hosts: nodes.into_iter().map(host).collect(),
            table: RwLock::default(),
            is_listed: Default::default(),
            parts,
        })
    }

    pub(crate) fn directory(self: &Arc<Self>) -> Directory {
        Directory(self.clone())
    }

    /// Ends the spans that are open, so that they are exported before the process exits.
    pub(crate) fn close_spans(&self) {
        self.entries().iter().for_each(|entry| entry.close_spans());
    }

    fn entry(&self, uid: &PodUid) -> Option<Arc<Entry>> {
        self.table.read().by_uid.get(uid).cloned()
    }

    fn entries(&self) -> Vec<Arc<Entry>> {
        self.table.read().by_uid.values().cloned().collect()
    }

    /// Waits for a turn, counted in the metrics as waiting in `queue`.
    async fn turn<'a>(&self, queue: &str, turns: &'a Semaphore) -> Option<SemaphorePermit<'a>> {
        let depth = self.parts.metrics.queue_depth.with_label_values(&[queue]);
        depth.inc();
        let permit = turns.acquire().await.ok();
        depth.dec();
        permit
    }
}

/// The node's pods, each with its latest status, whether or not the API server has it yet.
#[derive(Clone)]
pub(crate) struct Directory(Arc<Synchronizer>);

impl Directory {
    /// Waits for the first complete list, before which a pod that is not found may yet exist.
    pub(crate) async fn complete(&self) {
        // The synchronizer keeps the sender, so this cannot fail.
        let _ = self.0.is_listed.subscribe().wait_for(|is_listed| *is_listed).await;
    }

    pub(crate) fn find(&self, namespace: &str, name: &str) -> Option<Pod> {
        Some(*self.entry(namespace, name)?.pod())
    }

    pub(crate) fn node_of(&self, namespace: &str, name: &str) -> Option<String> {
        Some(self.entry(namespace, name)?.node().to_string())
    }

    fn entry(&self, namespace: &str, name: &str) -> Option<Arc<Entry>> {
        self.0.table.read().by_name.get(&(namespace.into(), name.into())).cloned()
    }

    pub(crate) fn list(&self) -> Vec<Pod> {
        let entries: Vec<Arc<Entry>> = self.0.table.read().by_name.values().cloned().collect();
        entries.iter().map(|entry| *entry.pod()).collect()
    }
}
