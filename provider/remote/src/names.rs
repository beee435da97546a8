//! The names and marks of what the node creates in the other cluster.

use kube::api::ObjectMeta;
use outrigger_contract::{NodeIdentity, PodRef, PodUid};
use sha2::{Digest, Sha256};

const PREFIX: &str = "outrigger-";
/// A label. The version is that of all names and marks here.
const OWNER: &str = "outrigger/owner.v1";
/// An annotation: `NAMESPACE/NAME/UID`.
const HOME_POD: &str = "outrigger/home-pod";
/// Keeps a pod until home has its result.
pub(crate) const FINALIZER: &str = "outrigger/result";
/// What a name of 253 characters has room for, after the pod's.
const MAX_SUFFIX: usize = 170;

pub(crate) fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

/// The name of the remote pod, and of the Secret with its tokens and fields.
pub(crate) fn pod(uid: &PodUid) -> String {
    format!("{PREFIX}{}", uid.as_str().to_ascii_lowercase())
}

pub(crate) fn uid_of(remote_pod: &str) -> Option<PodUid> {
    PodUid::new(remote_pod.strip_prefix(PREFIX)?).ok()
}

/// The name of a pod's copy of a ConfigMap or Secret.
pub(crate) fn copy(uid: &PodUid, original: &str) -> String {
    let suffix = if original.len() > MAX_SUFFIX { &digest(original) } else { original };
    format!("{}.{suffix}", pod(uid))
}

/// A message of the other cluster, with the names that the pod and its ConfigMaps and Secrets have at home.
pub(crate) fn at_home(message: &str, id: &PodRef) -> String {
    let remote = pod(&id.uid);
    message.replace(&format!("{remote}."), "").replace(&remote, &id.name)
}

/// Tells one node's objects from those of any other node or home.
#[derive(Clone)]
pub(crate) struct Owner(String);

impl Owner {
    pub(crate) fn of(node: &NodeIdentity) -> Self {
        Self(digest(&format!("{}/{}", node.cluster, node.node)))
    }

    pub(crate) fn selector(&self) -> String {
        format!("{OWNER}={}", self.0)
    }

    pub(crate) fn metadata(&self, name: String, id: &PodRef) -> ObjectMeta {
        ObjectMeta {
            name: Some(name),
            labels: Some([(OWNER.into(), self.0.clone())].into()),
            annotations: Some([(HOME_POD.into(), format!("{}/{}/{}", id.namespace, id.name, id.uid))].into()),
            ..ObjectMeta::default()
        }
    }
}

/// The pod that an object was made for. `None` also for a copy that someone has made under another name.
pub(crate) fn home_pod(object: &ObjectMeta) -> Option<PodRef> {
    let mut parts = object.annotations.as_ref()?.get(HOME_POD)?.split('/');
    let (namespace, name, uid) = (parts.next()?.into(), parts.next()?.into(), PodUid::new(parts.next()?).ok()?);
    (object.name.as_ref()?.split('.').next()? == pod(&uid)).then_some(PodRef { uid, namespace, name })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_names_its_pod_and_a_message_gets_the_names_of_home() {
        let id = PodRef { uid: PodUid::new(&"A".repeat(64)).unwrap(), namespace: "ns".into(), name: "p".into() };
        let owner = Owner::of(&NodeIdentity::new("c", "n"));
        assert_eq!(home_pod(&owner.metadata(copy(&id.uid, "m"), &id)), Some(id.clone()));
        assert_eq!(home_pod(&owner.metadata(pod(&id.uid) + "-debug", &id)), None);
        assert!([MAX_SUFFIX, 253].iter().all(|length| copy(&id.uid, &"m".repeat(*length)).len() <= 253));
        let message = format!("pod {}: secret {:?} not found", pod(&id.uid), copy(&id.uid, "s"));
        assert_eq!(at_home(&message, &id), "pod p: secret \"s\" not found");
    }
}
