//! Changing a running container's CPU and memory.

use super::*;

cases!(
    the_status_has_each_container_s_resources,
    more_than_the_node_has_is_infeasible;
    root: in_place, by_a_restart, not_below_the_memory_in_use
);

/// The container's memory limit and CPU quota, on either version of cgroups.
const LIMITS: &str = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes cpu.max cpu/cpu.cfs_quota_us 2>&- \
    | cut -d' ' -f1";

fn sized(cpu: &str, memory: &str) -> Value {
    json!({"resources": {"requests": {"cpu": "10m", "memory": "8Mi"}, "limits": {"cpu": cpu, "memory": memory}}})
}

async fn resize(c: &Case, main: Value) -> Result<()> {
    c.patch("pods/p/resize", json!({"spec": {"containers": [main.named("main")]}})).await
}

fn sizes(pod: &Pod) -> Value {
    let of = |status: &Value| json!([status["resources"], status["allocatedResources"], status["restartCount"]]);
    let containers: Value = pod.containers().into_iter().map(|(name, status)| (name, of(status))).collect();
    json!([containers, pod.condition("PodResizePending"), pod.condition("PodResizeInProgress")])
}

/// What the status and the container itself say, once the resize is over.
async fn resized(c: &Case, wanted: Value) -> Result<Value> {
    resize(c, wanted.clone()).await?;
    let is_over = |pod: &Pod| {
        let has_it = pod.container("main")["resources"] == wanted["resources"];
        has_it && pod.is_ready() && pod.condition("PodResizeInProgress").is_empty()
    };
    Ok(json!([sizes(&c.wait("p", is_over).await?), c.exec("p", LIMITS).await?]))
}

async fn the_status_has_each_container_s_resources(c: &Case) -> Result<Value> {
    let absent = c.sh(IDLE).named("absent").with(json!({"image": c.image("absent:1")})).with(sized("1", "64Mi"));
    let containers = [c.sh(IDLE).with(sized("500m", "64Mi")), c.sh(IDLE).named("plain"), absent];
    c.start("p", c.spec(containers).after([c.sh("true").named("a").with(sized("1", "32Mi"))])).await?;
    Ok(sizes(&c.wait("p", |pod| pod.is_running("main") && pod.is_running("plain")).await?))
}

async fn in_place(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(IDLE).with(sized("500m", "64Mi"))])).await?;
    Ok(json!([resized(c, sized("700m", "128Mi")).await?, resized(c, sized("300m", "48Mi")).await?]))
}

async fn by_a_restart(c: &Case) -> Result<Value> {
    let policy = json!({"resizePolicy": [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]});
    c.start_ready("p", c.spec([c.sh(IDLE).with(sized("500m", "64Mi")).with(policy)]).restarting("Always").grace(2))
        .await?;
    let in_place = resized(c, sized("700m", "64Mi")).await?;
    resize(c, sized("700m", "128Mi")).await?;
    c.wait("p", |pod| pod.restarts("main") == 1).await?;
    Ok(json!([in_place, resized(c, sized("700m", "128Mi")).await?]))
}

async fn not_below_the_memory_in_use(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(IDLE).with(sized("500m", "64Mi"))])).await?;
    c.exec("p", "head -c 40000000 /dev/zero > /dev/shm/held").await?;
    // A kubelet goes by its last measurement.
    let summary = async || c.get(&format!("{}/proxy/stats/summary", c.node_path())).await;
    let shows_it = |summary: &Value| {
        let mut pods = summary["pods"].as_array().into_iter().flatten();
        pods.any(|pod| {
            pod["podRef"]["namespace"] == *c.namespace
                && pod["containers"][0]["memory"]["workingSetBytes"].as_u64() > Some(40_000_000)
        })
    };
    until("the memory to be measured", summary, shows_it).await?;
    resize(c, sized("500m", "32Mi")).await?;
    let refused = c.wait("p", |pod| pod.condition("PodResizeInProgress") == "True Error").await?;
    Ok(json!([sizes(&refused), c.exec("p", LIMITS).await?]))
}

async fn more_than_the_node_has_is_infeasible(c: &Case) -> Result<Value> {
    let cpu = |amount| json!({"resources": {"requests": {"cpu": amount}}});
    c.start_ready("p", c.spec([c.sh(IDLE).with(cpu("10m"))])).await?;
    resize(c, cpu("9999")).await?;
    let refused = c.wait("p", |pod| !pod.condition("PodResizePending").is_empty()).await?;
    resize(c, cpu("10m")).await?;
    Ok(json!([sizes(&refused), sizes(&c.wait("p", |pod| pod.condition("PodResizePending").is_empty()).await?)]))
}
