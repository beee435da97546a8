//! The node's pods, by UID and by name.

use std::collections::HashMap;
use std::sync::Arc;

use outrigger_contract::{PodRef, PodUid};

/// A pod can outlast its object while it is torn down, and meanwhile a new pod can take its name.
pub(super) struct PodTable<T> {
    by_uid: HashMap<PodUid, T>,
    /// The pods whose objects exist, by namespace and name.
    by_name: HashMap<(Arc<str>, Arc<str>), T>,
}

impl<T> Default for PodTable<T> {
    fn default() -> Self {
        Self { by_uid: HashMap::new(), by_name: HashMap::new() }
    }
}

impl<T> PodTable<Arc<T>> {
    pub(super) fn insert(&mut self, id: &PodRef, pod: Arc<T>) {
        self.by_uid.insert(id.uid.clone(), pod.clone());
        self.by_name.insert((id.namespace.clone(), id.name.clone()), pod);
    }

    /// Frees the name of a pod whose object is gone, unless another pod has taken it.
    pub(super) fn release_name(&mut self, id: &PodRef, pod: &T) {
        let name = (id.namespace.clone(), id.name.clone());
        if self.by_name.get(&name).is_some_and(|named| std::ptr::eq(&**named, pod)) {
            self.by_name.remove(&name);
        }
    }

    pub(super) fn remove(&mut self, uid: &PodUid) {
        self.by_uid.remove(uid);
    }

    pub(super) fn get(&self, uid: &PodUid) -> Option<&Arc<T>> {
        self.by_uid.get(uid)
    }

    pub(super) fn get_by_name(&self, namespace: &str, name: &str) -> Option<&Arc<T>> {
        self.by_name.get(&(namespace.into(), name.into()))
    }

    pub(super) fn uids(&self) -> Vec<PodUid> {
        self.by_uid.keys().cloned().collect()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<T>> {
        self.by_uid.values()
    }

    pub(super) fn with_objects(&self) -> impl Iterator<Item = &Arc<T>> {
        self.by_name.values()
    }
}
