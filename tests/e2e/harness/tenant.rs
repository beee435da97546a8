//! A namespace of a second cluster in which a `remote` node has the role `edit`, and nothing else.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Backend, Case, Cluster, Node, NodeBuilder, Pod, may_get, until};

pub(crate) struct Tenant {
    /// The namespace, with full rights.
    pub(crate) far: Case,
    pub(crate) kubeconfig: PathBuf,
}

impl Tenant {
    /// Its pods run on `node`, of `cluster`.
    pub(crate) async fn open(cluster: &Cluster, node: &Node) -> Result<Self> {
        let far = Case::open(node.target()).await?;
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "edit"});
        let subjects = json!([{"kind": "User", "name": far.namespace}]);
        far.create("rolebindings", "tenant", json!({"roleRef": role, "subjects": subjects})).await?;
        let kubeconfig = cluster.user(&far.namespace, "tenants")?.kubeconfig;
        let client = super::connect(&kubeconfig).await?;
        // A controller fills the role in two steps.
        for resource in ["secrets", "resourcequotas"] {
            let path = format!("/api/v1/namespaces/{}/{resource}", far.namespace);
            until("the tenant's rights", async || may_get(&client, &path).await, |may| *may).await?;
        }
        Ok(Self { far, kubeconfig })
    }

    pub(crate) fn settings(&self) -> Value {
        json!({
            "kubeconfig": self.kubeconfig, "namespace": self.far.namespace, "tolerations": [{"operator": "Exists"}],
            "nodeSelector": {"kubernetes.io/hostname": self.far.target.node},
        })
    }

    /// A node of `home` that uses the namespace.
    pub(crate) fn node<'a>(&self, home: &'a Cluster) -> NodeBuilder<'a> {
        let settings = self.settings().as_object().cloned().unwrap_or_default();
        settings.into_iter().fold(home.node(Backend::Remote), |node, (key, value)| node.setting(&key, value))
    }

    /// The name of the remote pod.
    pub(crate) fn name_of(pod: &Pod) -> String {
        format!("outrigger-{}", pod.uid())
    }

    /// `RESOURCE/NAME` for all that a node has made.
    pub(crate) async fn objects(&self) -> Result<Vec<String>> {
        let mut found = Vec::new();
        for resource in ["pods", "secrets", "configmaps"] {
            let objects = self.far.list(&format!("{resource}?labelSelector=outrigger/owner.v1")).await?;
            found.extend(objects.into_iter().map(|object| format!("{resource}/{}", Pod(object).name())));
        }
        Ok(found)
    }

    /// Waits until nothing of any node is left, and deletes the namespace.
    pub(crate) async fn emptied(&self) -> Result<()> {
        until("the remote namespace to be empty", async || self.objects().await, Vec::is_empty).await?;
        self.far.close().await
    }
}
