//! What a node finds out about its machine and its cluster.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::Service;
use kube::api::PostParams;
use kube::{Api, Client};
use outrigger_contract::NodeFacts;
use tokio::net::UdpSocket;
use tokio::sync::watch;

use super::{NodeHandle, Tasks, infallible};

pub(super) const HOSTS: &str = "/etc/hosts";
pub(super) const RESOLV_CONF: &str = "/etc/resolv.conf";

/// The UID of the API server's own Service: the only stable identifier of a cluster that a node may read.
pub(crate) async fn cluster_id(client: &Client) -> kube::Result<String> {
    let service = Api::<Service>::namespaced(client.clone(), "default").get_metadata("kubernetes").await?;
    Ok(service.metadata.uid.unwrap_or_default())
}

/// Who the API server takes the client for.
pub(crate) async fn user_name(client: &Client) -> kube::Result<String> {
    let review = Api::all(client.clone()).create(&PostParams::default(), &SelfSubjectReview::default()).await?;
    Ok(review.status.and_then(|status| status.user_info?.username).unwrap_or_default())
}

/// The addresses given, else the one from which this machine reaches `server`, the API server or its proxy.
///
/// A proxy on loopback says nothing of the machine's address, so the default route does then.
pub(crate) async fn node_ips(given: &[IpAddr], server: &http::Uri, is_proxy: bool) -> anyhow::Result<Vec<IpAddr>> {
    ensure!(!given.iter().any(IpAddr::is_unspecified), "--node-ip must be an address that the API server can reach");
    match given {
        [] => {}
        [_] => return Ok(given.to_vec()),
        [first, second] if first.is_ipv4() != second.is_ipv4() => return Ok(given.to_vec()),
        _ => bail!("--node-ip takes one address, or one IPv4 and one IPv6 address"),
    }
    let find = async {
        let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
        let remote = tokio::net::lookup_host((host, 443)).await?.next().context("it has no address")?;
        if is_proxy
            && remote.ip().is_loopback()
            && let Ok(address) = source_address((DOCUMENTATION_ADDRESS, 443).into()).await
        {
            return Ok(vec![address]);
        }
        anyhow::Ok(vec![source_address(remote).await?])
    };
    find.await.with_context(|| format!("cannot find the route to {server}; pass --node-ip"))
}

/// Of RFC 5737. Only a default route covers it.
const DOCUMENTATION_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

async fn source_address(remote: std::net::SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr = if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a UDP socket picks a route and sends nothing.
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(remote).await?;
    Ok(socket.local_addr()?.ip())
}

/// The machine's host name, hosts file and resolver file.
pub(crate) async fn machine_facts(node: &str, resolv_conf: Option<&Path>) -> anyhow::Result<NodeFacts> {
    let read =
        async |path: &Path| tokio::fs::read(path).await.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let mut facts = NodeFacts::default();
    facts.name = node.to_owned();
    facts.hostname = super::host_name();
    facts.hosts = read(Path::new(HOSTS)).await.unwrap_or_default();
    facts.resolv_conf = match resolv_conf {
        None => read(Path::new(RESOLV_CONF)).await.unwrap_or_default(),
        Some(path) if path.as_os_str().is_empty() => String::new(),
        Some(path) => read(path).await.with_context(|| format!("--resolv-conf {}", path.display()))?,
    };
    Ok(facts)
}

/// Publishes `facts` again whenever the Node's allocatable resources change.
pub(crate) fn watch_allocatable(
    tasks: &mut Tasks,
    node: Option<&NodeHandle>,
    mut facts: NodeFacts,
) -> watch::Sender<Arc<NodeFacts>> {
    let Some(node) = node else { return watch::Sender::new(Arc::new(facts)) };
    let mut snapshot = node.snapshot.subscribe();
    facts.allocatable = snapshot.borrow_and_update().allocatable().clone();
    let facts = watch::Sender::new(Arc::new(facts));
    let publisher = facts.clone();
    tasks.spawn(infallible(async move {
        while snapshot.changed().await.is_ok() {
            let allocatable = snapshot.borrow_and_update().allocatable().clone();
            publisher.send_modify(|facts| Arc::make_mut(facts).allocatable = allocatable);
        }
    }));
    facts
}
