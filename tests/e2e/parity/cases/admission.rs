//! Pods that were bound to the node past the scheduler, and do not fit it.

use super::*;

cases!(
    too_large_for_the_node,
    too_much_memory,
    unknown_resource,
    selector_does_not_match,
    affinity_does_not_match,
    another_operating_system,
    forbidden_sysctl,
    host_port_is_taken
);

/// Binds the pod `p` to the node, and returns it once it is turned down.
async fn rejected(c: &Case, container: Value, spec: Value) -> Result<Pod> {
    let spec = c.spec([c.sh("true").with(container)]).with(json!({"nodeName": c.target.node})).with(spec);
    c.start("p", spec).await?;
    c.ended("p").await
}

/// The verdict on the pod and in its event. Figures that depend on the node are cut off.
async fn verdict(c: &Case, pod: Pod) -> Result<Value> {
    let reason = text(&pod["status"]["reason"]);
    let message = text(&pod["status"]["message"]).split(", used:").next();
    Ok(json!([pod.phase(), reason, message, c.event("p", reason).await?["type"], pod.containers().len()]))
}

async fn forbidden_sysctl(c: &Case) -> Result<Value> {
    let context = json!({"securityContext": {"sysctls": [{"name": "net.core.somaxconn", "value": "1024"}]}});
    verdict(c, rejected(c, json!({}), context).await?).await
}

async fn too_large_for_the_node(c: &Case) -> Result<Value> {
    let pod = rejected(c, json!({"resources": {"requests": {"cpu": "900000"}}}), json!({})).await?;
    Ok(json!([pod.phase(), pod["status"]["reason"]]))
}

async fn too_much_memory(c: &Case) -> Result<Value> {
    verdict(c, rejected(c, json!({"resources": {"requests": {"memory": "900Ti"}}}), json!({})).await?).await
}

async fn unknown_resource(c: &Case) -> Result<Value> {
    verdict(c, rejected(c, json!({"resources": {"limits": {"hugepages-2Mi": "2Ti", "cpu": "1m"}}}), json!({})).await?)
        .await
}

async fn selector_does_not_match(c: &Case) -> Result<Value> {
    verdict(c, rejected(c, json!({}), json!({"nodeSelector": {"example.com/absent": "yes"}})).await?).await
}

async fn affinity_does_not_match(c: &Case) -> Result<Value> {
    let terms = json!([{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "NotIn", "values": ["linux"]}]}]);
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    verdict(c, rejected(c, json!({}), json!({"affinity": affinity})).await?).await
}

async fn another_operating_system(c: &Case) -> Result<Value> {
    verdict(c, rejected(c, json!({}), json!({"os": {"name": "windows"}})).await?).await
}

async fn host_port_is_taken(c: &Case) -> Result<Value> {
    let port = json!({"ports": [{"containerPort": fastrand::u16(20000..30000)}]});
    let on_the_host = json!({"hostNetwork": true});
    c.start_ready("first", c.spec([c.sh(IDLE).with(port.clone())]).with(on_the_host.clone())).await?;
    verdict(c, rejected(c, port, on_the_host).await?).await
}
