//! Order, restarts and ends.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_quick_start_is_one_report_with_the_kubelets_events() {
    let fixture = Fixture::start(single("Always", json!({}))).await;
    fixture.apply().await;
    assert_eq!(fixture.summary("main"), "0 ready");
    assert_eq!(fixture.recorder.reports.lock().len(), 1);
    assert_eq!(fixture.status("main").image_id.as_deref(), Some("app:1@sha256:0"));
    assert_eq!(fixture.reasons(), ["Pulled", "Created", "Started"]);
}

#[tokio::test(start_paused = true)]
async fn an_idle_pod_has_no_timer() {
    let _rig = Fixture::start(single("Always", json!({}))).await;
    let parks = || tokio::runtime::Handle::current().metrics().worker_park_count(0);
    let before = parks();
    tokio::time::sleep(Duration::from_secs(86_400)).await;
    // The timer wheel itself wakes a few times on the way to a far deadline.
    assert!(parks() - before < 10);
}

#[tokio::test(start_paused = true)]
async fn the_last_exit_and_the_end_come_together_after_the_sandbox_is_destroyed() {
    let fixture = Fixture::start_with(single("Never", json!({})), |state| state.delays.insert("destroy", 3.0)).await;
    fixture.exit("main", 42).await;
    assert_eq!(fixture.summary("main"), "0 ready");
    fixture.advance(3.0).await;
    assert_eq!((fixture.summary("main").as_str(), fixture.report().finished), ("0 Error 42", true));
    fixture.apply().await;
    assert_eq!(fixture.calls("start"), ["start main/0"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_finishes_even_if_destroying_its_sandbox_hangs() {
    let fixture = Fixture::start_with(single("Never", json!({})), |state| state.delays.insert("destroy", 1e6)).await;
    fixture.exit("main", 0).await;
    fixture.advance(30.0).await;
    assert!(fixture.report().finished);
    assert_eq!(fixture.events("FailedKillPod").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_restart_policy_decides_what_follows_an_exit() {
    let cases = [
        ("Always", 0, "1 ready, last Completed 0"),
        ("Always", 1, "1 ready, last Error 1"),
        ("OnFailure", 0, "0 Completed 0"),
        ("OnFailure", 1, "1 ready, last Error 1"),
        ("Never", 1, "0 Error 1"),
    ];
    for (policy, code, expected) in cases {
        let fixture = Fixture::start(single(policy, json!({}))).await;
        fixture.exit("main", code).await;
        fixture.advance(1.0).await;
        assert_eq!(fixture.summary("main"), expected, "{policy}");
        assert_eq!(fixture.report().finished, expected.starts_with('0'));
    }
}

#[tokio::test(start_paused = true)]
async fn the_back_off_doubles_and_a_long_run_resets_it() {
    let fixture = Fixture::start(single("Always", json!({}))).await;
    fixture.exit("main", 1).await;
    fixture.exit("main", 2).await;
    assert_eq!(fixture.summary("main"), "1 CrashLoopBackOff, last Error 2");
    assert_eq!(fixture.message("main"), "back-off 10s restarting failed container=main pod=p_ns(u)");
    for run_until in [10.0, 20.0 + 601.0, 0.0] {
        fixture.advance(run_until).await;
        fixture.exit("main", 1).await;
    }
    fixture.advance(10.0).await;
    let starts = [0, 0, 10, 30, 631, 641].iter().enumerate().map(|(number, at)| format!("{at} start main/{number}"));
    assert_eq!(fixture.timeline("start"), starts.collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn init_containers_run_one_by_one_and_are_retried() {
    let fixture =
        Fixture::start(json!({"initContainers": [plain("a"), plain("b")], "containers": [plain("main")]})).await;
    assert_eq!(fixture.summary("a"), "0 started");
    for (name, code) in [("a", 1), ("a", 0), ("b", 0), ("main", 1)] {
        fixture.exit(name, code).await;
    }
    assert_eq!(fixture.calls("start"), ["start a/0", "start a/1", "start b/0", "start main/0", "start main/1"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_init_container_ends_a_pod_that_never_restarts() {
    let init = [sidecar("side"), plain("a")];
    let fixture =
        Fixture::start(json!({"restartPolicy": "Never", "initContainers": init, "containers": [plain("main")]})).await;
    fixture.exit("a", 9).await;
    assert_eq!(["side", "a", "main"].map(|name| fixture.summary(name)), ["0 Completed 0", "0 Error 9", "0 waiting"]);
    assert!(fixture.report().finished);
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_holds_the_rest_until_it_has_started_and_then_restarts_alone() {
    let side = container("side", json!({"restartPolicy": "Always", "startupProbe": exec("up")}));
    let spec = json!({"restartPolicy": "Never", "initContainers": [side], "containers": [plain("main")]});
    let fixture = Fixture::start(spec).await;
    assert_eq!(["side", "main"].map(|name| fixture.summary(name)), ["0 running", "0 waiting"]);
    fixture.advance(1.0).await;
    fixture.exit("side", 0).await;
    assert_eq!(["side", "main"].map(|name| fixture.summary(name)), ["1 running, last Completed 0", "0 ready"]);
    fixture.exit("main", 0).await;
    assert!(fixture.report().finished);
}

#[tokio::test(start_paused = true)]
async fn a_post_start_hook_holds_its_container_and_the_next() {
    let proxy = container("proxy", json!({"lifecycle": {"postStart": {"sleep": {"seconds": 5}}}}));
    let fixture = Fixture::start(json!({"containers": [proxy, plain("main")]})).await;
    assert_eq!(fixture.summary("proxy"), "0 waiting");
    fixture.advance(5.0).await;
    assert_eq!(fixture.summary("proxy"), "0 ready");
    assert_eq!(fixture.timeline("start"), ["0 start proxy/0", "5 start main/0"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_post_start_hook_stops_the_container() {
    let spec = single("Never", json!({"lifecycle": {"postStart": exec("hook")}}));
    let fixture = Fixture::start_with(spec, |state| state.failing.insert("hook")).await;
    assert_eq!(fixture.reasons()[3..], ["FailedPostStartHook", "Killing"]);
    assert!(fixture.report().finished);
}

#[tokio::test(start_paused = true)]
async fn a_new_image_restarts_a_container_under_any_policy_without_showing_it_ended() {
    let mut fixture =
        Fixture::start_with(single("Never", json!({})), |state| state.delays.insert("image app:2", 1.0)).await;
    fixture.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    assert_eq!(fixture.summary("main"), "0 waiting, last Completed 0");
    fixture.advance(1.0).await;
    assert_eq!(fixture.summary("main"), "1 ready, last Completed 0");
    assert_eq!(fixture.status("main").image.as_deref(), Some("app:2"));
    assert_eq!(fixture.events("Killing"), ["Container main definition changed, will be restarted"]);
}

#[tokio::test(start_paused = true)]
async fn a_new_image_ends_the_back_off() {
    let mut fixture = Fixture::start(single("Always", json!({}))).await;
    fixture.exit("main", 1).await;
    fixture.exit("main", 1).await;
    fixture.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    fixture.advance(1.0).await;
    assert_eq!(fixture.summary("main"), "2 ready, last Error 1");
}

#[tokio::test(start_paused = true)]
async fn an_ephemeral_container_runs_once_even_during_init() {
    let mut fixture = Fixture::start(json!({"initContainers": [plain("a")], "containers": [plain("main")]})).await;
    fixture
        .edit(|spec| spec["ephemeralContainers"] = json!([container("debug", json!({"targetContainerName": "a"}))]))
        .await;
    fixture.exit("debug", 1).await;
    assert_eq!(fixture.summary("debug"), "0 Error 1");
    assert_eq!(fixture.state().targets, [AttemptId { container: "a".into(), number: 0 }]);
}

#[tokio::test(start_paused = true)]
async fn a_container_that_asks_too_much_after_admission_does_not_start() {
    let mut fixture = Fixture::start(single("Always", json!({}))).await;
    let debug = container("debug", json!({"securityContext": {"privileged": true}}));
    fixture.edit(|spec| spec["ephemeralContainers"] = json!([debug])).await;
    assert_eq!(["main", "debug"].map(|name| fixture.summary(name)), ["0 ready", "0 CreateContainerConfigError"]);
    assert!(fixture.message("debug").contains("securityContext.privileged"));
}

#[tokio::test(start_paused = true)]
async fn termination_messages_share_the_pods_limit() {
    for (containers, expected) in [(1, 4096), (4, 3072)] {
        let names = (0..containers).map(|index| plain(&format!("c{index}")));
        let fixture = Fixture::start(json!({"restartPolicy": "Never", "containers": names.collect::<Vec<_>>()})).await;
        fixture.host.end(|_| true, |at| Exit::start_error("é".repeat(5000), at));
        fixture.advance(0.0).await;
        assert_eq!(fixture.message("c0").len(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_log_becomes_the_termination_message_only_on_failure() {
    let cases = [(0, "a\n".into(), 0), (1, "a\n".repeat(100), 160), (1, "a".repeat(5000), 2048)];
    for (code, log, expected) in cases {
        let spec = single("Never", json!({"terminationMessagePolicy": "FallbackToLogsOnError"}));
        let fixture = Fixture::start_with(spec, |state| state.log = log).await;
        fixture.exit("main", code).await;
        assert_eq!(fixture.message("main").len(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_start_shows_its_reason_before_the_crash_loop() {
    let program =
        Fixture::start_with(single("Always", json!({})), |it| it.errors.insert("start", Error::rejected("no"))).await;
    let hooked = single("Always", json!({"lifecycle": {"postStart": exec("hook")}}));
    let hook = Fixture::start_with(hooked, |state| state.failing.insert("hook")).await;
    assert_eq!(program.summary("main"), "1 RunContainerError, last StartError 128");
    assert_eq!(hook.summary("main"), "1 PostStartHookError, last Completed 0");
    hook.advance(5.0).await;
    assert_eq!(hook.summary("main"), "1 CrashLoopBackOff, last Completed 0");
    hook.advance(5.0).await;
    assert_eq!(hook.timeline("start")[2], "10 start main/2");
}
