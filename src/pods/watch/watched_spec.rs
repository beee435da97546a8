//! A pod's spec as a cluster of any version sends it.

use k8s_openapi::api::core::v1::PodSpec;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_ignored::Path;

use crate::pods::update::NewerFields;

const TYPICAL_BYTES: usize = 2048;

#[derive(Clone, Debug)]
pub(super) struct WatchedSpec {
    pub(super) known: Box<PodSpec>,
    pub(super) newer: Option<Box<NewerFields>>,
}

impl<'de> Deserialize<'de> for WatchedSpec {
    fn deserialize<D: Deserializer<'de>>(text: D) -> Result<Self, D::Error> {
        // A tree of values costs several times what a copy of the text does, and only a newer field needs one.
        let (mut copy, mut paths) = (Vec::with_capacity(TYPICAL_BYTES), Vec::new());
        serde_transcode::transcode(text, &mut serde_json::Serializer::new(&mut copy)).map_err(D::Error::custom)?;
        let known = serde_ignored::deserialize(&mut serde_json::Deserializer::from_slice(&copy), |path| {
            paths.push(field_path(&path))
        });
        let whole_spec =
            (!paths.is_empty()).then(|| serde_json::from_slice(&copy)).transpose().map_err(D::Error::custom)?;
        let newer = whole_spec.map(|whole_spec| Box::new(NewerFields { paths, whole_spec }));
        Ok(Self { known: known.map_err(D::Error::custom)?, newer })
    }
}

/// Such as `spec.containers[0].name`.
fn field_path(path: &Path<'_>) -> String {
    match path {
        Path::Root => "spec".into(),
        Path::Seq { parent, index } => format!("{}[{index}]", field_path(parent)),
        Path::Map { parent, key } => format!("{}.{key}", field_path(parent)),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => field_path(parent),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_newer_field_is_named_and_the_whole_spec_is_kept() {
        let mut spec = json!({"containers": [{"name": "a", "securityContext": {"runAsUser": 1}}]});
        assert!(WatchedSpec::deserialize(&spec).unwrap().newer.is_none());
        spec["containers"][0]["securityContext"]["ulimits"] = json!([{"name": "nofile"}]);
        spec["other"] = true.into();
        let newer = WatchedSpec::deserialize(&spec).unwrap().newer.unwrap();
        assert_eq!(newer.paths, ["spec.containers[0].securityContext.ulimits", "spec.other"]);
        assert_eq!(newer.whole_spec, spec);
    }
}
