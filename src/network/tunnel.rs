//! Keeps the node's one connection to the gateway, and serves the streams that come in through it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams};
use outrigger_contract::Connection;
use outrigger_tunnel::{Session, Stream, answer_dial, copy_both_ways, message};
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};

use super::connect::Refusal;
use super::protocol::{self, GatewayRequest, HELLO_TIMEOUT, Hello, PING_PERIOD, Ranges, VERSION, Welcome};
use super::{Connector, PodNetwork};
use crate::client::retry::Backoff;
use crate::client::with_deadline;
use crate::node::Endpoint;
use crate::telemetry::error_chain;
use crate::telemetry::metrics::TunnelMetrics;

/// After this long without a tunnel, the Node takes no new pods.
const OUTAGE_AFTER: Duration = Duration::from_secs(30);
/// Connections that the kubelet API has yet to take. One more is reset.
const KUBELET_BACKLOG: usize = 1024;
const KUBELET_PIPE_BYTES: usize = 128 << 10;
/// How often a node that is refused writes its annotation again. Two processes for one node take turns this seldom.
const ANNOTATE_PERIOD: Duration = Duration::from_secs(15);

pub(crate) type KubeletConnections = BoxStream<'static, (Box<dyn Connection>, SocketAddr)>;

pub(crate) struct Tunnel {
    connector: Connector,
    direct_address: Option<String>,
    node: String,
    secret: String,
    pub(super) state: watch::Sender<TunnelState>,
    /// Where the gateway offers the kubelet API. It stays while the tunnel is down.
    pub(crate) endpoint: watch::Sender<Option<Endpoint>>,
    /// Why the tunnel has been down for long, if it has.
    pub(crate) outage: watch::Sender<Option<String>>,
    kubelet: mpsc::Sender<(Box<dyn Connection>, SocketAddr)>,
    metrics: TunnelMetrics,
}

#[derive(Clone)]
pub(super) struct TunnelState {
    /// Or why there is none.
    pub(super) session: Result<Session, Arc<str>>,
    /// Those of the last session.
    pub(super) ranges: Option<Arc<Ranges>>,
}

impl Tunnel {
    pub(crate) fn new(
        connector: Connector,
        direct_address: Option<String>,
        node: String,
        metrics: TunnelMetrics,
    ) -> anyhow::Result<(Arc<Self>, KubeletConnections)> {
        let (kubelet, mut connections) = mpsc::channel(KUBELET_BACKLOG);
        let state = watch::Sender::new(TunnelState { session: Err("it is being opened".into()), ranges: None });
        let (secret, (endpoint, outage)) = (protocol::new_secret()?, Default::default());
        let tunnel = Self { connector, direct_address, node, secret, state, endpoint, outage, kubelet, metrics };
        Ok((Arc::new(tunnel), futures::stream::poll_fn(move |cx| connections.poll_recv(cx)).boxed()))
    }

    /// What the Node must be annotated with before [`run`](Self::run).
    pub(crate) fn annotation(&self) -> (&'static str, String) {
        (protocol::SECRET_ANNOTATION, protocol::digest(&self.secret))
    }

    /// Waits until there is a session.
    pub(super) async fn session(&self) -> Session {
        let mut states = self.state.subscribe();
        loop {
            if let Some(session) = states.borrow_and_update().session.as_ref().ok().filter(|it| !it.is_closed()) {
                return session.clone();
            }
            let _ = states.changed().await;
        }
    }

    /// Never returns.
    pub(crate) async fn run(self: Arc<Self>, pods: Arc<PodNetwork>) {
        let (mut backoff, mut down_since) =
            (Backoff::new(Duration::from_millis(100), Duration::from_secs(3)), Instant::now());
        let mut annotated = Instant::now();
        loop {
            let cause: Arc<str> = match Box::pin(self.serve(&pods)).await {
                Ok(()) => {
                    if std::mem::replace(&mut down_since, Instant::now()).elapsed() > PING_PERIOD {
                        backoff.reset();
                    }
                    "its connection has ended".into()
                }
                Err(error) => {
                    if error.is::<Refusal>() && annotated.elapsed() > ANNOTATE_PERIOD {
                        annotated = Instant::now();
                        self.annotate().await;
                    }
                    error_chain(&error).into()
                }
            };
            let message = format!("the tunnel to the gateway is down: {cause}");
            if self.state.borrow().session.as_ref().err() != Some(&cause) {
                tracing::warn!("{message}");
            }
            self.state.send_modify(|state| state.session = Err(cause));
            self.outage.send_replace((down_since.elapsed() > OUTAGE_AFTER).then_some(message));
            backoff.pause().await;
        }
    }

    /// Another process, or a restored Node, may have left another digest. A failure shows in the next refusal.
    async fn annotate(&self) {
        let (nodes, (key, digest)) = (Api::<Node>::all(self.connector.client.clone()), self.annotation());
        let patch = Patch::Merge(json!({"metadata": {"annotations": {key: digest}}}));
        let _ = with_deadline(nodes.patch_metadata(&self.node, &PatchParams::default(), &patch)).await;
    }

    async fn connect(&self) -> anyhow::Result<(Welcome, Box<dyn Connection>, &'static str)> {
        let hello = Hello::Node { version: VERSION, name: self.node.clone(), secret: self.secret.clone() };
        let mut direct_failure = None;
        if let Some(address) = &self.direct_address {
            match self.connector.by_tls(address, &hello).await {
                Ok((welcome, connection)) => return Ok((welcome, connection, "by TLS")),
                Err(error) => direct_failure = Some(error),
            }
        }
        let (welcome, connection) = self.connector.through_api_server(&hello).await?;
        direct_failure.inspect(|error| tracing::warn!("{}", error_chain(error)));
        Ok((welcome, connection, "through the API server"))
    }

    /// Opens the tunnel, and returns when it has ended.
    async fn serve(self: &Arc<Self>, pods: &Arc<PodNetwork>) -> anyhow::Result<()> {
        let (Welcome { kubelet, ranges }, connection, way) = self.connect().await?;
        let (connection, _open) = self.metrics.measure(connection);
        let (session, mut incoming) = Session::client(connection, PING_PERIOD).await?;
        tracing::info!("the tunnel to the gateway is open {way}, and the kubelet API is at {kubelet}");
        self.state.send_replace(TunnelState { session: Ok(session), ranges: Some(Arc::new(ranges)) });
        let endpoint = Some(Endpoint { ips: vec![kubelet.ip()], port: kubelet.port() });
        self.endpoint.send_if_modified(|last| std::mem::replace(last, endpoint) != *last);
        self.outage.send_replace(None);
        while let Some(stream) = incoming.next().await {
            tokio::spawn(self.clone().serve_stream(stream, pods.clone()));
        }
        Ok(())
    }

    async fn serve_stream(self: Arc<Self>, mut stream: Stream, pods: Arc<PodNetwork>) {
        match timeout(HELLO_TIMEOUT, message::receive(&mut stream)).await {
            Ok(Ok(GatewayRequest::Kubelet(caller))) => {
                // The server drops a connection once it has answered, and a stream's reset would overtake the answer.
                let (ours, theirs) = tokio::io::duplex(KUBELET_PIPE_BYTES);
                if self.kubelet.try_send((Box::new(theirs), caller)).is_ok() {
                    copy_both_ways(stream, ours).await;
                }
            }
            Ok(Ok(GatewayRequest::Dial(uid, flow))) => {
                let outcome = pods.dial_in(&uid, flow).await;
                self.metrics.count_flow("in", &outcome);
                answer_dial(stream, outcome).await;
            }
            _ => {}
        }
    }

    pub(super) fn metrics(&self) -> &TunnelMetrics {
        &self.metrics
    }
}
