//! A pod's metadata and spec, kept compactly in memory.

mod compression;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Error, PodRef, PodUid, Result};

/// A pod's metadata and spec, without its status, in a form that is small and cheap to clone.
///
/// A parsed [`Pod`] takes about ten times the memory, so parse where needed and don't keep the result. Two manifests
/// are equal if they differ only in fields that mean nothing to a backend, such as `resourceVersion`.
#[derive(Clone, Serialize)]
pub struct Manifest(Arc<ManifestData>);

#[derive(Serialize)]
struct ManifestData {
    id: PodRef,
    generation: i64,
    #[serde(serialize_with = "serialize_json")]
    json: Box<str>,
}

fn serialize_json<S: Serializer>(compressed: &str, to: S) -> std::result::Result<S::Ok, S::Error> {
    RawValue::from_string(compression::decompress(compressed)).map_err(serde::ser::Error::custom)?.serialize(to)
}

/// Refuses text that is not a pod with a spec. The parsed pod is cached, so a start that follows does not parse again.
impl<'de> Deserialize<'de> for Manifest {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Stored {
            id: PodRef,
            generation: i64,
            json: Box<RawValue>,
        }

        let Stored { id, generation, json } = Stored::deserialize(from)?;
        let invalid = |why: &dyn fmt::Display| {
            serde::de::Error::custom(format!("the manifest of pod {}/{} is not valid: {why}", id.namespace, id.name))
        };
        let pod: Pod = serde_json::from_str(json.get()).map_err(|error| invalid(&error))?;
        if pod.spec.is_none() {
            return Err(invalid(&"it has no spec"));
        }
        let json = compression::compress(json.get().to_owned());
        let manifest = Self(Arc::new(ManifestData { id, generation, json }));
        manifest.cache(pod);
        Ok(manifest)
    }
}

/// Starting a pod parses its manifest many times in a row, so each thread caches the last few results.
const PARSE_CACHE_SIZE: usize = 8;

thread_local! {
    static PARSE_CACHE: RefCell<VecDeque<(Manifest, Arc<Pod>)>> = const { RefCell::new(VecDeque::new()) };
}

impl Manifest {
    /// The manifest of `pod`, which needs a UID, a namespace, a name and a spec.
    pub fn new(pod: Pod) -> Result<Self> {
        Self::encode(pod, serde_json::to_string)
    }

    /// The same from a pod's JSON, whose spec is kept whole, with any fields that Kubernetes 1.34 does not have.
    pub fn from_json(mut json: Value) -> Result<Self> {
        let invalid = |error| Error::rejected(format!("the JSON is not that of a pod: {error}")).with_source(error);
        Self::encode(Pod::deserialize(&json).map_err(invalid)?, |pod| {
            let mut whole = serde_json::to_value(pod)?;
            whole["spec"] = json["spec"].take();
            Ok(whole.to_string())
        })
    }

    fn encode(mut pod: Pod, to_text: impl FnOnce(&Pod) -> serde_json::Result<String>) -> Result<Self> {
        let (Some(uid), Some(namespace), Some(name), Some(_)) =
            (&pod.metadata.uid, &pod.metadata.namespace, &pod.metadata.name, &pod.spec)
        else {
            return Err(Error::rejected("a pod needs metadata.uid, metadata.namespace, metadata.name and spec"));
        };
        let id = PodRef { uid: PodUid::new(uid)?, namespace: namespace.as_str().into(), name: name.as_str().into() };
        let meta = &mut pod.metadata;
        let generation = meta.generation.take().unwrap_or_default();
        (meta.managed_fields, meta.resource_version, meta.finalizers) = (None, None, None);
        (meta.deletion_timestamp, meta.deletion_grace_period_seconds) = (None, None);
        pod.status = None;
        let json = to_text(&pod).map(compression::compress).map_err(|error| {
            Error::rejected(format!("pod {} cannot be encoded: {error}", id.name)).with_source(error)
        })?;
        let manifest = Self(Arc::new(ManifestData { id, generation, json }));
        manifest.cache(pod);
        Ok(manifest)
    }

    /// The pod's identity.
    pub fn id(&self) -> &PodRef {
        &self.0.id
    }

    /// The pod's `metadata.generation`, or 0 where the cluster keeps none.
    pub fn generation(&self) -> i64 {
        self.0.generation
    }

    /// The pod, with `spec` set and no `status`.
    pub fn parse(&self) -> Arc<Pod> {
        let find = |recent: &RefCell<VecDeque<(Self, Arc<Pod>)>>| {
            recent.borrow().iter().find(|(known, _)| Arc::ptr_eq(&known.0, &self.0)).map(|(_, pod)| pod.clone())
        };
        #[expect(clippy::expect_used, reason = "the text was written from a `Pod`, or has been read as one before")]
        let read = || self.cache(serde_json::from_str(&compression::decompress(&self.0.json)).expect("a valid pod"));
        PARSE_CACHE.try_with(find).ok().flatten().unwrap_or_else(read)
    }

    /// The same as JSON, with the fields of the spec that [`parse`](Self::parse) has no place for.
    pub fn to_json(&self) -> Value {
        #[expect(clippy::expect_used, reason = "the text was written as JSON, or has been read as that before")]
        let mut json: Value = serde_json::from_str(&compression::decompress(&self.0.json)).expect("valid JSON");
        if self.0.generation > 0 {
            json["metadata"]["generation"] = self.0.generation.into();
        }
        json
    }

    fn cache(&self, mut pod: Pod) -> Arc<Pod> {
        pod.metadata.generation = Some(self.0.generation).filter(|generation| *generation > 0);
        let pod = Arc::new(pod);
        // It fails only on a thread that is ending.
        let _ = PARSE_CACHE.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            recent.truncate(PARSE_CACHE_SIZE - 1);
            recent.push_front((self.clone(), pod.clone()));
        });
        pod
    }
}

impl PartialEq for Manifest {
    fn eq(&self, other: &Self) -> bool {
        self.0.json == other.0.json
    }
}

/// Shows the identity alone: a spec's variables often hold secrets.
impl fmt::Debug for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Manifest").field(&self.0.id).finish()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn manifest(metadata: serde_json::Value) -> Manifest {
        let mut pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "a"}]}});
        for (key, value) in [("uid", "u-1"), ("namespace", "n"), ("name", "p")] {
            pod["metadata"][key] = value.into();
        }
        Manifest::new(serde_json::from_value(pod).unwrap()).unwrap()
    }

    #[test]
    fn only_changes_with_meaning_make_another_manifest() {
        let plain = manifest(json!({}));
        assert_eq!(plain, manifest(json!({"resourceVersion": "7", "finalizers": ["a/b"], "generation": 2})));
        assert_ne!(plain, manifest(json!({"labels": {"a": "b"}})));
    }

    #[test]
    fn a_manifest_is_stored_as_plain_json() {
        let stored = serde_json::to_string(&manifest(json!({}))).unwrap();
        assert!(stored.contains(r#""json":{"apiVersion":"v1","kind":"Pod","#), "{stored}");
        assert_eq!(serde_json::from_str::<Manifest>(&stored).unwrap(), manifest(json!({})));
    }

    #[test]
    fn a_newer_field_outlasts_storage() {
        let mut json = manifest(json!({"generation": 3})).to_json();
        assert_eq!(Manifest::from_json(json.clone()).unwrap(), manifest(json!({})));
        json["spec"]["containers"][0]["newer"] = json!({"a": 1});
        let stored = serde_json::to_string(&Manifest::from_json(json.clone()).unwrap()).unwrap();
        assert_eq!(serde_json::from_str::<Manifest>(&stored).unwrap().to_json(), json);
        assert!(Manifest::from_json(json!([])).is_err() && Manifest::from_json(json!({})).is_err());
    }

    #[test]
    fn text_that_is_not_a_pod_is_refused() {
        let cases = [
            (json!({"spec": {"containers": 7}}), "invalid type"),
            (json!({"kind": "Secret", "spec": {}}), "Secret"),
            (json!({"metadata": {"name": "p"}}), "it has no spec"),
            (json!(null), "invalid type"),
        ];
        for (pod, why) in cases {
            let stored = json!({"id": manifest(json!({})).id(), "generation": 1, "json": pod}).to_string();
            let error = serde_json::from_str::<Manifest>(&stored).unwrap_err().to_string();
            assert!(error.starts_with("the manifest of pod n/p is not valid: ") && error.contains(why), "{error}");
        }
    }

    #[test]
    fn a_manifest_that_was_just_read_is_not_parsed_again() {
        let read: Manifest = serde_json::from_str(&serde_json::to_string(&manifest(json!({}))).unwrap()).unwrap();
        let cached = PARSE_CACHE.with_borrow(|recent| recent[0].1.clone());
        assert!(Arc::ptr_eq(&read.parse(), &cached));
    }

    #[test]
    fn a_manifest_reads_back_with_its_generation() {
        let manifest = manifest(json!({"generation": 3, "resourceVersion": "7"}));
        let cached = manifest.parse();
        assert_eq!(cached.metadata.generation, Some(3));
        assert_eq!(cached.spec.as_ref().unwrap().containers[0].name, "main");
        assert_eq!(std::thread::spawn(move || manifest.parse()).join().unwrap(), cached);
    }
}
