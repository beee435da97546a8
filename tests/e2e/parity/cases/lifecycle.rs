//! Phases, restarts and the ways in which a container ends.

use futures::TryStreamExt;

use super::*;

cases!(
    back_off_grows,
    active_deadline,
    succeeds,
    fails_with_its_exit_code,
    one_of_two_fails,
    one_of_two_has_ended,
    restarts_on_failure_until_it_succeeds,
    on_failure_leaves_a_success_alone,
    always_restarts_a_success,
    a_restart_keeps_volumes_and_address_only,
    crash_loop,
    crash_loop_says_why,
    killed_by_a_signal,
    no_such_command,
    no_such_command_is_retried,
    termination_message,
    termination_message_at_another_path,
    termination_message_is_cut,
    a_new_image_restarts_the_container,
    a_pod_stays_ready_through_a_new_image,
    ephemeral_container,
    ephemeral_container_never_restarts,
    ephemeral_container_sees_its_target,
    a_script_that_cannot_be_executed;
    root: children_end_with_the_container
);

async fn succeeds(c: &Case) -> Result<Value> {
    final_shape(c, c.spec([c.sh("true")])).await
}

async fn fails_with_its_exit_code(c: &Case) -> Result<Value> {
    final_shape(c, c.spec([c.sh("exit 42")])).await
}

async fn one_of_two_fails(c: &Case) -> Result<Value> {
    final_shape(c, c.spec([c.sh("sleep 2"), c.sh("exit 3").named("other")])).await
}

async fn one_of_two_has_ended(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(IDLE), c.sh("true").named("other")])).await?;
    Ok(shape(&c.wait("p", |pod| pod.is_running("main") && pod.is_terminated("other")).await?))
}

async fn restarts_on_failure_until_it_succeeds(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(&first_then("exit 1", "exit 0")).mounting()]).restarting("OnFailure").scratch()).await?;
    Ok(shape_without(&settled(c, "p").await?, "main", "last"))
}

async fn on_failure_leaves_a_success_alone(c: &Case) -> Result<Value> {
    let containers = [c.sh(&first_then("exit 1", IDLE)).mounting(), c.sh("true").named("other")];
    c.start("p", c.spec(containers).restarting("OnFailure").scratch()).await?;
    let restarted = |pod: &Pod| pod.restarts("main") == 1 && pod.is_running("main") && pod.is_terminated("other");
    Ok(shape(&c.wait("p", restarted).await?))
}

async fn always_restarts_a_success(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(&first_then("exit 0", IDLE)).mounting()]).restarting("Always").scratch()).await?;
    Ok(shape(&c.wait("p", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?))
}

async fn a_restart_keeps_volumes_and_address_only(c: &Case) -> Result<Value> {
    let first = format!("touch /tmp/f /dev/shm/f; {}; exit 1", awaiting("go"));
    let spec = c.spec([c.sh(&first_then(&first, IDLE)).mounting()]).restarting("Always").scratch();
    let before = c.start_ready("p", spec).await?;
    touch(c, "main", "go").await?;
    let after = c.wait("p", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?;
    let (old, new) = (before.container("main"), after.container("main"));
    Ok(json!({
        "files": c.exec("p", "find /tmp /dev/shm /v -type f").await?,
        "same address": before["status"]["podIP"] == after["status"]["podIP"],
        "same start time": before["status"]["startTime"] == after["status"]["startTime"],
        "same container id": old["containerID"] == new["containerID"],
        "last state names the old container": old["containerID"] == new["lastState"]["terminated"]["containerID"],
    }))
}

async fn backing_off(c: &Case) -> Result<Pod> {
    c.start("p", c.spec([c.sh("sleep 1; exit 7")]).restarting("Always")).await?;
    c.wait("p", |pod| pod.waiting("main") == "CrashLoopBackOff").await
}

async fn crash_loop(c: &Case) -> Result<Value> {
    let pod = backing_off(c).await?;
    let last = state(&pod.container("main")["lastState"]);
    Ok(json!([pod.phase(), last, pod.condition("Ready"), event_kinds(c, "p", "BackOff").await?]))
}

async fn crash_loop_says_why(c: &Case) -> Result<Value> {
    let message = waiting_message(&backing_off(c).await?, "main");
    // A kubelet may first show the reason in the second or the third back-off.
    let message = message.replace("20s", "10s").replace("40s", "10s");
    Ok(json!([message, event_message(c, "BackOff", "").await?]))
}

async fn back_off_grows(c: &Case) -> Result<Value> {
    let script = "date +%s >> /v/t; [ $(wc -l < /v/t) -lt 4 ] && exit 1; cat /v/t";
    let starts = c.output("p", c.spec([c.sh(script).mounting()]).restarting("OnFailure").scratch()).await?;
    let starts = starts.iter().map(|line| line.parse()).collect::<Result<Vec<i64>, _>>()?;
    Ok(json!({
        "first restart under 9 s": starts[1] - starts[0] < 9,
        "second after 10 s": starts[2] - starts[1] >= 9,
        "third after 20 s": starts[3] - starts[2] >= 19,
    }))
}

async fn killed_by_a_signal(c: &Case) -> Result<Value> {
    // Process 1 is immune to the signals of its own namespace.
    final_shape(c, c.spec([c.sh("kill -USR1 $$$$; sleep 60")]).with(json!({"shareProcessNamespace": true}))).await
}

async fn children_end_with_the_container(c: &Case) -> Result<Value> {
    let containers = [c.sh(IDLE), c.sh("sleep 3598 & echo left a child").named("other")];
    c.start("p", c.spec(containers).with(json!({"shareProcessNamespace": true}))).await?;
    c.wait("p", |pod| pod.is_running("main") && pod.is_terminated("other")).await?;
    let children = async || c.exec("p", "ps -o stat,comm,args | grep -c '[s]leep 3598' || true").await;
    Ok(json!([until("the child to end", children, |count| count == "0\n").await?, c.log("p", "other").await?]))
}

async fn active_deadline(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh("sleep 3600")]).grace(1).with(json!({"activeDeadlineSeconds": 8}))).await?;
    let pod = settled(c, "p").await?;
    Ok(json!([pod.phase(), pod["status"]["reason"], pod["status"]["message"]]))
}

fn no_program(c: &Case) -> Value {
    c.sh("").with(json!({"command": ["no-such-program"]}))
}

async fn a_script_that_cannot_be_executed(c: &Case) -> Result<Value> {
    let (spec, mut seen) = (with_broken_scripts(c, c.sh("")).await?, json!({}));
    for name in ["bash", "bare"] {
        let mut spec = spec.clone();
        spec["containers"][0]["command"] = json!([format!("/v/{name}")]);
        let log = c.output(name, spec).await?;
        seen[name] = json!([log, state(&c.pod(name).await?.container("main")["state"])]);
    }
    Ok(seen)
}

async fn no_such_command(c: &Case) -> Result<Value> {
    c.start("p", c.spec([no_program(c)])).await?;
    let pod = c.ended("p").await?;
    let end = pod.end("main");
    Ok(json!([pod.phase(), end["reason"], end["exitCode"], text(&end["message"]).contains("no-such-program")]))
}

async fn no_such_command_is_retried(c: &Case) -> Result<Value> {
    c.start("p", c.spec([no_program(c)]).restarting("Always")).await?;
    let pod = c.wait("p", |pod| pod.waiting("main") == "CrashLoopBackOff").await?;
    let last = state(&pod.container("main")["lastState"]);
    Ok(json!([pod.phase(), last, event_kinds(c, "p", "BackOff").await?]))
}

async fn termination_messages(c: &Case, containers: Vec<Value>) -> Result<Value> {
    c.start("p", c.spec(containers)).await?;
    let pod = c.ended("p").await?;
    Ok(pod.containers().into_keys().map(|name| (name, pod.end(name)["message"].clone())).collect())
}

fn falling_back_to_logs(container: Value) -> Value {
    container.with(json!({"terminationMessagePolicy": "FallbackToLogsOnError"}))
}

async fn termination_message(c: &Case) -> Result<Value> {
    let containers = vec![
        c.sh("echo -n own > /dev/termination-log"),
        falling_back_to_logs(c.sh("echo one; echo two; exit 1").named("logs")),
        falling_back_to_logs(c.sh("echo unused").named("fine")),
    ];
    termination_messages(c, containers).await
}

async fn termination_message_at_another_path(c: &Case) -> Result<Value> {
    let elsewhere =
        json!({"terminationMessagePath": "/new/folder/why", "securityContext": {"readOnlyRootFilesystem": true}});
    let containers = vec![
        c.sh("stat -c %a /new/folder/why > /new/folder/why").with(elsewhere),
        falling_back_to_logs(c.sh("echo log; echo file > /dev/termination-log; exit 1").named("both")),
    ];
    termination_messages(c, containers).await
}

async fn termination_message_is_cut(c: &Case) -> Result<Value> {
    let containers = vec![
        c.sh("seq 1 2000 > /dev/termination-log"),
        falling_back_to_logs(c.sh("seq 1 200; exit 1").named("lines")),
        falling_back_to_logs(c.sh("seq 1 2000 | xargs; exit 1").named("bytes")),
    ];
    let messages = termination_messages(c, containers).await?;
    let outline = |name| (name, json!([text(&messages[name]).len(), text(&messages[name]).get(..12)]));
    Ok(["main", "lines", "bytes"].into_iter().map(outline).collect())
}

async fn a_new_image_restarts_the_container(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(&format!("cat /data/kept; {IDLE}"))]).restarting("Always").grace(5)).await?;
    c.patch("pods/p", json!({"spec": {"containers": [{"name": "main", "image": c.image("layered:1")}]}})).await?;
    let pod = c.wait("p", |pod| pod.restarts("main") == 1 && pod.is_running("main")).await?;
    Ok(json!([c.logged("p", "main", "\n").await?, pod["status"]["observedGeneration"]]))
}

async fn a_pod_stays_ready_through_a_new_image(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(IDLE)]).restarting("Always").grace(2)).await?;
    let (mut versions, mut seen) = (c.watch("p").await?, Vec::new());
    c.patch("pods/p", json!({"spec": {"containers": [{"name": "main", "image": c.image("layered:1")}]}})).await?;
    while let Some(pod) = within("the next status", versions.try_next()).await?? {
        seen.push(json!([pod.is_ready(), pod.is_running("main"), pod.restarts("main")]));
        if pod.restarts("main") == 1 && pod.is_ready() {
            break;
        }
    }
    seen.dedup();
    Ok(json!(seen))
}

/// Adds the container `debug` to a running pod, and returns the pod once that has ended.
async fn debugged(c: &Case, spec: Value, debug: Value) -> Result<Pod> {
    c.start_ready("p", spec).await?;
    c.patch("pods/p/ephemeralcontainers", json!({"spec": {"ephemeralContainers": [debug.named("debug")]}})).await?;
    c.wait("p", |pod| pod.is_terminated("debug")).await
}

async fn ephemeral_container(c: &Case) -> Result<Value> {
    let pod = debugged(c, c.spec([c.sh(IDLE)]), c.sh("echo debugging")).await?;
    Ok(json!([c.log("p", "debug").await?, pod.phase(), pod.condition("Ready")]))
}

async fn ephemeral_container_never_restarts(c: &Case) -> Result<Value> {
    debugged(c, c.spec([c.sh(IDLE)]).restarting("Always"), c.sh("exit 3")).await?;
    Ok(shape(&c.stays("p", seconds(4), |pod| pod.is_terminated("debug")).await?))
}

async fn ephemeral_container_sees_its_target(c: &Case) -> Result<Value> {
    let debug = c.sh("xargs -0 < /proc/1/cmdline").with(json!({"targetContainerName": "main"}));
    debugged(c, c.spec([c.sh(IDLE)]), debug).await?;
    Ok(json!(c.log("p", "debug").await?))
}
