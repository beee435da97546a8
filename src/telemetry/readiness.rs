//! What a starting node still waits for.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

/// Named outstanding tasks. The node is ready when there is none.
#[derive(Clone, Default)]
pub(crate) struct Readiness(Arc<Mutex<BTreeSet<&'static str>>>);

/// Outstanding until it is dropped.
pub(crate) struct PendingTask(Readiness, &'static str);

impl Readiness {
    pub(crate) fn wait_for(&self, what: &'static str) -> PendingTask {
        self.0.lock().insert(what);
        PendingTask(self.clone(), what)
    }

    pub(crate) fn waiting_for(&self) -> Vec<String> {
        self.0.lock().iter().map(ToString::to_string).collect()
    }
}

impl Drop for PendingTask {
    fn drop(&mut self) {
        self.0.0.lock().remove(self.1);
    }
}
