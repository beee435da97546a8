//! Waits on conditions. One that times out says what it last saw.

use std::fmt::Debug;
use std::panic::Location;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::LocalBoxFuture;
use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, FutureExt, StreamExt, TryStreamExt};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{Case, Pod};

/// How long one wait may take: `E2E_PATIENCE` seconds, or two minutes.
static WAIT_TIMEOUT: LazyLock<Duration> = LazyLock::new(|| {
    Duration::from_secs(std::env::var("E2E_PATIENCE").ok().and_then(|text| text.parse().ok()).unwrap_or(120))
});

const RETRY: Duration = Duration::from_millis(200);

/// Looks again and again until `accept` likes what it sees, and returns that. An error means "not yet".
pub(crate) async fn until<T: Debug>(
    what: &str,
    look: impl AsyncFnMut() -> Result<T>,
    accept: impl Fn(&T) -> bool,
) -> Result<T> {
    let mut last = String::from("nothing");
    let looking = poll(RETRY, look, accept, &mut last);
    match timeout(*WAIT_TIMEOUT, looking).await {
        Ok(seen) => Ok(seen),
        Err(_) => bail!("gave up waiting for {what}; last seen: {last:.2000}"),
    }
}

/// [`until`] without a deadline. `last` keeps what was seen last, for the caller's error.
pub(crate) async fn poll<T: Debug>(
    period: Duration,
    mut look: impl AsyncFnMut() -> Result<T>,
    accept: impl Fn(&T) -> bool,
    last: &mut String,
) -> T {
    loop {
        match look().await {
            Ok(seen) if accept(&seen) => return seen,
            Ok(seen) => *last = format!("{seen:?}"),
            Err(error) => *last = format!("{error:#}"),
        }
        sleep(period).await;
    }
}

/// The result of `future`, unless it takes longer than a wait may.
pub(crate) async fn within<T>(what: &str, future: impl Future<Output = T>) -> Result<T> {
    timeout(*WAIT_TIMEOUT, future).await.with_context(|| format!("gave up waiting for {what}"))
}

impl Case {
    /// The pod as it is, and then every later version of it.
    pub(crate) async fn watch(&self, name: &str) -> Result<BoxStream<'static, Result<Pod>>> {
        // A watch with no version starts from the API server's cache, which may not have the test's last write yet.
        let only_it = format!("pods?fieldSelector=metadata.name={name}");
        let mut list = self.get(&only_it).await?;
        let version = list["metadata"]["resourceVersion"].as_str().context("a list without a version")?;
        let path = self.locate(&format!("{only_it}&watch=true&resourceVersion={version}"));
        let lines = self.client.request_stream(http::Request::get(path).body(Vec::new())?).await?.lines();
        let versions = lines.map(|line| {
            let mut event: Value = serde_json::from_str(&line?)?;
            if event["type"] == "ERROR" {
                bail!("the watch failed: {}", event["object"]);
            }
            Ok(Pod(event["object"].take()))
        });
        let current = list["items"].get_mut(0).map(|pod| Ok(Pod(pod.take())));
        Ok(futures::stream::iter(current).chain(versions).boxed())
    }

    /// The first version of the pod, from now on, that `accept` likes. It outlasts a restart of the API server.
    #[track_caller]
    pub(crate) fn wait<'a>(
        &'a self,
        name: &'a str,
        accept: impl Fn(&Pod) -> bool + 'a,
    ) -> LocalBoxFuture<'a, Result<Pod>> {
        self.wait_for(name, Box::new(accept), Location::caller()).boxed_local()
    }

    async fn wait_for(&self, name: &str, accept: Box<dyn Fn(&Pod) -> bool + '_>, at: &Location<'_>) -> Result<Pod> {
        let mut last = None;
        let watching = async {
            loop {
                if let Ok(mut versions) = self.watch(name).await {
                    last = None;
                    loop {
                        match timeout(RETRY, versions.try_next()).await {
                            Ok(Ok(Some(pod))) => last = Some(pod),
                            Ok(_) => break,
                            // What `accept` compares the pod with may have changed.
                            Err(_) => {}
                        }
                        if let Some(pod) = last.take_if(|pod| accept(pod)) {
                            return pod;
                        }
                    }
                }
                sleep(RETRY).await;
            }
        };
        if let Ok(pod) = timeout(*WAIT_TIMEOUT, watching).await {
            return Ok(pod);
        }
        let events = self.events(name).await.unwrap_or_default();
        let warnings: Vec<_> = events.iter().filter(|e| e["type"] == "Warning").map(|e| &e["message"]).collect();
        bail!("gave up waiting for pod {name} at {at}; last seen: {last:?}; warnings: {}", serde_json::json!(warnings))
    }

    #[track_caller]
    pub(crate) fn ready<'a>(&'a self, name: &'a str) -> LocalBoxFuture<'a, Result<Pod>> {
        self.wait(name, Pod::is_ready)
    }

    /// The pod once it has succeeded or failed.
    #[track_caller]
    pub(crate) fn ended<'a>(&'a self, name: &'a str) -> LocalBoxFuture<'a, Result<Pod>> {
        self.wait(name, Pod::has_ended)
    }

    pub(crate) async fn gone(&self, name: &str) -> Result<()> {
        let look = async || Ok(self.find(&format!("pods/{name}")).await?.map(Pod));
        until(&format!("pod {name} to go"), look, Option::is_none).await.map(drop)
    }

    /// Fails unless `accept` likes every version of the pod for a time, and returns the last: the way to show that
    /// something does not happen.
    pub(crate) async fn stays(&self, name: &str, time: Duration, accept: impl Fn(&Pod) -> bool) -> Result<Pod> {
        let mut versions = self.watch(name).await?.take_until(Box::pin(sleep(time)));
        while let Some(pod) = versions.try_next().await? {
            if !accept(&pod) {
                bail!("pod {name} did not stay as it was: {pod:?}");
            }
        }
        self.pod(name).await
    }

    /// The first event about an object with this reason.
    pub(crate) async fn event(&self, name: &str, reason: &str) -> Result<Value> {
        let look = async || Ok(self.events(name).await?.into_iter().find(|event| event["reason"] == reason));
        Ok(until(&format!("the event {reason} about {name}"), look, Option::is_some).await?.unwrap_or_default())
    }

    /// A container's log, once it holds `text`.
    pub(crate) async fn logged(&self, name: &str, container: &str, text: &str) -> Result<String> {
        let what = format!("{text:?} in the log of {name}/{container}");
        until(&what, async || self.log(name, container).await, |log| log.contains(text)).await
    }
}
