//! `runtimeClassName`, and profiles that the node must have.

use super::*;

cases!(runc_is_known, an_unknown_handler_leaves_the_pod_pending, a_missing_seccomp_profile_holds_the_container);

/// Runs `test` with a pod's spec whose RuntimeClass has `handler`.
async fn with_class(c: &Case, handler: &str, test: impl AsyncFnOnce(Value) -> Result<Value>) -> Result<Value> {
    let classes = "/apis/node.k8s.io/v1/runtimeclasses";
    c.post(classes, json!({"metadata": {"name": c.namespace}, "handler": handler})).await?;
    let seen = test(c.spec([c.sh("true")]).with(json!({"runtimeClassName": c.namespace}))).await;
    c.delete(&format!("{classes}/{}", c.namespace)).await.and(seen)
}

async fn runc_is_known(c: &Case) -> Result<Value> {
    with_class(c, "runc", async |spec| final_shape(c, spec).await).await
}

async fn an_unknown_handler_leaves_the_pod_pending(c: &Case) -> Result<Value> {
    with_class(c, "absent", async |spec| {
        c.start("p", spec).await?;
        event_message(c, "FailedCreatePodSandBox", r#"no runtime for "absent" is configured"#).await?;
        Ok(shape(&c.wait("p", |pod| !pod.waiting("main").is_empty()).await?))
    })
    .await
}

async fn a_missing_seccomp_profile_holds_the_container(c: &Case) -> Result<Value> {
    let context =
        json!({"securityContext": {"seccompProfile": {"type": "Localhost", "localhostProfile": "absent.json"}}});
    let pod = stuck(c, c.sh("true").with(context), "CreateContainerError").await?;
    Ok(json!([shape(&pod), waiting_message(&pod, "main").contains("cannot load seccomp profile")]))
}
