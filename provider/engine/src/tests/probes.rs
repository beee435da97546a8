//! When probes run, and what follows from them.

use super::*;

fn probe(program: &str, mut fields: Value) -> Value {
    fields["exec"] = exec(program)["exec"].clone();
    fields
}

fn times(rig: &Rig, call: &str) -> Vec<f64> {
    let timeline = rig.timeline("exec").into_iter().filter(|line| line.ends_with(call));
    timeline.map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn readiness_is_tried_at_once_and_quietly_until_failures_count() {
    let spec = single("Always", json!({"readinessProbe": exec("ok")}));
    let rig = Rig::start_with(spec, |facts| facts.failing.insert("ok")).await;
    rig.pass(13.0).await;
    assert_eq!(times(&rig, "ok"), [0.0, 0.1, 0.2, 0.4, 0.8, 1.6, 2.0, 12.0]);
    assert_eq!(rig.events("Unhealthy"), ["Readiness probe failed: output"; 2]);
}

#[tokio::test(start_paused = true)]
async fn readiness_turns_at_its_thresholds() {
    let probe = probe("ok", json!({"periodSeconds": 1, "successThreshold": 2, "failureThreshold": 3}));
    let rig = Rig::start(single("Always", json!({"readinessProbe": probe}))).await;
    let mut seen = vec![rig.status("main").ready];
    for passes in [true, false, false, true, false, false, false, true, true] {
        rig.facts().failing = (!passes).then_some("ok").into_iter().collect();
        rig.pass(1.0).await;
        seen.push(rig.status("main").ready);
    }
    assert_eq!(seen, [false, true, true, true, true, true, true, false, false, true]);
}

#[tokio::test(start_paused = true)]
async fn no_probe_runs_before_its_initial_delay() {
    let late = |program| probe(program, json!({"initialDelaySeconds": 15}));
    let rig =
        Rig::start(single("Always", json!({"readinessProbe": late("ready"), "livenessProbe": late("live")}))).await;
    rig.pass(26.0).await;
    assert_eq!([times(&rig, "ready"), times(&rig, "live")], [[15.0, 25.0]; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_liveness_probe_restarts_with_its_own_grace_period() {
    let probe = probe("live", json!({"terminationGracePeriodSeconds": 4}));
    let sick = |facts: &mut Facts| (facts.failing.insert("live"), facts.stubborn.insert("main"));
    let rig = Rig::start_with(single("Always", json!({"livenessProbe": probe})), sick).await;
    rig.pass(35.0).await;
    assert_eq!(rig.timeline("term kill start"), ["0 start main/0", "30 term main", "34 kill main", "34 start main/1"]);
    assert_eq!(rig.events("Killing"), ["Container main failed liveness probe, will be restarted"]);
}

#[tokio::test(start_paused = true)]
async fn after_a_failed_probe_the_run_counts_towards_the_back_off() {
    for (period, expected) in [(2, [0.0, 2.0, 4.0, 16.0, 38.0]), (15, [0.0, 15.0, 30.0, 45.0, 80.0])] {
        let probe = probe("live", json!({"periodSeconds": period, "failureThreshold": 1}));
        let rig =
            Rig::start_with(single("Always", json!({"livenessProbe": probe})), |it| it.failing.insert("live")).await;
        rig.pass(expected[4] + 1.0).await;
        let starts = expected.iter().zip(0..).map(|(at, number)| format!("{at} start main/{number}"));
        assert_eq!(rig.timeline("start"), starts.collect::<Vec<_>>());
    }
}

#[tokio::test(start_paused = true)]
async fn a_container_that_leaves_cleanly_after_a_failed_probe_has_still_failed_it() {
    for (policy, expected) in [("OnFailure", "1 ready, last Completed 0"), ("Never", "0 Completed 0")] {
        let spec = single(policy, json!({"livenessProbe": exec("live")}));
        let rig = Rig::start_with(spec, |facts| facts.failing.insert("live")).await;
        rig.pass(31.0).await;
        assert_eq!(rig.shows("main"), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_startup_probe_holds_the_others_and_ends_with_its_success() {
    let fields = json!({"startupProbe": exec("up"), "livenessProbe": exec("live"), "readinessProbe": exec("ready")});
    let rig = Rig::start_with(single("Always", fields), |facts| facts.failing.insert("up")).await;
    rig.pass(15.0).await;
    assert_eq!(rig.shows("main"), "0 running");
    rig.facts().failing.clear();
    rig.pass(20.0).await;
    assert_eq!(times(&rig, "up"), [1.0, 2.0, 4.0, 8.0, 10.0, 20.0]);
    assert_eq!((times(&rig, "ready"), times(&rig, "live")), (vec![20.0, 30.0], vec![30.0]));
}

#[tokio::test(start_paused = true)]
async fn a_startup_probe_allows_its_whole_budget() {
    let spec = single("Always", json!({"startupProbe": exec("up")}));
    let rig = Rig::start_with(spec, |facts| facts.failing.insert("up")).await;
    rig.pass(31.0).await;
    assert_eq!(rig.timeline("term"), ["30 term main"]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_probe_fails_and_never_overlaps_itself() {
    let probe = probe("slow", json!({"periodSeconds": 1, "timeoutSeconds": 3, "initialDelaySeconds": 1}));
    let rig =
        Rig::start_with(single("Always", json!({"readinessProbe": probe})), |it| it.delays.insert("exec", 9.0)).await;
    rig.pass(8.0).await;
    assert_eq!(times(&rig, "slow"), [1.0, 4.0, 7.0]);
    assert_eq!(rig.events("Unhealthy")[0], "Readiness probe failed: command timed out: \"slow\" timed out after 3s");
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_cannot_be_made_restarts_nothing() {
    let spec = single("Always", json!({"livenessProbe": exec("live")}));
    let rig = Rig::start_with(spec, |facts| facts.errors.insert("exec", Error::retry("backend down"))).await;
    rig.pass(100.0).await;
    assert_eq!(rig.shows("main"), "0 ready");
    assert_eq!(rig.events("Unhealthy")[0], "Liveness probe errored and resulted in unknown state: backend down");
}

#[tokio::test(start_paused = true)]
async fn deletion_ends_liveness_but_not_readiness() {
    let spec = single("Always", json!({"livenessProbe": exec("live"), "readinessProbe": exec("ready")}));
    let mut rig = Rig::start_with(spec, |facts| facts.stubborn.insert("main")).await;
    rig.delete(100).await;
    rig.facts().failing.insert("ready");
    rig.pass(31.0).await;
    assert_eq!((rig.shows("main").as_str(), times(&rig, "live")), ("0 started", vec![]));
}
