//! Whether the API server reaches the node's port. The check makes the API server proxy a request to it.

use std::io;
use std::net::{IpAddr, SocketAddr};

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, PostParams};
use kube::{Api, Client};
use serde_json::json;

use super::permissions::Permission;
use super::{Connection, Report};
use crate::cli::commands::node::NodeOptions;
use crate::client::{self, with_deadline};
use crate::node::facts;
use crate::server::{self, Listeners};
use crate::telemetry::error_chain;

const REACH: &str = "reach";

pub(super) async fn check(connection: &Connection, options: &NodeOptions, name: &str, report: &Report) {
    let ips =
        match facts::node_ips(&options.node_ip, &connection.next_hop, connection.next_hop != connection.server).await {
            Ok(ips) => ips,
            Err(error) => return report.record("port", Err(error)),
        };
    let Some(&ip) = ips.first() else { return };
    let registered = with_deadline(Api::<Node>::all(connection.client.clone()).get_opt(name)).await.ok().flatten();
    let registered = registered.as_ref().and_then(endpoint).filter(|address| address.ip() == ip);
    let wanted = options.serving.node_port.unwrap_or(options.serving.port);
    let (address, listeners) = match (server::bind(&options.serving).await, registered) {
        (Ok(listeners), _) => {
            report.ok("port", format!("{} is free", SocketAddr::new(options.serving.address, listeners.port())));
            (SocketAddr::new(ip, listeners.port()), Some(listeners))
        }
        (Err(error), Some(address)) if is_in_use(&error) && [0, address.port()].contains(&wanted) => {
            report.warn("port", format!("{address} is in use, which is right only if node {name} is running"));
            (address, None)
        }
        (Err(error), _) => return report.record("port", Err(error)),
    };
    let proxy_check =
        ProxyCheck { client: &connection.client, name, ips: &ips, address, is_registered: registered == Some(address) };
    let rotates = options.serving.rotate_server_certificates && listeners.is_some();
    match proxy_check.run(listeners).await {
        Err(reason) => {
            report.skip(REACH, format!("not known whether the API server reaches {address}: {}", error_chain(&reason)))
        }
        Ok(Ok(())) => report.ok(REACH, format!("the API server has called {address}, and was let in")),
        Ok(Err(error)) if rotates && is_untrusted_certificate(&error) => {
            report.skip(
                REACH,
                format!("the API server reaches {address}, and needs the certificate that the node will request"),
            );
        }
        Ok(Err(error)) => {
            report.fail(REACH, format!("kubectl logs and exec would fail: {}", diagnosis(&error, address)))
        }
    }
}

fn endpoint(node: &Node) -> Option<SocketAddr> {
    let status = node.status.as_ref()?;
    let port = status.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref()?.port;
    Some(SocketAddr::new(status.addresses.as_ref()?.first()?.address.parse().ok()?, port.try_into().ok()?))
}

fn is_in_use(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

/// The API server gives one status code and reason for all its failures to connect, so only its message tells them apart.
fn is_untrusted_certificate(error: &kube::Error) -> bool {
    client::explain(error).contains("x509")
}

fn diagnosis(error: &kube::Error, address: SocketAddr) -> String {
    let remedy = match client::status_code(error) {
        Some(401) => "the node does not know the API server's certificate: pass its CA as --client-ca-file".into(),
        Some(403) => "bind the API server's user to the ClusterRole system:kubelet-api-admin".into(),
        Some(500) => "the node must be allowed to review its callers".into(),
        _ if is_untrusted_certificate(error) => {
            "pass --rotate-server-certificates, or --tls-cert-file from the cluster's CA".into()
        }
        _ => format!("open {address} to the API server, or change --node-ip, --address or --port"),
    };
    format!("{}; {remedy}", client::explain(error))
}

struct ProxyCheck<'a> {
    client: &'a Client,
    name: &'a str,
    ips: &'a [IpAddr],
    address: SocketAddr,
    /// Whether the node's own Node names this address.
    is_registered: bool,
}

impl ProxyCheck<'_> {
    /// What came of the API server's call, or why it cannot be made to call. With no listeners the node itself answers.
    async fn run(&self, listeners: Option<Listeners>) -> anyhow::Result<kube::Result<()>> {
        anyhow::ensure!(
            !self.address.ip().is_loopback(),
            "it must run on this machine, and makes no trial call to loopback"
        );
        let temporary_name = format!("outrigger-doctor-{:08x}", fastrand::u32(..));
        let name = if self.is_registered { self.name } else { &temporary_name };
        self.require(Permission::to("get", "nodes/proxy", "").named(name)).await?;
        if self.is_registered {
            return self.call(name, listeners).await;
        }
        self.require(Permission::to("create delete", "nodes", "")).await?;
        let nodes = Api::<Node>::all(self.client.clone());
        let created = with_deadline(nodes.create(&PostParams::default(), &self.temporary_node(name)?)).await;
        let outcome = match created {
            Ok(_) => self.call(name, listeners).await,
            Err(error) => {
                Err(client::describe_as(format!("no Node can be made for a trial: {}", client::explain(&error)), error))
            }
        };
        // Also after a failure: a creation whose answer was lost may have taken place.
        match with_deadline(nodes.delete(name, &DeleteParams::default())).await {
            Err(error) if client::status_code(&error) != Some(404) => {
                let message = format!("{}; clear up with `kubectl delete node {name}`", client::explain(&error));
                Err(client::describe_as(message, error))
            }
            _ => outcome,
        }
    }

    async fn require(&self, permission: Permission<'_>) -> anyhow::Result<()> {
        let missing = permission.missing(self.client).await?.join(", ");
        anyhow::ensure!(missing.is_empty(), "run this again with an administrator's --kubeconfig to find out");
        Ok(())
    }

    /// It has no capacity and no labels, so no pod is scheduled to it.
    fn temporary_node(&self, name: &str) -> serde_json::Result<Node> {
        serde_json::from_value(json!({
            "metadata": {"name": name},
            "spec": {"unschedulable": true, "taints": [{"key": "outrigger/doctor", "effect": "NoExecute"}]},
            "status": {
                "addresses": [{"type": "InternalIP", "address": self.address.ip()}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": self.address.port()}},
            },
        }))
    }

    async fn call(&self, node: &str, listeners: Option<Listeners>) -> anyhow::Result<kube::Result<()>> {
        let request = http::Request::get(format!("/api/v1/nodes/{node}/proxy/healthz")).body(Vec::new())?;
        let call = async { with_deadline(self.client.request_text(request)).await.map(drop) };
        let Some(listeners) = listeners else { return Ok(call.await) };
        tokio::select! {
            outcome = call => Ok(outcome),
            failure = listeners.serve_empty_node(self.client, self.name, self.ips) => match failure.context("cannot serve")? {},
        }
    }
}
