//! Resizes that have to wait for room. The parity cases have the rest.

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_deferred_resize_outlasts_a_restart_and_is_made_when_room_comes),
        test!(a_container_that_has_not_started_gets_no_more_than_fits_after_a_restart),
    ]
}

fn cpu(amount: &str) -> Value {
    json!({"resources": {"requests": {"cpu": amount}}})
}

/// The CPU that the container has, and that the node has allocated to it.
fn shown(pod: &Pod) -> [&Value; 2] {
    let main = pod.container("main");
    [&main["resources"]["requests"]["cpu"], &main["allocatedResources"]["cpu"]]
}

async fn a_deferred_resize_outlasts_a_restart_and_is_made_when_room_comes() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).setting("cpu", json!("4")).start().await?;
    node.case(async |c| {
        for (name, amount) in [("p", "1"), ("q", "2")] {
            c.start_ready(name, c.spec([c.sh(IDLE).with(cpu(amount))])).await?;
        }
        c.patch("pods/p/resize", json!({"spec": {"containers": [cpu("3").named("main")]}})).await?;
        let is_deferred = |pod: &Pod| pod.condition("PodResizePending") == "True Deferred";
        assert_eq!(shown(&c.wait("p", is_deferred).await?), ["1", "1"]);
        let event = c.event("p", "ResizeDeferred").await?;
        assert!(event["message"].to_string().contains("cpu, requested: 3000, used: 2000, capacity: 4000"), "{event}");

        node.program.kill().await;
        node.program.start().await?;
        // It fits only if the node still counts the old request.
        c.start_ready("r", c.spec([c.sh(IDLE).with(cpu("1"))]).with(json!({"nodeName": node.name}))).await?;
        let pod = c.wait("p", is_deferred).await?;
        assert_eq!(shown(&pod), ["1", "1"]);

        c.delete("pods/q").await?;
        let is_over = |pod: &Pod| shown(pod) == ["3", "3"] && !pod.conditions().keys().any(|it| it.contains("Resize"));
        assert_eq!(c.wait("p", is_over).await?.restarts("main"), 0);
        c.start("s", c.spec([c.sh(IDLE).with(cpu("1"))]).with(json!({"nodeName": node.name}))).await?;
        assert_eq!(c.ended("s").await?["status"]["reason"], "OutOfcpu");
        Ok(())
    })
    .await
}

async fn a_container_that_has_not_started_gets_no_more_than_fits_after_a_restart() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).setting("cpu", json!("4")).start().await?;
    node.case(async |c| {
        let spec = c.spec([c.sh(IDLE).with(cpu("1"))]).after([c.sh(IDLE).named("init")]);
        let annotations = json!({"mock.outrigger/run-for.init": "1h"});
        c.create("pods", "p", json!({"metadata": {"annotations": annotations}, "spec": spec})).await?;
        c.wait("p", |pod| pod.is_running("init")).await?;
        c.patch("pods/p/resize", json!({"spec": {"containers": [cpu("5").named("main")]}})).await?;
        c.wait("p", |pod| pod.condition("PodResizePending") == "True Infeasible").await?;
        node.program.kill().await;
        node.program.start().await?;
        // It fits only if the node still counts the old request.
        c.start_ready("q", c.spec([c.sh(IDLE).with(cpu("3"))]).with(json!({"nodeName": node.name}))).await?;
        assert_eq!(
            shown(&c.wait("p", |pod| pod.condition("PodResizePending") == "True Infeasible").await?),
            ["1", "1"]
        );
        Ok(())
    })
    .await
}
