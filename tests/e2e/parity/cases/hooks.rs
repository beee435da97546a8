//! postStart and preStop.

use super::*;

cases!(
    pre_stop_runs_before_term,
    pre_stop_over_http,
    pre_stop_sleeps,
    pre_stop_failure_stops_nothing,
    pre_stop_cannot_outlast_the_grace_period,
    pre_stop_runs_when_liveness_fails,
    post_start_failure_kills_the_container,
    post_start_holds_the_next_container,
    post_start_over_http,
    post_start_leaves_a_process_that_prints,
    post_start_has_the_container_s_variables
);

/// A container that answers SIGTERM by adding `term` to `/tmp/o`, which becomes its last message.
fn noting_term(c: &Case, pre_stop: Value) -> Value {
    c.sh(&on_term("echo term >> /tmp/o; cp /tmp/o /dev/termination-log; exit 0"))
        .with(json!({"lifecycle": {"preStop": pre_stop}}))
}

/// Starts a pod whose `main` runs [`on_term`], deletes it, and returns it once it has ended.
async fn stopped(c: &Case, spec: Value) -> Result<Pod> {
    c.start_held("p", spec).await?;
    c.ready("p").await?;
    armed(c, "main").await?;
    c.delete("pods/p").await?;
    c.ended("p").await
}

fn after_start(container: Value, hook: Value) -> Value {
    container.with(json!({"lifecycle": {"postStart": hook}}))
}

/// A sidecar that answers any request, and notes its first line in `/v/requests`.
fn listener(c: &Case, port: u16) -> Value {
    let answer = r#"read line; echo "$line" | grep ^GET >> /v/requests; while read line && [ ${#line} -gt 1 ]; do :; done; printf "HTTP/1.0 200 OK\r\n\r\n""#;
    let probe = quick(json!({"tcpSocket": {"port": port}})).with(json!({"failureThreshold": 100}));
    let script = format!("nc -ll -p {port} -e sh -c '{answer}' & {IDLE}");
    c.sh(&script).named("side").restarting("Always").mounting().with(json!({"startupProbe": probe}))
}

async fn pre_stop_runs_before_term(c: &Case) -> Result<Value> {
    let pod = stopped(c, c.spec([noting_term(c, running("sleep 1; echo hook >> /tmp/o"))])).await?;
    Ok(pod.end("main")["message"].clone())
}

async fn pre_stop_over_http(c: &Case) -> Result<Value> {
    let hook = json!({"lifecycle": {"preStop": {"httpGet": {"port": 18090, "path": "/drain?now=1"}}}});
    let main = c.sh(&on_term("cp /v/requests /dev/termination-log; exit 0")).mounting().with(hook);
    Ok(stopped(c, c.spec([main]).after([listener(c, 18090)]).scratch()).await?.end("main")["message"].clone())
}

async fn pre_stop_sleeps(c: &Case) -> Result<Value> {
    let pod = stopped(c, c.spec([noting_term(c, json!({"sleep": {"seconds": 5}}))])).await?;
    let time = |value: &Value| text(value).parse::<jiff::Timestamp>().map(jiff::Timestamp::as_second);
    let lived = time(&pod.end("main")["finishedAt"])? - time(&pod.end("main")["startedAt"])?;
    Ok(json!([lived >= 5, pod.end("main")["message"]]))
}

async fn pre_stop_failure_stops_nothing(c: &Case) -> Result<Value> {
    let pod = stopped(c, c.spec([noting_term(c, running("exit 3"))])).await?;
    Ok(json!([pod.phase(), pod.end("main")["message"], event_message(c, "FailedPreStopHook", "").await?]))
}

async fn pre_stop_cannot_outlast_the_grace_period(c: &Case) -> Result<Value> {
    // The handler has two seconds, so it starts no program.
    let main = c.sh(&on_term("echo term > /dev/termination-log; exit 0"));
    let pod =
        stopped(c, c.spec([main.with(json!({"lifecycle": {"preStop": running("sleep 3600")}}))]).grace(2)).await?;
    Ok(json!([pod.phase(), pod.end("main")["message"]]))
}

async fn pre_stop_runs_when_liveness_fails(c: &Case) -> Result<Value> {
    let probe = json!({"livenessProbe": quick(running("test ! -e /tmp/sick"))});
    c.start("p", c.spec([noting_term(c, running("echo hook >> /tmp/o")).with(probe)])).await?;
    armed(c, "main").await?;
    touch(c, "main", "sick").await?;
    Ok(c.ended("p").await?.end("main")["message"].clone())
}

async fn post_start_failure_kills_the_container(c: &Case) -> Result<Value> {
    c.start("p", c.spec([after_start(c.sh("sleep 3600"), running("false"))]).grace(1)).await?;
    Ok(json!([c.ended("p").await?.phase(), event_kinds(c, "p", "Killing").await?]))
}

async fn post_start_holds_the_next_container(c: &Case) -> Result<Value> {
    let first = after_start(c.sh(IDLE).named("first").mounting(), running("sleep 2; echo hook > /v/f"));
    c.start("p", c.spec([first, c.sh("cat /v/f").mounting()]).scratch()).await?;
    c.wait("p", |pod| pod.is_terminated("main")).await?;
    Ok(json!(c.log("p", "main").await?))
}

async fn post_start_over_http(c: &Case) -> Result<Value> {
    let main = after_start(c.sh(IDLE).mounting(), json!({"httpGet": {"port": 18091, "path": "started"}}));
    c.start_ready("p", c.spec([main]).after([listener(c, 18091)]).scratch()).await?;
    Ok(json!(c.exec("p", "cat /v/requests").await?))
}

async fn post_start_has_the_container_s_variables(c: &Case) -> Result<Value> {
    let hook = json!({"exec": {"command": ["sh", "-c", "echo $WHO $PWD $0 > /tmp/o; echo unlogged", "$(WHO)"]}});
    let main =
        after_start(c.sh(IDLE), hook).with(json!({"env": [{"name": "WHO", "value": "me"}], "workingDir": "/home"}));
    c.start_ready("p", c.spec([main])).await?;
    Ok(json!([c.exec("p", "cat /tmp/o").await?, c.log("p", "main").await?]))
}

async fn post_start_leaves_a_process_that_prints(c: &Case) -> Result<Value> {
    let command = ["sh", "-c", "{ sleep 3; echo one; sleep 1; echo two >&2; echo alive >/tmp/done; } &"];
    let main = c.sh("until grep alive /tmp/done 2>/dev/null; do sleep 0.2; done");
    printed(c, main.with(json!({"lifecycle": {"postStart": {"exec": {"command": command}}}}))).await
}
