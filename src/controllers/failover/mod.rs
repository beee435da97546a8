//! Force-deletes pods that hold a shared volume on a dead node, so that they are replaced.

mod cache;
mod history;
mod rate_limit;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, Node, PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use outrigger_contract::{Event, PodRef, PodUid};
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior};
use tracing::Instrument;

use self::cache::{Cache, Candidate, NodeReadiness, Store};
use self::history::History;
use self::rate_limit::{RateLimit, WINDOW};
use crate::client::{self, with_deadline};
use crate::events::Events;
use crate::pods::Now;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::{self, PodTrace, pod_span};

/// The source of its events.
const COMPONENT: &str = "outrigger-failover";
const PROVISIONER_ANNOTATION: &str = "volume.kubernetes.io/storage-provisioner";
/// How often the cache is checked. That takes no request.
const PERIOD: Duration = Duration::from_millis(500);
/// How long a pod that was spared, or whose check failed, is left alone unless it changes.
const RECHECK_PERIOD: Duration = Duration::from_secs(10);

/// What the flags of `outrigger failover` say.
pub(crate) struct Policy {
    /// How long a node must have been not Ready.
    pub(crate) after: Duration,
    /// The provisioners whose claims qualify a pod.
    pub(crate) provisioners: Vec<String>,
    /// A label selector for pods. Empty selects all.
    pub(crate) selector: String,
    pub(crate) dry_run: bool,
    pub(crate) max_per_minute: u16,
    pub(crate) max_unready_percent: u8,
}

/// A refusal will not pass by itself, so it ends the start. An outage is waited out.
fn fail_if_refused<T>(reply: kube::Result<T>) -> anyhow::Result<()> {
    match reply {
        Err(error) if !client::is_outage(&error) => Err(client::describe_as(client::explain(&error), error)),
        _ => Ok(()),
    }
}

/// Keeps one part of `cache` up to date.
async fn watch_into<K, V>(
    api: Api<K>,
    config: watcher::Config,
    cache: &Mutex<Cache>,
    part: fn(&mut Cache) -> &mut Store<V>,
    summarize: fn(&K) -> Option<V>,
) where
    K: Resource<DynamicType = ()> + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let mut changes = client::watch_logging_errors(api, config, None);
    while let Some(change) = changes.next().await {
        part(&mut cache.lock()).apply(change, summarize);
    }
}

pub(crate) struct Controller {
    client: Client,
    events: Events,
    history: History,
    started: Instant,
    policy: Policy,
}

impl Controller {
    /// Fails if the API server refuses to list nodes or pods.
    pub(crate) async fn new(client: Client, metrics: &Arc<Metrics>, policy: Policy) -> anyhow::Result<Self> {
        let (nodes, pods) = (Api::<Node>::all(client.clone()), Api::<Pod>::all(client.clone()));
        let first = ListParams::default().limit(1);
        fail_if_refused(with_deadline(nodes.list_metadata(&first)).await).context("cannot list nodes")?;
        fail_if_refused(with_deadline(pods.list_metadata(&first.labels(&policy.selector))).await)
            .context("cannot list pods by --selector")?;
        let events = Events::start(&client, COMPONENT, "", metrics);
        Ok(Self { history: History::new(client.clone()), started: Instant::now(), client, events, policy })
    }

    /// Runs until it is dropped.
    pub(crate) async fn run(&self) {
        let (nodes, pods) = (Api::<Node>::all(self.client.clone()), Api::<Pod>::all(self.client.clone()));
        let selected = watcher::Config::default().labels(&self.policy.selector);
        let cache = Mutex::new(Cache::default());
        tokio::select! {
            () = watch_into(nodes, watcher::Config::default(), &cache, |cache| &mut cache.nodes, NodeReadiness::of) => {}
            () = watch_into(pods, selected, &cache, |cache| &mut cache.pods, Candidate::of) => {}
            () = self.reconcile_periodically(&cache) => {}
        }
    }

    async fn restore_rate_limit(&self) -> RateLimit {
        let limit = self.policy.max_per_minute.into();
        match self.history.read().await {
            Ok(times) => RateLimit::after(limit, times, Now::read()),
            Err(error) => {
                let cause = client::explain(&error);
                tracing::warn!(
                    "deleting nothing for a minute, since the events of earlier deletions cannot be listed: {cause}"
                );
                RateLimit::exhausted(limit, Now::read())
            }
        }
    }

    /// A deletion that cannot be recorded goes ahead only once this process is a minute old. So the cap holds however
    /// often a process that may not write events is restarted.
    async fn record_deletion(&self, pod: &PodRef, node: &Node) -> kube::Result<()> {
        if self.policy.dry_run {
            return Ok(());
        }
        match self.history.record(pod, node.object_ref(&())).await {
            Err(error) if self.started.elapsed() >= WINDOW => {
                let cause = client::explain(&error);
                tracing::warn!(
                    "cannot create an event for the deletion of pod {}/{}: {cause}",
                    pod.namespace,
                    pod.name
                );
                Ok(())
            }
            outcome => outcome,
        }
    }

    async fn reconcile_periodically(&self, cache: &Mutex<Cache>) {
        let Policy { after, max_unready_percent, dry_run, .. } = self.policy;
        let mut rate_limit = self.restore_rate_limit().await;
        tracing::info!(dry_run, "watching for nodes that have not been Ready for {after:?}");
        // When each pod was last looked at, and what it was like then.
        let mut checked = HashMap::<PodUid, (Instant, Arc<Candidate>)>::new();
        let mut done = HashSet::new();
        let (mut was_mass_outage, mut mass_outage_ended) = (false, None::<Instant>);
        let mut ticks = tokio::time::interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let is_mass_outage = || cache.lock().is_mass_outage(max_unready_percent);
            match (std::mem::replace(&mut was_mass_outage, is_mass_outage()), was_mass_outage) {
                (false, true) => {
                    tracing::warn!("over {max_unready_percent}% of the nodes are not Ready: deleting nothing")
                }
                (true, false) => {
                    // After a network fault the nodes report back one by one, and the last are alive too.
                    mass_outage_ended = Some(Instant::now());
                    tracing::info!("enough nodes are Ready again: the others get {after:?} to follow");
                }
                _ => {}
            }
            let on_dead_nodes = cache.lock().on_dead_nodes(Timestamp::now(), after);
            let current: HashSet<_> = on_dead_nodes.iter().map(|candidate| &candidate.pod.uid).collect();
            done.retain(|uid| current.contains(uid));
            checked.retain(|_, (at, _)| at.elapsed() < RECHECK_PERIOD);
            for candidate in &on_dead_nodes {
                let uid = &candidate.pod.uid;
                if done.contains(uid) || checked.get(uid).is_some_and(|(_, seen)| seen == candidate) {
                    continue;
                }
                if is_mass_outage()
                    || mass_outage_ended.is_some_and(|at| at.elapsed() < after)
                    || !rate_limit.allows(Instant::now())
                {
                    break;
                }
                checked.insert(uid.clone(), (Instant::now(), candidate.clone()));
                match self.fail_over(candidate, &mut rate_limit).await {
                    Ok(true) => drop(done.insert(uid.clone())),
                    Ok(false) => {}
                    Err(error) => {
                        let pod = &candidate.pod;
                        tracing::warn!("pod {}/{} stays for now: {}", pod.namespace, pod.name, client::explain(&error));
                    }
                }
            }
        }
    }

    /// Checks the pod's claims, its events and its node, and deletes the pod if they qualify. Returns whether they did.
    async fn fail_over(&self, candidate: &Candidate, rate_limit: &mut RateLimit) -> kube::Result<bool> {
        let Some(claim) = self.shared_claim(candidate).await? else { return Ok(false) };
        if !candidate.marked_not_ready && !self.has_node_not_ready_event(candidate).await? {
            return Ok(false);
        }
        let Some((node, _)) = self.node_if_down(&candidate.node).await? else { return Ok(false) };
        // Counted before it is sent: a deletion whose reply is lost has happened all the same.
        self.record_deletion(&candidate.pod, &node).await?;
        rate_limit.record(Instant::now());
        // The Node is read last, since it may have come back meanwhile.
        let Some((_, since)) = self.node_if_down(&candidate.node).await? else { return Ok(false) };
        let reason =
            format!("node {} has not been Ready since {since}, and the pod holds claim {claim}", candidate.node);
        self.delete(candidate, &reason).await.map(|()| true)
    }

    /// The Node as the API server has it, and since when it is not Ready, if that is long enough.
    async fn node_if_down(&self, name: &str) -> kube::Result<Option<(Node, Timestamp)>> {
        let node = with_deadline(Api::<Node>::all(self.client.clone()).get_opt(name)).await?;
        let since = |node: &Node| NodeReadiness::of(node)?.down_for(self.policy.after, Timestamp::now());
        Ok(node.and_then(|node| since(&node).map(|since| (node, since))))
    }

    async fn shared_claim<'a>(&self, candidate: &'a Candidate) -> kube::Result<Option<&'a str>> {
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &candidate.pod.namespace);
        for name in &candidate.claims {
            let annotations =
                with_deadline(claims.get_metadata_opt(name)).await?.and_then(|claim| claim.metadata.annotations);
            let provisioner = annotations.and_then(|mut annotations| annotations.remove(PROVISIONER_ANNOTATION));
            if provisioner.is_some_and(|provisioner| self.policy.provisioners.contains(&provisioner)) {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    async fn has_node_not_ready_event(&self, Candidate { pod, .. }: &Candidate) -> kube::Result<bool> {
        let about = ListParams::default().fields(&format!("involvedObject.uid={},reason=NodeNotReady", pod.uid));
        let events = Api::<core::Event>::namespaced(self.client.clone(), &pod.namespace);
        Ok(!with_deadline(events.list_metadata(&about)).await?.items.is_empty())
    }

    async fn delete(&self, candidate: &Candidate, reason: &str) -> kube::Result<()> {
        let pod = &candidate.pod;
        if self.policy.dry_run {
            tracing::info!("dry run: would force-delete pod {}/{}: {reason}", pod.namespace, pod.name);
            return Ok(());
        }
        let trace = PodTrace::new(&pod.uid, candidate.traceparent.as_deref());
        let span = trace.step(pod_span!("pod.failover"), pod, &candidate.node);
        let this_pod = Preconditions { uid: Some(pod.uid.to_string()), resource_version: None };
        let at_once = DeleteParams::default().grace_period(0).preconditions(this_pod);
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        match with_deadline(pods.delete(&pod.name, &at_once)).instrument(span.clone()).await {
            Ok(_) => {
                span.record("k8s.pod.status.reason", "ForceDeleted");
                span.in_scope(|| tracing::warn!("force-deleted: {reason}"));
                self.events.record(pod, None, None, Event::warning("ForceDeleted", format!("Force-deleted: {reason}")));
                Ok(())
            }
            // It has gone, or another pod has its name.
            Err(error) if matches!(client::status_code(&error), Some(404 | 409)) => Ok(()),
            Err(error) => {
                telemetry::fail(&span, &client::explain(&error));
                Err(error)
            }
        }
    }
}
