//! When probes run, and what follows from them.

use super::*;

fn probe(program: &str, mut fields: Value) -> Value {
    fields["exec"] = exec(program)["exec"].clone();
    fields
}

fn times(fixture: &Fixture, call: &str) -> Vec<f64> {
    let timeline = fixture.timeline("exec").into_iter().filter(|line| line.ends_with(call));
    timeline.map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn readiness_is_tried_at_once_and_quietly_until_failures_count() {
    let spec = single("Always", json!({"readinessProbe": exec("ok")}));
    let fixture = Fixture::start_with(spec, |state| state.failing.insert("ok")).await;
    fixture.advance(13.0).await;
    assert_eq!(times(&fixture, "ok"), [0.0, 0.1, 0.2, 0.4, 0.8, 1.6, 2.0, 12.0]);
    assert_eq!(fixture.events("Unhealthy"), ["Readiness probe failed: output"; 2]);
}

#[tokio::test(start_paused = true)]
async fn readiness_changes_at_its_thresholds() {
    let probe = probe("ok", json!({"periodSeconds": 1, "successThreshold": 2, "failureThreshold": 3}));
    let fixture = Fixture::start(single("Always", json!({"readinessProbe": probe}))).await;
    let mut seen = vec![fixture.status("main").ready];
    for passes in [true, false, false, true, false, false, false, true, true] {
        fixture.state().failing = (!passes).then_some("ok").into_iter().collect();
        fixture.advance(1.0).await;
        seen.push(fixture.status("main").ready);
    }
    assert_eq!(seen, [false, true, true, true, true, true, true, false, false, true]);
}

#[tokio::test(start_paused = true)]
async fn no_probe_runs_before_its_initial_delay() {
    let late = |program| probe(program, json!({"initialDelaySeconds": 15}));
    let fixture =
        Fixture::start(single("Always", json!({"readinessProbe": late("ready"), "livenessProbe": late("live")}))).await;
    fixture.advance(26.0).await;
    assert_eq!([times(&fixture, "ready"), times(&fixture, "live")], [[15.0, 25.0]; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_liveness_probe_restarts_with_its_own_grace_period() {
    let probe = probe("live", json!({"terminationGracePeriodSeconds": 4}));
    let unhealthy = |state: &mut HostState| (state.failing.insert("live"), state.ignoring_sigterm.insert("main"));
    let fixture = Fixture::start_with(single("Always", json!({"livenessProbe": probe})), unhealthy).await;
    fixture.advance(35.0).await;
    assert_eq!(
        fixture.timeline("term kill start"),
        ["0 start main/0", "30 term main", "34 kill main", "34 start main/1"]
    );
    assert_eq!(fixture.events("Killing"), ["Container main failed liveness probe, will be restarted"]);
}

#[tokio::test(start_paused = true)]
async fn after_a_failed_probe_the_run_counts_towards_the_back_off() {
    for (period, expected) in [(2, [0.0, 2.0, 4.0, 16.0, 38.0]), (15, [0.0, 15.0, 30.0, 45.0, 80.0])] {
        let probe = probe("live", json!({"periodSeconds": period, "failureThreshold": 1}));
        let fixture =
            Fixture::start_with(single("Always", json!({"livenessProbe": probe})), |it| it.failing.insert("live"))
                .await;
        fixture.advance(expected[4] + 1.0).await;
        let starts = expected.iter().zip(0..).map(|(at, number)| format!("{at} start main/{number}"));
        assert_eq!(fixture.timeline("start"), starts.collect::<Vec<_>>());
    }
}

#[tokio::test(start_paused = true)]
async fn a_container_that_leaves_cleanly_after_a_failed_probe_has_still_failed_it() {
    for (policy, expected) in [("OnFailure", "1 ready, last Completed 0"), ("Never", "0 Completed 0")] {
        let spec = single(policy, json!({"livenessProbe": exec("live")}));
        let fixture = Fixture::start_with(spec, |state| state.failing.insert("live")).await;
        fixture.advance(31.0).await;
        assert_eq!(fixture.summary("main"), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_startup_probe_holds_the_others_and_ends_with_its_success() {
    let fields = json!({"startupProbe": exec("up"), "livenessProbe": exec("live"), "readinessProbe": exec("ready")});
    let fixture = Fixture::start_with(single("Always", fields), |state| state.failing.insert("up")).await;
    fixture.advance(15.0).await;
    assert_eq!(fixture.summary("main"), "0 running");
    fixture.state().failing.clear();
    fixture.advance(20.0).await;
    assert_eq!(times(&fixture, "up"), [1.0, 2.0, 4.0, 8.0, 10.0, 20.0]);
    assert_eq!((times(&fixture, "ready"), times(&fixture, "live")), (vec![20.0, 30.0], vec![30.0]));
}

#[tokio::test(start_paused = true)]
async fn a_startup_probe_allows_its_whole_budget() {
    let spec = single("Always", json!({"startupProbe": exec("up")}));
    let fixture = Fixture::start_with(spec, |state| state.failing.insert("up")).await;
    fixture.advance(31.0).await;
    assert_eq!(fixture.timeline("term"), ["30 term main"]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_probe_fails_and_never_overlaps_itself() {
    let probe = probe("slow", json!({"periodSeconds": 1, "timeoutSeconds": 3, "initialDelaySeconds": 1}));
    let fixture =
        Fixture::start_with(single("Always", json!({"readinessProbe": probe})), |it| it.delays.insert("exec", 9.0))
            .await;
    fixture.advance(8.0).await;
    assert_eq!(times(&fixture, "slow"), [1.0, 4.0, 7.0]);
    assert_eq!(
        fixture.events("Unhealthy")[0],
        "Readiness probe failed: command timed out: \"slow\" timed out after 3s"
    );
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_cannot_be_run_restarts_nothing() {
    let spec = single("Always", json!({"livenessProbe": exec("live")}));
    let fixture = Fixture::start_with(spec, |state| state.errors.insert("exec", Error::retry("backend down"))).await;
    fixture.advance(100.0).await;
    assert_eq!(fixture.summary("main"), "0 ready");
    assert_eq!(fixture.events("Unhealthy")[0], "Liveness probe errored and resulted in unknown state: backend down");
}

#[tokio::test(start_paused = true)]
async fn deletion_ends_liveness_but_not_readiness() {
    let spec = single("Always", json!({"livenessProbe": exec("live"), "readinessProbe": exec("ready")}));
    let mut fixture = Fixture::start_with(spec, |state| state.ignoring_sigterm.insert("main")).await;
    fixture.delete(100).await;
    fixture.state().failing.insert("ready");
    fixture.advance(31.0).await;
    assert_eq!((fixture.summary("main").as_str(), times(&fixture, "live")), ("0 started", vec![]));
}
