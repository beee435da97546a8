//! Calls to the runtime that are slow, or never return.

use tokio::time::Instant;

use super::*;

async fn with_fault(call: &'static str, fault: Fault) -> Fixture {
    Fixture::start_with(using_every_call(), |state| state.faults.push((call, fault))).await
}

#[tokio::test(start_paused = true)]
async fn a_call_that_holds_up_a_start_is_named_on_the_pod() {
    let calls = [("sandbox", 30.0), ("provide", 30.0), ("image", 30.0), ("start", 30.0), ("pull", 120.0)];
    for (call, after) in calls {
        let fixture = with_fault(call, Fault::Hang(after + 10.0)).await;
        fixture.advance(after - 1.0).await;
        assert_eq!((fixture.summary("main").as_str(), fixture.events("ProviderSlow").len()), ("0 waiting", 0));
        fixture.advance(1.0).await;
        assert_eq!(fixture.summary("main"), "0 ContainerCreating");
        assert!(fixture.message("main").starts_with(&format!("the backend's {call} call")));
        assert_eq!(fixture.events("ProviderSlow"), [fixture.message("main")]);
        fixture.advance(10.0).await;
        assert_eq!((fixture.summary("main").as_str(), fixture.calls(call).len()), ("0 ready", 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_whose_command_is_never_started_is_named_on_the_pod() {
    let spec = single("Always", json!({"lifecycle": {"postStart": exec("hook")}}));
    let fixture = Fixture::start_with(spec, |state| state.faults.push(("exec", Fault::HANG_FOR_EVER))).await;
    fixture.advance(3600.0).await;
    assert!(fixture.message("main").starts_with("the backend's exec call for \"main\""));
    assert_eq!(fixture.calls("exec").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_never_read_is_shown_and_asked_for_again() {
    let fixture = with_fault("attempts", Fault::HANG_FOR_EVER).await;
    fixture.advance(30.0).await;
    assert_eq!(fixture.events("ProviderSlow"), [&*fixture.report().fault.unwrap().message]);
    fixture.advance(90.0).await;
    assert_eq!((fixture.summary("main").as_str(), fixture.report().fault), ("0 ready", None));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_may_be_dropped_is_made_again() {
    for (call, after) in [("image", 120), ("provide", 120), ("pull", 3600)] {
        let fixture = with_fault(call, Fault::HANG_FOR_EVER).await;
        fixture.advance(after.into()).await;
        assert!(fixture.timeline(call)[1].starts_with(&format!("{after} ")), "{:?}", fixture.timeline(call));
        assert_eq!(fixture.summary("main"), "0 ready");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_slow_every_time_succeeds_in_the_end() {
    for call in ["attempts", "sandbox", "provide", "image", "pull", "start"] {
        let fixture = Fixture::start_with(using_every_call(), |state| state.delays.insert(call, 10_000.0)).await;
        fixture.advance(30_000.0).await;
        assert_eq!(fixture.summary("main"), "0 ready", "{call}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_finishes_whichever_call_hangs() {
    let cases: [&[&str]; 8] =
        [&["sandbox"], &["provide"], &["image"], &["pull"], &["wait"], &["term"], &["term", "kill"], &["destroy"]];
    for calls in cases {
        let faults = calls.iter().map(|call| (*call, Fault::HANG_FOR_EVER));
        let mut fixture = Fixture::start_with(using_every_call(), |state| state.faults.extend(faults)).await;
        fixture.delete(5).await;
        fixture.advance(30.0).await;
        assert!(fixture.report().finished, "{calls:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_container_that_may_still_run_is_never_shown_as_ended() {
    let mut fixture = Fixture::start(using_every_call()).await;
    let faults = ["term", "kill", "destroy"].map(|call| [(call, Fault::HANG_FOR_EVER); 100]);
    fixture.state().faults.extend(faults.into_iter().flatten());
    fixture.delete(5).await;
    fixture.advance(3600.0).await;
    assert_eq!((fixture.summary("main").as_str(), fixture.report().finished), ("0 ready", false));
    assert!(fixture.events("FailedKillPod")[0].contains("has not ended within 20s of SIGKILL"));
    fixture.remove().await.unwrap();
    assert_eq!(fixture.state().running().count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_comes_after_the_pods_end_is_destroyed() {
    let mut fixture = with_fault("sandbox", Fault::Hang(500.0)).await;
    fixture.edit(|spec| spec["activeDeadlineSeconds"] = 5.into()).await;
    fixture.advance(15.0).await;
    assert_eq!((&*fixture.report().fault.unwrap().reason, fixture.report().finished), ("DeadlineExceeded", true));
    fixture.advance(500.0).await;
    assert_eq!(fixture.timeline("sandbox start destroy"), ["0 sandbox", "500 destroy"]);
}

#[tokio::test(start_paused = true)]
async fn removal_goes_ahead_beside_a_hung_call_and_is_repeated_when_that_returns() {
    for call in ["sandbox", "start"] {
        let fixture = with_fault(call, Fault::Hang(500.0)).await;
        fixture.remove().await.unwrap();
        fixture.state().faults.push(("remove", Fault::Panic));
        fixture.advance(600.0).await;
        assert_eq!(fixture.timeline("remove"), ["10 remove", "500 remove", "500.5 remove"]);
        assert_eq!((fixture.calls(call).len(), fixture.state().sandbox_exists), (1, false));
    }
}

#[tokio::test(start_paused = true)]
async fn removal_does_not_wait_for_a_record() {
    let (fixture, began) = (with_fault("attempts", Fault::HANG_FOR_EVER).await, Instant::now());
    fixture.remove().await.unwrap();
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_removal_that_hangs_is_shown_and_never_counts_as_done() {
    let fixture = with_fault("remove", Fault::HANG_FOR_EVER).await;
    assert_eq!(fixture.remove().await.unwrap_err().kind(), ErrorKind::Retry);
    assert!(fixture.events("ProviderSlow")[0].starts_with("the backend's remove call"));
    fixture.remove().await.unwrap();
    assert!(!fixture.state().sandbox_exists);
}

#[tokio::test(start_paused = true)]
async fn a_hung_call_holds_no_other_pod() {
    let fixture = with_fault("sandbox", Fault::HANG_FOR_EVER).await;
    let other = fixture.apply_another_pod("other").await;
    assert!(other.reports.lock().last().unwrap().containers[0].ready);
}
