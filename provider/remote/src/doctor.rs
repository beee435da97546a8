//! `outrigger doctor`'s checks of the other cluster. They change nothing there.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use kube::Api;
use kube::api::PostParams;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{Error, NodeFacts, PodUid, Result};
use serde_json::json;

use crate::cluster::{Cluster, within_deadline};
use crate::{Remote, capacity, names, translate};

/// All are part of the role `edit`.
const RIGHTS: [(&str, &str); 9] = [
    ("pods", "create get list watch patch delete"),
    ("secrets", "create list patch delete"),
    ("configmaps", "create list patch delete"),
    ("events", "list watch"),
    ("resourcequotas", "list"),
    ("pods/log", "get"),
    ("pods/exec", "get create"),
    ("pods/attach", "get create"),
    ("pods/portforward", "create"),
];

async fn check_rights(cluster: &Cluster, namespace: &str) -> Result<String> {
    let (api, mut missing) = (Api::<SelfSubjectAccessReview>::all(cluster.client.clone()), Vec::new());
    for (resource, verb) in RIGHTS.iter().flat_map(|(resource, verbs)| verbs.split(' ').map(|verb| (*resource, verb))) {
        let mut parts = resource.split('/').map(String::from);
        let mut review = SelfSubjectAccessReview::default();
        review.spec.resource_attributes = Some(ResourceAttributes {
            namespace: Some(namespace.into()),
            verb: Some(verb.into()),
            resource: parts.next(),
            subresource: parts.next(),
            ..ResourceAttributes::default()
        });
        let answer = within_deadline("ask for the node's rights", api.create(&PostParams::default(), &review)).await?;
        missing.extend((!answer.status.is_some_and(|status| status.allowed)).then(|| format!("{verb} {resource}")));
    }
    if missing.is_empty() {
        return Ok(format!("the node has all that it needs in {namespace}"));
    }
    let remedy = "bind the ClusterRole edit to the kubeconfig's user there";
    Err(Error::rejected(format!(
        "in the remote namespace {namespace} the node may not {}; {remedy}",
        missing.join(", ")
    )))
}

/// With a pod that meets the `restricted` level and any quota that has room, so that a refusal is due to the settings.
async fn check_admission(cluster: &Cluster, namespace: &str) -> Result<String> {
    let context = json!({
        "runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let limits = json!({"limits": {"cpu": "100m", "memory": "64Mi"}});
    let container = json!({"name": "main", "image": "busybox:1", "securityContext": context, "resources": limits});
    let uid = PodUid::new("doctor")?;
    let pod = json!({"metadata": {"name": names::pod(&uid)}, "spec": {"containers": [container]}});
    let mut pod: Pod = serde_json::from_value(pod).map_err(|error| Error::rejected(error.to_string()))?;
    pod.spec = Some(translate::translate(&uid, &pod, &NodeFacts::default(), &cluster.settings)?.spec);
    let dry_run = PostParams { dry_run: true, field_manager: None };
    within_deadline("create a small pod", cluster.pods(namespace).create(&dry_run, &pod)).await?;
    Ok(format!("{namespace} would admit a small pod with the node's settings"))
}

impl Remote {
    /// Passes each check's name and outcome to `record`.
    pub async fn diagnose(&self, record: impl Fn(&'static str, Result<String>)) {
        let cluster = &self.shared.cluster;
        for namespace in &cluster.namespaces {
            let rights = check_rights(cluster, namespace).await;
            let has_rights = rights.is_ok();
            record("remote rights", rights);
            if !has_rights {
                return;
            }
            record("remote pods", check_admission(cluster, namespace).await);
        }
        let amounts =
            capacity::capacity(cluster).await.map(|all| all.into_iter().map(|(name, it)| format!("{name} {}", it.0)));
        record("capacity", amounts.map(|amounts| amounts.collect::<Vec<_>>().join(", ")));
    }
}
