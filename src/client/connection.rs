//! Builds the client, which throttles, times out and counts its requests.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use hyper::body::Incoming;
use kube::Client;
use kube::client::Body;
use outrigger_fs::blocking;
use tokio::time::Instant;
use tower::{BoxError, ServiceExt};

use super::kubeconfig::Source;
use super::throttle::Throttle;
use super::transport::Transport;
use crate::telemetry::metrics::Metrics;

/// How long the API server may take to begin a reply.
const REPLY_DEADLINE: Duration = Duration::from_secs(15);

/// An API server, and the credentials for it. Nothing has been sent to it yet.
#[derive(Clone)]
pub(crate) struct ApiServer {
    /// It never retries by itself: each caller knows how long its request matters.
    pub(crate) client: Client,
    pub(crate) transport: Arc<Transport>,
}

impl ApiServer {
    /// That of `kubeconfig`, else of `$KUBECONFIG` or `~/.kube/config`, else of the pod that this runs in.
    pub(crate) async fn find(
        kubeconfig: Option<&Path>,
        metrics: Arc<Metrics>,
        throttle: Option<Throttle>,
    ) -> anyhow::Result<Self> {
        let path = kubeconfig.map(Path::to_owned);
        let transport = Transport::open(blocking(move || Source::find(path.as_deref())).await?).await?;
        Ok(Self::new(transport, metrics, throttle))
    }

    /// For requests that no metric counts.
    pub(crate) async fn open(source: Source) -> anyhow::Result<Self> {
        Ok(Self::new(Transport::open(source).await?, Arc::new(Metrics::new()?), None))
    }

    fn new(transport: Arc<Transport>, metrics: Arc<Metrics>, throttle: Option<Throttle>) -> Self {
        let namespace = transport.current().namespace.clone();
        let sender = Arc::new(Sender { transport: transport.clone(), metrics, throttle });
        Self {
            client: Client::new(tower::service_fn(move |request| sender.clone().send(request)), namespace),
            transport,
        }
    }

    pub(crate) fn url(&self) -> http::Uri {
        self.transport.current().url.clone()
    }
}

struct Sender {
    transport: Arc<Transport>,
    metrics: Arc<Metrics>,
    throttle: Option<Throttle>,
}

impl Sender {
    async fn send(self: Arc<Self>, request: http::Request<Body>) -> Result<http::Response<Incoming>, BoxError> {
        if let Some(throttle) = self.throttle.as_ref().filter(|_| !Throttle::is_exempt(request.uri())) {
            throttle.acquire().await;
        }
        let is_stream =
            matches!(request.uri().path().split('/').nth(7), Some("log" | "exec" | "attach" | "portforward"));
        let connections = self.transport.current();
        let service = if is_stream { &connections.stream_service } else { &connections.service }.clone();
        let (method, began) = (request.method().clone(), Instant::now());
        let reply = tokio::time::timeout(REPLY_DEADLINE, service.oneshot(request));
        let reply = reply.unwrap_or_else(|_| Err("the API server did not answer in time".into())).await;
        let status = reply.as_ref().ok().map(http::Response::status);
        if status == Some(http::StatusCode::UNAUTHORIZED) {
            self.transport.check_credentials();
        }
        let code = status.as_ref().map_or("none", http::StatusCode::as_str);
        self.metrics.api_requests.with_label_values(&[method.as_str(), code]).observe(began.elapsed().as_secs_f64());
        reply
    }
}

/// Bounds a whole call, its reply's body included.
pub(crate) async fn with_deadline<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let late = |_| Err(kube::Error::Service("the API server did not finish its answer in time".into()));
    tokio::time::timeout(2 * REPLY_DEADLINE, call).await.unwrap_or_else(late)
}
