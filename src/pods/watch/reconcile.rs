//! Turns a stream of watch events and the backend's inventory into pods to add, update, stop and remove as orphans.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;

use futures::{Stream, StreamExt};
use kube::runtime::watcher::Event;
use outrigger_contract::{ErrorKind, PodRef, PodUid, Result};
use tokio_util::task::AbortOnDropHandle;
use tracing::field::Empty;
use tracing::{Instrument, Span, info_span};

use super::watched_pod::WatchedPod;
use crate::client::retry::Backoff;
use crate::node::Served;
use crate::pods::state::{InBackend, UpdateSource};
use crate::pods::update::{PodHistory, PodUpdate};
use crate::telemetry;
use crate::telemetry::readiness::{PendingTask, Readiness};

/// The node's pods and its backend, as the watch acts on them.
pub(super) trait PodManager: Clone + Send + Sync + 'static {
    /// Asks the backend once which pods it has.
    fn inventory(&self) -> impl Future<Output = Result<Vec<PodRef>>> + Send;
    fn served(&self, node: &str) -> Served;
    /// Waits for nodes that were not served and may be now. Must be safe to cancel.
    fn newly_ready(&self) -> impl Future<Output = HashSet<Arc<str>>> + Send;
    fn contains(&self, uid: &PodUid) -> bool;
    fn uids(&self) -> Vec<PodUid>;
    /// Admits or rejects a new pod. Either way it is known afterwards.
    fn add(&self, pod: NewPod, in_backend: InBackend) -> impl Future<Output = ()> + Send;
    fn update(&self, update: PodUpdate, source: UpdateSource);
    /// The pod's object no longer exists. The UID may be unknown.
    fn mark_gone(&self, uid: &PodUid);
    /// Called once, when every pod of the first list has been added.
    fn mark_synced(&self);
    /// Starts to remove a pod from the backend.
    fn remove_orphan(&self, pod: PodRef);
}

/// Which pods are this process's, and how to read them.
pub(super) struct Scope {
    /// Of the node, or of the fleet.
    pub(super) name: String,
    pub(super) namespace: Option<String>,
    /// The types of the conditions that extensions own.
    pub(super) extension_conditions: Vec<&'static str>,
}

/// A pod that this process sees for the first time.
pub(super) struct NewPod {
    pub(super) node: Arc<str>,
    pub(super) update: PodUpdate,
    pub(super) history: PodHistory,
}

/// A list under way. New pods wait for its end, so that pods that are gone free their resources first.
struct Listing {
    span: Span,
    seen: HashSet<PodUid>,
    new: Vec<NewPod>,
}

pub(super) struct Reconciler<M> {
    pods: M,
    scope: Scope,
    /// By node, the latest version of each new pod whose node is not served yet. A Node can come after its pods.
    waiting: HashMap<Arc<str>, HashMap<PodUid, Box<NewPod>>>,
    pending_inventory: Option<PendingTask>,
    pending_list: Option<PendingTask>,
}

impl<M: PodManager> Reconciler<M> {
    /// The node is not ready until this has both the inventory and a complete list.
    pub(super) fn new(pods: M, scope: Scope, readiness: &Readiness) -> Self {
        let pending_inventory = Some(readiness.wait_for("the backend's inventory"));
        Self {
            pods,
            scope,
            waiting: HashMap::new(),
            pending_inventory,
            pending_list: Some(readiness.wait_for("the list of pods")),
        }
    }

    /// Runs until `events` ends. Fails only if the backend rejects the node at the start.
    pub(super) async fn run<E: Display>(
        mut self,
        mut events: impl Stream<Item = Result<Event<WatchedPod>, E>> + Unpin,
    ) -> Result<()> {
        let first = self.begin_listing();
        let mut first_inventory = Some(inventory(&self.pods).instrument(first.span.clone()).await?);
        self.pending_inventory = None;

        let mut listing = Some(first);
        let mut _orphan_check = None;
        let mut last_warning = None;
        loop {
            let event = tokio::select! {
                // During a list, a waiting pod may be among its new ones too.
                nodes = self.pods.newly_ready(), if listing.is_none() => {
                    self.add_waiting(nodes).await;
                    continue;
                }
                event = events.next() => event,
            };
            let Some(event) = event else { return Ok(()) };
            match event.map_err(|error| error.to_string()) {
                Ok(Event::Init) => {
                    let listing = listing.get_or_insert_with(|| self.begin_listing());
                    (listing.seen, listing.new) = Default::default();
                }
                Ok(Event::InitApply(pod)) => {
                    if let (Some(listing), Some(uid), Some(_)) = (&mut listing, pod.uid(), self.node_of(&pod)) {
                        listing.seen.insert(uid);
                        listing.new.extend(self.update_or_return_new(pod, UpdateSource::List));
                    }
                }
                Ok(Event::InitDone) => {
                    let Some(listing) = listing.take() else { continue };
                    let span = listing.span.clone();
                    self.finish_listing(listing, first_inventory.as_deref().unwrap_or_default()).await;
                    match first_inventory.take() {
                        Some(inventory) => {
                            self.pods.mark_synced();
                            remove_orphans(&self.pods, inventory, self.scope.namespace.as_deref(), &span);
                        }
                        None => _orphan_check = Some(self.check_for_orphans(span)),
                    }
                    (last_warning, self.pending_list) = (None, None);
                }
                Ok(Event::Apply(pod)) => {
                    // Those that have waited go first.
                    let node =
                        pod.node().and_then(|node| self.waiting.get_key_value(node)).map(|(node, _)| node.clone());
                    if let Some(node) = node.filter(|node| self.pods.served(node) == Served::Now) {
                        self.add_waiting([node].into()).await;
                    }
                    if let Some(pod) = self.update_or_return_new(pod, UpdateSource::Watch) {
                        self.add(pod, InBackend::No).await;
                    }
                }
                Ok(Event::Delete(pod)) => {
                    if let Some(uid) = pod.uid() {
                        self.stop_waiting(pod.node().unwrap_or_default(), &uid);
                        self.pods.mark_gone(&uid);
                    }
                }
                Err(message) => {
                    // A part of a list says nothing of which pods are gone.
                    if let Some(listing) = listing.take() {
                        telemetry::fail(&listing.span, &message);
                    }
                    if last_warning.as_ref() != Some(&message) {
                        tracing::warn!("cannot watch the pods of node {}, trying again: {message}", self.scope.name);
                    }
                    last_warning = Some(message);
                }
            }
        }
    }

    fn begin_listing(&self) -> Listing {
        let span = info_span!(
            parent: None,
            "node.reconcile",
            k8s.node.name = self.scope.name,
            pods.listed = Empty,
            pods.new = Empty,
            pods.gone = Empty,
            pods.held = Empty,
            pods.orphaned = Empty,
            otel.status_description = Empty,
        );
        Listing { span, seen: HashSet::new(), new: Vec::new() }
    }

    /// The pod's node, if that is or may become one of this process's.
    fn node_of(&self, pod: &WatchedPod) -> Option<Arc<str>> {
        pod.node().filter(|node| self.pods.served(node) != Served::Never).map(Into::into)
    }

    /// One that the backend has cannot wait, or it would pass for an orphan.
    async fn add(&mut self, pod: NewPod, in_backend: InBackend) {
        let uid = pod.update.manifest.id().uid.clone();
        if in_backend == InBackend::No && self.pods.served(&pod.node) != Served::Now {
            self.waiting.entry(pod.node.clone()).or_default().insert(uid, Box::new(pod));
        } else {
            self.stop_waiting(&pod.node, &uid);
            self.pods.add(pod, in_backend).await;
        }
    }

    fn stop_waiting(&mut self, node: &str, uid: &PodUid) {
        if self.waiting.get_mut(node).is_some_and(|pods| pods.remove(uid).is_some() && pods.is_empty()) {
            self.waiting.remove(node);
        }
    }

    async fn add_waiting(&mut self, nodes: HashSet<Arc<str>>) {
        let waiting = nodes.iter().filter_map(|node| self.waiting.remove(node)).flat_map(HashMap::into_values);
        let pods = waiting.map(|pod| *pod).collect();
        self.add_in_order(pods, &[]).await;
    }

    fn update_or_return_new(&self, pod: WatchedPod, source: UpdateSource) -> Option<NewPod> {
        let (node, is_known) = (self.node_of(&pod)?, self.pods.contains(&pod.uid()?));
        let ((pod, newer), conditions) = (pod.into_parts(), &self.scope.extension_conditions);
        let history = (!is_known).then(|| PodHistory::of(&pod, conditions));
        let update = PodUpdate::new(pod, conditions).and_then(|update| update.with_newer_fields(newer));
        let update = update.inspect_err(|error| tracing::warn!("a pod is ignored: {error}")).ok()?;
        match history {
            Some(history) => Some(NewPod { node, update, history }),
            None => {
                self.pods.update(update, source);
                None
            }
        }
    }

    /// Stops the pods that a complete list lacks, and then adds its new ones.
    async fn finish_listing(&mut self, Listing { span, seen, new }: Listing, inventory: &[PodRef]) {
        let gone: Vec<PodUid> = self.pods.uids().into_iter().filter(|uid| !seen.contains(uid)).collect();
        gone.iter().for_each(|uid| self.pods.mark_gone(uid));
        for (field, count) in [("pods.listed", seen.len()), ("pods.new", new.len()), ("pods.gone", gone.len())] {
            span.record(field, count as i64);
        }
        self.waiting = HashMap::new();
        self.add_in_order(new, inventory).await;
    }

    async fn add_in_order(&mut self, mut new: Vec<NewPod>, inventory: &[PodRef]) {
        let inventory: HashSet<&PodUid> = inventory.iter().map(|pod| &pod.uid).collect();
        let is_in_backend = |pod: &NewPod| inventory.contains(&pod.update.manifest.id().uid);
        // Pods that have started keep their resources. The others get what is left, oldest first, after any resize.
        new.sort_by_key(|pod| {
            let has_started = is_in_backend(pod) || pod.history.any_container_started();
            (
                !has_started,
                pod.history.has_resize_condition,
                pod.history.created,
                pod.update.status_version.resource_version,
            )
        });
        for pod in new {
            let in_backend = if is_in_backend(&pod) { InBackend::Yes } else { InBackend::No };
            self.add(pod, in_backend).await;
        }
    }

    /// After a relist, asks the backend for its inventory again. The watch does not wait for the answer.
    fn check_for_orphans(&self, span: Span) -> AbortOnDropHandle<()> {
        let (pods, namespace) = (self.pods.clone(), self.scope.namespace.clone());
        let parent = span.clone();
        let check = async move {
            // The backend has accepted this node before, so a rejection now is an outage, and pods run on.
            let mut backoff = Backoff::backend();
            loop {
                match inventory(&pods).await {
                    Ok(inventory) => return remove_orphans(&pods, inventory, namespace.as_deref(), &span),
                    Err(_) => backoff.pause().await,
                }
            }
        };
        AbortOnDropHandle::new(tokio::spawn(check.instrument(parent)))
    }
}

/// Asks the backend for its pods until it answers, or rejects the node.
async fn inventory(pods: &impl PodManager) -> Result<Vec<PodRef>> {
    let mut backoff = Backoff::backend();
    loop {
        match pods.inventory().await {
            Err(error) if error.kind() != ErrorKind::Rejected => backoff.pause().await,
            outcome => return outcome,
        }
    }
}

/// Call it only after a complete list. Pods outside the watched namespace were not listed, so they are left alone.
fn remove_orphans(pods: &impl PodManager, mut inventory: Vec<PodRef>, namespace: Option<&str>, span: &Span) {
    span.record("pods.held", inventory.len() as i64);
    inventory.retain(|pod| namespace.is_none_or(|watched| *pod.namespace == *watched) && !pods.contains(&pod.uid));
    span.record("pods.orphaned", inventory.len() as i64);
    inventory.into_iter().for_each(|pod| pods.remove_orphan(pod));
}
