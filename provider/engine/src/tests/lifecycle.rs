//! Order, restarts and ends.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_quick_start_is_one_report_with_the_kubelets_events() {
    let rig = Rig::start(single("Always", json!({}))).await;
    rig.apply().await;
    assert_eq!(rig.shows("main"), "0 ready");
    assert_eq!(rig.heard.reports.lock().len(), 1);
    assert_eq!(rig.status("main").image_id.as_deref(), Some("app:1@sha256:0"));
    assert_eq!(rig.reasons(), ["Pulled", "Created", "Started"]);
}

#[tokio::test(start_paused = true)]
async fn an_idle_pod_has_no_timer() {
    let _rig = Rig::start(single("Always", json!({}))).await;
    let parks = || tokio::runtime::Handle::current().metrics().worker_park_count(0);
    let before = parks();
    tokio::time::sleep(Duration::from_secs(86_400)).await;
    // The timer wheel itself wakes a few times on the way to a far deadline.
    assert!(parks() - before < 10);
}

#[tokio::test(start_paused = true)]
async fn the_last_exit_and_the_end_come_together_after_the_sandbox_is_destroyed() {
    let rig = Rig::start_with(single("Never", json!({})), |facts| facts.delays.insert("destroy", 3.0)).await;
    rig.exit("main", 42).await;
    assert_eq!(rig.shows("main"), "0 ready");
    rig.pass(3.0).await;
    assert_eq!((rig.shows("main").as_str(), rig.report().finished), ("0 Error 42", true));
    rig.apply().await;
    assert_eq!(rig.calls("start"), ["start main/0"]);
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_will_not_go_does_not_hold_the_end_for_ever() {
    let rig = Rig::start_with(single("Never", json!({})), |facts| facts.delays.insert("destroy", 1e6)).await;
    rig.exit("main", 0).await;
    rig.pass(30.0).await;
    assert!(rig.report().finished);
    assert_eq!(rig.events("FailedKillPod").len(), 1);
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
        let rig = Rig::start(single(policy, json!({}))).await;
        rig.exit("main", code).await;
        assert_eq!(rig.shows("main"), expected, "{policy}");
        assert_eq!(rig.report().finished, expected.starts_with('0'));
    }
}

#[tokio::test(start_paused = true)]
async fn the_back_off_doubles_and_a_long_run_resets_it() {
    let rig = Rig::start(single("Always", json!({}))).await;
    rig.exit("main", 1).await;
    rig.exit("main", 2).await;
    assert_eq!(rig.shows("main"), "1 CrashLoopBackOff, last Error 2");
    assert_eq!(rig.message("main"), "back-off 10s restarting failed container=main pod=p_ns(u)");
    for run_until in [10.0, 20.0 + 601.0, 0.0] {
        rig.pass(run_until).await;
        rig.exit("main", 1).await;
    }
    rig.pass(10.0).await;
    let starts = [0, 0, 10, 30, 631, 641].iter().enumerate().map(|(number, at)| format!("{at} start main/{number}"));
    assert_eq!(rig.timeline("start"), starts.collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn init_containers_run_one_by_one_and_are_retried() {
    let rig = Rig::start(json!({"initContainers": [plain("a"), plain("b")], "containers": [plain("main")]})).await;
    assert_eq!(rig.shows("a"), "0 started");
    for (name, code) in [("a", 1), ("a", 0), ("b", 0), ("main", 1)] {
        rig.exit(name, code).await;
    }
    assert_eq!(rig.calls("start"), ["start a/0", "start a/1", "start b/0", "start main/0", "start main/1"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_init_container_ends_a_pod_that_never_restarts() {
    let init = [sidecar("side"), plain("a")];
    let rig =
        Rig::start(json!({"restartPolicy": "Never", "initContainers": init, "containers": [plain("main")]})).await;
    rig.exit("a", 9).await;
    assert_eq!(["side", "a", "main"].map(|name| rig.shows(name)), ["0 Completed 0", "0 Error 9", "0 waiting"]);
    assert!(rig.report().finished);
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_holds_the_rest_until_it_has_started_and_then_restarts_alone() {
    let side = container("side", json!({"restartPolicy": "Always", "startupProbe": exec("up")}));
    let spec = json!({"restartPolicy": "Never", "initContainers": [side], "containers": [plain("main")]});
    let rig = Rig::start(spec).await;
    assert_eq!(["side", "main"].map(|name| rig.shows(name)), ["0 running", "0 waiting"]);
    rig.pass(1.0).await;
    rig.exit("side", 0).await;
    assert_eq!(["side", "main"].map(|name| rig.shows(name)), ["1 running, last Completed 0", "0 ready"]);
    rig.exit("main", 0).await;
    assert!(rig.report().finished);
}

#[tokio::test(start_paused = true)]
async fn a_post_start_hook_holds_its_container_and_the_next() {
    let proxy = container("proxy", json!({"lifecycle": {"postStart": {"sleep": {"seconds": 5}}}}));
    let rig = Rig::start(json!({"containers": [proxy, plain("main")]})).await;
    assert_eq!(rig.shows("proxy"), "0 waiting");
    rig.pass(5.0).await;
    assert_eq!(rig.shows("proxy"), "0 ready");
    assert_eq!(rig.timeline("start"), ["0 start proxy/0", "5 start main/0"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_post_start_hook_stops_the_container() {
    let spec = single("Never", json!({"lifecycle": {"postStart": exec("hook")}}));
    let rig = Rig::start_with(spec, |facts| facts.failing.insert("hook")).await;
    assert_eq!(rig.reasons()[3..], ["FailedPostStartHook", "Killing"]);
    assert!(rig.report().finished);
}

#[tokio::test(start_paused = true)]
async fn a_new_image_restarts_a_container_under_any_policy_without_showing_it_ended() {
    let mut rig = Rig::start_with(single("Never", json!({})), |facts| facts.delays.insert("image app:2", 1.0)).await;
    rig.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    assert_eq!(rig.shows("main"), "0 waiting, last Completed 0");
    rig.pass(1.0).await;
    assert_eq!(rig.shows("main"), "1 ready, last Completed 0");
    assert_eq!(rig.status("main").image.as_deref(), Some("app:2"));
    assert_eq!(rig.events("Killing"), ["Container main definition changed, will be restarted"]);
}

#[tokio::test(start_paused = true)]
async fn a_new_image_ends_the_back_off() {
    let mut rig = Rig::start(single("Always", json!({}))).await;
    rig.exit("main", 1).await;
    rig.exit("main", 1).await;
    rig.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    assert_eq!(rig.shows("main"), "2 ready, last Error 1");
}

#[tokio::test(start_paused = true)]
async fn an_ephemeral_container_runs_once_even_during_init() {
    let mut rig = Rig::start(json!({"initContainers": [plain("a")], "containers": [plain("main")]})).await;
    rig.edit(|spec| spec["ephemeralContainers"] = json!([container("debug", json!({"targetContainerName": "a"}))]))
        .await;
    rig.exit("debug", 1).await;
    assert_eq!(rig.shows("debug"), "0 Error 1");
    assert_eq!(rig.facts().targets, [AttemptId { container: "a".into(), number: 0 }]);
}

#[tokio::test(start_paused = true)]
async fn a_container_that_asks_too_much_after_admission_does_not_start() {
    let mut rig = Rig::start(single("Always", json!({}))).await;
    let debug = container("debug", json!({"securityContext": {"privileged": true}}));
    rig.edit(|spec| spec["ephemeralContainers"] = json!([debug])).await;
    assert_eq!(["main", "debug"].map(|name| rig.shows(name)), ["0 ready", "0 CreateContainerConfigError"]);
    assert!(rig.message("debug").contains("securityContext.privileged"));
}

#[tokio::test(start_paused = true)]
async fn termination_messages_share_the_pods_limit() {
    for (containers, expected) in [(1, 4096), (4, 3072)] {
        let names = (0..containers).map(|index| plain(&format!("c{index}")));
        let rig = Rig::start(json!({"restartPolicy": "Never", "containers": names.collect::<Vec<_>>()})).await;
        rig.world.end(|_| true, |at| Exit::start_error("é".repeat(5000), at));
        rig.pass(0.0).await;
        assert_eq!(rig.message("c0").len(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_log_stands_in_for_the_message_of_a_failure_alone() {
    let cases = [(0, "a\n".into(), 0), (1, "a\n".repeat(100), 160), (1, "a".repeat(5000), 2048)];
    for (code, log, expected) in cases {
        let spec = single("Never", json!({"terminationMessagePolicy": "FallbackToLogsOnError"}));
        let rig = Rig::start_with(spec, |facts| facts.log = log).await;
        rig.exit("main", code).await;
        assert_eq!(rig.message("main").len(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_false_start_says_so_before_it_shows_as_a_crash_loop() {
    let program =
        Rig::start_with(single("Always", json!({})), |it| it.errors.insert("start", Error::rejected("no"))).await;
    let hooked = single("Always", json!({"lifecycle": {"postStart": exec("hook")}}));
    let hook = Rig::start_with(hooked, |facts| facts.failing.insert("hook")).await;
    assert_eq!(program.shows("main"), "1 RunContainerError, last StartError 128");
    assert_eq!(hook.shows("main"), "1 PostStartHookError, last Completed 0");
    hook.pass(5.0).await;
    assert_eq!(hook.shows("main"), "1 CrashLoopBackOff, last Completed 0");
    hook.pass(5.0).await;
    assert_eq!(hook.timeline("start")[2], "10 start main/2");
}
