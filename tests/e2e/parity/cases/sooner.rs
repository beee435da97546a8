//! Where a kubelet makes its user wait, and this node must not.
//!
//! These cases have no record. Each bound is one that a busy machine keeps and a kubelet's wait does not.

use std::time::Instant;

use anyhow::ensure;

use super::*;

cases!(
    a_late_config_map_starts_the_pod_at_once,
    a_second_delete_shortens_the_grace_period,
    a_changed_config_map_arrives_at_once,
    a_changed_secret_arrives_at_once,
    a_deadline_is_kept,
    init_containers_follow_each_other_closely
);

async fn in_time<T>(bound: u64, wait: impl Future<Output = Result<T>>) -> Result<Value> {
    let began = Instant::now();
    wait.await?;
    ensure!(began.elapsed() < seconds(bound), "it took {:.1?}, and should take well under {bound} s", began.elapsed());
    Ok(Value::Null)
}

async fn a_second_delete_shortens_the_grace_period(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(&on_term("echo stopping"))]).grace(90)).await?;
    armed(c, "main").await?;
    c.delete("pods/p").await?;
    c.logged("p", "main", "stopping").await?;
    c.delete("pods/p?gracePeriodSeconds=2").await?;
    in_time(30, c.gone("p")).await
}

/// A kubelet looks at a settled pod's volumes every 60 to 90 seconds.
async fn change_arrives(c: &Case, resource: &str, field: &str, source: Value) -> Result<Value> {
    c.create(resource, "o", json!({field: {"a": "1"}})).await?;
    let main = c.sh(r#"until [ "$(cat /v/a)" = 2 ]; do sleep 0.2; done"#).mounting();
    c.start_ready("p", c.spec([main]).volume(source)).await?;
    c.stays("p", seconds(3), Pod::is_ready).await?;
    c.patch(&format!("{resource}/o"), json!({field: {"a": "2"}})).await?;
    in_time(20, c.ended("p")).await
}

async fn a_changed_config_map_arrives_at_once(c: &Case) -> Result<Value> {
    change_arrives(c, "configmaps", "data", json!({"configMap": {"name": "o"}})).await
}

async fn a_changed_secret_arrives_at_once(c: &Case) -> Result<Value> {
    change_arrives(c, "secrets", "stringData", json!({"secret": {"secretName": "o"}})).await
}

/// A kubelet doubles the pause between its tries: one is 32 seconds after the first, and the next 64.
async fn a_late_config_map_starts_the_pod_at_once(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(IDLE).mounting()]).volume(json!({"configMap": {"name": "late"}}))).await?;
    c.event("p", "FailedMount").await?;
    c.stays("p", seconds(35), |pod| pod.phase() == "Pending").await?;
    c.create("configmaps", "late", json!({"data": {"a": "1"}})).await?;
    in_time(20, c.ready("p")).await
}

/// A kubelet may notice a deadline only at its next look at the pod.
async fn a_deadline_is_kept(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(IDLE)]).grace(1).with(json!({"activeDeadlineSeconds": 600}))).await?;
    c.patch("pods/p", json!({"spec": {"activeDeadlineSeconds": 10}})).await?;
    in_time(30, c.wait("p", |pod| pod.phase() == "Failed")).await
}

/// A kubelet learns of each end from a list that it makes once a second, so none of its gaps is short.
async fn init_containers_follow_each_other_closely(c: &Case) -> Result<Value> {
    const STEPS: usize = 30;
    let steps: Vec<_> =
        (0..STEPS).map(|n| c.sh("cut -d' ' -f1 /proc/uptime >> /v/t").named(&format!("i{n}")).mounting()).collect();
    let starts = c.output("p", c.spec([c.sh("cat /v/t").mounting()]).after(steps).scratch()).await?;
    let starts = starts.iter().map(|line| line.parse()).collect::<Result<Vec<f64>, _>>()?;
    ensure!(starts.len() == STEPS, "not {STEPS} starts: {starts:?}");
    // The median, since a busy machine may stall any few of them.
    let short_gaps = starts.windows(2).filter(|pair| pair[1] - pair[0] < 0.6).count();
    ensure!(short_gaps >= STEPS / 2, "only {short_gaps} of {} gaps were short: {starts:?}", STEPS - 1);
    Ok(Value::Null)
}
