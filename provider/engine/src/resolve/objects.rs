//! The ConfigMaps and Secrets behind one container or one volume.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use outrigger_contract::{Data, Error, Inputs, Result};

use super::volume_budget::Cost;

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

/// Each object is read once, so that two values from it belong to the same version.
pub(super) struct Objects<'a>(BTreeMap<(Kind, &'a str), Result<Option<Arc<Data>>>>);

impl<'a> Objects<'a> {
    pub(super) async fn fetch(references: Vec<Reference<'a>>, inputs: &dyn Inputs) -> Self {
        let wanted: BTreeSet<_> = references.iter().map(|reference| (reference.kind, reference.name)).collect();
        let mut fetches = Vec::new();
        for (kind, name) in &wanted {
            fetches.push(if *kind == Kind::Secret { inputs.secret(name) } else { inputs.config_map(name) });
        }
        Self(wanted.iter().copied().zip(join_all(fetches).await).collect())
    }

    /// Fetches a few at a time, and gives up once `cost` is over `max_bytes`.
    pub(super) async fn fetch_within(
        references: Vec<Reference<'a>>,
        inputs: &dyn Inputs,
        cost: &mut Cost<'a>,
        max_bytes: u64,
    ) -> Result<Self> {
        let mut all = BTreeMap::new();
        for some in references.chunks(OBJECTS_AT_ONCE) {
            let new = some.iter().filter(|it| !all.contains_key(&(it.kind, it.name))).copied().collect();
            for (object, found) in Self::fetch(new, inputs).await.0 {
                if let Ok(Some(data)) = &found {
                    let entries = data.entries.iter().chain(&data.binary);
                    cost.add_object(object, entries.map(|(key, value)| (key.len() + value.0.len()) as u64).sum());
                }
                all.insert(object, found);
            }
            cost.check(max_bytes)?;
        }
        Ok(Self(all))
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
