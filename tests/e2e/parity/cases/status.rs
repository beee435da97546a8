//! The details of a pod's status and events, which dashboards and controllers read.

use super::*;

cases!(
    runs,
    readiness_gate,
    events_of_a_start,
    events_name_their_container,
    conditions_name_the_containers,
    a_container_s_details,
    an_ended_pod_keeps_its_address,
    conditions_follow_the_generation,
    others_conditions_are_kept
);

async fn runs(c: &Case) -> Result<Value> {
    let pod = c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
    let (status, main) = (&pod["status"], pod.container("main"));
    let fields = ["hostIP", "hostIPs", "podIP", "podIPs", "startTime", "qosClass"];
    let present: Value = fields.into_iter().map(|field| (field, !status[field].is_null())).collect();
    let (id, image) = (text(&main["containerID"]).contains("://"), text(&main["imageID"]).contains("sha256:"));
    Ok(json!([shape(&pod), pod.conditions(), present, id, image, status["observedGeneration"]]))
}

async fn readiness_gate(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(IDLE)]).with(json!({"readinessGates": [{"conditionType": "example.com/open"}]}))).await?;
    let before = c.wait("p", |pod| pod.condition("ContainersReady") == "True").await?;
    c.patch("pods/p/status", json!({"status": {"conditions": [{"type": "example.com/open", "status": "True"}]}}))
        .await?;
    Ok(json!([before.conditions(), c.ready("p").await?.conditions()]))
}

async fn events_of_a_start(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(IDLE)])).await?;
    Ok(json!(event_kinds(c, "p", "Started").await?))
}

async fn events_name_their_container(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh(&on_term("exit 0"))]).after([c.sh("true").named("a")])).await?;
    armed(c, "main").await?;
    c.delete("pods/p").await?;
    let last = c.event("p", "Killing").await?;
    let events = c.events("p").await?;
    let events = events.iter().filter(|event| matches!(text(&event["reason"]), "Created" | "Started" | "Killing"));
    let lines =
        events.map(|event| format!("{} {}", text(&event["involvedObject"]["fieldPath"]), text(&event["message"])));
    let lines: std::collections::BTreeSet<_> = lines.collect();
    Ok(json!([
        lines,
        last["source"]["host"] == c.target.node,
        last["involvedObject"]["uid"] == c.pod("p").await?.uid()
    ]))
}

fn by_condition(pod: &Pod, field: &str) -> Value {
    let conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.map(|condition| (text(&condition["type"]), condition[field].clone())).collect()
}

async fn conditions_name_the_containers(c: &Case) -> Result<Value> {
    let spec = c.spec([c.sh(IDLE).named("z"), c.sh(IDLE)]).after([c.sh(IDLE).named("b"), c.sh("true").named("a")]);
    c.start("p", spec).await?;
    let pod = c.wait("p", |pod| pod.is_running("b")).await?;
    let order =
        |list: &str| pod["status"][list].as_array().into_iter().flatten().map(|s| &s["name"]).collect::<Vec<_>>();
    Ok(json!([by_condition(&pod, "message"), order("initContainerStatuses"), order("containerStatuses")]))
}

async fn a_container_s_details(c: &Case) -> Result<Value> {
    let fields = json!({
        "volumeMounts": [{"name": "v", "mountPath": "/v"}, {"name": "v", "mountPath": "/ro", "readOnly": true}],
    });
    let spec = c.spec([c.sh(IDLE).with(fields)]).scratch().with(json!({"automountServiceAccountToken": false}));
    let pod = c.start_ready("p", spec).await?;
    let fields = ["image", "volumeMounts"];
    Ok(fields.into_iter().map(|field| (field, pod.container("main")[field].clone())).collect())
}

async fn an_ended_pod_keeps_its_address(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh("true")])).await?;
    let pod = c.wait("p", |pod| pod.has_ended() && pod.condition("PodReadyToStartContainers") == "False").await?;
    let same_id = pod.end("main")["containerID"] == pod.container("main")["containerID"];
    Ok(json!([pod["status"]["podIP"].is_string(), pod["status"]["hostIP"].is_string(), same_id]))
}

async fn conditions_follow_the_generation(c: &Case) -> Result<Value> {
    let before = c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
    c.patch("pods/p", json!({"spec": {"activeDeadlineSeconds": 3000}})).await?;
    let after = c.wait("p", |pod| pod["status"]["observedGeneration"] == 2).await?;
    let unmoved = by_condition(&before, "lastTransitionTime") == by_condition(&after, "lastTransitionTime");
    Ok(json!([by_condition(&after, "observedGeneration"), unmoved, after.restarts("main")]))
}

async fn others_conditions_are_kept(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh(&on_term("exit 0"))])).await?;
    armed(c, "main").await?;
    let condition = json!({"type": "example.com/seen", "status": "False", "reason": "NotYet"});
    c.patch("pods/p/status", json!({"status": {"conditions": [condition]}})).await?;
    c.delete("pods/p").await?;
    Ok(json!(c.ended("p").await?.condition("example.com/seen")))
}
