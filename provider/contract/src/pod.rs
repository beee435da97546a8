//! A pod's identity and desired state.

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Error, Inputs, Manifest, PodReport, Reporter, Result};

/// A pod's UID. It holds only ASCII letters, digits and `-`, so it is safe as a file or job name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PodUid(Arc<str>);

impl PodUid {
    const MAX_LENGTH: usize = 64;

    /// Validates `uid`.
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

/// A request to stop a pod permanently.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stop {
    /// When whatever still runs is killed. A later request can only move it earlier.
    pub deadline: Timestamp,
    /// The pod is being deleted, so its logs need not outlast it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_deletion: bool,
}

impl Stop {
    /// Stop gracefully, and kill at `deadline`.
    pub fn by(deadline: Timestamp) -> Self {
        Self { deadline, is_deletion: false }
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
    /// The pod's last status in the cluster, if an earlier process of this node had reported one.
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
    use super::*;

    #[test]
    fn a_uid_cannot_be_a_path_or_an_option() {
        for bad in ["", "..", "a/b", "-rf", "a b", &"a".repeat(65)] {
            assert!(PodUid::new(bad).is_err(), "{bad}");
        }
        assert!(serde_json::from_str::<PodUid>("\"../x\"").is_err());
    }
}
