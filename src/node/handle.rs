//! What the rest of the process knows of its Node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use outrigger_contract::Resources;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};

/// How long a read counts as fresh.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// Admission reads the Node before it rejects a pod for good. The watch of pods waits meanwhile, so the read is bounded.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// The Node as the API server has it, with what others have added.
#[derive(Debug, PartialEq)]
pub(crate) struct NodeSnapshot {
    pub(crate) uid: String,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) allocatable: Resources,
}

impl NodeSnapshot {
    pub(super) fn of(node: &Node) -> Arc<Self> {
        Arc::new(Self {
            uid: node.metadata.uid.clone().unwrap_or_default(),
            labels: node.metadata.labels.clone().unwrap_or_default(),
            allocatable: node.status.as_ref().and_then(|status| status.allocatable.clone()).unwrap_or_default(),
        })
    }
}

pub(crate) struct NodeHandle {
    pub(crate) name: Arc<str>,
    pub(super) api: Api<Node>,
    pub(super) snapshot: watch::Sender<Arc<NodeSnapshot>>,
    pub(super) last_read: Mutex<Option<(Instant, Arc<NodeSnapshot>)>>,
}

impl NodeHandle {
    pub(crate) fn snapshot(&self) -> Arc<NodeSnapshot> {
        self.snapshot.borrow().clone()
    }

    /// The Node as it was read just now, or as last seen if it cannot be read.
    pub(crate) async fn fresh_snapshot(&self) -> Arc<NodeSnapshot> {
        let mut last_read = self.last_read.lock().await;
        if let Some((_, snapshot)) = last_read.as_ref().filter(|(at, _)| at.elapsed() <= FRESH_FOR) {
            return snapshot.clone();
        }
        let read = timeout(READ_TIMEOUT, self.api.get(&self.name)).await.ok().and_then(Result::ok);
        let snapshot = read.map_or_else(|| self.snapshot(), |node| NodeSnapshot::of(&node));
        last_read.insert((Instant::now(), snapshot)).1.clone()
    }
}
