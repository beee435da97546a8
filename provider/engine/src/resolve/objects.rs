//! The ConfigMaps and Secrets behind one container or one volume.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{Data, Error, Inputs, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::volume_budget::{Cost, max_volume_files_bytes};

const OBJECTS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    ConfigMap,
    Secret,
}

/// A reference from a pod's spec to a ConfigMap or Secret.
#[derive(Clone, Copy)]
pub(super) struct Reference<'a> {
    pub(super) kind: Kind,
    pub(super) name: &'a str,
    pub(super) optional: bool,
}

impl Kind {
    pub(super) fn named(self, name: &str, optional: Option<bool>) -> Reference<'_> {
        Reference { kind: self, name, optional: optional == Some(true) }
    }
}

/// Bounds what is fetched for a pod's volumes or a container's variables, since the node keeps each whole object.
pub(super) struct FetchBudget<'a> {
    max_bytes: u64,
    cost: Mutex<Cost<'a>>,
    permits: Semaphore,
}

impl FetchBudget<'_> {
    pub(super) fn of(pod: &Pod) -> Self {
        Self {
            max_bytes: max_volume_files_bytes(pod),
            cost: Mutex::default(),
            permits: Semaphore::new(OBJECTS_AT_ONCE),
        }
    }
}

fn size(data: &Data) -> u64 {
    data.entries.iter().chain(&data.binary).map(|(key, value)| (key.len() + value.0.len()) as u64).sum()
}

/// Each object is read once, so that two values from it belong to the same version.
pub(super) struct Objects<'a>(BTreeMap<(Kind, &'a str), Result<Option<Arc<Data>>>>);

impl<'a> Objects<'a> {
    /// Fetches nothing more once `budget` is spent.
    pub(super) async fn fetch(references: Vec<Reference<'a>>, inputs: &dyn Inputs, budget: &FetchBudget<'a>) -> Self {
        let wanted: BTreeSet<_> = references.iter().map(|reference| (reference.kind, reference.name)).collect();
        let mut fetches = Vec::new();
        for &(kind, name) in &wanted {
            fetches.push(async move {
                let _permit = budget.permits.acquire().await;
                budget.cost.lock().check(budget.max_bytes)?;
                let found = if kind == Kind::Secret { inputs.secret(name) } else { inputs.config_map(name) }.await?;
                budget.cost.lock().add_object((kind, name), found.as_deref().map_or(0, size));
                Ok(found)
            });
        }
        Self(wanted.iter().copied().zip(join_all(fetches).await).collect())
    }

    pub(super) fn add_to(&self, cost: &mut Cost<'a>) {
        for (object, found) in &self.0 {
            cost.add_object(*object, found.iter().flatten().map(|data| size(data)).sum());
        }
    }

    /// The object, or `None` if it is both absent and optional.
    pub(super) fn get(&self, Reference { kind, name, optional }: Reference<'a>) -> Result<Option<&Data>> {
        match self.0.get(&(kind, name)) {
            Some(Ok(Some(data))) => Ok(Some(data)),
            Some(Err(error)) => Err(error.clone()),
            _ if optional => Ok(None),
            _ => Err(Error::retry(format!("{} {name:?} not found", format!("{kind:?}").to_lowercase()))),
        }
    }
}
