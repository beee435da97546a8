//! Follows the pods that are bound to the node, and admits new ones.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Context as _;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodSpec;
use kube::Api;
use kube::runtime::watcher::{self, Event};
use outrigger_contract::{Cause, PodRef, PodUid, Reporter};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tracing::field::Empty;
use tracing::{Instrument, Span, info_span};

use super::entry::Entry;
use super::listed::ListedPod;
use super::observed::{Observed, Past};
use super::state::{Object, State};
use super::{Host, Synchronizer, admission, orphans};
use crate::telemetry::readiness::{Awaited, Readiness};
use crate::{client, heap, telemetry};

/// A page is parsed whole, so its size sets the peak of memory.
const PAGE_SIZE: u32 = 100;

/// A list under way. New pods wait for its end, when those that have gone have made room.
struct Listing {
    span: Span,
    seen: HashSet<PodUid>,
    new: Vec<Newcomer>,
}

/// A pod that this process sees for the first time.
struct Newcomer {
    host: Arc<Host>,
    observed: Observed,
    past: Past,
}

impl Synchronizer {
    /// Runs without end, unless the backend rejects the node.
    pub(crate) fn run(self: Arc<Self>, readiness: &Readiness) -> impl Future<Output = anyhow::Result<()>> + use<> {
        self.follow(readiness.wait_for("the backend's inventory"), Some(readiness.wait_for("the list of pods")))
    }

    async fn follow(self: Arc<Self>, recovery: Awaited, mut first_list: Option<Awaited>) -> anyhow::Result<()> {
        let mut listing = Some(self.begin_listing());
        let span = listing.as_ref().map_or_else(Span::none, |listing| listing.span.clone());
        let held = orphans::inventory(&self).instrument(span).await.context("the backend cannot serve this node")?;
        let mut first_inventory: Option<HashMap<PodUid, PodRef>> =
            Some(held.into_iter().map(|pod| (pod.uid.clone(), pod)).collect());
        drop(recovery);

        let (client, node) = (self.parts.client.clone(), &self.parts.identity.node);
        let api: Api<ListedPod> = match &self.parts.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        let selector = match self.hosts.keys().next().filter(|_| self.hosts.len() == 1) {
            Some(only) => format!("spec.nodeName={only}"),
            // No selector takes a set of names, so a fleet gets every pod that has a node.
            None => "spec.nodeName!=".to_owned(),
        };
        let mut events = client::watch(api, watcher::Config::default().fields(&selector).page_size(PAGE_SIZE));
        let mut _later_inventory = None;
        let mut last_failure = None;
        let activity = Arc::new(Notify::new());
        let _tidying = AbortOnDropHandle::new(tokio::spawn(heap::tidy_after(activity.clone())));
        while let Some(event) = events.next().await {
            activity.notify_one();
            match event {
                Ok(Event::Init) => {
                    let listing = listing.get_or_insert_with(|| self.begin_listing());
                    (listing.seen, listing.new) = Default::default();
                }
                Ok(Event::InitApply(pod)) => {
                    if let (Some(listing), Some(uid), Some(_)) = (&mut listing, pod.uid(), self.host_of(&pod)) {
                        listing.seen.insert(uid);
                        listing.new.extend(self.observe(pod, true));
                    }
                }
                Ok(Event::InitDone) => {
                    let Some(listing) = listing.take() else { continue };
                    _later_inventory = self.reconcile(listing, first_inventory.take()).await;
                    (last_failure, _) = (None, first_list.take());
                    self.is_listed.send_replace(true);
                }
                Ok(Event::Apply(pod)) => {
                    if let Some(newcomer) = self.observe(pod, false) {
                        self.admit(newcomer, false).await;
                    }
                }
                Ok(Event::Delete(pod)) => {
                    if let Some(entry) = pod.uid().and_then(|uid| self.entry(&uid)) {
                        entry.update(|inner| inner.state.note_gone(Object::Gone, Timestamp::now()));
                    }
                }
                Err(error) => {
                    self.parts.metrics.count_error("watch");
                    if last_failure.as_ref() != Some(&error) {
                        tracing::warn!("cannot watch the pods of node {node}, trying again: {error}");
                    }
                    if let Some(listing) = listing.take() {
                        telemetry::fail(&listing.span, &error);
                    }
                    last_failure = Some(error);
                }
            }
        }
        Ok(())
    }

    fn begin_listing(&self) -> Listing {
        let span = info_span!(
            parent: None,
            "node.reconcile",
            k8s.node.name = self.parts.identity.node,
            pods.listed = Empty,
            pods.new = Empty,
            pods.gone = Empty,
            pods.held = Empty,
            pods.orphaned = Empty,
            otel.status_description = Empty,
        );
        Listing { span, seen: HashSet::new(), new: Vec::new() }
    }

    fn host_of(&self, pod: &ListedPod) -> Option<&Arc<Host>> {
        self.hosts.get(pod.node()?)
    }

    /// Passes a version of a known pod on to its entry, or returns a pod that is new.
    fn observe(&self, pod: ListedPod, relisted: bool) -> Option<Newcomer> {
        let (host, entry) = (self.host_of(&pod)?, self.entry(&pod.uid()?));
        let pod = pod.into();
        let past = entry.is_none().then(|| Past::of(&pod));
        let observed = Observed::new(pod).inspect_err(|error| tracing::warn!("a pod is ignored: {error}")).ok()?;
        match entry {
            Some(entry) => {
                let manifest = observed.manifest.clone();
                if entry.update(|inner| inner.state.observe(observed, relisted, Timestamp::now())) {
                    entry.show_extensions(&manifest.parse());
                }
                None
            }
            None => Some(Newcomer { host: host.clone(), observed, past: past? }),
        }
    }

    /// Brings the node in line with a complete list. After a relist, returns the task that asks the backend anew.
    async fn reconcile(
        self: &Arc<Self>,
        listing: Listing,
        inventory: Option<HashMap<PodUid, PodRef>>,
    ) -> Option<AbortOnDropHandle<()>> {
        let Listing { span, seen, mut new } = listing;
        let gone: Vec<Arc<Entry>> = self.entries().into_iter().filter(|entry| !seen.contains(&entry.id.uid)).collect();
        gone.iter().for_each(|entry| entry.update(|inner| inner.state.note_gone(Object::Gone, Timestamp::now())));
        for (field, count) in [("pods.listed", seen.len()), ("pods.new", new.len()), ("pods.gone", gone.len())] {
            span.record(field, count as i64);
        }

        let is_held =
            |observed: &Observed| inventory.as_ref().is_some_and(|held| held.contains_key(&observed.manifest.id().uid));
        // Pods that have begun keep their room; the others get what is left, oldest first.
        new.sort_by_key(|Newcomer { observed, past, .. }| {
            (!is_held(observed) && !has_begun(past), past.created, observed.revision.version)
        });
        for newcomer in new {
            let held = is_held(&newcomer.observed);
            self.admit(newcomer, held).await;
        }

        let (sync, counted) = (self.clone(), span.clone());
        let reap = move |held: Vec<PodRef>| {
            counted.record("pods.held", held.len() as i64);
            counted.record("pods.orphaned", orphans::reap(&sync, held) as i64);
        };
        if let Some(held) = inventory {
            self.parts.extensions.iter().for_each(|extension| extension.clone().listed());
            reap(held.into_values().collect());
            return None;
        }
        let sync = self.clone();
        let later = async move {
            // The backend has taken this node before, so a rejection now is an outage, and pods run on.
            let mut backoff = crate::client::retry::Backoff::backend();
            loop {
                match orphans::inventory(&sync).await {
                    Ok(held) => return reap(held),
                    Err(_) => backoff.pause().await,
                }
            }
        };
        Some(AbortOnDropHandle::new(tokio::spawn(later.instrument(span))))
    }

    async fn admit(self: &Arc<Self>, newcomer: Newcomer, held: bool) {
        let Newcomer { host, observed, past } = newcomer;
        let pod = observed.manifest.parse();
        let has_begun = has_begun(&past);
        let mut state = State::new(observed, past, held, Timestamp::now());
        let refusal = match &pod.spec {
            Some(spec) if !held && state.occupies_node() && state.stop_by.is_none() => {
                self.judge(&host, spec, has_begun).await.err()
            }
            _ => None,
        };
        if let Some(cause) = &refusal {
            state.reject(cause.clone());
        }
        let entry = Entry::start(self, host, state, &pod);
        if let Some(Cause { reason, message }) = refusal {
            entry.event(outrigger_contract::Event::warning(&reason, admission::detail(&message)));
        }
    }

    async fn judge(&self, host: &Host, spec: &PodSpec, has_begun: bool) -> Result<(), Cause> {
        self.support
            .check(spec)
            .map_err(|error| admission::rejection(error.reason().unwrap_or_default(), &error.to_string()))?;
        if has_begun {
            return Ok(());
        }
        let Host { node, ledger } = host;
        let fits = |view: &crate::node::NodeView| {
            admission::check_placement(spec, &node.name, &view.labels)?;
            ledger.lock().check(spec, &view.allocatable)
        };
        // The scheduler may have seen a new label or resource before our watch has.
        match fits(&node.view()) {
            Ok(()) => Ok(()),
            Err(_) => fits(&*node.fresh_view().await),
        }
    }
}

fn has_begun(past: &Past) -> bool {
    past.prior.as_ref().is_some_and(super::status::has_begun)
}
