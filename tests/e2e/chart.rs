//! The Helm chart, installed on a real API server.

mod pods;
mod rights;
mod values;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/outrigger");

/// How the API server says that a right is missing, and not that a namespace is being deleted.
const NO_RIGHT: &str = "is forbidden: User";

pub(crate) fn tests() -> Vec<Test> {
    [pods::tests(), rights::tests(), values::tests()].into_iter().flatten().collect()
}

async fn helm(args: &[&str], values: &Value) -> Result<String> {
    let file = scratch("values").join("values.json");
    fs::write(&file, values.to_string())?;
    output("helm", &[args, &[CHART, &format!("--values={}", file.display())]].concat()).await
}

/// Installs or upgrades `release`, in the namespace of that name, and returns what helm prints. Its own pods find no
/// node that takes them, unless `values` has a toleration.
pub(crate) async fn install(cluster: &Cluster, release: &str, values: Value) -> Result<String> {
    let kubeconfig = format!("--kubeconfig={}", cluster.kubeconfig.display());
    helm(&["upgrade", "--install", "--create-namespace", "-n", release, &kubeconfig, release], &values).await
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

/// A namespace of the test's own, for pods on a node that is yet to come.
async fn case_on(cluster: &Cluster, node: &str) -> Result<Case> {
    Case::open(Target { kubeconfig: cluster.kubeconfig.clone(), node: node.into(), registry: REGISTRY.into() }).await
}
