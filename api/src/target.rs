//! Finds the pod and the container attempt that a request names.

use outrigger_contract::k8s::{ContainerStatus, Pod};
use outrigger_contract::{AttemptId, PodUid};
use serde::Deserialize;

use crate::Node;
use crate::error::HttpError;

/// The parameters of a path. Port-forward names no container.
#[derive(Deserialize)]
pub(crate) struct Target {
    pub(crate) namespace: String,
    pub(crate) pod: String,
    uid: Option<String>,
    #[serde(default)]
    pub(crate) container: String,
}

impl Target {
    pub(crate) fn find(&self, node: &dyn Node) -> Option<(PodUid, Pod)> {
        let pod = node.pod(&self.namespace, &self.pod)?;
        let uid = PodUid::new(pod.metadata.uid.as_deref()?).ok()?;
        self.uid.as_ref().is_none_or(|wanted| wanted == uid.as_str()).then_some((uid, pod))
    }

    /// The pod, or the error that every route but that of logs gives.
    pub(crate) fn require(&self, node: &dyn Node) -> Result<(PodUid, Pod), HttpError> {
        self.find(node).ok_or_else(|| HttpError::not_found("pod does not exist"))
    }

    pub(crate) fn running_attempt(&self, pod: &Pod) -> Result<AttemptId, HttpError> {
        let running = status(pod, &self.container).filter(|status| is_running(status));
        running
            .map(latest_attempt)
            .ok_or_else(|| HttpError::internal(format!("container not found ({:?})", self.container)))
    }
}

/// The pairs of a query string, in which a name may repeat.
#[derive(Deserialize)]
#[serde(transparent)]
pub(crate) struct Parameters(Vec<(String, String)>);

impl Parameters {
    pub(crate) fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn first<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }
}

/// Whether the spec gives a container a terminal. `None` if the pod has no such container.
pub(crate) fn has_terminal(pod: &Pod, name: &str) -> Option<bool> {
    let spec = pod.spec.as_ref()?;
    let regular = spec.containers.iter().chain(spec.init_containers.iter().flatten()).map(|it| (&it.name, it.tty));
    let ephemeral = spec.ephemeral_containers.iter().flatten().map(|it| (&it.name, it.tty));
    regular.chain(ephemeral).find(|(candidate, _)| *candidate == name).map(|(_, tty)| tty == Some(true))
}

/// Whether the container has an input that outlasts each client.
pub(crate) fn keeps_input_open(pod: &Pod, name: &str) -> bool {
    let Some(spec) = &pod.spec else { return false };
    let regular = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten())
        .map(|it| (&it.name, it.stdin, it.stdin_once));
    let ephemeral = spec.ephemeral_containers.iter().flatten().map(|it| (&it.name, it.stdin, it.stdin_once));
    regular
        .chain(ephemeral)
        .any(|(candidate, stdin, once)| candidate == name && stdin == Some(true) && once != Some(true))
}

/// The statuses of containers of all three kinds.
pub(crate) fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod
        .status
        .iter()
        .flat_map(|it| [&it.init_container_statuses, &it.container_statuses, &it.ephemeral_container_statuses]);
    lists.flatten().flatten()
}

pub(crate) fn status<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    statuses(pod).find(|status| status.name == name)
}

pub(crate) fn is_running(status: &ContainerStatus) -> bool {
    status.state.as_ref().is_some_and(|state| state.running.is_some())
}

pub(crate) fn latest_attempt(status: &ContainerStatus) -> AttemptId {
    AttemptId { container: status.name.as_str().into(), number: status.restart_count.try_into().unwrap_or_default() }
}
