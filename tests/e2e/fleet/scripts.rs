//! Groups of nodes and their scripts, from one file.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::{node_path, on, ready_condition, until_ready};
use crate::harness::*;

const FILE: &str = "
nodeGroups:
  - {name: zoned, count: 2, cpu: 2, zones: [a, b], providerID: 'mock://z'}
  - {name: tainted, count: 1, others: {example.com/gpu: 8}, labels: {boot: slow}, taints: [{key: gpu, effect: NoSchedule}]}
nodeScripts:
  - {selector: boot=slow, bootAfter: 1h}
  - {selector: flaky, notReadyEvery: 4s, notReadyFor: 2s}
podScripts:
  - {selector: 'kind in (doomed)', runFor: 100ms..200ms, failureRate: 100%, exitCode: 9}
";

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(groups_boot_fail_and_come_back_as_their_file_says),
        test!(a_group_takes_no_node_that_has_one_of_its_names),
    ]
}

async fn a_group_takes_no_node_that_has_one_of_its_names() -> Result<()> {
    let (cluster, file) = (shared().await?, scratch("groups").join("fleet.yaml"));
    std::fs::write(&file, "nodeGroups: [{name: worker, count: 1}]")?;
    let _real = cluster.node(Backend::Mock).name("worker-0").start().await?;
    let fleet = cluster.node(Backend::Mock).flag(format!("--kubeconfig={}", cluster.kubeconfig.display()));
    let fleet = fleet.flag(format!("--provider-config={}", file.display())).spawn().await?;
    assert!(!within("the refusal", fleet.program.ended()).await?.success());
    assert!(fleet.program.log().contains("change the name in nodeGroups"), "{}", fleet.program.log());
    Ok(())
}

async fn groups_boot_fail_and_come_back_as_their_file_says() -> Result<()> {
    let (cluster, file) = (shared().await?, scratch("groups").join("fleet.yaml"));
    std::fs::write(&file, FILE)?;
    let c = Case::open(mock().await?.target()).await?;
    let fleet = cluster.node(Backend::Mock).flag(format!("--kubeconfig={}", cluster.kubeconfig.display()));
    let fleet =
        fleet.flag(format!("--provider-config={}", file.display())).flag(format!("--namespace={}", c.namespace));
    let _fleet = fleet.spawn().await?;
    let label = async |node, labels: Value| c.patch(&node_path(node), json!({"metadata": {"labels": labels}})).await;

    let node = until_ready(&c, "zoned-1", "True").await?;
    let zone = &node["metadata"]["labels"]["topology.kubernetes.io/zone"];
    assert_eq!([zone, &node["status"]["allocatable"]["cpu"], &node["spec"]["providerID"]], ["b", "2", "mock://z-1"]);
    c.start_with("doomed", json!({"labels": {"kind": "doomed"}}), on(&c, "zoned-0")).await?;
    assert_eq!(c.ended("doomed").await?.end("main")["exitCode"], 9);
    let probed = c.sh(IDLE).with(json!({"readinessProbe": {"tcpSocket": {"port": 80}}}));
    let unhealthy = json!({"kwok.x-k8s.io/stage": "unhealthy"});
    c.start_with("unhealthy", json!({"labels": unhealthy}), on(&c, "zoned-0").with(json!({"containers": [probed]})))
        .await?;
    c.event("unhealthy", "Unhealthy").await?;

    let node = until_ready(&c, "tainted-0", "False").await?;
    assert_eq!(ready_condition(&node)["message"], "the mock node is booting");
    assert!(node["spec"]["taints"].to_string().contains("gpu") && node["status"]["capacity"]["example.com/gpu"] == "8");
    c.start("waits", on(&c, "tainted-0")).await?;
    c.start_ready("next", on(&c, "zoned-1")).await?;
    assert!(c.pod("waits").await?["status"]["startTime"].is_null());
    label("tainted-0", json!({"boot": "done"})).await?;
    c.ready("waits").await?;

    label("zoned-1", json!({"node-not-ready.stage.kwok.x-k8s.io": "true"})).await?;
    until_ready(&c, "zoned-1", "False").await?;
    c.delete("pods/next").await?;
    c.stays("next", Duration::from_secs(2), |pod| pod.phase() == "Running").await?;
    label("zoned-1", json!({"node-not-ready.stage.kwok.x-k8s.io": null})).await?;
    c.gone("next").await?;

    label("zoned-1", json!({"flaky": ""})).await?;
    for status in ["False", "True", "False"] {
        until_ready(&c, "zoned-1", status).await?;
    }

    // Karpenter's tests label a Node so, and then set its conditions themselves.
    label("zoned-0", unhealthy).await?;
    let injected = json!({"status": {"conditions": [{"type": "Ready", "status": "False", "reason": "Injected"}]}});
    let inject = async || {
        c.patch(&format!("{}/status", node_path("zoned-0")), injected.clone()).await?;
        c.stays("doomed", Duration::from_secs(2), Pod::has_ended).await?;
        c.get(&node_path("zoned-0")).await
    };
    until("the condition to stay", inject, |node| ready_condition(node)["reason"] == "Injected").await?;
    label("zoned-0", json!({"kwok.x-k8s.io/stage": null})).await?;
    until_ready(&c, "zoned-0", "True").await?;
    c.close().await
}
