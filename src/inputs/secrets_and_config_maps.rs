//! Secrets and ConfigMaps: one watch for each name that is in use, shared by its pods.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};
use outrigger_contract::{Data, PodRef, PodUid, Result, Sensitive};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::cached::{self, Cached};
use crate::client;

/// Nearly every pod mounts this ConfigMap, so its watch outlasts a namespace's last pod, for the next one.
const CLUSTER_CA: &str = "kube-root-ca.crt";
const CLUSTER_CA_LINGER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    ConfigMap,
    Secret,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key {
    kind: Kind,
    namespace: Arc<str>,
    name: Arc<str>,
}

type Content = Cached<Option<Arc<Data>>>;

struct SharedWatch {
    content: watch::Receiver<Content>,
    pods: HashMap<PodUid, watch::Sender<()>>,
    _task: AbortOnDropHandle<()>,
    /// Ends the watch, unless a pod comes first.
    expiry: Option<AbortOnDropHandle<()>>,
}

pub(super) struct Objects {
    client: Client,
    /// A backend may drop a pod on a thread of its own.
    runtime: tokio::runtime::Handle,
    watched: Mutex<HashMap<Key, SharedWatch>>,
}

/// One pod's interest in one object. The watch ends with the last.
pub(super) struct Subscription {
    objects: Arc<Objects>,
    key: Key,
    pod: PodUid,
    content: watch::Receiver<Content>,
}

impl Objects {
    pub(super) fn new(client: Client) -> Arc<Self> {
        Arc::new(Self { client, runtime: tokio::runtime::Handle::current(), watched: Mutex::default() })
    }

    pub(super) fn subscribe(
        self: &Arc<Self>,
        kind: Kind,
        pod: &PodRef,
        name: &str,
        changed: watch::Sender<()>,
    ) -> Subscription {
        let key = Key { kind, namespace: pod.namespace.clone(), name: name.into() };
        let mut all = self.watched.lock();
        let watched = all.entry(key.clone()).or_insert_with(|| {
            let (publisher, content) = watch::channel(Cached::Unknown(None));
            let task = tokio::spawn(self.clone().run_watch(key.clone(), publisher));
            SharedWatch { content, pods: HashMap::new(), _task: AbortOnDropHandle::new(task), expiry: None }
        });
        watched.pods.insert(pod.uid.clone(), changed);
        watched.expiry = None;
        Subscription { objects: self.clone(), key, pod: pod.uid.clone(), content: watched.content.clone() }
    }

    async fn run_watch(self: Arc<Self>, key: Key, publisher: watch::Sender<Content>) {
        let began = tokio::time::Instant::now();
        let mut versions = self.versions(&key);
        while let Some(version) = versions.next().await {
            let content = match version {
                Ok(data) => Cached::Value(data.map(Arc::new)),
                Err(error) => {
                    publisher.send_modify(|state| state.note_failure(error));
                    continue;
                }
            };
            let before = publisher.send_replace(content.clone());
            let awaited = matches!(before, Cached::Unknown(_)) && cached::is_awaited(began);
            if before != content && !awaited {
                let all = self.watched.lock();
                all.get(&key).iter().flat_map(|watched| watched.pods.values()).for_each(|pod| pod.send_replace(()));
            }
        }
    }

    async fn expire(self: Arc<Self>, key: Key) {
        tokio::time::sleep(CLUSTER_CA_LINGER).await;
        let mut all = self.watched.lock();
        if all.get(&key).is_some_and(|watched| watched.pods.is_empty()) {
            all.remove(&key);
        }
    }

    fn versions(&self, key: &Key) -> BoxStream<'static, Result<Option<Data>>> {
        let client = self.client.clone();
        match key.kind {
            Kind::ConfigMap => client::watch_one(Api::<ConfigMap>::namespaced(client, &key.namespace), &key.name)
                .map_ok(|found| found.map(config_map_data))
                .boxed(),
            Kind::Secret => client::watch_one(Api::<Secret>::namespaced(client, &key.namespace), &key.name)
                .map_ok(|found| found.map(secret_data))
                .boxed(),
        }
    }
}

impl Subscription {
    pub(super) async fn current(&self) -> Result<Option<Arc<Data>>> {
        let what = format!("{:?} {}/{}", self.key.kind, self.key.namespace, self.key.name);
        cached::read(self.content.clone(), &what, Clone::clone).await
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut all = self.objects.watched.lock();
        let Some(watched) = all.get_mut(&self.key) else { return };
        watched.pods.remove(&self.pod);
        if !watched.pods.is_empty() {
            return;
        }
        if (self.key.kind, &*self.key.name) == (Kind::ConfigMap, CLUSTER_CA) {
            let expiry = self.objects.runtime.spawn(self.objects.clone().expire(self.key.clone()));
            watched.expiry = Some(AbortOnDropHandle::new(expiry));
        } else {
            all.remove(&self.key);
        }
    }
}

fn entries<T>(map: Option<BTreeMap<String, T>>, bytes: fn(T) -> Bytes) -> BTreeMap<String, Sensitive<Bytes>> {
    map.into_iter().flatten().map(|(key, value)| (key, Sensitive(bytes(value)))).collect()
}

pub(crate) fn config_map_data(map: ConfigMap) -> Data {
    let mut data = Data::default();
    data.entries = entries(map.data, Bytes::from);
    data.binary = entries(map.binary_data, |value| value.0.into());
    data
}

pub(crate) fn secret_data(secret: Secret) -> Data {
    let mut data = Data::default();
    data.entries = entries(secret.data, |value| value.0.into());
    data
}
