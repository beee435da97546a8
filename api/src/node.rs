//! What the API serves.

use std::sync::Arc;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Access, AttemptId, Manifest, Timestamp};

/// The node behind the API.
pub trait Node: Send + Sync + 'static {
    /// The name of the Node object, on which callers need their rights.
    fn name(&self) -> &str;

    /// The Node on which a caller needs its rights to reach this pod, where one server stands for several.
    fn node_of(&self, namespace: &str, name: &str) -> Option<String>;

    /// Logs, exec, attach, connections and usage of the node's pods.
    fn access(&self) -> &dyn Access;

    /// A pod of this node, with its latest status.
    ///
    /// A container's latest attempt has the number `restartCount`. Its `lastState` is that same attempt while the
    /// container waits, and else the one before.
    fn pod(&self, namespace: &str, name: &str) -> Option<Pod>;

    /// Every pod, as [`Node::pod`] gives it. Each is made only when it is asked for.
    fn pods(&self) -> Box<dyn Iterator<Item = Pod> + Send>;

    /// The pods with a running container: all, or those of the Node `only`. `None` if that Node is not served now.
    fn running_pods(&self, only: Option<&str>) -> Option<Vec<RunningPod>>;

    /// The node's own metrics, in Prometheus's text format.
    fn metrics(&self) -> String;

    /// The node's settings, with no secret among them.
    fn configuration(&self) -> serde_json::Value;

    /// Records that the number of open log, exec, attach and port-forward streams has changed by `change`.
    fn count_streams(&self, change: i64);
}

/// What figures of usage are labelled with.
pub struct RunningPod {
    /// The pod.
    pub manifest: Manifest,
    /// Its `status.startTime`.
    pub start_time: Timestamp,
    /// Those that run.
    pub containers: Box<[RunningContainer]>,
}

/// A container of a [`RunningPod`].
pub struct RunningContainer {
    /// The attempt that runs.
    pub attempt: AttemptId,
    /// As its status names it.
    pub image: Arc<str>,
    /// When that attempt started.
    pub start_time: Timestamp,
}

/// Counts as one open stream for as long as it lives.
pub(crate) struct OpenStream(Arc<dyn Node>);

impl OpenStream {
    pub(crate) fn on(node: &Arc<dyn Node>) -> Self {
        node.count_streams(1);
        Self(Arc::clone(node))
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.count_streams(-1);
    }
}
