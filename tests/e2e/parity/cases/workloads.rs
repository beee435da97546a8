//! The cluster's own controllers on top of the node.

use super::*;

cases!(
    indexed_job,
    job_failure_policy_sees_exit_codes,
    deployment_rolls_over,
    a_rollout_that_crashes_leaves_the_old_pods,
    stateful_set_goes_one_by_one,
    eviction_keeps_its_mark
);

/// How the Job `j` ends, with its counts of pods that succeeded and failed.
async fn job_end(c: &Case, spec: Value, script: &str) -> Result<Value> {
    c.create("jobs", "j", json!({"spec": spec.with(json!({"template": {"spec": c.spec([c.sh(script)])}}))})).await?;
    let look = async || {
        let status = c.get("jobs/j").await?["status"].take();
        let conditions = status["conditions"].as_array().into_iter().flatten();
        let ends = conditions.filter(|condition| matches!(text(&condition["type"]), "Complete" | "Failed"));
        let ends: Vec<_> = ends.map(|condition| [&condition["type"], &condition["reason"]]).collect();
        Ok(json!([ends, status["succeeded"], status["failed"]]))
    };
    until("the Job to end", look, |seen| !seen[0][0].is_null()).await
}

/// A Deployment or a StatefulSet of two pods.
fn two_of(c: &Case, container: Value) -> Value {
    let template =
        json!({"metadata": {"labels": {"app": "x"}}, "spec": c.spec([container]).restarting("Always").grace(3)});
    json!({"spec": {"replicas": 2, "selector": {"matchLabels": {"app": "x"}}, "template": template}})
}

async fn indexed_job(c: &Case) -> Result<Value> {
    let spec = json!({"completions": 4, "parallelism": 2, "completionMode": "Indexed"});
    let end = job_end(c, spec, "echo $JOB_COMPLETION_INDEX").await?;
    let mut logs = Vec::new();
    for pod in c.pods().await? {
        logs.push(c.log(pod.name(), "main").await?);
    }
    logs.sort();
    Ok(json!([end, logs]))
}

async fn job_failure_policy_sees_exit_codes(c: &Case) -> Result<Value> {
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}});
    job_end(c, json!({"podFailurePolicy": {"rules": [rule]}}), "exit 42").await
}

async fn deployment_rolls_over(c: &Case) -> Result<Value> {
    c.create("deployments", "d", two_of(c, c.sh(IDLE))).await?;
    let mut codes = Vec::new();
    for verb in ["status", "restart", "status"] {
        codes.push(c.kubectl(&["rollout", verb, "deployment/d"]).await?.code);
    }
    let pods = until("the old pods to go", async || c.pods().await, |pods| pods.len() == 2).await?;
    Ok(json!([codes, pods.iter().all(Pod::is_ready)]))
}

/// A kubelet itself sees such a container run now and then, so the loss of one or two pods is no difference.
async fn a_rollout_that_crashes_leaves_the_old_pods(c: &Case) -> Result<Value> {
    let one_by_one = json!({"replicas": 5, "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}});
    c.create("deployments", "d", two_of(c, c.sh(IDLE)).with(json!({"spec": one_by_one}))).await?;
    c.kubectl(&["rollout", "status", "deployment/d"]).await?.success()?;
    c.patch("deployments/d", json!({"spec": {"template": {"spec": {"containers": [c.sh("exit 1")]}}}})).await?;
    let has_crashed_thrice = |pod: &Pod| pod.restarts("main") >= 2 && !pod.is_running("main");
    let pods =
        until("the new pod's third crash", async || c.pods().await, |all| all.iter().any(has_crashed_thrice)).await?;
    Ok(json!(pods.iter().filter(|pod| pod.is_ready() && pod["metadata"]["deletionTimestamp"].is_null()).count() >= 3))
}

async fn stateful_set_goes_one_by_one(c: &Case) -> Result<Value> {
    let main = c.sh(IDLE).with(json!({"readinessProbe": quick(running("test -e /tmp/ok"))}));
    c.create("statefulsets", "s", two_of(c, main).with(json!({"spec": {"serviceName": "s"}}))).await?;
    c.wait("s-0", |pod| pod.is_running("main")).await?;
    c.stays("s-0", seconds(3), |pod| !pod.is_ready()).await?;
    let held: Vec<_> = c.pods().await?.iter().map(|pod| pod.name().to_owned()).collect();
    c.exec("s-0", "touch /tmp/ok").await?;
    c.wait("s-1", |pod| pod.is_running("main")).await?;
    Ok(json!([held, c.exec("s-1", "hostname").await?]))
}

async fn eviction_keeps_its_mark(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh(&on_term("exit 0"))])).await?;
    armed(c, "main").await?;
    c.post("pods/p/eviction", json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "p"}}))
        .await?;
    Ok(shape(&settled(c, "p").await?))
}
