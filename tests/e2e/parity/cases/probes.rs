//! Readiness, liveness and start-up probes.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

cases!(
    readiness_follows_an_exec_probe,
    http_probe_on_a_named_port,
    http_probe_s_request,
    http_probe_follows_redirects,
    http_probe_takes_odd_headers,
    tcp_probe,
    grpc_probe,
    liveness_restarts,
    liveness_has_its_own_grace_period,
    startup_probe_holds_the_others,
    startup_failure_kills,
    a_kill_names_its_probe,
    a_slow_probe_fails,
    a_probe_may_leave_a_child_behind,
    a_probe_that_cannot_be_executed_fails,
    failures_say_why,
    thresholds_count_results_in_a_row,
    exec_probe_expands_variables,
    initial_delay,
    readiness_is_probed_while_stopping
);

fn probed(container: Value, kind: &str, probe: Value) -> Value {
    container.with(json!({format!("{kind}Probe"): probe}))
}

/// Starts a pod whose readiness probe fails until `cure` is run in it, and returns its readiness before and after.
async fn cured(c: &Case, spec: Value, failure: &str, cure: &str) -> Result<Value> {
    c.start("p", spec).await?;
    event_message(c, "Unhealthy", failure).await?;
    let before = c.wait("p", |pod| pod.is_running("main")).await?.condition("Ready");
    c.exec("p", cure).await?;
    Ok(json!([before, c.ready("p").await?.condition("Ready")]))
}

async fn readiness_follows_an_exec_probe(c: &Case) -> Result<Value> {
    c.start("p", c.spec([probed(c.sh(IDLE), "readiness", quick(running("test -e /tmp/ok")))])).await?;
    let before = shape(&c.wait("p", |pod| pod.is_running("main")).await?);
    c.exec("p", "touch /tmp/ok").await?;
    c.ready("p").await?;
    c.exec("p", "rm /tmp/ok").await?;
    Ok(json!([before, shape(&c.wait("p", |pod| !pod.is_ready()).await?), event_kinds(c, "p", "Unhealthy").await?]))
}

async fn http_probe_on_a_named_port(c: &Case) -> Result<Value> {
    let main = c
        .sh(&format!("httpd -p 18081 -h /tmp; {IDLE}"))
        .with(json!({"ports": [{"name": "web", "containerPort": 18081}]}));
    let probe = quick(json!({"httpGet": {"port": "web", "path": "/ok"}}));
    cured(c, c.spec([probed(main, "readiness", probe)]), "404", "echo fine > /tmp/ok").await
}

async fn http_probe_s_request(c: &Case) -> Result<Value> {
    let answer = r#"while read line && [ ${#line} -gt 1 ]; do echo "$line"; done >> /tmp/request; printf "HTTP/1.0 204 No Content\r\n\r\n""#;
    let headers = json!([{"name": "X-Twice", "value": "1"}, {"name": "X-Twice", "value": "2"}, {"name": "Host", "value": "app.example"}]);
    let probe = quick(json!({"httpGet": {"port": 18085, "path": "/a b?c=d", "httpHeaders": headers}}));
    c.start_ready(
        "p",
        c.spec([probed(c.sh(&format!("nc -ll -p 18085 -e sh -c '{answer}' & {IDLE}")), "readiness", probe)]),
    )
    .await?;
    // The names of headers have no case, and the agent ends in a version.
    Ok(json!(c.exec("p", r"tr -d '\r' < /tmp/request | tr A-Z a-z | sed 's,\(kube-probe/\).*,\1,' | sort -u").await?))
}

async fn http_probe_follows_redirects(c: &Case) -> Result<Value> {
    // The server sends `/folder` on to `/folder/`.
    let main = c.sh(&format!("mkdir /tmp/folder; httpd -p 18086 -h /tmp; {IDLE}"));
    let probe = quick(json!({"httpGet": {"port": 18086, "path": "/folder"}}));
    cured(c, c.spec([probed(main, "readiness", probe)]), "404", "echo fine > /tmp/folder/index.html").await
}

async fn tcp_probe(c: &Case) -> Result<Value> {
    let main = probed(c.sh(IDLE), "readiness", quick(json!({"tcpSocket": {"port": 18082}})));
    cured(c, c.spec([main]), "refused", "httpd -p 18082 </dev/null >/dev/null 2>&1").await
}

/// An HTTP/2 frame.
fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
}

async fn grpc_probe(c: &Case) -> Result<Value> {
    // busybox has no gRPC server, so it plays back the frames of a health service's answer.
    let answer = |health: u8| {
        let settings_seen = frame(4, 1, 0, b"");
        let headers = frame(1, 4, 1, b"\x88\x5f\x10application/grpc");
        let trailers = frame(1, 5, 1, b"\x00\x0bgrpc-status\x010");
        BASE64_STANDARD.encode([settings_seen, headers, frame(0, 0, 1, &[0, 0, 0, 0, 2, 8, health]), trailers].concat())
    };
    let frames =
        json!({"settings": BASE64_STANDARD.encode(frame(4, 0, 0, b"")), "serving": answer(1), "sick": answer(2)});
    c.create("configmaps", "m", json!({"binaryData": frames})).await?;
    let serve = "cat /v/settings; sleep 1; cat /tmp/answer; cat > /dev/null";
    let main = c.sh(&format!("cp /v/sick /tmp/answer; nc -ll -p 18087 -e sh -c '{serve}' & {IDLE}")).mounting();
    let spec = c.spec([probed(main, "readiness", quick(json!({"grpc": {"port": 18087}})))]);
    let readiness =
        cured(c, spec.volume(json!({"configMap": {"name": "m"}})), "SERVING", "cp /v/serving /tmp/answer").await?;
    Ok(json!([readiness, event_message(c, "Unhealthy", "SERVING").await?]))
}

async fn liveness_restarts(c: &Case) -> Result<Value> {
    let main = probed(c.sh(&on_term("exit 0")), "liveness", quick(running("test ! -e /tmp/sick")));
    c.start_ready("p", c.spec([main]).restarting("Always")).await?;
    armed(c, "main").await?;
    touch(c, "main", "sick").await?;
    let pod = c.wait("p", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?;
    Ok(json!([shape(&pod), event_kinds(c, "p", "Killing").await?]))
}

/// How the first attempt of a container that ignores SIGTERM ends, under a probe that fails.
async fn killed_by(c: &Case, kind: &str, probe: Value, grace: u32) -> Result<Value> {
    c.start("p", c.spec([probed(c.sh("sleep 3600; true"), kind, probe)]).restarting("Always").grace(grace)).await?;
    let pod = c.wait("p", |pod| pod.restarts("main") > 0).await?;
    Ok(json!([state(&pod.container("main")["lastState"]), event_message(c, "Killing", "probe").await?]))
}

async fn liveness_has_its_own_grace_period(c: &Case) -> Result<Value> {
    killed_by(c, "liveness", quick(running("false")).with(json!({"terminationGracePeriodSeconds": 1})), 3000).await
}

async fn startup_probe_holds_the_others(c: &Case) -> Result<Value> {
    let probe = quick(running("test -e /tmp/up"));
    let main =
        probed(probed(c.sh(IDLE), "liveness", probe.clone()), "startup", probe.with(json!({"failureThreshold": 200})));
    c.start("p", c.spec([main]).restarting("Always")).await?;
    c.wait("p", |pod| pod.is_running("main")).await?;
    let before = shape(&c.stays("p", seconds(4), |pod| pod.is_running("main")).await?);
    c.exec("p", "touch /tmp/up").await?;
    Ok(json!([before, shape(&c.ready("p").await?)]))
}

async fn startup_failure_kills(c: &Case) -> Result<Value> {
    let probe = quick(running("echo not yet; false")).with(json!({"failureThreshold": 2}));
    Ok(json!([killed_by(c, "startup", probe, 1).await?, event_message(c, "Unhealthy", "not yet").await?]))
}

async fn a_kill_names_its_probe(c: &Case) -> Result<Value> {
    let sick = |name| probed(c.sh(IDLE).named(name), "liveness", quick(running("test ! -e /tmp/sick")));
    let spec = c.spec([sick("main"), c.sh(IDLE).named("other")]).after([sick("side").restarting("Always")]);
    c.start_ready("p", spec.grace(1)).await?;
    let mut messages = Vec::new();
    for name in ["main", "side"] {
        touch(c, name, "sick").await?;
        messages.push(event_message(c, "Killing", name).await?);
    }
    Ok(json!(messages))
}

async fn a_slow_probe_fails(c: &Case) -> Result<Value> {
    let probe = quick(running("echo probed >> /tmp/probes; exec sleep 10")).with(json!({"timeoutSeconds": 1}));
    c.start("p", c.spec([probed(c.sh("touch /tmp/probes; exec tail -f /tmp/probes"), "readiness", probe)])).await?;
    // A pod that is never probed is not Ready either, so the probes must be seen to run, and to time out.
    c.logged("p", "main", "probed\nprobed\n").await?;
    event_message(c, "Unhealthy", "timed out").await?;
    Ok(json!(c.stays("p", seconds(13), |pod| !pod.is_ready()).await?.condition("Ready")))
}

async fn a_probe_may_leave_a_child_behind(c: &Case) -> Result<Value> {
    let probe = running("sleep 3 & exit 0").with(json!({"periodSeconds": 2}));
    Ok(json!(c.start_ready("p", c.spec([probed(c.sh(IDLE), "readiness", probe)])).await?.condition("Ready")))
}

async fn a_probe_that_cannot_be_executed_fails(c: &Case) -> Result<Value> {
    let main = probed(c.sh(IDLE), "liveness", quick(json!({"exec": {"command": ["/v/bash"]}})));
    c.start("p", with_broken_scripts(c, main).await?.grace(1)).await?;
    c.ended("p").await?;
    Ok(json!(event_message(c, "Unhealthy", "/v/bash").await?))
}

async fn failures_say_why(c: &Case) -> Result<Value> {
    // Slowly, since a pod gets only 25 warnings at once.
    let failing = |name: &str, script: &str, action: Value| {
        probed(c.sh(script).named(name), "readiness", quick(action).with(json!({"periodSeconds": 5})))
    };
    let containers = [
        failing("exec", IDLE, running("echo the reason; exit 3")),
        failing(
            "http",
            &format!("httpd -p 18088 -h /tmp; {IDLE}"),
            json!({"httpGet": {"port": 18088, "path": "/none"}}),
        ),
        failing("tcp", IDLE, json!({"tcpSocket": {"port": 18089}})),
    ];
    c.start("p", c.spec(containers)).await?;
    c.wait("p", |pod| pod.is_running("tcp")).await?;
    Ok(json!([
        event_message(c, "Unhealthy", "the reason").await?,
        event_message(c, "Unhealthy", "404").await?,
        event_message(c, "Unhealthy", "18089").await?,
    ]))
}

async fn thresholds_count_results_in_a_row(c: &Case) -> Result<Value> {
    // Each probe passes and fails by turns, so neither gets two alike in a row.
    let by_turns = |file: &str| {
        let script =
            format!("echo >> /tmp/{file}; n=$(wc -l < /tmp/{file}); echo {file} $n > /proc/1/fd/1; [ $((n % 2)) = 0 ]");
        quick(running(&script.replace("$(", "$$(")))
    };
    let main = probed(c.sh(IDLE), "liveness", by_turns("live").with(json!({"failureThreshold": 2})));
    c.start("p", c.spec([probed(main, "readiness", by_turns("ready").with(json!({"successThreshold": 2})))])).await?;
    c.logged("p", "main", "live 6").await?;
    c.logged("p", "main", "ready 6").await?;
    Ok(shape(&c.wait("p", |pod| pod.is_running("main")).await?))
}

async fn exec_probe_expands_variables(c: &Case) -> Result<Value> {
    let probe = quick(json!({"exec": {"command": ["sh", "-c", "echo $0 $1 $WHO; false", "$(WHO)", "$(NONE)"]}}));
    let main = probed(c.sh(IDLE), "readiness", probe).with(json!({"env": [{"name": "WHO", "value": "me"}]}));
    c.start("p", c.spec([main])).await?;
    Ok(json!(event_message(c, "Unhealthy", "me").await?))
}

async fn initial_delay(c: &Case) -> Result<Value> {
    let probe = quick(running("false")).with(json!({"initialDelaySeconds": 3000}));
    c.start_ready("p", c.spec([probed(c.sh(IDLE), "liveness", probe)])).await?;
    Ok(shape(&c.stays("p", seconds(4), Pod::is_ready).await?))
}

async fn readiness_is_probed_while_stopping(c: &Case) -> Result<Value> {
    let main = probed(c.sh(&on_term("touch /tmp/stopping")), "readiness", quick(running("test ! -e /tmp/stopping")));
    c.start_ready("p", c.spec([main]).grace(600)).await?;
    armed(c, "main").await?;
    c.delete("pods/p").await?;
    let pod = c.wait("p", |pod| !pod.is_ready()).await?;
    Ok(json!([pod.phase(), pod.condition("Ready"), pod.is_running("main")]))
}

async fn http_probe_takes_odd_headers(c: &Case) -> Result<Value> {
    let head = format!(r"HTTP/1.1 200 OK\r\nA B: c\r\nD : e\r\nF: g\r\n h\r\n{}\r\n", r"I: j\r\n".repeat(150));
    let answer = format!(r#"while read -r line && [ ${{#line}} -gt 1 ]; do :; done; printf "{head}""#);
    let main = c.sh(&format!("nc -ll -p 18099 -e sh -c '{answer}' & {IDLE}"));
    Ok(shape(&c.start_ready("p", c.spec([probed(main, "readiness", json!({"httpGet": {"port": 18099}}))])).await?))
}
