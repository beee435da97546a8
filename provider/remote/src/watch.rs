//! One watch of pods and one of events in each remote namespace.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Config, watcher};
use kube::{Api, Resource};
use outrigger_contract::{Error, Event, PodUid, Result, k8s};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::backend::Shared;
use crate::cluster::{Cluster, Failure, backoff, unless_absent};
use crate::names;
use crate::remote_pod::RemotePod;

const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// `None` until the pod has been seen.
pub(crate) type Observed = watch::Receiver<Option<Arc<RemotePod>>>;
/// `None` until a watch has first listed or failed.
pub(crate) type Listed = watch::Sender<Option<Result<()>>>;

/// The node's remote pods.
#[derive(Default)]
pub(crate) struct PodCache(Mutex<HashMap<PodUid, watch::Sender<Option<Arc<RemotePod>>>>>);

impl PodCache {
    pub(crate) fn observe(&self, uid: &PodUid) -> Observed {
        self.0.lock().entry(uid.clone()).or_default().subscribe()
    }

    pub(crate) fn get(&self, uid: &PodUid) -> Option<Arc<RemotePod>> {
        self.0.lock().get(uid)?.borrow().clone().filter(|pod| !pod.is_missing)
    }

    pub(crate) fn list(&self) -> Vec<Arc<RemotePod>> {
        self.0.lock().values().filter_map(|pod| pod.borrow().clone()).filter(|pod| !pod.is_missing).collect()
    }

    /// Drops the entry of a pod that has gone, unless someone observes it.
    pub(crate) fn prune(&self, uid: &PodUid) {
        let mut all = self.0.lock();
        let is_absent = |pod: &Option<Arc<RemotePod>>| pod.as_ref().is_none_or(|pod| pod.is_missing);
        if all.get(uid).is_some_and(|entry| entry.is_closed() && is_absent(&entry.borrow())) {
            all.remove(uid);
        }
    }

    /// A request's answer and the watch can overtake each other, so only what is newer counts.
    fn store(&self, mut pod: RemotePod) {
        let uid = pod.id.uid.clone();
        self.0.lock().entry(uid.clone()).or_default().send_if_modified(|known| {
            let is_news = known.as_ref().is_none_or(|known| {
                pod.version > known.version || (pod.version == known.version && (pod.is_watched || known.is_missing))
            });
            pod.deleted_at = pod.deleted_at.into_iter().chain(known.as_ref().and_then(|it| it.deleted_at)).min();
            is_news.then(|| *known = Some(Arc::new(pod))).is_some()
        });
        self.prune(&uid);
    }

    fn mark_missing(&self, pod: &RemotePod) {
        self.store(RemotePod { is_missing: true, is_watched: true, ..pod.clone() });
    }

    /// Asks the API server itself, and returns whether the pod exists.
    pub(crate) async fn refresh(&self, cluster: &Cluster, namespace: &str, uid: &PodUid) -> Result<bool> {
        let found = cluster.call("read the pod", cluster.pods(namespace).get(&names::pod(uid))).await;
        let found = unless_absent(found)?.and_then(|pod| RemotePod::of(pod, false));
        if found.is_none() {
            self.get(uid).filter(|known| known.namespace == namespace).inspect(|known| self.mark_missing(known));
        }
        Ok(found.map(|pod| self.store(pod)).is_some())
    }
}

async fn watch_forever<K>(api: Api<K>, config: Config, listed: Listed, mut handle: impl FnMut(watcher::Event<K>))
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let (mut events, mut pauses, mut last_error) = (pin!(watcher(api, config)), backoff(LONGEST_PAUSE), None);
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => {
                let is_listed = matches!(event, watcher::Event::InitDone);
                if is_listed || matches!(event, watcher::Event::Apply(_)) {
                    (pauses, last_error) = (backoff(LONGEST_PAUSE), None);
                }
                handle(event);
                is_listed.then(|| listed.send_replace(Some(Ok(()))));
            }
            Err(error) => {
                let error = Error::from(Failure::new(&format!("watch {}", K::plural(&())), &error));
                if last_error.replace(error.clone()).as_ref() != Some(&error) {
                    tracing::warn!("{error}");
                }
                if !matches!(*listed.borrow(), Some(Ok(()))) {
                    listed.send_replace(Some(Err(error)));
                }
                tokio::time::sleep(pauses.next().unwrap_or_default()).await;
            }
        }
    }
}

pub(crate) async fn watch_pods(shared: Arc<Shared>, namespace: String, selector: String, listed: Listed) {
    let (cache, mut unlisted) = (&shared.pods, HashSet::new());
    let handle = |event| match event {
        watcher::Event::Init => {
            unlisted =
                cache.list().iter().filter(|pod| pod.namespace == namespace).map(|it| it.id.uid.clone()).collect();
        }
        watcher::Event::InitApply(pod) | watcher::Event::Apply(pod) => {
            if let Some(pod) = RemotePod::of(pod, true) {
                unlisted.remove(&pod.id.uid);
                cache.store(pod);
            }
        }
        watcher::Event::Delete(pod) => RemotePod::of(pod, true).iter().for_each(|pod| cache.mark_missing(pod)),
        watcher::Event::InitDone => {
            unlisted.drain().filter_map(|uid| cache.get(&uid)).for_each(|pod| cache.mark_missing(&pod));
        }
    };
    watch_forever(shared.cluster.pods(&namespace), Config::default().labels(&selector), listed, handle).await;
}

/// Repeats the remote pods' events at home, but for those that a list brings, which may have been repeated before.
pub(crate) async fn watch_events(shared: Arc<Shared>, namespace: String, listed: Listed) {
    let repeat = |event: k8s::Event| {
        let (id, reporter) = shared.reporter_of(&names::uid_of(&event.involved_object.name?)?)?;
        let reason = event.reason.filter(|reason| reason != "Scheduled")?;
        let message = names::at_home(&event.message.unwrap_or_default(), &id);
        let new = if event.type_.as_deref() == Some("Normal") { Event::normal } else { Event::warning };
        let mut repeated = new(&reason, message);
        let path = event.involved_object.field_path.unwrap_or_default();
        repeated.container = path.strip_suffix('}').and_then(|path| path.split_once('{')).map(|(_, name)| name.into());
        reporter.event(repeated);
        Some(())
    };
    let api = Api::namespaced(shared.cluster.client.clone(), &namespace);
    let handle = |event| {
        if let watcher::Event::Apply(event) = event {
            repeat(event);
        }
    };
    watch_forever(api, Config::default().fields("involvedObject.kind=Pod"), listed, handle).await;
}
