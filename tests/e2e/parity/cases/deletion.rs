//! Deleting a pod, at every stage of its life.

use std::time::Instant;

use super::*;

cases!(
    sends_term_and_reports_the_end,
    removes_the_object_before_the_grace_period_ends,
    killed_after_the_grace_period,
    same_name_after_a_forced_delete,
    while_waiting_for_a_volume,
    while_failing_to_pull,
    while_initializing,
    in_the_last_init_container,
    while_backing_off,
    after_the_end,
    containers_are_signalled_together,
    logs_and_exec_work_while_stopping
);

/// Deletes the held pod `p`, and returns it once the node has let go of it.
async fn released(c: &Case) -> Result<Pod> {
    c.delete("pods/p").await?;
    c.wait("p", |pod| pod["metadata"]["deletionGracePeriodSeconds"] == 0).await?;
    settled(c, "p").await
}

async fn sends_term_and_reports_the_end(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh(&on_term("exit 5"))]).restarting("Always")).await?;
    armed(c, "main").await?;
    Ok(json!([shape(&released(c).await?), event_kinds(c, "p", "Killing").await?]))
}

async fn removes_the_object_before_the_grace_period_ends(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(&on_term("exit 0"))]).grace(600)).await?;
    armed(c, "main").await?;
    let began = Instant::now();
    c.delete("pods/p").await?;
    c.gone("p").await?;
    Ok(json!(began.elapsed() < seconds(600)))
}

async fn killed_after_the_grace_period(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh("trap '' TERM; sleep 3600")]).grace(5)).await?;
    c.ready("p").await?;
    let began = Instant::now();
    c.delete("pods/p").await?;
    c.wait("p", |pod| pod.is_terminated("main")).await?;
    Ok(json!([began.elapsed() >= seconds(4), shape(&settled(c, "p").await?)]))
}

async fn same_name_after_a_forced_delete(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh("echo old; sleep 3600")]).grace(3)).await?;
    c.delete("pods/p?gracePeriodSeconds=0").await?;
    c.start_ready("p", c.spec([c.sh(&format!("echo new; {IDLE}"))])).await?;
    // The old pod's end must not touch the new one.
    let pod = c.stays("p", seconds(6), Pod::is_ready).await?;
    Ok(json!([c.logged("p", "main", "\n").await?, shape(&pod)]))
}

async fn while_waiting_for_a_volume(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh("true").mounting()]).volume(json!({"configMap": {"name": "never"}}))).await?;
    c.event("p", "FailedMount").await?;
    Ok(shape(&released(c).await?))
}

async fn while_failing_to_pull(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh("true").with(json!({"image": c.image("absent:3")}))])).await?;
    c.wait("p", |pod| matches!(pod.waiting("main"), "ErrImagePull" | "ImagePullBackOff")).await?;
    Ok(shape(&released(c).await?))
}

async fn while_initializing(c: &Case) -> Result<Value> {
    let steps = [c.sh(&on_term("exit 0")).named("a"), c.sh("true").named("b")];
    c.start_held("p", c.spec([c.sh("true")]).after(steps)).await?;
    armed(c, "a").await?;
    Ok(shape(&released(c).await?))
}

async fn in_the_last_init_container(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh("true")]).after([c.sh(&on_term("exit 0")).named("a")])).await?;
    armed(c, "a").await?;
    let pod = released(c).await?;
    Ok(json!([pod.phase(), shape(&pod)["containers"]]))
}

async fn while_backing_off(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh("exit 7")]).restarting("Always")).await?;
    c.event("p", "BackOff").await?;
    let pod = released(c).await?;
    Ok(json!([pod.phase(), pod.condition("Ready"), state(&pod.container("main")["state"])]))
}

async fn after_the_end(c: &Case) -> Result<Value> {
    c.start_held("p", c.spec([c.sh("true")])).await?;
    c.ended("p").await?;
    Ok(shape(&released(c).await?))
}

async fn containers_are_signalled_together(c: &Case) -> Result<Value> {
    let meeting = |name: &str, other: &str| {
        c.sh(&on_term(&format!("touch /v/{name}; until [ -e /v/{other} ]; do sleep 0.2; done; exit 0")))
            .named(name)
            .mounting()
    };
    c.start_held("p", c.spec([meeting("a", "b"), meeting("b", "a")]).scratch()).await?;
    armed(c, "a").await?;
    armed(c, "b").await?;
    Ok(json!(released(c).await?.phase()))
}

async fn logs_and_exec_work_while_stopping(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(&on_term("echo stopping"))]).grace(600)).await?;
    armed(c, "main").await?;
    c.delete("pods/p").await?;
    Ok(json!([
        c.logged("p", "main", "stopping").await?,
        c.exec("p", "echo still here").await?,
        c.pod("p").await?.phase()
    ]))
}
