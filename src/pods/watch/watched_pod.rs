//! A pod as lists and watches bring it, read without the parts that a node has no use for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use kube::Resource;
use outrigger_contract::PodUid;
use serde::{Deserialize, Deserializer};

use super::watched_spec::WatchedSpec;
use crate::pods::update::NewerFields;

/// Boxed, since a watch moves each pod through several layers.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct WatchedPod {
    #[serde(deserialize_with = "without_managed_fields")]
    metadata: Box<ObjectMeta>,
    spec: Option<WatchedSpec>,
    status: Option<Box<PodStatus>>,
}

/// `managedFields` is half of a pod's text, and more than that of the memory that it takes when parsed.
fn without_managed_fields<'de, D: Deserializer<'de>>(text: D) -> Result<Box<ObjectMeta>, D::Error> {
    #[derive(Deserialize)]
    #[serde(remote = "ObjectMeta", rename_all = "camelCase")]
    struct Kept {
        annotations: Option<BTreeMap<String, String>>,
        creation_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
        deletion_timestamp: Option<Time>,
        finalizers: Option<Vec<String>>,
        generate_name: Option<String>,
        generation: Option<i64>,
        labels: Option<BTreeMap<String, String>>,
        #[serde(skip)]
        managed_fields: Option<Vec<k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry>>,
        name: Option<String>,
        namespace: Option<String>,
        owner_references: Option<Vec<OwnerReference>>,
        resource_version: Option<String>,
        self_link: Option<String>,
        uid: Option<String>,
    }
    Kept::deserialize(text).map(Box::new)
}

impl WatchedPod {
    pub(super) fn uid(&self) -> Option<PodUid> {
        PodUid::new(self.metadata.uid.as_deref()?).ok()
    }

    pub(super) fn node(&self) -> Option<&str> {
        self.spec.as_ref()?.known.node_name.as_deref()
    }

    pub(super) fn into_parts(self) -> (Pod, Option<Box<NewerFields>>) {
        let (spec, newer) = self.spec.map(|spec| (*spec.known, spec.newer)).unzip();
        (Pod { metadata: *self.metadata, spec, status: self.status.map(|status| *status) }, newer.flatten())
    }
}

impl Resource for WatchedPod {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        Pod::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        Pod::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        Pod::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        Pod::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_managed_fields_are_left_out() {
        let metadata = json!({
            "name": "p", "generateName": "p-", "namespace": "n", "uid": "u", "resourceVersion": "7", "generation": 2,
            "creationTimestamp": "2026-01-01T00:00:00Z", "deletionTimestamp": "2026-01-01T00:01:00Z",
            "deletionGracePeriodSeconds": 3, "labels": {"a": "b"}, "annotations": {"c": "d"}, "finalizers": ["e/f"],
            "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "v"}],
            "managedFields": [{"manager": "kubectl"}],
        });
        let text = json!({"metadata": metadata, "spec": {"containers": []}, "status": {"phase": "Pending"}});
        let mut whole: Pod = serde_json::from_value(text.clone()).unwrap();
        assert!(whole.metadata.managed_fields.take().is_some());
        assert_eq!(serde_json::from_value::<WatchedPod>(text).unwrap().into_parts().0, whole);
    }
}
