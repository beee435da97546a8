//! What the node has seen of the containers of each ReplicaSet, or each revision of another workload.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU64;

use outrigger_contract::k8s::Pod;
use parking_lot::Mutex;

/// With more, all are forgotten, which costs each one slower start.
const MAX_REMEMBERED: usize = 4096;

/// The pods that a controller has made from one template, or one container of those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Revision(NonZeroU64);

impl Revision {
    fn hashing(parts: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        parts.hash(&mut hasher);
        Self(NonZeroU64::MIN | hasher.finish())
    }

    /// `None` for a pod without a controller, which no rollout counts.
    pub(crate) fn of(pod: &Pod) -> Option<Self> {
        let owner = pod.metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))?;
        let template = pod.metadata.labels.as_ref().and_then(|labels| labels.get("controller-revision-hash"));
        Some(Self::hashing((&owner.uid, template)))
    }

    pub(crate) fn container(self, name: &str, image: &str) -> Self {
        Self::hashing((self, name, image))
    }
}

/// Whether a container is likely to crash as it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Unknown,
    Crashed,
    Stable,
}

#[derive(Default)]
pub(crate) struct Revisions(Mutex<HashMap<Revision, Standing>>);

impl Revisions {
    pub(crate) fn standing(&self, revision: Revision) -> Standing {
        self.0.lock().get(&revision).copied().unwrap_or(Standing::Unknown)
    }

    /// A crash always counts. A container that has stayed up counts only against the standing that it was watched for.
    pub(crate) fn record(&self, revision: Revision, watched_for: Standing, seen: Standing) {
        let mut all = self.0.lock();
        if seen == Standing::Crashed || all.get(&revision).is_none_or(|known| *known == watched_for) {
            if all.len() >= MAX_REMEMBERED {
                all.clear();
            }
            all.insert(revision, seen);
        }
    }
}
