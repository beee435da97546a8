//! Requests to the API server, with replies parsed only as far as they are needed.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use futures::AsyncBufReadExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{Method, Request, StatusCode};
use http_body_util::BodyExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const POLL_PERIOD: Duration = Duration::from_millis(200);

const NODES: &str = "system-nodes";

#[derive(Clone)]
pub(crate) struct Api {
    client: kube::Client,
    /// How long anything may go without progress.
    pub(crate) patience: Duration,
}

/// A watch's news of one object. `S` holds the wanted fields of its status.
#[derive(Deserialize)]
pub(crate) struct Event<S> {
    #[serde(rename = "type")]
    pub(crate) change: Change,
    pub(crate) object: Object<S>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum Change {
    Added,
    Modified,
    Deleted,
    Bookmark,
}

#[derive(Deserialize)]
pub(crate) struct Object<S> {
    pub(crate) metadata: Metadata,
    pub(crate) status: Option<S>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) deletion_timestamp: Option<String>,
    resource_version: String,
}

#[derive(Deserialize)]
pub(crate) struct Condition {
    #[serde(rename = "type")]
    name: String,
    status: String,
}

pub(crate) fn is_ready(conditions: &[Condition]) -> bool {
    conditions.iter().any(|condition| condition.name == "Ready" && condition.status == "True")
}

impl Api {
    pub(crate) fn new(client: kube::Client, patience: Duration) -> Self {
        Self { client, patience }
    }

    pub(crate) async fn connect(kubeconfig: Option<&Path>, patience: Duration) -> Result<Self> {
        let file = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let file = file.map_err(|error| anyhow!("no usable kubeconfig, set KUBECONFIG: {error}"))?;
        let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        Ok(Self::new(config.try_into()?, patience))
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Bytes> {
        self.find(path).await?.with_context(|| format!("the cluster has no {path}"))
    }

    pub(crate) async fn json(&self, path: &str) -> Result<Value> {
        serde_json::from_slice(&self.get(path).await?).with_context(|| format!("{path} is not JSON"))
    }

    /// Returns the new object's name.
    pub(crate) async fn create(&self, path: &str, object: &Value) -> Result<String> {
        Ok(self.create_object(path, object).await?.name)
    }

    pub(crate) async fn create_object(&self, path: &str, object: &Value) -> Result<Metadata> {
        let reply = self.write(Method::POST, path, "application/json", object).await?;
        let reply = reply.with_context(|| format!("the cluster has no {path}"))?;
        Ok(serde_json::from_slice::<Object<serde::de::IgnoredAny>>(&reply)?.metadata)
    }

    pub(crate) async fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        let reply = self.write(Method::PATCH, path, "application/merge-patch+json", patch).await?;
        reply.map(drop).with_context(|| format!("the cluster has no {path}"))
    }

    /// Succeeds also if there is no such object.
    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        self.send(Request::delete(path).header(ACCEPT, ONLY_METADATA).body(Vec::new())?).await.map(drop)
    }

    /// Waits until there is an object at `path`, or until there is none.
    pub(crate) async fn await_existence(&self, path: &str, wanted: bool) -> Result<()> {
        let what = if wanted { "has not appeared" } else { "is still there" };
        self.poll(&format!("{path} {what}"), async || Ok(self.find(path).await?.is_some() == wanted)).await
    }

    pub(crate) async fn poll(&self, complaint: &str, is_done: impl AsyncFn() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + self.patience;
        while !is_done().await? {
            if Instant::now() > deadline {
                bail!("{complaint} after {:?}", self.patience);
            }
            sleep(POLL_PERIOD).await;
        }
        Ok(())
    }

    pub(crate) async fn version(&self) -> Result<String> {
        Ok(self.json("/version").await?["gitVersion"].as_str().unwrap_or("of an unknown version").to_owned())
    }

    /// The requests so far of all nodes' identities, but for those of leases and Node objects, which have a flow of
    /// their own. `None` if the API server does not tell.
    pub(crate) async fn node_requests(&self) -> Option<f64> {
        self.requests_of(NODES).await
    }

    /// The requests so far in a FlowSchema.
    pub(crate) async fn requests_of(&self, flow: &str) -> Option<f64> {
        requests_in(&String::from_utf8_lossy(&self.get("/metrics").await.ok()?), flow)
    }

    /// Opens a watch on a collection. The returned future feeds `on_event`, first with all that exists, until it fails.
    pub(crate) async fn watch<S: DeserializeOwned, F: FnMut(Event<S>)>(
        &self,
        path: &str,
        mut on_event: F,
    ) -> Result<impl Future<Output = anyhow::Error> + use<S, F>> {
        let (client, url) = (self.client.clone(), format!("{path}?watch=1&allowWatchBookmarks=1&resourceVersion="));
        let open = move |version: &str| {
            let (client, request) = (client.clone(), Request::get(format!("{url}{version}")).body(Vec::new()));
            async move { anyhow::Ok(Box::pin(client.request_stream(request?).await?)) }
        };
        let (context, mut version) = (format!("cannot watch {path}"), String::from("0"));
        let mut lines = open(&version).await.context(context.clone())?;
        let follow = async move {
            let mut line = Vec::new();
            loop {
                line.clear();
                // The API server ends watches that are old or slow, sometimes in the middle of a line.
                if lines.read_until(b'\n', &mut line).await.is_err() || !line.ends_with(b"\n") {
                    lines = open(&version).await?;
                    continue;
                }
                let event: Event<S> = serde_json::from_slice(&line).map_err(|_| anyhow!("{}", excerpt(&line)))?;
                version.clone_from(&event.object.metadata.resource_version);
                if event.change != Change::Bookmark {
                    on_event(event);
                }
            }
        };
        Ok(async move {
            let Err(error): Result<std::convert::Infallible> = follow.await;
            error.context(context)
        })
    }

    async fn find(&self, path: &str) -> Result<Option<Bytes>> {
        self.send(Request::get(path).body(Vec::new())?).await
    }

    async fn write(&self, method: Method, path: &str, format: &str, body: &Value) -> Result<Option<Bytes>> {
        let request = Request::builder().method(method).uri(path);
        let request = request.header(CONTENT_TYPE, format).header(ACCEPT, ONLY_METADATA);
        self.send(request.body(serde_json::to_vec(body)?)?).await
    }

    /// The body of a success, or `None` for 404.
    async fn send(&self, request: Request<Vec<u8>>) -> Result<Option<Bytes>> {
        let what = format!("{} {}", request.method(), request.uri());
        let exchange = async {
            let reply = self.client.send(request.map(Into::into)).await.map_err(|error| anyhow!("{error}"))?;
            let (status, body) = (reply.status(), reply.into_body().collect().await?.to_bytes());
            match status {
                StatusCode::NOT_FOUND => Ok(None),
                _ if status.is_success() => Ok(Some(body)),
                _ => bail!("{status}: {}", excerpt(&body)),
            }
        };
        timeout(self.patience, exchange).await.unwrap_or_else(|_| bail!("no answer in time")).context(what)
    }
}

fn excerpt(reply: &[u8]) -> String {
    let status: Value = serde_json::from_slice(reply).unwrap_or_default();
    let message = status["message"].as_str().or(status["object"]["message"].as_str());
    message.unwrap_or(&String::from_utf8_lossy(reply)).trim().chars().take(500).collect()
}

fn requests_in(metrics: &str, flow: &str) -> Option<f64> {
    let series =
        metrics.lines().filter_map(|line| line.strip_prefix("apiserver_flowcontrol_dispatched_requests_total{"));
    let label = format!("flow_schema={flow:?}");
    series
        .filter(|series| series.contains(&label))
        .filter_map(|series| series.rsplit(' ').next()?.parse().ok())
        .reduce(|sum: f64, count| sum + count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nodes_ordinary_flow_is_counted() {
        let metrics = r#"# TYPE apiserver_flowcontrol_dispatched_requests_total counter
apiserver_flowcontrol_dispatched_requests_total{flow_schema="system-node-high",priority_level="node-high"} 32
apiserver_flowcontrol_rejected_requests_total{flow_schema="system-nodes",priority_level="system"} 7
apiserver_flowcontrol_dispatched_requests_total{flow_schema="system-nodes",priority_level="system"} 1.5e+06
"#;
        assert_eq!(requests_in(metrics, NODES), Some(1_500_000.0));
        assert_eq!(requests_in("go_threads 9", NODES), None);
    }
}
