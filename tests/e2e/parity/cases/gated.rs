//! What Kubernetes 1.34 has behind the gates `ContainerRestartRules` and `EnvFiles`, which are on from 1.35.

use super::*;

cases!(
    a_rule_restarts_for_its_codes_alone,
    a_container_that_never_restarts_ends_a_pod_that_always_does,
    a_container_restarts_in_a_pod_that_never_does,
    an_init_container_that_never_restarts_fails_the_pod,
    a_rule_restarts_an_init_container,
    variables_from_a_file,
    a_missing_key_holds_the_container
);

fn restarting_on(code: u8) -> Value {
    let rule = json!({"action": "Restart", "exitCodes": {"operator": "In", "values": [code]}});
    json!({"restartPolicy": "Never", "restartPolicyRules": [rule]})
}

async fn a_rule_restarts_for_its_codes_alone(c: &Case) -> Result<Value> {
    let main = c.sh(&first_then("exit 42", "exit 3")).mounting().with(restarting_on(42));
    c.start("p", c.spec([main]).scratch()).await?;
    Ok(shape_without(&settled(c, "p").await?, "main", "last"))
}

async fn a_container_that_never_restarts_ends_a_pod_that_always_does(c: &Case) -> Result<Value> {
    final_shape(c, c.spec([c.sh("exit 3").restarting("Never")]).restarting("Always")).await
}

async fn a_container_restarts_in_a_pod_that_never_does(c: &Case) -> Result<Value> {
    let main = c.sh(&first_then("exit 1", IDLE)).mounting().restarting("OnFailure");
    c.start("p", c.spec([main, c.sh("exit 3").named("other")]).scratch()).await?;
    let restarted = |pod: &Pod| pod.restarts("main") == 1 && pod.is_running("main") && pod.is_terminated("other");
    Ok(shape(&c.wait("p", restarted).await?))
}

async fn an_init_container_that_never_restarts_fails_the_pod(c: &Case) -> Result<Value> {
    final_shape(c, c.spec([c.sh(IDLE)]).after([c.sh("exit 9").named("a").restarting("Never")]).restarting("Always"))
        .await
}

async fn a_rule_restarts_an_init_container(c: &Case) -> Result<Value> {
    let init = c.sh(&first_then("exit 42", "exit 0")).named("a").mounting().with(restarting_on(42));
    c.start("p", c.spec([c.sh("true")]).after([init]).scratch()).await?;
    Ok(shape_without(&settled(c, "p").await?, "a", "last"))
}

/// A pod whose init container writes `A` and `B`, and whose container `main` asks for `keys` without mounting the file.
fn reading(c: &Case, keys: &[(&str, bool)], script: &str) -> Value {
    let variable = |(key, optional): &(&str, bool)| {
        let selector = json!({"volumeName": "v", "path": "in/env", "key": key, "optional": optional});
        json!({"name": format!("FROM_{key}"), "valueFrom": {"fileKeyRef": selector}})
    };
    let init = c.sh(r"mkdir /v/in; printf '# a comment\nA=one\n\nB=two=2\n' > /v/in/env").named("a").mounting();
    c.spec([c.sh(script).with(json!({"env": Vec::from_iter(keys.iter().map(variable))}))]).after([init])
}

async fn variables_from_a_file(c: &Case) -> Result<Value> {
    let spec = reading(c, &[("A", false), ("B", true), ("C", true)], "echo $FROM_A $(FROM_B) ${FROM_C-unset}");
    let in_memory = spec.clone().volume(json!({"emptyDir": {"medium": "Memory"}}));
    Ok(json!(tokio::try_join!(c.output("p", spec.scratch()), c.output("q", in_memory))?))
}

async fn a_missing_key_holds_the_container(c: &Case) -> Result<Value> {
    c.start("p", reading(c, &[("C", false)], "true").scratch()).await?;
    Ok(shape(&c.wait("p", |pod| pod.waiting("main") == "CreateContainerConfigError").await?))
}
