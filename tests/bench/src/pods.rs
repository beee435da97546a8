//! The benchmark's own namespace, and the pods in it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, bail};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::api::{self, Api, Change, Condition, Event};

/// How many creations or deletions are in flight.
const CLIENTS: usize = 8;
/// Waits, and ends at once when it is told to.
pub(crate) const WAIT_FOR_STOP: &str = "trap 'exit 0' TERM; sleep 86400 & wait";

pub(crate) struct Namespace {
    pub(crate) api: Api,
    path: String,
    batches: AtomicU32,
}

impl Namespace {
    pub(crate) async fn create(api: &Api) -> Result<Self> {
        // Some pods use the host's network.
        let labels = json!({"pod-security.kubernetes.io/enforce": "privileged"});
        let namespace = json!({"metadata": {"generateName": "outrigger-bench-", "labels": labels}});
        let name = api.create("/api/v1/namespaces", &namespace).await?;
        Ok(Self { api: api.clone(), path: format!("/api/v1/namespaces/{name}"), batches: AtomicU32::new(0) })
    }

    pub(crate) fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Waits until it has gone, with its pods.
    pub(crate) async fn remove(&self) -> Result<()> {
        self.api.delete(&self.path).await?;
        self.api.await_existence(&self.path, false).await
    }

    /// Prepares `count` pods, which go to `nodes` in turn, and starts to watch for them.
    pub(crate) async fn batch(&self, count: u32, nodes: &[String], template: Template<'_>) -> Result<Batch> {
        for needed in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            self.api.await_existence(&format!("{}/{needed}", self.path), true).await?;
        }
        let prefix = format!("batch{}-", self.batches.fetch_add(1, Ordering::Relaxed));
        let (path, sender) = (format!("{}/pods", self.path), watch::Sender::new(Seen::default()));
        let (seen, noter, own) = (sender.subscribe(), sender.clone(), prefix.clone());
        let watching = self.api.watch(&path, move |event: Event<Status>| {
            if let Some(index) = event.object.metadata.name.strip_prefix(&own).and_then(|index| index.parse().ok()) {
                noter.send_if_modified(|seen| seen.note(index, event, Instant::now()));
            }
        });
        let watching = watching.await?;
        let watcher = tokio::spawn(async move {
            let failure = format!("{:#}", watching.await);
            sender.send_modify(|seen| seen.failure = Some(failure));
        });
        let container = json!({
            "name": "main", "image": template.image, "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-c", template.script],
        });
        let spec = json!({
            "containers": [container], "hostNetwork": template.host_network, "tolerations": [{"operator": "Exists"}],
        });
        let (api, nodes, _watcher) = (self.api.clone(), nodes.to_vec(), AbortOnDropHandle::new(watcher));
        Ok(Batch { api, count, path, prefix, nodes, spec, seen, _watcher })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Template<'a> {
    pub(crate) image: &'a str,
    pub(crate) script: &'a str,
    pub(crate) host_network: bool,
}

impl<'a> Template<'a> {
    pub(crate) fn idle(image: &'a str) -> Self {
        Self { image, script: WAIT_FOR_STOP, host_network: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Ready,
    Gone,
}

/// Pods that are alike, known by their numbers.
pub(crate) struct Batch {
    pub(crate) api: Api,
    pub(crate) count: u32,
    path: String,
    prefix: String,
    nodes: Vec<String>,
    spec: Value,
    seen: watch::Receiver<Seen>,
    _watcher: AbortOnDropHandle<()>,
}

impl Batch {
    pub(crate) fn path_of(&self, index: u32) -> String {
        format!("{}/{}{index}", self.path, self.prefix)
    }

    /// Asks for one pod to reach `stage`, and returns the seconds until it has. Pods take their turns in order.
    pub(crate) async fn time_one(&self, index: u32, stage: Stage) -> Result<f64> {
        let began = Instant::now();
        self.request(index, stage).await?;
        Ok((self.reached(stage, index + 1).await? - began).as_secs_f64())
    }

    /// The same for all pods at once.
    pub(crate) async fn time_all(&self, stage: Stage) -> Result<f64> {
        self.time(stage, self.request_all(stage).try_for_each(async |_| Ok(()))).await
    }

    /// The seconds from the start of `requests` until the watch has shown all pods at `stage`.
    pub(crate) async fn time(&self, stage: Stage, requests: impl Future<Output = Result<()>>) -> Result<f64> {
        let began = Instant::now();
        let ((), ended) = tokio::try_join!(requests, self.reached(stage, self.count))?;
        Ok((ended - began).as_secs_f64())
    }

    /// Creates or deletes all pods, and yields the number of each once that is accepted.
    pub(crate) fn request_all(&self, stage: Stage) -> impl Stream<Item = Result<u32>> {
        let request = move |index| async move { self.request(index, stage).await.map(|()| index) };
        stream::iter(0..self.count).map(request).buffer_unordered(CLIENTS)
    }

    async fn request(&self, index: u32, stage: Stage) -> Result<()> {
        if stage == Stage::Gone {
            return self.api.delete(&self.path_of(index)).await;
        }
        let mut pod = json!({"metadata": {"name": format!("{}{index}", self.prefix)}, "spec": self.spec});
        pod["spec"]["nodeName"] = json!(self.nodes[index as usize % self.nodes.len()]);
        self.api.create(&self.path, &pod).await.map(drop)
    }

    /// When the last of `count` pods reached `stage`.
    async fn reached(&self, stage: Stage, count: u32) -> Result<Instant> {
        let mut seen = self.seen.clone();
        loop {
            let (done, complaint) = {
                let seen = seen.borrow_and_update();
                if let Some(failure) = &seen.failure {
                    bail!("{failure}");
                }
                let times = if stage == Stage::Ready { &seen.ready } else { &seen.gone };
                if times.len() >= count as usize {
                    return times.values().max().copied().context("no pod to wait for");
                }
                (times.len(), seen.complaint.clone())
            };
            if timeout(self.api.patience, seen.changed()).await.is_err() {
                let complaint = complaint.map(|complaint| format!(": {complaint}")).unwrap_or_default();
                bail!(
                    "{done} of {count} pods are {stage:?}, and nothing has moved for {:?}{complaint}",
                    self.api.patience
                );
            }
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    message: String,
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Deserialize)]
struct ContainerStatus {
    /// By the name of the one state that it is in.
    #[serde(default)]
    state: HashMap<String, State>,
}

#[derive(Deserialize)]
struct State {
    message: Option<String>,
}

/// When each pod first reached each stage.
#[derive(Default)]
struct Seen {
    ready: HashMap<u32, Instant>,
    gone: HashMap<u32, Instant>,
    /// The latest reason that a container gave for not running.
    complaint: Option<String>,
    failure: Option<String>,
}

impl Seen {
    /// Returns whether a wait has something new to look at. A pod that keeps crashing is no progress.
    fn note(&mut self, index: u32, event: Event<Status>, now: Instant) -> bool {
        let (metadata, status) = (event.object.metadata, event.object.status.unwrap_or_default());
        if event.change == Change::Deleted {
            return self.gone.insert(index, now).is_none();
        }
        if api::is_ready(&status.conditions) && !self.ready.contains_key(&index) {
            return self.ready.insert(index, now).is_none();
        }
        if status.phase == "Failed" && metadata.deletion_timestamp.is_none() {
            self.failure = Some(format!("pod {} failed: {}", metadata.name, status.message));
            return true;
        }
        let states = status.container_statuses.into_iter().flat_map(|container| container.state.into_values());
        let complaint = states.filter_map(|state| state.message).next();
        complaint.is_some_and(|complaint| self.complaint.replace(complaint).is_none())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn event(change: &str, metadata: Value, status: Value) -> Event<Status> {
        serde_json::from_value(json!({"type": change, "object": {"metadata": metadata, "status": status}})).unwrap()
    }

    #[test]
    fn a_pod_counts_from_when_it_was_first_ready() {
        let (mut seen, began) = (Seen::default(), Instant::now());
        for (second, ready, is_news) in [(1, "False", false), (2, "True", true), (3, "True", false)] {
            let conditions = json!([{"type": "Initialized", "status": "True"}, {"type": "Ready", "status": ready}]);
            let event = event("MODIFIED", json!({}), json!({"conditions": conditions}));
            assert_eq!(seen.note(7, event, began + Duration::from_secs(second)), is_news);
        }
        assert_eq!(seen.ready[&7] - began, Duration::from_secs(2));
    }

    #[test]
    fn a_failed_pod_ends_the_measurement_unless_it_was_being_deleted() {
        let (mut seen, failed) = (Seen::default(), json!({"phase": "Failed", "message": "no room"}));
        seen.note(
            0,
            event("MODIFIED", json!({"name": "p", "deletionTimestamp": "now"}), failed.clone()),
            Instant::now(),
        );
        assert_eq!(seen.failure, None);
        seen.note(0, event("MODIFIED", json!({"name": "p"}), failed), Instant::now());
        assert_eq!(seen.failure.as_deref(), Some("pod p failed: no room"));
    }
}
