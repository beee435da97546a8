//! Builds the client, with the layer that throttles, times out and counts its requests.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use futures::TryFutureExt;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::{Body, ClientBuilder, ConfigExt};
use kube::{Client, Config};
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder};

use super::throttle::Throttle;
use crate::telemetry::metrics::Metrics;

/// How long the API server may take to begin a reply.
const REPLY_DEADLINE: Duration = Duration::from_secs(15);
/// How long a connection may be silent. Above the 290 s after which a watch is renewed.
const READ_TIMEOUT: Duration = Duration::from_secs(310);

/// A client that never retries by itself: each caller knows how long its request matters.
pub(crate) fn connect(mut config: Config, metrics: Arc<Metrics>, throttle: Option<Throttle>) -> anyhow::Result<Client> {
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(10));
    config.read_timeout = Some(READ_TIMEOUT);
    let agent = http::HeaderValue::from_static(concat!("outrigger/", env!("CARGO_PKG_VERSION")));
    config.headers.push((http::header::USER_AGENT, agent));
    let throttle = throttle.map(Arc::new);
    let layers = ServiceBuilder::new().layer_fn(move |inner| InstrumentedService {
        inner,
        metrics: metrics.clone(),
        throttle: throttle.clone(),
    });
    let builder = ClientBuilder::try_from(config).context("the kubeconfig's credentials cannot be used")?;
    Ok(builder.with_layer(&layers).build())
}

/// A client for a connection that carries many small messages. kube's own leaves Nagle's algorithm on.
pub(crate) fn without_nagle(config: Config) -> anyhow::Result<Client> {
    if config.proxy_url.is_some() {
        return Ok(Client::try_from(config)?);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let https = config.rustls_https_connector_with_connector(tcp)?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(https));
    Ok(Client::new(service, config.default_namespace))
}

struct InstrumentedService<S> {
    inner: S,
    metrics: Arc<Metrics>,
    throttle: Option<Arc<Throttle>>,
}

impl<S, B> tower::Service<http::Request<Body>> for InstrumentedService<S>
where
    S: tower::Service<http::Request<Body>, Response = http::Response<B>, Error = BoxError>,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = futures::future::BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let (method, metrics) = (request.method().clone(), self.metrics.clone());
        let throttle = self.throttle.clone().filter(|_| !Throttle::is_exempt(request.uri()));
        // Nothing is sent until this is polled.
        let reply = self.inner.call(request);
        Box::pin(async move {
            if let Some(throttle) = throttle {
                throttle.acquire().await;
            }
            let (began, reply) = (Instant::now(), tokio::time::timeout(REPLY_DEADLINE, reply));
            let reply = reply.unwrap_or_else(|_| Err("the API server did not answer in time".into())).await;
            let status = reply.as_ref().ok().map(http::Response::status);
            let code = status.as_ref().map_or("none", http::StatusCode::as_str);
            metrics.api_requests.with_label_values(&[method.as_str(), code]).observe(began.elapsed().as_secs_f64());
            reply
        })
    }
}

/// Bounds a whole call, its reply's body included.
pub(crate) async fn with_deadline<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let late = |_| Err(kube::Error::Service("the API server did not finish its answer in time".into()));
    tokio::time::timeout(2 * REPLY_DEADLINE, call).await.unwrap_or_else(late)
}
