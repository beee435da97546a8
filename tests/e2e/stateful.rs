//! Volumes on demand, the hold, and ordered groups.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

const HOLD: &str = "pod.alpha.kubernetes.io/initialized";

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_stateful_set_pauses_at_a_hold_keeps_its_data_and_scales_down_in_reverse),
        test!(missing_rights_are_named_and_a_retained_volume_keeps_its_data),
        test!(a_hold_that_is_no_boolean_is_ignored_with_a_warning),
        test!(a_group_keeps_its_order_through_an_unhealthy_member_and_a_restart),
        test!(the_example_group_comes_up_and_never_outstays_its_grace_period),
    ]
}

/// Gives the node what `--provision-volumes` needs, with `verbs` on volumes.
pub(crate) async fn grant_provisioning(c: &Case, verbs: &[&str]) -> Result<()> {
    let name = format!("{}-{}", c.namespace, verbs.len());
    let rules = json!([
        {"apiGroups": [""], "resources": ["persistentvolumeclaims"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": [""], "resources": ["persistentvolumes"], "verbs": verbs},
        {"apiGroups": ["storage.k8s.io"], "resources": ["storageclasses"], "verbs": ["get"]},
    ]);
    c.post("/apis/rbac.authorization.k8s.io/v1/clusterroles", json!({"metadata": {"name": name}, "rules": rules}))
        .await?;
    let subjects = json!([{"kind": "User", "name": format!("system:node:{}", c.target.node)}]);
    let binding =
        json!({"metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": name}, "subjects": subjects});
    c.post("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding).await.map(drop)
}

pub(crate) const ALL_VERBS: &[&str] = &["get", "list", "watch", "create", "delete"];

async fn release(c: &Case, pod: &str) -> Result<Pod> {
    c.patch(&format!("pods/{pod}"), json!({"metadata": {"annotations": {HOLD: null}}})).await?;
    c.ready(pod).await
}

async fn folder_of(c: &Case, claim: &str) -> Result<(String, PathBuf)> {
    let claim = c.get(&format!("persistentvolumeclaims/{claim}")).await?;
    let volume = format!("/api/v1/persistentvolumes/{}", claim["spec"]["volumeName"].as_str().unwrap());
    let folder = c.get(&volume).await?["spec"]["local"]["path"].as_str().unwrap().into();
    Ok((volume, folder))
}

/// The example's first member is replaced, and finds its data. Returns with all three Ready.
pub(crate) async fn a_replaced_member_finds_its_data(c: &Case) -> Result<()> {
    grant_provisioning(c, ALL_VERBS).await?;
    c.apply_example("statefulset.yaml").await?;
    for (member, next) in [("store-0", "store-1"), ("store-1", "store-2"), ("store-2", "store-3")] {
        c.wait(member, |pod| pod.is_running("main") && pod.condition("Ready") == "False Held").await?;
        c.stays(member, Duration::from_secs(1), |pod| !pod.is_ready()).await?;
        assert_eq!(c.find(&format!("pods/{next}")).await?, None);
        release(c, member).await?;
    }
    c.event("data-store-0", "ProvisioningSucceeded").await?;

    let first = c.pod("store-0").await?;
    c.patch("pods/store-0", json!({"spec": {"activeDeadlineSeconds": 1}})).await?;
    c.wait("store-0", |pod| pod.uid() != first.uid() && pod.is_running("main")).await?;
    c.logged("store-0", "main", "started\nstarted\n").await?;
    release(c, "store-0").await.map(drop)
}

async fn a_stateful_set_pauses_at_a_hold_keeps_its_data_and_scales_down_in_reverse() -> Result<()> {
    let node = shared().await?.node(Backend::Local).flag("--provision-volumes").start().await?;
    node.case(async |c| {
        a_replaced_member_finds_its_data(c).await?;
        node.program.kill().await;
        node.program.start().await?;

        c.kubectl(&["scale", "statefulset/store", "--replicas=0"]).await?.success()?;
        for (member, next) in [("store-0", "store-1"), ("store-1", "store-2")] {
            let is_going =
                |pod: &Option<Value>| pod.as_ref().is_none_or(|pod| pod["metadata"]["deletionTimestamp"].is_string());
            until("its deletion", async || c.find(&format!("pods/{member}")).await, is_going).await?;
            assert_eq!(c.find(&format!("pods/{next}")).await?, None);
        }
        c.gone("store-0").await?;

        let (volume, folder) = folder_of(c, "data-store-0").await?;
        assert_eq!(std::fs::read_to_string(folder.join("starts"))?, "started\nstarted\n");
        c.delete("persistentvolumeclaims/data-store-0").await?;
        until("the volume to go", async || c.find(&volume).await, Option::is_none).await?;
        assert!(!folder.exists());
        assert_eq!(std::fs::read_dir(folder.parent().unwrap())?.count(), 2);
        Ok(())
    })
    .await
}

async fn missing_rights_are_named_and_a_retained_volume_keeps_its_data() -> Result<()> {
    let node = shared().await?.node(Backend::Local).flag("--provision-volumes").start().await?;
    node.case(async |c| {
        until("the warning", async || Ok(node.program.log()), |log| log.contains("cannot watch persistentvolumeclaims")).await?;
        grant_provisioning(c, &["get", "list", "watch"]).await?;
        let class = json!({"metadata": {"name": c.namespace}, "provisioner": "outrigger/local", "reclaimPolicy": "Retain", "volumeBindingMode": "WaitForFirstConsumer"});
        c.post("/apis/storage.k8s.io/v1/storageclasses", class).await?;
        let claim = json!({"storageClassName": c.namespace, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
        c.create("persistentvolumeclaims", "data", json!({"spec": claim})).await?;
        let spec = c.spec([c.sh("echo kept > /v/f").mounting()]).volume(json!({"persistentVolumeClaim": {"claimName": "data"}}));
        c.start("p", spec).await?;
        // The cluster's controller gives the same reason if it sees the claim before the class.
        let names_the_right = |event: &Value| {
            let message = event["message"].as_str().unwrap_or_default();
            event["reason"] == "ProvisioningFailed" && message.contains("cannot create resource \"persistentvolumes\"")
        };
        until("the failure", async || c.events("data").await, |all| all.iter().any(names_the_right)).await?;

        grant_provisioning(c, ALL_VERBS).await?;
        assert_eq!(c.ended("p").await?.phase(), "Succeeded");
        let (volume, folder) = folder_of(c, "data").await?;
        assert_eq!(std::fs::read_dir(folder.parent().unwrap())?.count(), 1, "the retries made one folder");
        c.delete("pods/p").await?;
        c.delete("persistentvolumeclaims/data").await?;
        until("its release", async || c.get(&volume).await, |volume| volume["status"]["phase"] == "Released").await?;
        assert_eq!(std::fs::read_to_string(folder.join("f"))?, "kept\n");
        c.patch(&volume, json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})).await?;
        until("the data to go", async || Ok(folder.exists()), |exists| !exists).await.map(drop)
    })
    .await
}

async fn a_hold_that_is_no_boolean_is_ignored_with_a_warning() -> Result<()> {
    let node = mock().await?;
    node.case(async |c| {
        c.start_with("p", json!({"annotations": {HOLD: "maybe"}}), c.spec([c.sh(IDLE)])).await?;
        c.ready("p").await?;
        assert_eq!(c.event("p", "InvalidAnnotation").await?["type"], "Warning");
        for (value, ready) in [("false", "False Held"), ("true", "True")] {
            c.patch("pods/p", json!({"metadata": {"annotations": {HOLD: value}}})).await?;
            c.wait("p", |pod| pod.condition("Ready") == ready).await?;
        }
        Ok(())
    })
    .await
}

async fn a_group_keeps_its_order_through_an_unhealthy_member_and_a_restart() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    let shared_folder = scratch("group");
    node.case(async |c| {
        // Created within a second, against the order of their names.
        for name in ["c", "b", "a"] {
            let trap = format!("trap 'sleep 1; echo stop {name} >> /v/log; exit 0' TERM");
            let script = format!("{trap}; echo start {name} >> /v/log; sleep 3600 & wait");
            let command = ["sh", "-c", &format!("test -e /v/{name} && grep -q 'start {name}' /v/log")];
            let probe = json!({"exec": {"command": command}, "periodSeconds": 1, "timeoutSeconds": 20});
            let probe = json!({"readinessProbe": probe});
            let spec =
                c.spec([c.sh(&script).mounting().with(probe)]).volume(json!({"hostPath": {"path": shared_folder}}));
            let spec = spec.grace(120).with(json!({"nodeName": node.name}));
            c.start_with(name, json!({"labels": {"outrigger/group": "g"}}), spec).await?;
        }
        let waits_for = |name: &str| {
            let message = format!("Waiting until pod {name} is Ready or has ended");
            move |pod: &Pod| pod["status"]["message"] == message
        };
        c.wait("c", |pod| pod.is_running("main")).await?;
        c.wait("b", waits_for("c")).await?;
        c.wait("a", waits_for("b")).await?;
        let hurried = c.spec([c.sh(IDLE)]).with(json!({"nodeName": node.name, "activeDeadlineSeconds": 1}));
        c.start_with("hurried", json!({"labels": {"outrigger/group": "g"}}), hurried).await?;
        assert_eq!(c.ended("hurried").await?["status"]["reason"], "DeadlineExceeded");

        node.program.kill().await;
        node.program.start().await?;
        std::fs::write(shared_folder.join("c"), "")?;
        c.wait("b", |pod| pod.is_running("main")).await?;
        c.stays("a", Duration::from_secs(2), |pod| pod["status"]["message"].to_string().contains("Waiting")).await?;
        c.wait("a", waits_for("b")).await?;
        std::fs::write(shared_folder.join("b"), "")?;
        let log = async || Ok(std::fs::read_to_string(shared_folder.join("log"))?);
        until("the last start", log, |log| log.contains("start a")).await?;
        c.wait("a", |pod| pod.is_running("main")).await?;

        node.program.kill().await;
        c.delete("pods").await?;
        node.program.start().await?;
        c.gone("c").await?;
        assert_eq!(log().await?, "start c\nstart b\nstart a\nstop a\nstop b\nstop c\n");
        Ok(())
    })
    .await
}

async fn the_example_group_comes_up_and_never_outstays_its_grace_period() -> Result<()> {
    let node = local().await?;
    node.case(async |c| {
        c.apply_example("group.yaml").await?;
        let all_ready = |pods: &Vec<Pod>| pods.len() == 3 && pods.iter().all(Pod::is_ready);
        let pods = until("three Ready pods", async || c.pods().await, all_ready).await?;
        let mut starts: Vec<_> =
            pods.iter().map(|pod| pod.container("main")["state"]["running"]["startedAt"].to_string()).collect();
        starts.sort();
        starts.dedup();
        assert_eq!(starts.len(), 3, "each takes two seconds to be Ready");

        let group = json!({"labels": {"outrigger/group": "other"}});
        c.start_with("first", group.clone(), c.spec([c.sh(IDLE)]).grace(5)).await?;
        c.ready("first").await?;
        c.start_with("stubborn", group, c.spec([c.sh("trap '' TERM; sleep 3600")]).grace(3000)).await?;
        c.ready("stubborn").await?;
        c.delete("pods/stubborn").await?;
        c.delete("pods/first").await?;
        assert_eq!(c.event("first", "WaitingForGroup").await?["message"], "Waiting until pod stubborn has stopped");
        c.gone("first").await?;
        assert!(c.pod("stubborn").await?.is_running("main"));
        Ok(())
    })
    .await
}
