//! The Helm chart: the API server accepts it, and its rights are enough for a node.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![test!(a_node_works_with_the_charts_service_account), test!(a_mock_node_gets_no_secrets)]
}

/// Installs the chart as `release`, in a new namespace of that name. Its own pods find no node that takes them.
pub(crate) async fn install(cluster: &Cluster, release: &str, values: &str) -> Result<()> {
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/outrigger");
    let kubeconfig = format!("--kubeconfig={}", cluster.kubeconfig.display());
    output("helm", &["install", release, chart, "-n", release, "--create-namespace", "--set", values, &kubeconfig])
        .await?;
    Ok(())
}

/// A kubeconfig with the token of one of a release's service accounts.
pub(crate) async fn kubeconfig_of(cluster: &Cluster, release: &str, account: &str) -> Result<PathBuf> {
    let token = cluster.kubectl(&["create", "token", account, "-n", release]).await?;
    let mut config: Value = serde_json::from_slice(&fs::read(&cluster.kubeconfig)?)?;
    config["users"][0]["user"] = json!({"token": token.trim()});
    let path = scratch(account).join("kubeconfig");
    fs::write(&path, config.to_string())?;
    Ok(path)
}

/// A node that is started as the chart's Deployment would start it.
async fn node_of(cluster: &Cluster, release: &str, backend: Backend) -> Result<Node> {
    let kubeconfig = kubeconfig_of(cluster, release, release).await?;
    let port = free_port();
    let node = cluster.node(backend).name(release).flag(format!("--kubeconfig={}", kubeconfig.display()));
    let node = node.without("--client-ca-file").flag(format!("--metrics-addr=:{port}")).start().await?;
    for probe in ["livenessProbe", "readinessProbe"] {
        let query = format!("jsonpath={{.spec.template.spec.containers[0].{probe}.httpGet.path}}");
        let path = cluster.kubectl(&["get", "deployment", release, "-n", release, "-o", &query]).await?;
        let url = format!("http://{HOST}:{port}{path}");
        until(probe, async || output("busybox", &["wget", "-qO-", &url]).await, |_| true).await?;
    }
    Ok(node)
}

async fn a_node_works_with_the_charts_service_account() -> Result<()> {
    let cluster = shared().await?;
    install(cluster, "charted", "provider=local").await?;
    let node = node_of(cluster, "charted", Backend::Local).await?;
    node.case(async |c| {
        c.create("secrets", "s", json!({"stringData": {"WORD": "hush"}})).await?;
        let script = "echo $WORD; test -s /var/run/secrets/kubernetes.io/serviceaccount/token && echo token";
        let container = c.sh(script).with(json!({"envFrom": [{"secretRef": {"name": "s"}}]}));
        assert_eq!(c.output("p", c.spec([container])).await?, ["hush", "token"]);
        c.event("p", "Started").await?;
        c.start_ready("q", c.spec([c.sh(IDLE)])).await?;
        c.delete("pods/q").await?;
        c.gone("q").await?;
        let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/charted";
        let renewed = async || Ok(c.get(lease).await?["spec"]["renewTime"].take());
        let first = until("the Lease", renewed, |_| true).await?;
        until("a renewal", renewed, |time| *time != first).await
    })
    .await?;
    assert!(!node.program.log().contains("forbidden"), "{}", node.program.log());
    Ok(())
}

async fn a_mock_node_gets_no_secrets() -> Result<()> {
    let cluster = shared().await?;
    install(cluster, "mocked", "provider=mock").await?;
    let node = node_of(cluster, "mocked", Backend::Mock).await?;
    node.case(async |c| c.start_ready("p", c.spec([c.sh(IDLE)])).await).await?;
    let client = connect(&kubeconfig_of(cluster, "mocked", "mocked").await?).await?;
    assert!(answers(&client, "/api/v1/nodes/mocked").await);
    assert!(!answers(&client, "/api/v1/secrets").await && !answers(&client, "/api/v1/nodes").await);
    Ok(())
}
