//! The kubelet API of a node with no pods, which `outrigger doctor` serves to see whether the API server reaches it.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use outrigger_api::{Node, RunningPod, Server};
use outrigger_contract::Access;

use super::certificate::SubjectNames;
use super::client_ca::ClientCa;
use super::reviews::Reviews;
use super::{Certificate, Listeners};
use crate::telemetry::readiness::Readiness;

impl Listeners {
    /// Checks callers as the node would. It requests no certificate from the cluster, and signs one itself instead.
    pub(crate) async fn serve_empty_node(
        self,
        client: &kube::Client,
        node: &str,
        ips: &[IpAddr],
    ) -> anyhow::Result<Infallible> {
        if !matches!(self.certificate, Certificate::Files(_)) {
            SubjectNames { node: node.into(), ips: ips.into() }.self_sign(&self.tls)?;
        }
        if self.client_ca_file.is_none() {
            ClientCa::look_up(client, &self.tls, &Readiness::default()).await;
        }
        let server = Server::new(Arc::new(EmptyNode(node.into())), Arc::new(Reviews::new(client.clone())), self.tls);
        Ok(self.api.serve(server).await)
    }
}

struct EmptyNode(String);

impl Access for EmptyNode {}

impl Node for EmptyNode {
    fn name(&self) -> &str {
        &self.0
    }

    fn node_of(&self, _: &str, _: &str) -> Option<String> {
        None
    }

    fn access(&self) -> &dyn Access {
        self
    }

    fn pod(&self, _: &str, _: &str) -> Option<Pod> {
        None
    }

    fn pods(&self) -> Box<dyn Iterator<Item = Pod> + Send> {
        Box::new(std::iter::empty())
    }

    fn running_pods(&self, _: Option<&str>) -> Option<Vec<RunningPod>> {
        Some(Vec::new())
    }

    fn metrics(&self) -> String {
        String::new()
    }

    fn configuration(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    fn count_streams(&self, _: i64) {}
}
