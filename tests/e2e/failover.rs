//! `outrigger failover`, with the rights that the chart gives it. It sees every node, so each test has its own cluster.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use crate::chart;
use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![test!(a_stateful_pod_moves_off_a_killed_node), test!(its_guards_hold)]
}

const SHARED: &str = "openebs.io/nfsrwx";
/// Several of the controller's passes.
const A_WHILE: Duration = Duration::from_secs(3);

async fn controller(cluster: &Cluster, flags: &[&str]) -> Result<Program> {
    let kubeconfig = chart::kubeconfig_of(cluster, "ha", "ha-failover").await?;
    cluster.granted("ha", "ha-failover", &["list", "nodes"]).await?;
    let launch = Launch::new(*BINARY, log_file("failover")).args(["failover"]).flag("kubeconfig", kubeconfig);
    launch.args(flags).start().await
}

async fn logged(program: &Program, text: &str) -> Result<()> {
    until(text, async || Ok(program.log()), |log| log.contains(text)).await.map(drop)
}

/// Creates a claim that is bound to an NFS volume, and returns the spec of a pod that holds it.
async fn holding(c: &Case, claim: &str, provisioner: &str) -> Result<Value> {
    let size = json!({"storage": "1Gi"});
    let access = json!({"accessModes": ["ReadWriteMany"], "storageClassName": ""});
    let volume = access.clone().with(json!({"capacity": size, "nfs": {"server": "nfs.invalid", "path": "/"}}));
    c.create_global("persistentvolumes", json!({"metadata": {"name": claim}, "spec": volume})).await?;
    let annotations = json!({"volume.kubernetes.io/storage-provisioner": provisioner});
    let spec = access.with(json!({"volumeName": claim, "resources": {"requests": size}}));
    c.create("persistentvolumeclaims", claim, json!({"metadata": {"annotations": annotations}, "spec": spec})).await?;
    let pod = json!({"containers": [c.sh(IDLE)], "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}]});
    Ok(pod.volume(json!({"persistentVolumeClaim": {"claimName": claim}})))
}

async fn stateful_set(c: &Case, name: &str, replicas: u32, spec: Value) -> Result<()> {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let spec = json!({
        "replicas": replicas, "podManagementPolicy": "Parallel", "selector": {"matchLabels": labels}, "template": template,
    });
    c.create("statefulsets", name, json!({"spec": spec})).await.map(drop)
}

async fn a_stateful_pod_moves_off_a_killed_node() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    chart::install(&cluster, "ha", json!({"failover": {"enabled": true}})).await?;
    let _controller = controller(&cluster, &["--after=2s"]).await?;
    let first = cluster.node(Backend::Mock).start().await?;
    let c = Case::open(first.target()).await?;
    stateful_set(&c, "shared", 1, holding(&c, "shared", SHARED).await?).await?;
    stateful_set(&c, "other", 1, holding(&c, "other", "example.com/disk").await?).await?;
    c.start("bare", holding(&c, "bare", SHARED).await?).await?;
    let before = [c.ready("shared-0").await?, c.ready("other-0").await?, c.ready("bare").await?];
    let second = cluster.node(Backend::Mock).start().await?;

    // Or the new pod might be bound to it before the scheduler has seen its taint.
    c.patch(&c.node_path(), json!({"spec": {"unschedulable": true}})).await?;
    first.program.kill().await;
    let moved = c.wait("shared-0", |pod| pod.uid() != before[0].uid() && pod.is_ready()).await?;
    assert_eq!(moved["spec"]["nodeName"], second.name);
    let event = c.event("shared-0", "ForceDeleted").await?;
    assert_eq!((&event["type"], &event["involvedObject"]["uid"]), (&json!("Warning"), &json!(before[0].uid())));
    assert!(event["message"].as_str().is_some_and(|message| message.contains(&first.name)), "{event}");
    for spared in &before[1..] {
        c.event(spared.name(), "NodeNotReady").await?;
        let is_untouched = |pod: &Pod| pod.uid() == spared.uid() && pod["metadata"]["deletionTimestamp"].is_null();
        assert!(is_untouched(&c.stays(spared.name(), A_WHILE, is_untouched).await?));
    }
    Ok(())
}

async fn its_guards_hold() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    chart::install(&cluster, "ha", json!({"failover": {"enabled": true}})).await?;
    let node = cluster.node(Backend::Mock).start().await?;
    let c = Case::open(node.target()).await?;
    stateful_set(&c, "db", 3, holding(&c, "db", SHARED).await?).await?;
    let pods = [c.ready("db-0").await?, c.ready("db-1").await?, c.ready("db-2").await?];
    let left = async || Ok(c.pods().await?.iter().filter(|pod| pods.iter().any(|old| old.uid() == pod.uid())).count());
    let leaves = async |program: Program, count| -> Result<()> {
        logged(&program, "watching for nodes").await?;
        tokio::time::sleep(A_WHILE).await;
        assert_eq!(left().await?, count, "{}", program.log());
        assert!(program.terminate().await.success());
        Ok(())
    };

    let wrong = controller(&cluster, &["--selector=a b c"]).await?;
    assert_eq!(wrong.ended().await.code(), Some(1));
    assert!(wrong.log().contains("--selector") && wrong.log().lines().count() == 1, "{}", wrong.log());

    node.program.kill().await;
    for pod in &pods {
        c.event(pod.name(), "NodeNotReady").await?;
    }
    let since = jiff::Timestamp::now() - Duration::from_secs(600);
    let down = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown", "lastTransitionTime": since}]}});
    c.patch(&format!("{}/status", c.node_path()), down.clone()).await?;
    // From here on, only its event speaks for this pod.
    c.patch("pods/db-2/status", json!({"status": {"conditions": [{"type": "Ready", "reason": "Other"}]}})).await?;
    for flag in ["--after=1h", "--selector=app=web", "--provisioner=example.com/disk"] {
        leaves(controller(&cluster, &[flag]).await?, 3).await?;
    }
    let dry = controller(&cluster, &["--dry-run"]).await?;
    logged(&dry, &format!("would force-delete pod {}/db-2", c.namespace)).await?;
    leaves(dry, 3).await?;

    c.create_global("nodes", down.with(json!({"metadata": {"name": "also-down"}}))).await?;
    let braked = controller(&cluster, &[]).await?;
    logged(&braked, "not Ready: deleting nothing").await?;
    leaves(braked, 3).await?;
    c.delete("/api/v1/nodes/also-down").await?;

    // As when the events have expired.
    c.delete("events").await?;
    let (began, capped) = (Instant::now(), controller(&cluster, &["--max-per-minute=1"]).await?);
    until("a deletion", left, |left| *left == 2).await?;
    leaves(capped, 2).await?;
    let restarted = controller(&cluster, &["--max-per-minute=1"]).await?;
    logged(&restarted, "watching for nodes").await?;
    tokio::time::sleep(A_WHILE).await;
    // After a long stall, the second deletion is within the cap.
    assert!(left().await? == 2 || began.elapsed() >= Duration::from_secs(60), "{}", restarted.log());
    assert!(!restarted.log().contains("cannot be listed"), "{}", restarted.log());
    restarted.kill().await;

    let uncapped = controller(&cluster, &["--selector=app=db"]).await?;
    until("a deletion", left, |left| *left == 1).await?;
    leaves(uncapped, 1).await?;
    assert_eq!(c.pod("db-2").await?.uid(), pods[2].uid());
    Ok(())
}
