//! The node as the kubelet API sees it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use outrigger_api::{Node, RunningPod};
use outrigger_contract::Access;
use serde_json::Value;

use crate::pods::PodLister;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::readiness::Readiness;

/// What the listeners serve.
pub(crate) struct ServedNode {
    pub(crate) client: kube::Client,
    pub(crate) node_name: String,
    pub(crate) node_ips: Vec<IpAddr>,
    pub(crate) root_dir: PathBuf,
    pub(crate) pods: PodLister,
    pub(crate) access: Arc<dyn Access>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) readiness: Readiness,
    /// For `/configz`, which adds the listeners' own settings.
    pub(crate) config: Value,
}

impl Node for ServedNode {
    fn name(&self) -> &str {
        &self.node_name
    }

    fn node_of(&self, namespace: &str, name: &str) -> Option<String> {
        self.pods.node_of(namespace, name)
    }

    fn access(&self) -> &dyn Access {
        &*self.access
    }

    fn pod(&self, namespace: &str, name: &str) -> Option<Pod> {
        self.pods.find(namespace, name)
    }

    fn pods(&self) -> Box<dyn Iterator<Item = Pod> + Send> {
        Box::new(self.pods.list())
    }

    fn running_pods(&self, only: Option<&str>) -> Option<Vec<RunningPod>> {
        self.pods.running(only)
    }

    fn metrics(&self) -> String {
        self.metrics.encode()
    }

    fn configuration(&self) -> Value {
        self.config.clone()
    }

    fn count_streams(&self, change: i64) {
        self.metrics.open_streams.add(change);
    }
}
