//! What every end-to-end test is written with: a namespace of its own, in which it puts pods on one node.

mod kubectl;
mod pod;
mod spec;
mod wait;

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use http::{Method, Request};
use kube::config::{KubeConfigOptions, Kubeconfig};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub(crate) use self::kubectl::Finished;
pub(crate) use self::pod::Pod;
pub(crate) use self::spec::{Fields, IDLE};
pub(crate) use self::wait::{poll, until, within};

/// Where a test's pods run.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// Credentials with full rights.
    pub(crate) kubeconfig: PathBuf,
    pub(crate) node: String,
    /// The `host:port` of the registry that holds the test images.
    pub(crate) registry: String,
}

/// One test's namespace.
pub(crate) struct Case {
    pub(crate) target: Target,
    pub(crate) client: kube::Client,
    pub(crate) namespace: String,
    /// The paths of objects outside the namespace that go with it.
    owned: Mutex<Vec<String>>,
}

impl Case {
    /// Runs `test` in a new namespace, which is deleted however the test ends.
    pub(crate) async fn run<T>(target: Target, test: impl AsyncFnOnce(&Case) -> Result<T>) -> Result<T> {
        let case = Self::open(target).await?;
        let outcome = AssertUnwindSafe(test(&case)).catch_unwind().await;
        let closed = case.close().await;
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        closed.map(|()| value)
    }

    /// Creates the namespace, and waits for what every pod in it needs.
    pub(crate) async fn open(target: Target) -> Result<Self> {
        let client = connect(&target.kubeconfig).await?;
        let namespace = format!("e2e-{:08x}", fastrand::u32(..));
        let case = Self { target, client, namespace, owned: Mutex::default() };
        case.create_global("namespaces", json!({"metadata": {"name": case.namespace}})).await?;
        for path in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            until(path, async || case.get(path).await, |_| true).await?;
        }
        Ok(case)
    }

    /// Deletes all that the test made, without waiting for it to go.
    pub(crate) async fn close(&self) -> Result<()> {
        for pod in self.pods().await? {
            if !pod["metadata"]["finalizers"].is_null() {
                self.patch(&format!("pods/{}", pod.name()), json!({"metadata": {"finalizers": null}})).await?;
            }
        }
        let owned = std::mem::take(&mut *self.owned.lock());
        for path in owned {
            self.delete(&path).await?;
        }
        self.delete("pods?gracePeriodSeconds=1").await
    }

    /// Sends a request and returns the body of the reply. A `path` with no leading slash is in the namespace:
    /// `pods/p`, `jobs/j`.
    pub(crate) async fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<String> {
        let kind = if method == Method::PATCH { "application/strategic-merge-patch+json" } else { "application/json" };
        let request = Request::builder().method(&method).uri(self.locate(path)).header("content-type", kind);
        let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes())?;
        let reply = tokio::time::timeout(REPLY_TIMEOUT, self.client.request_text(request)).await;
        reply.with_context(|| format!("{method} {path}"))?.with_context(|| format!("{method} {path}"))
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.request(Method::GET, path, None).await?)?)
    }

    /// The object, unless the server says that there is none.
    pub(crate) async fn find(&self, path: &str) -> Result<Option<Value>> {
        unless_absent(self.get(path).await)
    }

    pub(crate) async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(path).await?["items"].take())?)
    }

    pub(crate) async fn post(&self, path: &str, body: Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.request(Method::POST, path, Some(&body)).await?)?)
    }

    /// Creates an object among `resource`, such as `configmaps`, in the namespace.
    pub(crate) async fn create(&self, resource: &str, name: &str, body: Value) -> Result<Value> {
        self.post(resource, body.with(json!({"metadata": {"name": name}}))).await
    }

    /// Creates a core object that has no namespace, and deletes it when the test ends.
    pub(crate) async fn create_global(&self, resource: &str, body: Value) -> Result<Value> {
        let object = self.post(&format!("/api/v1/{resource}"), body).await?;
        let name = object["metadata"]["name"].as_str().context("an object without a name")?;
        self.owned.lock().push(format!("/api/v1/{resource}/{name}"));
        Ok(object)
    }

    /// Applies a strategic merge patch.
    pub(crate) async fn patch(&self, path: &str, patch: Value) -> Result<()> {
        self.request(Method::PATCH, path, Some(&patch)).await.map(drop)
    }

    /// Deletes an object, if it is there. Options go in the path: `pods/p?gracePeriodSeconds=0`.
    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        unless_absent(self.request(Method::DELETE, path, None).await).map(drop)
    }

    pub(crate) async fn pod(&self, name: &str) -> Result<Pod> {
        self.get(&format!("pods/{name}")).await.map(Pod)
    }

    pub(crate) async fn pods(&self) -> Result<Vec<Pod>> {
        Ok(self.list("pods").await?.into_iter().map(Pod).collect())
    }

    /// The events about an object, so far.
    pub(crate) async fn events(&self, name: &str) -> Result<Vec<Value>> {
        self.list(&format!("events?fieldSelector=involvedObject.name={name}")).await
    }

    /// The path of the Node object. `/proxy/...` after it reaches the kubelet API.
    pub(crate) fn node_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.target.node)
    }

    fn locate(&self, path: &str) -> String {
        let group = match path.split(['/', '?']).next() {
            Some("") => return path.to_owned(),
            Some("jobs") => "/apis/batch/v1",
            Some("deployments" | "replicasets" | "statefulsets") => "/apis/apps/v1",
            Some("endpointslices") => "/apis/discovery.k8s.io/v1",
            Some("roles" | "rolebindings") => "/apis/rbac.authorization.k8s.io/v1",
            _ => "/api/v1",
        };
        format!("{group}/namespaces/{}/{path}", self.namespace)
    }
}

const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

async fn connect(kubeconfig: &Path) -> Result<kube::Client> {
    let file = Kubeconfig::read_from(kubeconfig).with_context(|| format!("cannot read {}", kubeconfig.display()))?;
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    Ok(config.try_into()?)
}

fn unless_absent<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404) => Ok(None),
        other => other.map(Some),
    }
}
