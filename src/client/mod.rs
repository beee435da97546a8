//! The connection to the API server: every request has a deadline and is counted.

pub(crate) mod retry;
pub(crate) mod throttle;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use futures::{Stream, StreamExt, TryFutureExt};
use kube::client::{Body, ClientBuilder};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::runtime::watcher;
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder};

use crate::client::retry::Backoff;
use crate::client::throttle::Throttle;
use crate::telemetry::metrics::Metrics;

/// How long the API server may take to begin a reply.
const REPLY_DEADLINE: Duration = Duration::from_secs(15);
/// How long a connection may be silent. Above the 290 s after which a watch is renewed.
const SILENCE_LIMIT: Duration = Duration::from_secs(310);

/// Reads `path`, else `$KUBECONFIG` or `~/.kube/config`. If no such file exists, it is the service account of the pod
/// that this runs in.
pub(crate) async fn configuration(path: Option<&Path>) -> anyhow::Result<Config> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let paths: Vec<PathBuf> = match (path, variable("KUBECONFIG")) {
        (Some(path), _) => vec![path.into()],
        (None, Some(list)) => std::env::split_paths(&list).collect(),
        (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
    };
    let names = paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(":");
    // A home folder that cannot be entered is usual in a pod. For a file that was named it is an error.
    let files: Vec<_> = paths.iter().filter(|file| file.try_exists().unwrap_or(path.is_some())).collect();
    if files.is_empty() {
        let is_in_pod = variable("KUBERNETES_SERVICE_HOST").is_some();
        ensure!(
            is_in_pod,
            "kubeconfig {names} does not exist, and this is no pod: pass --kubeconfig with one that does"
        );
        if path.is_some() {
            tracing::warn!("kubeconfig {names} does not exist, so the pod's service account is used");
        }
        let unusable =
            |error| anyhow!("kubeconfig {names} does not exist, and the pod's service account fails: {error}");
        return Config::incluster().map_err(unusable);
    }
    let read = async {
        let merge = |all: Kubeconfig, file| all.merge(Kubeconfig::read_from(file)?);
        let all = files.into_iter().try_fold(Kubeconfig::default(), merge)?;
        Config::from_custom_kubeconfig(all, &KubeConfigOptions::default()).await
    };
    read.await.map_err(|error| match error {
        // An excerpt could show a token or a key.
        KubeconfigError::Parse(error) => anyhow!("kubeconfig {names} cannot be read: {}", error.without_snippet()),
        KubeconfigError::CurrentContextNotSet => {
            anyhow!("kubeconfig {names} has no current-context: choose one with kubectl config use-context")
        }
        error => anyhow!("kubeconfig {names}: {error}"),
    })
}

/// A client that never retries by itself: each caller knows how long its request matters.
pub(crate) fn connect(mut config: Config, metrics: Arc<Metrics>, throttle: Option<Throttle>) -> anyhow::Result<Client> {
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(10));
    config.read_timeout = Some(SILENCE_LIMIT);
    let agent = http::HeaderValue::from_static(concat!("outrigger/", env!("CARGO_PKG_VERSION")));
    config.headers.push((http::header::USER_AGENT, agent));
    let throttle = throttle.map(Arc::new);
    let layers = ServiceBuilder::new().layer_fn(move |inner| Measured {
        inner,
        metrics: metrics.clone(),
        throttle: throttle.clone(),
    });
    let builder = ClientBuilder::try_from(config).context("the kubeconfig's credentials cannot be used")?;
    Ok(builder.with_layer(&layers).build())
}

struct Measured<S> {
    inner: S,
    metrics: Arc<Metrics>,
    throttle: Option<Arc<Throttle>>,
}

impl<S, B> tower::Service<http::Request<Body>> for Measured<S>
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
        let throttle = self.throttle.clone().filter(|_| !Throttle::spares(request.uri()));
        // Nothing is sent until this is polled.
        let reply = self.inner.call(request);
        Box::pin(async move {
            if let Some(throttle) = throttle {
                throttle.pass().await;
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
pub(crate) async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let late = |_| Err(kube::Error::Service("the API server did not finish its answer in time".into()));
    tokio::time::timeout(2 * REPLY_DEADLINE, call).await.unwrap_or_else(late)
}

/// The HTTP status of a refusal.
pub(crate) fn code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Whether the failure is the API server's or the network's, and no verdict on this one request.
pub(crate) fn is_outage(error: &kube::Error) -> bool {
    code(error).is_none_or(|code| code == 429 || code >= 500)
}

/// One line: the API server's own message, or the deepest cause.
pub(crate) fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let deepest = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let status = deepest.downcast_ref::<Box<kube::core::Status>>();
    status.map_or_else(|| deepest.to_string(), |status| status.message.clone())
}

/// Lists and watches without end. After each failure, which is passed on, it pauses before it tries again.
pub(crate) fn watch<K>(
    api: Api<K>,
    config: watcher::Config,
) -> impl Stream<Item = Result<watcher::Event<K>, String>> + Send + Unpin + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let start = (watcher(api, config).boxed(), Backoff::api(), None::<Instant>, false);
    futures::stream::unfold(start, |(mut events, mut backoff, failed_at, must_pause)| async move {
        if must_pause {
            backoff.pause().await;
        }
        match events.next().await? {
            Ok(event) => Some((Ok(event), (events, backoff, failed_at, false))),
            Err(error) => {
                // By time, since a list that fails again and again also yields events.
                if failed_at.is_some_and(|at| at.elapsed() > Duration::from_secs(60)) {
                    backoff.reset();
                }
                Some((Err(explain(&error)), (events, backoff, Some(Instant::now()), true)))
            }
        }
    })
    .boxed()
}

/// The changes alone. A failure is logged, with the `remedy` for missing rights, unless it is the same as the last.
pub(crate) fn changes<K>(
    api: Api<K>,
    config: watcher::Config,
    remedy: Option<&'static str>,
) -> impl Stream<Item = watcher::Event<K>> + Send + Unpin + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut last_failure = None;
    watch(api, config).filter_map(move |event| {
        match &event {
            Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
            Ok(_) => last_failure = None,
            Err(error) if last_failure.as_ref() == Some(error) => {}
            Err(error) => {
                tracing::warn!("cannot watch {}: {error}; {}", K::plural(&()), remedy.unwrap_or("trying again"));
                last_failure = Some(error.clone());
            }
        }
        std::future::ready(event.ok())
    })
}

/// The object of one name as it changes: `None` while there is none.
pub(crate) fn watch_one<K>(api: Api<K>, name: &str) -> impl Stream<Item = Result<Option<K>, String>> + Send + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut listed = None;
    watch(api, watcher::Config::default().fields(&format!("metadata.name={name}"))).filter_map(move |event| {
        std::future::ready(match event {
            Ok(watcher::Event::Init) => {
                listed = None;
                None
            }
            Ok(watcher::Event::InitApply(object)) => {
                listed = Some(object);
                None
            }
            Ok(watcher::Event::InitDone) => Some(Ok(listed.take())),
            Ok(watcher::Event::Apply(object)) => Some(Ok(Some(object))),
            Ok(watcher::Event::Delete(_)) => Some(Ok(None)),
            Err(error) => Some(Err(error)),
        })
    })
}
