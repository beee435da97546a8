//! What names a pod, and what the node wants of it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::{Error, Inputs, PodReport, Reporter, Result, shorthand};

/// A pod's UID. It holds only ASCII letters, digits and `-`, so it is safe as a file or job name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PodUid(Arc<str>);

impl PodUid {
    const MAX_LENGTH: usize = 64;

    /// Checks `uid`.
    pub fn new(uid: &str) -> Result<Self> {
        let plain = uid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if !plain || uid.is_empty() || uid.starts_with('-') || uid.len() > Self::MAX_LENGTH {
            return Err(Error::rejected(format!("{uid:?} is not a pod UID: use 1 to 64 letters, digits and dashes")));
        }
        Ok(Self(uid.into()))
    }

    /// The UID as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for PodUid {
    type Error = Error;

    fn try_from(uid: String) -> Result<Self> {
        Self::new(&uid)
    }
}

impl fmt::Display for PodUid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A pod's identity. The names are for people: only the UID tells two pods apart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodRef {
    /// The pod's UID.
    pub uid: PodUid,
    /// The pod's namespace.
    pub namespace: Arc<str>,
    /// The pod's name.
    pub name: Arc<str>,
}

/// One run of one container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    /// The container's name, a DNS label.
    pub container: Arc<str>,
    /// Counts from 0, and equals the container's `restartCount` while this attempt is its latest.
    pub number: u32,
}

/// A pod's metadata and spec, without its status, in a form that is small and cheap to clone.
///
/// A parsed [`Pod`] takes some ten times the memory, so parse where needed and don't keep the result. Two manifests are
/// equal unless something differs that has meaning to a backend.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest(Arc<Packed>);

#[derive(Serialize, Deserialize)]
struct Packed {
    id: PodRef,
    generation: i64,
    #[serde(serialize_with = "write_whole", deserialize_with = "read_short")]
    json: Box<str>,
}

fn write_whole<S: Serializer>(short: &str, to: S) -> std::result::Result<S::Ok, S::Error> {
    RawValue::from_string(shorthand::expand(short)).map_err(serde::ser::Error::custom)?.serialize(to)
}

fn read_short<'de, D: Deserializer<'de>>(from: D) -> std::result::Result<Box<str>, D::Error> {
    Ok(shorthand::shorten(Box::<RawValue>::deserialize(from)?.get().to_owned()))
}

/// A start reads its pod many times in a row, so each thread keeps the last few as they were parsed.
const RECENT_PODS: usize = 8;

thread_local! {
    static RECENT: RefCell<VecDeque<(Manifest, Arc<Pod>)>> = const { RefCell::new(VecDeque::new()) };
}

impl Manifest {
    /// Packs `pod`, which needs a UID, a namespace, a name and a spec.
    pub fn new(mut pod: Pod) -> Result<Self> {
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
        let json = serde_json::to_string(&pod)
            .map(shorthand::shorten)
            .map_err(|error| Error::rejected(format!("pod {} cannot be encoded: {error}", id.name)))?;
        let manifest = Self(Arc::new(Packed { id, generation, json }));
        manifest.remember(pod);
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
        // The text was written from a `Pod`, so it reads back as one.
        let read = || self.remember(serde_json::from_str(&shorthand::expand(&self.0.json)).unwrap_or_default());
        RECENT.try_with(find).ok().flatten().unwrap_or_else(read)
    }

    fn remember(&self, mut pod: Pod) -> Arc<Pod> {
        pod.metadata.generation = Some(self.0.generation).filter(|generation| *generation > 0);
        let pod = Arc::new(pod);
        // It fails only on a thread that is ending.
        let _ = RECENT.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            recent.truncate(RECENT_PODS - 1);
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

/// An order to stop a pod for good.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stop {
    /// When whatever still runs is killed. A later order can only move it earlier.
    pub deadline: Timestamp,
}

impl Stop {
    /// Stop gracefully, and kill at `deadline`.
    pub fn by(deadline: Timestamp) -> Self {
        Self { deadline }
    }
}

/// The state that the node wants a pod to be in.
#[derive(Clone)]
#[non_exhaustive]
pub struct DesiredPod {
    /// What to run.
    pub manifest: Manifest,
    /// The pod's `status.startTime`, from which `activeDeadlineSeconds` counts. It survives a restart of the node.
    pub start_time: Timestamp,
    /// Set once the pod is being deleted.
    pub stop: Option<Stop>,
    /// What the cluster last heard, for a pod that an earlier process of this node had reported on.
    ///
    /// An attempt that appears here has been started, so it must not start again even if the backend has lost it.
    pub prior: Option<Arc<PodReport>>,
    /// The W3C `traceparent` that the pod's containers get as `TRACEPARENT`, if the pod joins a caller's trace.
    pub traceparent: Option<Arc<str>>,
    /// The pod's Secrets, ConfigMaps, Services and tokens. The same object in every call for one pod.
    pub inputs: Arc<dyn Inputs>,
    /// Where the pod's reports and events go. The same object in every call for one pod.
    pub reporter: Arc<dyn Reporter>,
}

impl DesiredPod {
    /// A pod that should run.
    pub fn new(
        manifest: Manifest,
        start_time: Timestamp,
        inputs: Arc<dyn Inputs>,
        reporter: Arc<dyn Reporter>,
    ) -> Self {
        Self { manifest, start_time, stop: None, prior: None, traceparent: None, inputs, reporter }
    }
}

impl fmt::Debug for DesiredPod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DesiredPod").field("pod", self.manifest.id()).field("stop", &self.stop).finish_non_exhaustive()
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
    fn a_uid_cannot_be_a_path_or_an_option() {
        for bad in ["", "..", "a/b", "-rf", "a b", &"a".repeat(65)] {
            assert!(PodUid::new(bad).is_err(), "{bad}");
        }
        assert!(serde_json::from_str::<PodUid>("\"../x\"").is_err());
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
    fn a_manifest_reads_back_with_its_generation() {
        let manifest = manifest(json!({"generation": 3, "resourceVersion": "7"}));
        let remembered = manifest.parse();
        assert_eq!(remembered.metadata.generation, Some(3));
        assert_eq!(remembered.spec.as_ref().unwrap().containers[0].name, "main");
        assert_eq!(std::thread::spawn(move || manifest.parse()).join().unwrap(), remembered);
    }
}
