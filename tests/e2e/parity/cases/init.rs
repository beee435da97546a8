//! Init containers and sidecars.

use super::*;

cases!(
    init_containers_run_in_order,
    while_initializing,
    init_container_fails,
    init_container_is_retried,
    init_container_backs_off,
    init_containers_run_once,
    deadline_while_initializing,
    sidecar_does_not_hold_the_pod,
    sidecars_stop_last_in_reverse,
    sidecar_restarts_whatever_the_policy,
    sidecar_s_startup_probe_holds_the_next,
    sidecar_counts_for_readiness,
    sidecar_s_liveness_restarts_it,
    sidecar_stops_when_initializing_fails,
    stubborn_sidecar_is_killed_and_fails_nothing
);

fn sidecar(c: &Case, script: &str) -> Value {
    c.sh(script).named("side").restarting("Always")
}

async fn init_containers_run_in_order(c: &Case) -> Result<Value> {
    let steps =
        [c.sh("sleep 1; echo a >> /v/order").named("a").mounting(), c.sh("echo b >> /v/order").named("b").mounting()];
    let order = c.output("p", c.spec([c.sh("cat /v/order").mounting()]).scratch().after(steps)).await?;
    Ok(json!([order, shape(&settled(c, "p").await?)]))
}

async fn while_initializing(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(IDLE)]).after([c.sh(IDLE).named("a"), c.sh("true").named("b")])).await?;
    Ok(shape(&c.wait("p", |pod| pod.is_running("a")).await?))
}

async fn init_container_fails(c: &Case) -> Result<Value> {
    final_shape(c, c.spec([c.sh("true")]).after([c.sh("exit 9").named("a")])).await
}

async fn init_container_is_retried(c: &Case) -> Result<Value> {
    let step = c.sh(&first_then("exit 9", "exit 0")).named("a").mounting();
    let pod = c.start_ready("p", c.spec([c.sh(IDLE)]).after([step]).restarting("Always").scratch()).await?;
    Ok(shape_without(&pod, "a", "last"))
}

async fn init_container_backs_off(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh("true")]).after([c.sh("exit 9").named("a")]).restarting("OnFailure")).await?;
    Ok(shape_without(&c.wait("p", |pod| pod.waiting("a") == "CrashLoopBackOff").await?, "a", "restarts"))
}

async fn init_containers_run_once(c: &Case) -> Result<Value> {
    let main = c.sh(&first_then("exit 1", "cat /v/steps")).mounting();
    let spec = c.spec([main]).after([c.sh("echo a >> /v/steps").named("a").mounting()]);
    Ok(json!(c.output("p", spec.restarting("OnFailure").scratch()).await?))
}

async fn deadline_while_initializing(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh("true")]).after([c.sh(&on_term("exit 4")).named("a")])).await?;
    armed(c, "a").await?;
    c.patch("pods/p", json!({"spec": {"activeDeadlineSeconds": 1}})).await?;
    let pod = settled(c, "p").await?;
    let event = event_message(c, "DeadlineExceeded", "").await?;
    Ok(json!([pod.phase(), pod["status"]["reason"], pod.end("a")["exitCode"], event]))
}

async fn sidecar_does_not_hold_the_pod(c: &Case) -> Result<Value> {
    let side = sidecar(c, "trap 'exit 0' TERM; touch /v/up; sleep 3600 & wait").mounting();
    c.start("p", c.spec([c.sh(AFTER_THE_SIDECAR).mounting()]).after([side]).scratch()).await?;
    Ok(shape_without(&settled(c, "p").await?, "side", "ready"))
}

/// A script that ends once the sidecar has made `/v/up`.
const AFTER_THE_SIDECAR: &str = "until [ -e /v/up ]; do sleep 0.2; done";

async fn sidecars_stop_last_in_reverse(c: &Case) -> Result<Value> {
    let noting = |name: &str, delay: u8| {
        let handler = format!("sleep {delay}; echo {name} >> /v/order; cat /v/order > /dev/termination-log; exit 0");
        c.sh(&on_term(&handler)).named(name).mounting()
    };
    let sidecars = [noting("s1", 0).restarting("Always"), noting("s2", 1).restarting("Always")];
    c.start_held("p", c.spec([noting("main", 2)]).after(sidecars).scratch()).await?;
    for name in ["s1", "s2", "main"] {
        armed(c, name).await?;
    }
    c.delete("pods/p").await?;
    Ok(settled(c, "p").await?.end("s1")["message"].clone())
}

async fn sidecar_restarts_whatever_the_policy(c: &Case) -> Result<Value> {
    let side = sidecar(c, &first_then(&format!("{AFTER_THE_SIDECAR}; exit 0"), IDLE)).mounting();
    c.start("p", c.spec([c.sh(&format!("touch /v/up; {IDLE}")).mounting()]).after([side]).scratch()).await?;
    Ok(shape(&c.wait("p", |pod| pod.restarts("side") == 1 && pod.is_ready()).await?))
}

async fn sidecar_s_startup_probe_holds_the_next(c: &Case) -> Result<Value> {
    let probe = quick(running("test -e /tmp/up")).with(json!({"failureThreshold": 200}));
    c.start("p", c.spec([c.sh(IDLE)]).after([sidecar(c, IDLE).with(json!({"startupProbe": probe}))])).await?;
    c.event("p", "Unhealthy").await?;
    let before = shape(&c.wait("p", |pod| pod.is_running("side")).await?);
    c.exec_in("p", "side", "touch /tmp/up").await?;
    Ok(json!([before, shape(&c.ready("p").await?)]))
}

async fn sidecar_counts_for_readiness(c: &Case) -> Result<Value> {
    let side = sidecar(c, IDLE).with(json!({"readinessProbe": quick(running("test -e /tmp/ok"))}));
    c.start("p", c.spec([c.sh(IDLE)]).after([side])).await?;
    let before = shape(&c.wait("p", |pod| pod.container("main")["ready"] == true).await?);
    c.exec_in("p", "side", "touch /tmp/ok").await?;
    Ok(json!([before, c.ready("p").await?.conditions()]))
}

async fn sidecar_s_liveness_restarts_it(c: &Case) -> Result<Value> {
    let side = sidecar(c, &on_term("exit 0")).with(json!({"livenessProbe": quick(running("test ! -e /tmp/sick"))}));
    c.start_ready("p", c.spec([c.sh(IDLE)]).after([side])).await?;
    armed(c, "side").await?;
    touch(c, "side", "sick").await?;
    Ok(shape(&c.wait("p", |pod| pod.restarts("side") == 1 && pod.is_ready()).await?))
}

async fn sidecar_stops_when_initializing_fails(c: &Case) -> Result<Value> {
    let side = sidecar(c, "trap 'exit 0' TERM; touch /v/up; sleep 3600 & wait").mounting();
    let step = c.sh(&format!("{AFTER_THE_SIDECAR}; exit 9")).named("a").mounting();
    c.start("p", c.spec([c.sh("true")]).after([side, step]).scratch()).await?;
    Ok(shape_without(&settled(c, "p").await?, "side", "ready"))
}

async fn stubborn_sidecar_is_killed_and_fails_nothing(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh("true")]).after([sidecar(c, "sleep 3600; true")]).grace(2)).await?;
    let pod = settled(c, "p").await?;
    Ok(json!([pod.phase(), state(&pod.container("side")["state"])]))
}
