//! The ConfigMaps and Secrets that a remote pod has beside it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::{StreamExt, stream};
use k8s_openapi::ByteString;
use kube::Api;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, ObjectMeta, Patch, PatchParams};
use outrigger_contract::k8s::{ConfigMap, Pod, Secret};
use outrigger_contract::{Error, Inputs, PodRef, PodUid, Result, Sensitive, downward_api};
use parking_lot::Mutex;
use serde_json::json;

use crate::cluster::{Cluster, Failure, unless_absent};
use crate::names::{self, Owner};
use crate::translate::{OwnValue, ROOT_CA, Sources, Use};

/// Of one pod. Each object has 1 MiB at most.
const MAX_OBJECTS: usize = 256;
pub(crate) const AT_ONCE: usize = 8;
/// The key of each kind of pull secret, and its type.
const PULL_KEYS: [(&str, &str); 2] =
    [(".dockerconfigjson", "kubernetes.io/dockerconfigjson"), (".dockercfg", "kubernetes.io/dockercfg")];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Kind {
    ConfigMap,
    Secret,
}

/// A kind, and a name in the other cluster.
pub(crate) type CopyName = (Kind, String);

/// It has no `Debug`, since it may be secret.
#[derive(Default, Hash)]
pub(crate) struct Content {
    pub(crate) entries: BTreeMap<String, Bytes>,
    binary: BTreeMap<String, Bytes>,
    secret_type: Option<&'static str>,
}

impl Content {
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

/// What each copy should hold now: nothing if home has no such object, or an error if that is not known.
pub(crate) async fn fetch(
    uid: &PodUid,
    pod: &Pod,
    sources: &Sources,
    inputs: &dyn Inputs,
) -> Result<Vec<(CopyName, Result<Option<Content>>)>> {
    if sources.objects.len() > MAX_OBJECTS {
        let message =
            format!("the pod uses more than {MAX_OBJECTS} ConfigMaps and Secrets, which is this node's limit");
        return Err(Error::rejected(message).with_reason("Unsupported"));
    }
    let mut fetches = Vec::new();
    for ((kind, name), used) in &sources.objects {
        fetches.push(async move { ((*kind, names::copy(uid, name)), object(*kind, name, used, inputs).await) });
    }
    let objects = stream::iter(fetches).buffered(AT_ONCE).collect::<Vec<_>>();
    let (mut all, own) = tokio::join!(objects, own_secret(pod, &sources.own, inputs));
    all.extend((!sources.own.is_empty()).then(|| ((Kind::Secret, names::pod(uid)), own.map(Some))));
    Ok(all)
}

async fn object(kind: Kind, name: &str, used: &Use, inputs: &dyn Inputs) -> Result<Option<Content>> {
    let data = if kind == Kind::Secret { inputs.secret(name) } else { inputs.config_map(name) }.await?;
    let Some(data) = data else { return Ok(None) };
    let login = PULL_KEYS.into_iter().find(|(key, _)| used.is_for_pulls && data.entries.contains_key(*key));
    let is_used = |key: &str| used.is_whole || used.keys.contains(key) || login.is_some_and(|login| login.0 == key);
    let pick = |all: &BTreeMap<String, Sensitive<Bytes>>| {
        all.iter().filter(|(key, _)| is_used(key)).map(|(key, value)| (key.clone(), value.0.clone())).collect()
    };
    Ok(Some(Content { entries: pick(&data.entries), binary: pick(&data.binary), secret_type: login.map(|it| it.1) }))
}

async fn own_secret(pod: &Pod, values: &BTreeMap<String, OwnValue>, inputs: &dyn Inputs) -> Result<Content> {
    let mut fetches = Vec::new();
    for (key, value) in values {
        fetches.push(async move {
            let bytes = match value {
                OwnValue::Token(request) => Some(inputs.token(request).await?.0),
                OwnValue::Field(path) => Some(downward_api::metadata(pod, path)?.into()),
                OwnValue::RootCa(key) => {
                    inputs.config_map(ROOT_CA).await?.and_then(|map| Some(map.entries.get(key)?.0.clone()))
                }
            };
            Ok(bytes.map(|bytes| (key.clone(), bytes)))
        });
    }
    let entries: Vec<Result<_>> = stream::iter(fetches).buffered(AT_ONCE).collect().await;
    Ok(Content {
        entries: entries.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?,
        ..Content::default()
    })
}

/// A pod's copies that exist, or may.
#[derive(Clone)]
pub(crate) struct PodCopies {
    pub(crate) id: PodRef,
    namespace: String,
    names: BTreeSet<CopyName>,
}

/// Those of all the node's pods.
#[derive(Default)]
pub(crate) struct Copies {
    by_pod: Mutex<HashMap<PodUid, PodCopies>>,
    last_write_succeeded: AtomicBool,
}

fn api(cluster: &Cluster, kind: Kind, namespace: &str) -> Api<DynamicObject> {
    let resource =
        if kind == Kind::Secret { ApiResource::erase::<Secret>(&()) } else { ApiResource::erase::<ConfigMap>(&()) };
    Api::namespaced_with(cluster.client.clone(), namespace, &resource)
}

fn manifest(kind: Kind, metadata: ObjectMeta, content: &Content) -> serde_json::Value {
    let encoded = |all: &BTreeMap<String, Bytes>| {
        Some(all.iter().map(|(key, value)| (key.clone(), ByteString(value.to_vec()))).collect())
    };
    if kind == Kind::Secret {
        let type_ = content.secret_type.map(Into::into);
        return json!(Secret { metadata, data: encoded(&content.entries), type_, ..Secret::default() });
    }
    let text = content.entries.iter().map(|(key, value)| (key.clone(), String::from_utf8_lossy(value).into_owned()));
    json!(ConfigMap { metadata, data: Some(text.collect()), binary_data: encoded(&content.binary), immutable: None })
}

impl Copies {
    fn note(&self, id: &PodRef, namespace: &str, name: CopyName) {
        let new = || PodCopies { id: id.clone(), namespace: namespace.into(), names: BTreeSet::new() };
        self.by_pod.lock().entry(id.uid.clone()).or_insert_with(new).names.insert(name);
    }

    pub(crate) fn are_accepted(&self) -> bool {
        self.last_write_succeeded.load(Ordering::Relaxed)
    }

    pub(crate) fn of(&self, uid: &PodUid) -> Option<PodCopies> {
        self.by_pod.lock().get(uid).cloned()
    }

    pub(crate) fn restore(&self, copies: PodCopies) {
        self.by_pod.lock().insert(copies.id.uid.clone(), copies);
    }

    pub(crate) fn pods(&self) -> Vec<PodRef> {
        self.by_pod.lock().values().map(|copies| copies.id.clone()).collect()
    }

    /// Learns of those that an earlier process has made.
    pub(crate) async fn list(&self, cluster: &Cluster, owner: &Owner, namespace: &str) -> Result<()> {
        for kind in [Kind::ConfigMap, Kind::Secret] {
            let (api, own) = (api(cluster, kind, namespace), ListParams::default().labels(&owner.selector()));
            for object in cluster.call(&format!("list {kind:?}s"), api.list_metadata(&own)).await? {
                if let Some((id, name)) = names::home_pod(&object.metadata).zip(object.metadata.name) {
                    self.note(&id, namespace, (kind, name));
                }
            }
        }
        Ok(())
    }

    /// Creates or replaces a copy.
    pub(crate) async fn write(
        &self,
        cluster: &Cluster,
        (owner, id, namespace): (&Owner, &PodRef, &str),
        (kind, name): &CopyName,
        content: &Content,
    ) -> Result<(), Failure> {
        self.note(id, namespace, (*kind, name.clone()));
        let (api, options) = (api(cluster, *kind, namespace), PatchParams::apply("outrigger").force());
        let write = async {
            let patch = Patch::Apply(manifest(*kind, owner.metadata(name.clone(), id), content));
            api.patch_metadata(name, &options, &patch).await
        };
        let outcome = cluster.call(&format!("write the pod's {kind:?} {name}"), write).await.map(drop);
        self.last_write_succeeded.store(outcome.is_ok(), Ordering::Relaxed);
        outcome
    }

    /// Deletes a copy, if it may exist.
    pub(crate) async fn delete(&self, cluster: &Cluster, uid: &PodUid, name: &CopyName) -> Result<()> {
        let held = self.by_pod.lock().get(uid).filter(|it| it.names.contains(name)).map(|it| it.namespace.clone());
        let Some(namespace) = held else { return Ok(()) };
        let (api, options) = (api(cluster, name.0, &namespace), DeleteParams::default());
        unless_absent(cluster.call(&format!("delete the pod's {:?}", name.0), api.delete(&name.1, &options)).await)?;
        let mut all = self.by_pod.lock();
        if all.get_mut(uid).is_some_and(|copies| copies.names.remove(name) && copies.names.is_empty()) {
            all.remove(uid);
        }
        Ok(())
    }

    pub(crate) async fn delete_all(&self, cluster: &Cluster, uid: &PodUid) -> Result<()> {
        let names = self.of(uid).map(|copies| copies.names).unwrap_or_default();
        let mut deletions = Vec::new();
        names.iter().for_each(|name| deletions.push(self.delete(cluster, uid, name)));
        futures::future::try_join_all(deletions).await.map(drop)
    }
}
