//! Deletion, deadlines and removal.

use super::*;

async fn ignoring_sigterm(spec: Value) -> Fixture {
    Fixture::start_with(spec, |state| state.ignoring_sigterm.extend(["main", "s1", "s2"])).await
}

#[tokio::test(start_paused = true)]
async fn the_hook_and_the_signal_share_one_grace_period() {
    for (hook, term, kill) in [(3, 3, 10), (9, 9, 11), (60, 10, 12)] {
        let mut fixture =
            ignoring_sigterm(single("Always", json!({"lifecycle": {"preStop": {"sleep": {"seconds": hook}}}}))).await;
        fixture.delete(10).await;
        fixture.advance(20.0).await;
        assert_eq!(fixture.timeline("term kill"), [format!("{term} term main"), format!("{kill} kill main")]);
        assert_eq!((fixture.summary("main").as_str(), fixture.report().finished), ("0 Error 137", true));
    }
}

#[tokio::test(start_paused = true)]
async fn no_grace_period_skips_the_hook_and_leaves_two_seconds() {
    let mut fixture = ignoring_sigterm(single("Always", json!({"lifecycle": {"preStop": exec("hook")}}))).await;
    fixture.delete(0).await;
    fixture.advance(2.0).await;
    assert_eq!(fixture.timeline("exec term kill"), ["0 term main", "2 kill main"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_pre_stop_hook_holds_nothing() {
    let spec = single("Always", json!({"lifecycle": {"preStop": exec("hook")}}));
    let mut fixture = Fixture::start_with(spec, |state| state.failing.insert("hook")).await;
    fixture.delete(30).await;
    assert_eq!(fixture.reasons()[3..], ["Killing", "FailedPreStopHook"]);
    assert!(fixture.report().finished);
}

#[tokio::test(start_paused = true)]
async fn a_later_deletion_can_only_shorten_the_grace_period() {
    let mut fixture = ignoring_sigterm(single("Always", json!({}))).await;
    for grace in [60, 5, 600] {
        fixture.delete(grace).await;
    }
    fixture.advance(4.0).await;
    assert!(!fixture.report().finished);
    fixture.advance(1.0).await;
    assert!(fixture.report().finished);
}

#[tokio::test(start_paused = true)]
async fn sidecars_run_their_hooks_at_once_and_stop_last_in_reverse() {
    let s1 = container("s1", json!({"restartPolicy": "Always", "lifecycle": {"preStop": exec("hook")}}));
    let mut fixture =
        ignoring_sigterm(json!({"initContainers": [s1, sidecar("s2")], "containers": [plain("main")]})).await;
    fixture.delete(30).await;
    for name in ["main", "s2", "s1"] {
        fixture.advance(1.0).await;
        fixture.exit(name, 0).await;
    }
    assert_eq!(fixture.timeline("exec term kill"), ["0 term main", "0 exec hook", "1 term s2", "2 term s1"]);
}

#[tokio::test(start_paused = true)]
async fn sidecars_wait_for_other_containers_no_longer_than_the_grace_period() {
    let mut fixture = ignoring_sigterm(json!({"initContainers": [sidecar("s1")], "containers": [plain("main")]})).await;
    fixture.delete(0).await;
    fixture.advance(2.0).await;
    assert_eq!(fixture.timeline("term kill"), ["0 term main", "0 term s1", "2 kill main", "2 kill s1"]);
}

#[tokio::test(start_paused = true)]
async fn deletion_cancels_a_pull() {
    let mut fixture =
        Fixture::start_with(single("Always", json!({"image": "big"})), |it| it.delays.insert("pull", 99.0)).await;
    fixture.delete(30).await;
    assert_eq!((fixture.summary("main").as_str(), fixture.report().finished), ("0 waiting", true));
}

#[tokio::test(start_paused = true)]
async fn deletion_in_a_crash_loop_shows_the_last_exit() {
    let mut fixture = Fixture::start(single("Always", json!({}))).await;
    fixture.exit("main", 1).await;
    fixture.exit("main", 2).await;
    fixture.delete(30).await;
    assert_eq!(fixture.summary("main"), "1 Error 2, last Error 1");
}

#[tokio::test(start_paused = true)]
async fn a_start_that_is_in_flight_is_stopped_when_it_returns() {
    let spec = single("Always", json!({"lifecycle": {"postStart": exec("hook")}}));
    let mut fixture = Fixture::start_with(spec, |state| state.delays.insert("start", 5.0)).await;
    fixture.delete(30).await;
    fixture.advance(5.0).await;
    assert_eq!(fixture.timeline("exec term destroy"), ["5 term main", "5 destroy"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_arrives_deleted_creates_nothing() {
    let mut fixture = Fixture::new(single("Always", json!({})));
    fixture.delete(30).await;
    assert_eq!((fixture.calls(""), fixture.report().finished), (vec!["attempts".into()], true));
}

#[tokio::test(start_paused = true)]
async fn the_active_deadline_can_be_brought_forward() {
    let mut spec = single("Always", json!({}));
    spec["activeDeadlineSeconds"] = 600.into();
    let mut fixture = Fixture::start(spec).await;
    fixture.edit(|spec| spec["activeDeadlineSeconds"] = 10.into()).await;
    fixture.advance(9.0).await;
    assert_eq!(fixture.report().fault, None);
    fixture.advance(1.0).await;
    assert_eq!((&*fixture.report().fault.unwrap().reason, fixture.report().finished), ("DeadlineExceeded", true));
}

#[tokio::test(start_paused = true)]
async fn removal_lets_a_call_in_flight_finish_first() {
    for slow in ["sandbox", "start"] {
        let fixture = Fixture::start_with(single("Always", json!({})), |state| state.delays.insert(slow, 5.0)).await;
        fixture.engine.remove(&fixture.pod.manifest.id().uid).await.unwrap();
        fixture.advance(60.0).await;
        assert_eq!(fixture.timeline("").last().unwrap(), "5 remove");
    }
}

#[tokio::test(start_paused = true)]
async fn a_container_whose_next_start_is_in_flight_is_not_shown_as_ended() {
    let mut fixture =
        Fixture::start_with(single("Never", json!({})), |state| state.delays.insert("start main/1", 5.0)).await;
    fixture.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    fixture.delete(30).await;
    assert_eq!(fixture.summary("main"), "0 waiting, last Completed 0");
}

#[tokio::test(start_paused = true)]
async fn a_pod_past_its_deadline_is_unready_while_it_stops() {
    let mut spec = single("Always", json!({}));
    spec["activeDeadlineSeconds"] = 5.into();
    let fixture = ignoring_sigterm(spec).await;
    fixture.advance(6.0).await;
    assert_eq!((fixture.summary("main").as_str(), fixture.report().fault), ("0 started", None));
}
