//! Deletion, deadlines and removal.

use super::*;

async fn stubborn(spec: Value) -> Rig {
    Rig::start_with(spec, |facts| facts.stubborn.extend(["main", "s1", "s2"])).await
}

#[tokio::test(start_paused = true)]
async fn the_hook_and_the_signal_share_one_grace_period() {
    for (hook, term, kill) in [(3, 3, 10), (9, 9, 11), (60, 10, 12)] {
        let mut rig = stubborn(single("Always", json!({"lifecycle": {"preStop": {"sleep": {"seconds": hook}}}}))).await;
        rig.delete(10).await;
        rig.pass(20.0).await;
        // The deadline comes by the wall clock, of which a little has gone by.
        let near = |call: &str, at: i32| {
            (rig.facts().calls.iter().find(|it| it.1 == call).unwrap().0.as_secs_f64() - f64::from(at)).abs() < 0.5
        };
        assert!(near("term main", term) && near("kill main", kill), "{:?}", rig.timeline("term kill"));
        assert_eq!((rig.shows("main").as_str(), rig.report().finished), ("0 Error 137", true));
    }
}

#[tokio::test(start_paused = true)]
async fn no_grace_period_skips_the_hook_and_leaves_two_seconds() {
    let mut rig = stubborn(single("Always", json!({"lifecycle": {"preStop": exec("hook")}}))).await;
    rig.delete(0).await;
    rig.pass(2.0).await;
    assert_eq!(rig.timeline("exec term kill"), ["0 term main", "2 kill main"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_pre_stop_hook_holds_nothing() {
    let spec = single("Always", json!({"lifecycle": {"preStop": exec("hook")}}));
    let mut rig = Rig::start_with(spec, |facts| facts.failing.insert("hook")).await;
    rig.delete(30).await;
    assert_eq!(rig.reasons()[3..], ["Killing", "FailedPreStopHook"]);
    assert!(rig.report().finished);
}

#[tokio::test(start_paused = true)]
async fn a_later_order_can_only_shorten_the_grace_period() {
    let mut rig = stubborn(single("Always", json!({}))).await;
    for grace in [60, 5, 600] {
        rig.delete(grace).await;
    }
    rig.pass(4.0).await;
    assert!(!rig.report().finished);
    rig.pass(1.0).await;
    assert!(rig.report().finished);
}

#[tokio::test(start_paused = true)]
async fn sidecars_run_their_hooks_at_once_and_stop_last_in_reverse() {
    let s1 = container("s1", json!({"restartPolicy": "Always", "lifecycle": {"preStop": exec("hook")}}));
    let mut rig = stubborn(json!({"initContainers": [s1, sidecar("s2")], "containers": [plain("main")]})).await;
    rig.delete(30).await;
    for name in ["main", "s2", "s1"] {
        rig.pass(1.0).await;
        rig.exit(name, 0).await;
    }
    assert_eq!(rig.timeline("exec term kill"), ["0 term main", "0 exec hook", "1 term s2", "2 term s1"]);
}

#[tokio::test(start_paused = true)]
async fn sidecars_wait_for_their_turn_no_longer_than_the_grace_period() {
    let mut rig = stubborn(json!({"initContainers": [sidecar("s1")], "containers": [plain("main")]})).await;
    rig.delete(0).await;
    rig.pass(2.0).await;
    assert_eq!(rig.timeline("term kill"), ["0 term main", "0 term s1", "2 kill main", "2 kill s1"]);
}

#[tokio::test(start_paused = true)]
async fn deletion_calls_off_a_pull() {
    let mut rig = Rig::start_with(single("Always", json!({"image": "big"})), |it| it.delays.insert("pull", 99.0)).await;
    rig.delete(30).await;
    assert_eq!((rig.shows("main").as_str(), rig.report().finished), ("0 waiting", true));
}

#[tokio::test(start_paused = true)]
async fn deletion_in_a_crash_loop_shows_the_last_exit() {
    let mut rig = Rig::start(single("Always", json!({}))).await;
    rig.exit("main", 1).await;
    rig.exit("main", 2).await;
    rig.delete(30).await;
    assert_eq!(rig.shows("main"), "1 Error 2, last Error 1");
}

#[tokio::test(start_paused = true)]
async fn a_start_that_is_in_flight_is_stopped_when_it_returns() {
    let spec = single("Always", json!({"lifecycle": {"postStart": exec("hook")}}));
    let mut rig = Rig::start_with(spec, |facts| facts.delays.insert("start", 5.0)).await;
    rig.delete(30).await;
    rig.pass(5.0).await;
    assert_eq!(rig.timeline("exec term destroy"), ["5 term main", "5 destroy"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_arrives_deleted_creates_nothing() {
    let mut rig = Rig::new(single("Always", json!({})));
    rig.delete(30).await;
    assert_eq!((rig.calls(""), rig.report().finished), (vec!["attempts".into()], true));
}

#[tokio::test(start_paused = true)]
async fn the_active_deadline_can_be_brought_forward() {
    let mut spec = single("Always", json!({}));
    spec["activeDeadlineSeconds"] = 600.into();
    let mut rig = Rig::start(spec).await;
    rig.edit(|spec| spec["activeDeadlineSeconds"] = 10.into()).await;
    rig.pass(9.0).await;
    assert_eq!(rig.report().fault, None);
    rig.pass(1.0).await;
    assert_eq!((&*rig.report().fault.unwrap().reason, rig.report().finished), ("DeadlineExceeded", true));
}

#[tokio::test(start_paused = true)]
async fn removal_lets_a_call_in_flight_finish_first() {
    for slow in ["sandbox", "start"] {
        let rig = Rig::start_with(single("Always", json!({})), |facts| facts.delays.insert(slow, 5.0)).await;
        rig.engine.remove(&rig.pod.manifest.id().uid).await.unwrap();
        rig.pass(60.0).await;
        assert_eq!(rig.timeline("").last().unwrap(), "5 remove");
    }
}

#[tokio::test(start_paused = true)]
async fn a_container_whose_next_start_is_in_flight_is_not_shown_as_ended() {
    let mut rig = Rig::start_with(single("Never", json!({})), |facts| facts.delays.insert("start main/1", 5.0)).await;
    rig.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    rig.delete(30).await;
    assert_eq!(rig.shows("main"), "0 waiting, last Completed 0");
}

#[tokio::test(start_paused = true)]
async fn a_pod_past_its_deadline_is_unready_while_it_stops() {
    let mut spec = single("Always", json!({}));
    spec["activeDeadlineSeconds"] = 5.into();
    let rig = stubborn(spec).await;
    rig.pass(6.0).await;
    assert_eq!((rig.shows("main").as_str(), rig.report().fault), ("0 started", None));
}
