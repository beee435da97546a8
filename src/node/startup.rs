//! What a node finds out before it registers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client};
use outrigger_contract::NodeFacts;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use super::NodeOptions;
use crate::client;
use crate::client::retry::Backoff;

const FIRST_START_LIMIT: Duration = Duration::from_secs(10);

/// How long the start bears with the API server.
pub(super) struct Patience {
    server: String,
    deadline: Option<Instant>,
}

impl Patience {
    /// A node that has run before waits out an outage. For a new one, a silent server is more likely a wrong address.
    pub(super) fn new(server: &http::Uri, limit: Option<Duration>, has_run_before: bool) -> Self {
        let limit = limit.or((!has_run_before).then_some(FIRST_START_LIMIT)).filter(|limit| !limit.is_zero());
        Self { server: server.to_string(), deadline: limit.map(|limit| Instant::now() + limit) }
    }

    pub(super) async fn insist<T>(
        &self,
        to: &str,
        mut request: impl AsyncFnMut() -> kube::Result<T>,
    ) -> anyhow::Result<T> {
        // An API server that has just started refuses what it will allow in a moment.
        const REFUSAL_LIMIT: Duration = Duration::from_secs(5);
        let (mut backoff, mut refused_since) = (Backoff::new(Duration::from_millis(100), Duration::from_secs(2)), None);
        let mut cause = "it did not answer".to_owned();
        let tries = async {
            loop {
                let error = match client::in_time(request()).await {
                    Ok(value) => return Some(value),
                    Err(error) => error,
                };
                let is_news = std::mem::replace(&mut cause, client::explain(&error)) != cause;
                match client::code(&error) {
                    _ if client::is_outage(&error) => refused_since = None,
                    Some(403 | 404 | 409)
                        if refused_since.get_or_insert_with(Instant::now).elapsed() < REFUSAL_LIMIT => {}
                    _ => return None,
                }
                if is_news && self.deadline.is_none() {
                    tracing::warn!("waiting for the API server at {}: {cause}", self.server);
                }
                backoff.pause().await;
            }
        };
        let outcome = match self.deadline {
            Some(deadline) => timeout_at(deadline, tries).await.ok().flatten(),
            None => tries.await,
        };
        outcome.with_context(|| format!("cannot {to} at {} (check --kubeconfig): {cause}", self.server))
    }
}

/// The UID of the API server's own Service: the one lasting mark of a cluster that a node may read.
pub(crate) async fn cluster_id(client: &Client) -> kube::Result<String> {
    let service = Api::<Service>::namespaced(client.clone(), "default").get_metadata("kubernetes").await?;
    Ok(service.metadata.uid.unwrap_or_default())
}

/// The addresses given, else the one from which this machine reaches `server`.
pub(crate) async fn node_ips(given: &[IpAddr], server: &http::Uri) -> anyhow::Result<Vec<IpAddr>> {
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
        let any: IpAddr = if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // Connecting a UDP socket picks a route and sends nothing.
        let socket = UdpSocket::bind((any, 0)).await?;
        socket.connect(remote).await?;
        anyhow::Ok(vec![socket.local_addr()?.ip()])
    };
    find.await.with_context(|| format!("cannot find the route to {server}; pass --node-ip"))
}

/// All but the node's addresses and allocatable resources, which are known later.
pub(crate) fn facts(options: &NodeOptions) -> anyhow::Result<NodeFacts> {
    let mut facts = machine_facts(&options.nodename, options.resolv_conf.as_deref())?;
    facts.cluster_dns = options.cluster_dns.clone();
    facts.cluster_domain = options.cluster_domain.clone();
    Ok(facts)
}

/// What this machine's own files say.
pub(crate) fn machine_facts(node: &str, resolv_conf: Option<&Path>) -> anyhow::Result<NodeFacts> {
    let read = |path: &Path| std::fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let mut facts = NodeFacts::default();
    facts.name = node.to_owned();
    facts.hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
    facts.hosts = read(Path::new("/etc/hosts")).unwrap_or_default();
    facts.resolv_conf = match resolv_conf {
        None => read(Path::new("/etc/resolv.conf")).unwrap_or_default(),
        Some(path) if path.as_os_str().is_empty() => String::new(),
        Some(path) => read(path).with_context(|| format!("--resolv-conf {}", path.display()))?,
    };
    Ok(facts)
}
