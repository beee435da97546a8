//! Many mock nodes in one process.

mod adoption;
mod scripts;

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};

use crate::callers::grant;
use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    let own = vec![
        test!(each_node_runs_its_own_pods_and_takes_them_back_after_a_restart),
        test!(a_right_on_one_node_does_not_reach_the_pods_of_another),
        test!(a_deleted_node_comes_back_with_its_lease),
    ];
    [adoption::tests(), scripts::tests(), own].into_iter().flatten().collect()
}

fn node_path(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

fn lease_path(node: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}")
}

fn ready_condition(node: &Value) -> &Value {
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null)
}

/// The Node, once its condition `Ready` has this status.
async fn until_ready(c: &Case, name: &str, status: &str) -> Result<Value> {
    let what = format!("Ready={status} on node {name}");
    until(&what, async || c.get(&node_path(name)).await, |node| ready_condition(node)["status"] == status).await
}

/// The nodes `NAME-0` to `NAME-2`, with room for one pod each.
async fn fleet(name: &str) -> Result<Node> {
    let cluster = shared().await?;
    let fleet = cluster.node(Backend::Mock).name(name).flag(format!("--kubeconfig={}", cluster.kubeconfig.display()));
    let fleet = fleet.flag("--nodes=3").flag("--events=all").flag("--kube-api-qps=50");
    let mut fleet = fleet.setting("pods", json!(1)).setting("providerID", json!("mock://a")).spawn().await?;
    for number in 0..3 {
        fleet.name = format!("{name}-{number}");
        fleet.ready().await?;
    }
    Ok(fleet)
}

fn on(c: &Case, node: &str) -> Value {
    c.spec([c.sh(IDLE)]).with(json!({"nodeName": node, "nodeSelector": {"kubernetes.io/hostname": node}}))
}

async fn each_node_runs_its_own_pods_and_takes_them_back_after_a_restart() -> Result<()> {
    let fleet = fleet("fleet").await?;
    let test = async |c: &Case| {
        c.start("foreign", on(c, "fleet-3")).await?;
        let mut addresses = Vec::new();
        for node in ["fleet-0", "fleet-1", "fleet-2"] {
            addresses.push(c.start_ready(node, on(c, node)).await?["status"]["podIP"].to_string());
            assert_eq!(c.log(node, "main").await?, "mock: main started\n");
            assert!(c.exec(node, "true").await?.starts_with("mock: ran"));
            assert_eq!(c.event(node, "Started").await?["source"]["host"], node);
            let id = c.get(&node_path(node)).await?["spec"]["providerID"].take();
            assert_eq!(id, node.replace("fleet", "mock://a"));
        }
        assert_eq!(BTreeSet::from_iter(&addresses).len(), 3, "{addresses:?}");
        c.start("surplus", on(c, "fleet-1")).await?;
        assert_eq!(c.ended("surplus").await?["status"]["reason"], "OutOfpods");
        assert!(c.find("pods/foreign").await?.is_none_or(|pod| pod["status"]["startTime"].is_null()));

        fleet.program.kill().await;
        fleet.program.start().await?;
        fleet.ready().await?;
        assert_eq!(c.logged("fleet-0", "main", "started").await?, "mock: main started\n");
        c.delete("pods/fleet-1").await?;
        c.gone("fleet-1").await?;
        c.start_ready("next", on(c, "fleet-1")).await?;
        assert_eq!(c.pod("fleet-0").await?["status"]["podIP"].to_string(), addresses[0]);
        Ok(())
    };
    fleet.case(test).await
}

async fn a_right_on_one_node_does_not_reach_the_pods_of_another() -> Result<()> {
    let (cluster, fleet) = (shared().await?, fleet("guarded").await?);
    grant(cluster, "tenant", "get", "proxy", "guarded-0").await?;
    grant(cluster, "scraper", "get", "metrics", "guarded-0").await?;
    let scraper = fleet.caller().with_certificate(&cluster.user("scraper", "people")?);
    let caller = fleet.caller().with_certificate(&cluster.user("tenant", "people")?);
    let test = async |c: &Case| {
        for (node, status) in [("guarded-0", 200), ("guarded-1", 403)] {
            c.start_ready(node, on(c, node)).await?;
            assert_eq!(caller.status(&format!("/containerLogs/{}/{node}/main", c.namespace)).await?, status);
            assert_eq!(scraper.status(&format!("/metrics/nodes/{node}/metrics/resource")).await?, status);
        }
        assert_eq!(caller.status("/pods").await?, 403);
        Ok(())
    };
    fleet.case(test).await
}

async fn a_deleted_node_comes_back_with_its_lease() -> Result<()> {
    let test = async |c: &Case| {
        let uid = c.get(&c.node_path()).await?["metadata"]["uid"].take();
        c.delete(&c.node_path()).await?;
        let is_new = |node: &Value| node["metadata"]["uid"] != uid;
        let node = until("a new node", async || c.get(&c.node_path()).await, is_new).await?;
        let lease = lease_path(&c.target.node);
        let is_its = |lease: &Value| lease["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"];
        until("the new node's lease", async || c.get(&lease).await, is_its).await.map(drop)
    };
    fleet("mended").await?.case(test).await
}
