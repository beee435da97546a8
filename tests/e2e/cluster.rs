//! The harness gives what the other tests rely on.

use anyhow::Result;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![test!(a_node_identity_has_a_nodes_rights_only), test!(the_registry_serves_the_test_images)]
}

async fn a_node_identity_has_a_nodes_rights_only() -> Result<()> {
    let cluster = shared().await?;
    let client = connect(&cluster.user("system:node:nobody", "system:nodes")?.kubeconfig).await?;
    assert!(may_get(&client, "/api/v1/services").await?);
    assert!(!may_get(&client, "/api/v1/secrets").await?);
    assert!(may_get(&cluster.client, "/api/v1/secrets").await?);
    Ok(())
}

async fn the_registry_serves_the_test_images() -> Result<()> {
    registry().await?;
    let config = output("crane", &["config", &format!("{REGISTRY}/configured:1")]).await?;
    let config: serde_json::Value = serde_json::from_str(&config)?;
    assert_eq!(config["config"]["Entrypoint"], serde_json::json!(["echo", "entry"]));
    assert_eq!(config["os"], "linux");
    Ok(())
}
