//! Eviction of a pod that is over a limit on local storage.

use super::*;

cases!(
    empty_dir_over_its_size_limit,
    init_container_fills_an_empty_dir,
    pod_over_the_sum_of_its_limits,
    container_over_its_limit,
    log_counts_towards_a_limit
);

/// A container that writes 3 MiB to `file`, and then runs until it is killed.
fn writer(c: &Case, file: &str) -> Value {
    c.sh(&format!("dd if=/dev/zero of={file} bs=1M count=3; exec sleep 3600"))
}

fn limit(size: &str) -> Value {
    json!({"resources": {"limits": {"ephemeral-storage": size}}})
}

fn small_volume() -> Value {
    json!({"emptyDir": {"sizeLimit": "1Mi"}})
}

/// A kubelet deletes an evicted pod's containers, often before it has read their status. So of a container's end, only
/// the exit code is the same from run to run.
async fn evicted(c: &Case, spec: Value) -> Result<Value> {
    c.start("p", spec).await?;
    let pod = settled(c, "p").await?;
    let mut seen = shape(&pod);
    let container = |(name, status): (&str, &Value)| {
        let (code, waiting) = (&status["state"]["terminated"]["exitCode"], &status["state"]["waiting"]["reason"]);
        (name.to_owned(), json!({"exitCode": code, "waiting": waiting, "ready": status["ready"]}))
    };
    seen["containers"] = pod.containers().into_iter().map(container).collect();
    seen["message"] = pod["status"]["message"].clone();
    let event = c.event("p", "Evicted").await?;
    seen["event"] = json!([event["type"], event["message"]]);
    Ok(seen)
}

async fn empty_dir_over_its_size_limit(c: &Case) -> Result<Value> {
    evicted(c, c.spec([writer(c, "/v/file").mounting()]).volume(small_volume()).restarting("Always").grace(3600)).await
}

async fn init_container_fills_an_empty_dir(c: &Case) -> Result<Value> {
    evicted(c, c.spec([c.sh(IDLE)]).after([writer(c, "/v/file").mounting().named("init")]).volume(small_volume())).await
}

async fn pod_over_the_sum_of_its_limits(c: &Case) -> Result<Value> {
    let other = c.sh("exec sleep 3600").named("other").with(limit("512Ki"));
    evicted(c, c.spec([other, writer(c, "/v/file").mounting().with(limit("1Mi"))]).scratch()).await
}

async fn container_over_its_limit(c: &Case) -> Result<Value> {
    let other = c.sh("exec sleep 3600").named("other").with(limit("100Mi"));
    evicted(c, c.spec([other, writer(c, "/tmp/file").with(limit("1Mi"))])).await
}

async fn log_counts_towards_a_limit(c: &Case) -> Result<Value> {
    let noisy = c.sh("yes $(printf %01000d 0) | head -n 2000; exec sleep 3600");
    evicted(c, c.spec([noisy.with(limit("1Mi"))])).await
}
