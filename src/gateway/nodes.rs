//! The nodes that have proved who they are, each with its tunnel and the port of its kubelet API.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use outrigger_contract::PodUid;
use outrigger_tunnel::{Session, TcpConnection, copy_both_ways};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::is_name;
use super::listeners::accept;
use crate::client::{self, with_deadline};
use crate::network::protocol::{GatewayRequest, SECRET_ANNOTATION, digest};
use crate::server::listen;
use crate::telemetry::metrics::TunnelMetrics;

/// One for each node, below the ports of outgoing connections.
const KUBELET_PORTS: Range<u16> = 20_000..30_000;
/// As many as the kubelet API takes. One more is closed at once.
const KUBELET_CONNECTIONS: usize = 4096;
/// Reads of Nodes in flight for callers who have proved nothing yet.
const CHECKS_AT_ONCE: usize = 8;
/// How often it is checked that each Node still exists.
const CHECK_PERIOD: Duration = Duration::from_secs(60);

pub(super) struct Nodes {
    api: Api<Node>,
    address: Ipv4Addr,
    /// A node keeps its port while its Node exists, so that calls for it never reach another.
    by_name: Mutex<HashMap<String, Arc<KnownNode>>>,
    checks: Semaphore,
    pub(super) metrics: TunnelMetrics,
}

pub(super) struct KnownNode {
    pub(super) name: String,
    pub(super) kubelet: SocketAddr,
    /// Pods without a stand-in that have been found to be this node's.
    pub(super) checked_pods: Mutex<HashSet<PodUid>>,
    session: Mutex<Option<Session>>,
    gone: CancellationToken,
}

impl KnownNode {
    /// Ends the earlier one, which may not have noticed its end yet.
    pub(super) fn replace_session(&self, session: Option<Session>) {
        std::mem::replace(&mut *self.session.lock(), session).inspect(Session::close);
    }

    fn session(&self) -> Option<Session> {
        self.session.lock().clone()
    }

    /// TLS and the check of callers are the node's, so this only passes bytes on.
    async fn serve_kubelet(self: Arc<Self>, listener: TcpListener) {
        let slots = Arc::new(Semaphore::new(KUBELET_CONNECTIONS));
        while let Some((socket, caller)) = self.gone.run_until_cancelled(accept(&listener)).await {
            let (Some(session), Ok(slot)) = (self.session(), slots.clone().try_acquire_owned()) else { continue };
            tokio::spawn(async move {
                if let (Ok(socket), Ok(stream)) =
                    (TcpConnection::new(socket), session.open(&GatewayRequest::Kubelet(caller)).await)
                {
                    copy_both_ways(socket, stream).await;
                }
                drop(slot);
            });
        }
    }
}

fn kubelet_port(node: &Node) -> Option<u16> {
    node.status.as_ref()?.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref()?.port.try_into().ok()
}

/// The ports that a node may get. They follow from its name, so that it cannot ask for the one that another had.
fn ports_for(name: &str) -> [u16; 16] {
    let (digest, count) = (Sha256::digest(name), KUBELET_PORTS.end - KUBELET_PORTS.start);
    std::array::from_fn(|at| KUBELET_PORTS.start + u16::from_be_bytes([digest[2 * at], digest[2 * at + 1]]) % count)
}

impl Nodes {
    pub(super) fn start(client: Client, address: Ipv4Addr, metrics: TunnelMetrics) -> Arc<Self> {
        let (api, checks) = (Api::all(client), Semaphore::new(CHECKS_AT_ONCE));
        let nodes = Arc::new(Self { api, address, by_name: Mutex::default(), checks, metrics });
        tokio::spawn(nodes.clone().forget_deleted());
        nodes
    }

    pub(super) fn session(&self, name: &str) -> Option<Session> {
        self.by_name.lock().get(name)?.session()
    }

    /// False also if that cannot be told.
    pub(super) async fn is_deleted(&self, name: &str) -> bool {
        with_deadline(self.api.get_metadata_opt(name)).await.is_ok_and(|node| node.is_none())
    }

    /// Checks a caller's secret against the Node that it names. A refusal does not tell whether that exists.
    pub(super) async fn admit(&self, name: &str, secret: &str) -> Result<Arc<KnownNode>, String> {
        let _check = self.checks.acquire().await;
        let found = if is_name(name) { with_deadline(self.api.get_opt(name)).await } else { Ok(None) };
        let found = found.map_err(|error| {
            tracing::warn!("cannot read node {name}: {}", client::explain(&error));
            "it cannot read the Node; see its log".to_owned()
        })?;
        let Some(node) = found.filter(|node| node.annotations().get(SECRET_ANNOTATION) == Some(&digest(secret))) else {
            self.metrics.refusals.inc();
            return Err(format!(
                "the Node's annotation {SECRET_ANNOTATION} is not this process's; does another serve the node?"
            ));
        };
        let mut by_name = self.by_name.lock();
        if let Some(known) = by_name.get(name) {
            return Ok(known.clone());
        }
        let own = ports_for(name);
        let mut ports = kubelet_port(&node).filter(|port| own.contains(port)).into_iter().chain(own);
        let (port, listener) = ports
            .find_map(|port| Some((port, listen((Ipv4Addr::UNSPECIFIED, port).into()).ok()?)))
            .ok_or("it has no port left for another node")?;
        let (kubelet, (checked_pods, session, gone)) = ((self.address, port).into(), Default::default());
        let known = Arc::new(KnownNode { name: name.to_owned(), kubelet, checked_pods, session, gone });
        tokio::spawn(known.clone().serve_kubelet(listener));
        by_name.insert(name.to_owned(), known.clone());
        Ok(known)
    }

    async fn forget_deleted(self: Arc<Self>) {
        loop {
            sleep(CHECK_PERIOD).await;
            let names: Vec<_> = self.by_name.lock().keys().cloned().collect();
            for name in names {
                if self.is_deleted(&name).await
                    && let Some(node) = self.by_name.lock().remove(&name)
                {
                    node.gone.cancel();
                    node.replace_session(None);
                }
            }
        }
    }
}
