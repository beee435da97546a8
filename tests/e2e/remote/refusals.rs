//! What either side refuses shows at home.

use anyhow::Result;
use serde_json::{Value, json};

use super::tenant;
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(a_quota_gives_the_capacity_and_a_refusal_is_shown),
        test!(a_refused_secret_is_shown_and_written_once_there_is_room),
        test!(a_pod_that_cannot_be_scheduled_makes_room),
    ]
}

fn message(object: &Value) -> &str {
    object["message"].as_str().unwrap_or_default()
}

/// liqo's reports 1478 and 2603: no GPUs are offered while no node has one, and refusals are invisible.
async fn a_quota_gives_the_capacity_and_a_refusal_is_shown() -> Result<()> {
    let tenant = tenant().await?;
    let hard = json!({"pods": "5", "requests.nvidia.com/gpu": "8", "requests.example.com/seat": "0"});
    tenant.far.create("resourcequotas", "q", json!({"spec": {"hard": hard}})).await?;
    let c = Case::open(tenant.far.target.clone()).await?;
    let node = tenant.node(shared().await?).setting("capacity", json!({"example.com/seat": 4}));
    let node =
        node.setting("namespace", Value::Null).setting("namespaces", json!({&c.namespace: tenant.far.namespace}));
    let node = node.start().await?;
    let on_node = |container: Value| c.spec([container]).with(json!({"nodeName": node.name, "nodeSelector": null}));
    let capacity = c.get(&format!("/api/v1/nodes/{}", node.name)).await?["status"]["capacity"].take();
    assert_eq!(["pods", "nvidia.com/gpu", "example.com/seat"].map(|name| &capacity[name]), ["5", "8", "4"]);

    c.start("seat", on_node(c.sh("true").with(json!({"resources": {"limits": {"example.com/seat": 1}}})))).await?;
    let pod = c.wait("seat", |pod| message(&pod["status"]).contains("exceeded quota: q")).await?;
    assert!(pod.phase() == "Pending" && message(&pod["status"]).contains(r#"pods "seat""#), "{pod:?}");
    c.event("seat", "RemoteRefused").await?;
    c.delete("pods/seat").await?;
    c.gone("seat").await?;

    let level = async |level: &str| {
        let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
        c.patch(&format!("/api/v1/namespaces/{}", tenant.far.namespace), labels).await
    };
    level("restricted").await?;
    let admits = async || {
        Ok(tenant
            .far
            .post("pods?dryRun=All", json!({"metadata": {"name": "p"}, "spec": c.spec([c.sh("")])}))
            .await
            .is_ok())
    };
    until("the level to hold", admits, |admits| !admits).await?;
    c.start("root", on_node(c.sh("true"))).await?;
    c.wait("root", |pod| message(&pod["status"]).contains("violates PodSecurity")).await?;
    level("baseline").await?;
    assert_eq!(c.ended("root").await?.phase(), "Succeeded");

    for (name, fields, field) in [
        ("network", json!({"hostNetwork": true}), "spec.hostNetwork"),
        ("path", json!({}).volume(json!({"hostPath": {"path": "/"}})), "spec.volumes[v].hostPath"),
        ("claim", json!({}).volume(json!({"persistentVolumeClaim": {"claimName": "d"}})), "persistentVolumeClaim"),
    ] {
        c.start(name, on_node(c.sh("true")).with(fields)).await?;
        let status = &c.ended(name).await?["status"];
        assert!(status["reason"] == "Unsupported" && message(status).contains(field), "{status}");
    }
    node.case(async |unmapped| {
        unmapped.start("p", unmapped.spec([unmapped.sh("true")])).await?;
        assert!(message(&unmapped.ended("p").await?["status"]).contains("has no remote namespace"));
        Ok(())
    })
    .await?;
    c.close().await?;
    tenant.emptied().await
}

async fn a_refused_secret_is_shown_and_written_once_there_is_room() -> Result<()> {
    let tenant = tenant().await?;
    let node = tenant.node(shared().await?).start().await?;
    node.case(async |c| {
        c.start_ready("first", c.spec([c.sh(IDLE)])).await?;
        tenant.far.create("resourcequotas", "q", json!({"spec": {"hard": {"secrets": "0"}}})).await?;
        let secret = json!({"metadata": {"name": "s"}});
        let refusal = async || Ok(format!("{:?}", tenant.far.post("secrets?dryRun=All", secret.clone()).await));
        until("the quota to hold", refusal, |refusal| refusal.contains("exceeded quota")).await?;
        // The second pod's Secret goes beside it. The third is not created, since that write has failed.
        for name in ["second", "third"] {
            c.start(name, c.spec([c.sh("test -s /var/run/secrets/kubernetes.io/serviceaccount/token")])).await?;
            c.event(name, "RemoteRefused").await?;
        }
        assert_eq!(tenant.far.pods().await?.len(), 2);
        tenant.far.delete("resourcequotas/q").await?;
        for name in ["second", "third"] {
            assert_eq!(c.ended(name).await?.phase(), "Succeeded");
        }
        Ok(())
    })
    .await?;
    tenant.emptied().await
}

/// liqo's report 2712: large pods that wait there fill the node.
async fn a_pod_that_cannot_be_scheduled_makes_room() -> Result<()> {
    let tenant = tenant().await?;
    let node = tenant.node(shared().await?).setting("capacity", json!({"example.com/gpu": 8}));
    let node = node.setting("pendingTimeoutSeconds", json!(20)).start().await?;
    node.case(async |c| {
        c.start("large", c.spec([c.sh("true").with(json!({"resources": {"limits": {"example.com/gpu": 8}}}))])).await?;
        let events = async || Ok(json!(c.events("large").await?).to_string());
        until("the remote scheduler's reason", events, |events| events.contains("Insufficient example.com/gpu"))
            .await?;
        let pod = c.ended("large").await?;
        assert_eq!(pod["status"]["reason"], "Unschedulable");
        assert_eq!(pod.condition("DisruptionTarget"), "True TerminationByKubelet");
        until("the remote pod to go", async || tenant.objects().await, Vec::is_empty).await.map(drop)
    })
    .await?;
    tenant.emptied().await
}
