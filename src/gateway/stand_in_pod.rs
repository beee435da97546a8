//! A stand-in's Pod object: how one is made, and what is read from it. No I/O.

use std::net::Ipv4Addr;

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::pool::Borrower;
use super::stand_in::TOKEN_VARIABLE;
use crate::network::protocol::new_secret;

pub(super) const SELECTOR: &str = "app.kubernetes.io/name=outrigger,app.kubernetes.io/component=stand-in";
/// Holds a [`Borrower`], as JSON.
const BORROWER_ANNOTATION: &str = "outrigger/lent-to.v1";

/// Stand-ins run where the gateway may, from its image, and go with its owner.
pub(super) struct Template(Value);

impl Template {
    pub(super) fn of_gateway(gateway: &Pod) -> anyhow::Result<Self> {
        let spec = gateway.spec.as_ref().context("the gateway's pod has no spec")?;
        let container = spec.containers.iter().find(|container| container.name == "gateway");
        let container = container.context("the gateway's container must be named `gateway`")?;
        let owners = gateway.owner_references().iter().map(
            |owner| json!({"apiVersion": owner.api_version, "kind": owner.kind, "name": owner.name, "uid": owner.uid}),
        );
        Ok(Self(json!({
            "metadata": {
                "generateName": "outrigger-stand-in-",
                "labels": {"app.kubernetes.io/name": "outrigger", "app.kubernetes.io/component": "stand-in"},
                "ownerReferences": owners.collect::<Vec<_>>(),
            },
            "spec": {
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 1,
                "imagePullSecrets": spec.image_pull_secrets,
                "nodeSelector": spec.node_selector,
                "affinity": spec.affinity,
                "tolerations": spec.tolerations,
                "priorityClassName": spec.priority_class_name,
                "securityContext": {"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]},
                "containers": [{
                    "name": "stand-in",
                    "image": container.image,
                    "imagePullPolicy": container.image_pull_policy,
                    "args": ["stand-in"],
                    "resources": {"requests": {"cpu": "1m", "memory": "4Mi"}},
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "securityContext": {
                        "runAsNonRoot": true,
                        "allowPrivilegeEscalation": false,
                        "readOnlyRootFilesystem": true,
                        "capabilities": {"drop": ["ALL"]},
                        "seccompProfile": {"type": "RuntimeDefault"},
                    },
                }],
            },
        })))
    }

    pub(super) fn new_pod(&self) -> anyhow::Result<Pod> {
        let mut pod = self.0.clone();
        pod["spec"]["containers"][0]["env"] = json!([{"name": TOKEN_VARIABLE, "value": new_secret()?}]);
        Ok(serde_json::from_value(pod)?)
    }
}

/// What the gateway needs to know of a stand-in's Pod.
pub(super) struct Observed {
    /// Its address and its token, once it has an address.
    pub(super) endpoint: Option<(Ipv4Addr, String)>,
    pub(super) borrower: Option<Borrower>,
    pub(super) is_ready: bool,
    pub(super) is_ending: bool,
    pub(super) is_deleted: bool,
    /// Why it does not start, if its status tells.
    pub(super) problem: Option<String>,
}

impl Observed {
    pub(super) fn of(pod: &Pod) -> Self {
        let status = pod.status.clone().unwrap_or_default();
        let address = status.pod_ips.iter().flatten().find_map(|ip| ip.ip.parse().ok());
        let mut variables = pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|it| it.env.iter().flatten());
        let token =
            variables.find(|variable| variable.name == TOKEN_VARIABLE).and_then(|variable| variable.value.clone());
        let unscheduled =
            status.conditions.iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
        let mut containers = status.container_statuses.iter().flatten();
        let waiting = containers.find_map(|container| container.state.as_ref()?.waiting.as_ref()?.message.clone());
        let is_deleted = pod.metadata.deletion_timestamp.is_some();
        Self {
            endpoint: address.zip(token),
            borrower: pod.annotations().get(BORROWER_ANNOTATION).and_then(|json| serde_json::from_str(json).ok()),
            is_ready: status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True"),
            is_ending: is_deleted || matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")),
            is_deleted,
            problem: unscheduled.and_then(|condition| condition.message.clone()).or(waiting).or(status.message.clone()),
        }
    }
}

/// A merge patch that says whom the stand-in serves, and keeps autoscalers from evicting it.
pub(super) fn lend_patch(borrower: &Borrower) -> Value {
    json!({"metadata": {"annotations": {
        BORROWER_ANNOTATION: json!(borrower).to_string(),
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    }}})
}
