//! Compares what the backend has left with the thresholds, and picks one pod at a time to evict.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use outrigger_contract::{ErrorKind, Event, PodUid, Pressure, Provider, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::evictor::{Evictor, wait_for};
use super::pressure::LastMet;
use super::ranking::{Use, is_critical, rank};
use super::thresholds::{self, Resource, Shortage, Threshold};
use super::{EVICTED, EvictionOptions, message};
use crate::events::Events;
use crate::node::ThresholdPressure;
use crate::pods::{PodHandle, PodLister, PodView};

const PERIOD: Duration = Duration::from_secs(10);
/// How long the next eviction waits for the last one to free its resource.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);
/// A pod whose files take longer to count is ranked as the worst.
const DISK_TIMEOUT: Duration = Duration::from_secs(30);
const DISK_MEASUREMENTS_AT_ONCE: usize = 4;

pub(crate) struct Monitor {
    /// A [`GuardedProvider`](crate::node::GuardedProvider), so every call has a deadline.
    provider: Arc<dyn Provider>,
    evictor: Arc<Evictor>,
    /// After the backend's first answer, only those whose signal it measures.
    thresholds: Vec<Threshold>,
    has_answered: bool,
    reserved_memory: u64,
    transition_period: Duration,
    last_met: LastMet,
    pressure: watch::Sender<ThresholdPressure>,
}

impl Monitor {
    /// Measures once, so that the Node's first status and the first admissions know of any pressure.
    pub(crate) async fn new(options: &EvictionOptions, provider: Arc<dyn Provider>, evictor: Arc<Evictor>) -> Self {
        let mut monitor = Self {
            provider,
            evictor,
            thresholds: options.thresholds(),
            has_answered: false,
            reserved_memory: options.reserved_memory(),
            transition_period: options.eviction_pressure_transition_period,
            last_met: LastMet::default(),
            pressure: watch::Sender::default(),
        };
        if !monitor.thresholds.is_empty() {
            monitor.evictor.prepare().await;
            monitor.observe().await;
        }
        monitor
    }

    pub(crate) fn pressure(&self) -> watch::Receiver<ThresholdPressure> {
        self.pressure.subscribe()
    }

    /// Never returns. With no threshold, it does nothing.
    pub(crate) async fn run(mut self, pods: PodLister, events: Arc<Events>, node: Arc<str>) {
        pods.wait_for_sync().await;
        while !self.thresholds.is_empty() {
            let mut has_evicted = false;
            for shortage in self.observe().await {
                let name = shortage.resource.name();
                events.record_on_node(
                    &node,
                    Event::warning("EvictionThresholdMet", format!("Attempting to reclaim {name}")),
                );
                if shortage.resource.pressure() == Pressure::Disk && self.reclaim_disk(shortage.resource).await {
                    continue;
                }
                match Box::pin(self.evict_one(shortage, &pods, &events)).await {
                    Ok(evicted) => has_evicted = evicted,
                    Err(error) => tracing::warn!("no pod is evicted for {name}, since their use is unknown: {error}"),
                }
                if has_evicted {
                    break;
                }
            }
            if !has_evicted {
                sleep(PERIOD).await;
            }
        }
        std::future::pending().await
    }

    /// Updates the pressure conditions, and returns one shortage for each resource that has any, memory first.
    async fn observe(&mut self) -> Vec<Shortage> {
        // The conditions stay as they are. The Node shows the backend's outage.
        let Ok(profile) = self.provider.profile().await else { return Vec::new() };
        let left = profile.availability;
        if !std::mem::replace(&mut self.has_answered, true) {
            for Threshold { name, .. } in self.thresholds.extract_if(.., |it| !left.contains_key(&it.signal)) {
                let backend = self.provider.name();
                tracing::warn!(
                    "--eviction-hard: the backend {backend} cannot measure {name}, so no pod is evicted for it"
                );
            }
        }
        let mut shortages = thresholds::shortages(&self.thresholds, &left);
        for threshold in &self.thresholds {
            if let Some(&machine) = left.get(&threshold.signal)
                && threshold.may_have_allocatable_shortage(machine, self.reserved_memory)
                && let Ok(used) = self.running_use(Resource::Memory).await
            {
                let used = used.values().fold(0, |sum, used| used.total.saturating_add(sum));
                shortages.extend(threshold.allocatable_shortage(machine, self.reserved_memory, used));
            }
        }
        shortages.sort_by_key(|shortage| shortage.resource);
        shortages.dedup_by_key(|shortage| shortage.resource);

        let met: Vec<Pressure> = shortages.iter().map(|shortage| shortage.resource.pressure()).collect();
        let holding = self.last_met.update(&met, self.transition_period, Instant::now());
        self.evictor.conditions.lock().clone_from(&holding);
        let decided = self.thresholds.iter().map(|threshold| threshold.resource.pressure()).collect();
        let pressure = ThresholdPressure { decided, holding };
        self.pressure.send_if_modified(|last| std::mem::replace(last, pressure) != *last);
        shortages
    }

    /// Has the backend delete what no pod needs, and returns whether that has ended the shortage.
    async fn reclaim_disk(&mut self, resource: Resource) -> bool {
        if let Err(error) = self.provider.reclaim_disk().await {
            tracing::warn!("the backend cannot free disk space: {error}");
        }
        self.observe().await.iter().all(|shortage| shortage.resource != resource)
    }

    /// The use of memory or processes, by the pods that have a running container.
    async fn running_use(&self, resource: Resource) -> Result<HashMap<PodUid, Use>> {
        let usage = self.provider.usage().await?;
        Ok(usage.pods.iter().map(|pod| (pod.uid.clone(), Use::of_running(pod, resource))).collect())
    }

    /// Leaves out a pod that cannot be measured, and fails if the backend can measure none.
    async fn disk_use(&self, uids: Vec<PodUid>, resource: Resource) -> Result<HashMap<PodUid, Use>> {
        let measure = |uid: PodUid| async move { (timeout(DISK_TIMEOUT, self.provider.disk_usage(&uid)).await, uid) };
        let mut outcomes = futures::stream::iter(uids).map(measure).buffer_unordered(DISK_MEASUREMENTS_AT_ONCE);
        let (mut used, mut failure) = (HashMap::new(), None);
        while let Some((outcome, uid)) = outcomes.next().await {
            match outcome {
                Ok(Ok(usage)) => drop(used.insert(uid, Use::of_disk(usage, resource))),
                Ok(Err(error)) => failure = Some(error),
                Err(_) => {}
            }
        }
        failure.filter(|_| used.is_empty()).map_or(Ok(used), Err)
    }

    /// Evicts the pod that ranks first, and waits until it has freed the resource. Returns whether there was one.
    async fn evict_one(&self, shortage: Shortage, pods: &PodLister, events: &Events) -> Result<bool> {
        let (resource, is_disk) = (shortage.resource, shortage.resource.pressure() == Pressure::Disk);
        let mut candidates = pods.handles();
        candidates.retain(|handle| is_evictable(&handle.view()));
        if candidates.is_empty() {
            return Ok(false);
        }
        let used = if is_disk {
            self.disk_use(candidates.iter().map(|handle| handle.id().uid.clone()).collect(), resource).await?
        } else {
            match self.running_use(resource).await {
                Err(error) if error.kind() == ErrorKind::Unsupported => HashMap::new(),
                outcome => outcome?,
            }
        };
        // Some may have ended while they were measured.
        let with_spec =
            |handle: PodHandle| Some(handle.view()).filter(is_evictable)?.pod.spec.map(|spec| (handle, spec));
        // A pod with no running container uses next to no memory or processes.
        let nothing = Use::default();
        let use_of = |handle: &PodHandle| used.get(&handle.id().uid).or((!is_disk).then_some(&nothing));
        let first = candidates
            .into_iter()
            .filter_map(with_spec)
            .min_by_key(|(handle, spec)| rank(resource, spec, use_of(handle)));
        let Some((handle, spec)) = first else { return Ok(false) };

        let pod = handle.id();
        let (message, annotations) = message::explain(shortage, &pod.name, &spec, used.get(&pod.uid));
        tracing::warn!("evicting pod {}/{}: {}", pod.namespace, pod.name, message.trim_end());
        self.evictor.evict(&handle, message.clone()).await;
        events.record_annotated(pod, handle.node().clone(), annotations, Event::warning(EVICTED, message));
        // Its logs take up the disk until the backend has removed it.
        let has_freed = |view: &PodView| view.report.finished && !(is_disk && view.is_in_backend);
        let _ = timeout(CLEANUP_TIMEOUT, wait_for(&handle, has_freed)).await;
        Ok(true)
    }
}

fn is_evictable(view: &PodView) -> bool {
    view.is_in_backend && !view.report.finished && !view.is_evicted && !view.pod.spec.as_ref().is_some_and(is_critical)
}
