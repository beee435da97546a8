//! Pods that start together or not at all.

use crate::k8s::Pod;
use crate::{Error, Result};

const SIZE: &str = "outrigger/gang-size";
const NAME: &str = "outrigger/gang-name";
/// Kueue's and coscheduling's.
const GROUP_LABELS: [&str; 2] = ["kueue.x-k8s.io/pod-group-name", "scheduling.x-k8s.io/pod-group"];
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const MAX_SIZE: u32 = 1024;

/// What a pod says of the gang that it belongs to. A backend that cannot start pods together ignores it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gang {
    /// Equal for all pods of one gang, and for no others.
    pub key: String,
    /// The gang's name for people.
    pub name: String,
    /// How many pods start together.
    pub size: u32,
    /// The UID of the pod's controller, which replaces it if it fails.
    pub controller: Option<String>,
    /// The pod's index in an Indexed Job.
    pub index: Option<u32>,
}

impl Gang {
    /// `None` for a pod without the annotation `outrigger/gang-size`. Fails if its gang is not well described.
    pub fn of(pod: &Pod) -> Result<Option<Self>> {
        let meta = &pod.metadata;
        let annotation = |key| meta.annotations.as_ref()?.get(key);
        let Some(size) = annotation(SIZE) else { return Ok(None) };
        let size = size.parse().ok().filter(|size| (1..=MAX_SIZE).contains(size));
        let size =
            size.ok_or_else(|| Error::rejected(format!("the annotation {SIZE} must be from 1 to {MAX_SIZE}")))?;
        let owners = || meta.owner_references.iter().flatten();
        let owner = owners().find(|owner| owner.controller == Some(true)).or(owners().next());
        let labelled = GROUP_LABELS.into_iter().find_map(|key| meta.labels.as_ref()?.get(key));
        let (key, name) = match (annotation(NAME).or(labelled), owner) {
            (Some(name), _) if (1..=253).contains(&name.len()) => (format!("name/{name}"), name),
            (Some(_), _) => return Err(Error::rejected(format!("the annotation {NAME} must have 1 to 253 bytes"))),
            (None, Some(owner)) => (format!("owner/{}", owner.uid), &owner.name),
            (None, None) if size == 1 => return Ok(Some(Self::alone(pod))),
            (None, None) => {
                return Err(Error::rejected(format!("a pod with {SIZE} and no owner needs the annotation {NAME}")));
            }
        };
        Ok(Some(Self {
            key: format!("{}/{key}", meta.namespace.as_deref().unwrap_or_default()),
            name: name.clone(),
            size,
            controller: owner.map(|owner| owner.uid.clone()),
            index: annotation(INDEX).and_then(|index| index.parse().ok()),
        }))
    }

    fn alone(pod: &Pod) -> Self {
        let [key, name] = [&pod.metadata.uid, &pod.metadata.name].map(|text| text.clone().unwrap_or_default());
        Self { key, name, size: 1, controller: None, index: None }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn key(metadata: Value) -> Result<Option<String>> {
        Ok(Gang::of(&serde_json::from_value(json!({"metadata": metadata})).unwrap())?.map(|gang| gang.key))
    }

    #[test]
    fn a_name_comes_before_a_pod_group_and_that_before_the_owner() {
        let owners = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "u"}]);
        let mut metadata = json!({"namespace": "n", "ownerReferences": owners, "annotations": {}, "labels": {}});
        assert_eq!(key(metadata.clone()), Ok(None));
        for (field, name, value, expected) in [
            ("annotations", SIZE, "2", "n/owner/u"),
            ("labels", GROUP_LABELS[1], "a", "n/name/a"),
            ("labels", GROUP_LABELS[0], "b", "n/name/b"),
            ("annotations", NAME, "c", "n/name/c"),
        ] {
            metadata[field][name] = value.into();
            assert_eq!(key(metadata.clone()), Ok(Some(expected.into())));
        }
    }

    #[test]
    fn a_bad_size_or_a_missing_name_is_refused() {
        for (size, named) in [("0", SIZE), ("1025", SIZE), ("two", SIZE), ("2", NAME)] {
            assert!(key(json!({"annotations": {SIZE: size}})).unwrap_err().to_string().contains(named), "{size}");
        }
    }
}
