//! Panics in the runtime, and in the pod's own task.

use super::*;

fn mentions_a_panic(fixture: &Fixture) -> bool {
    fixture.recorder.events.lock().iter().any(|event| event.message.contains("panicked"))
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_any_call_is_shown_and_retried() {
    for call in ["attempts", "sandbox", "ips", "provide", "image", "pull", "start", "wait", "term"] {
        let faults = [(call, Fault::Panic); 3];
        let mut fixture = Fixture::start_with(using_every_call(), |state| state.faults.extend(faults)).await;
        fixture.advance(100.0).await;
        assert_eq!((fixture.summary("main").as_str(), fixture.report().fault), ("0 ready", None), "{call}");
        fixture.delete(30).await;
        fixture.advance(10.0).await;
        assert_eq!((fixture.summary("main").as_str(), fixture.report().finished), ("0 Completed 0", true), "{call}");
        assert!(mentions_a_panic(&fixture), "{call}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_that_panics_after_it_has_started_the_container_is_not_repeated() {
    let fixture =
        Fixture::start_with(using_every_call(), |state| state.faults.push(("start", Fault::PanicAfterEffect))).await;
    fixture.advance(60.0).await;
    fixture.exit("main", 7).await;
    assert_eq!((fixture.calls("start").len(), fixture.summary("main").as_str()), (1, "0 Error 7"));
    assert!(mentions_a_panic(&fixture));
}

#[tokio::test(start_paused = true)]
async fn a_pod_can_be_deleted_while_a_call_keeps_panicking() {
    for call in ["attempts", "sandbox", "ips", "provide", "image", "pull", "start", "term", "destroy"] {
        let faults = [(call, Fault::Panic); 100];
        let mut fixture = Fixture::start_with(using_every_call(), |state| state.faults.extend(faults)).await;
        fixture.delete(5).await;
        fixture.advance(30.0).await;
        assert!(fixture.report().finished && mentions_a_panic(&fixture), "{call}");
        fixture.remove().await.unwrap();
        assert!(!fixture.state().sandbox_exists, "{call}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_removal_that_panics_is_an_error_and_can_be_repeated() {
    let fixture = Fixture::start_with(using_every_call(), |state| state.faults.push(("remove", Fault::Panic))).await;
    assert_eq!(fixture.remove().await.unwrap_err().kind(), ErrorKind::Retry);
    fixture.remove().await.unwrap();
    assert!(!fixture.state().sandbox_exists);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_panics_says_nothing_about_the_container() {
    let spec = single("Always", json!({"livenessProbe": exec("alive")}));
    let fixture = Fixture::start_with(spec, |state| state.faults.extend([("exec", Fault::Panic); 9])).await;
    fixture.advance(200.0).await;
    assert!(fixture.state().faults.is_empty() && mentions_a_panic(&fixture));
    assert_eq!(fixture.summary("main"), "0 ready");
}

#[tokio::test(start_paused = true)]
async fn a_task_that_panics_is_replaced_by_one_that_adopts_the_pod() {
    for keeps_no_record in [false, true] {
        let spec = json!({"containers": [plain("main"), plain("other")]});
        let fixture = Fixture::start_with(spec, |state| state.keeps_no_record = keeps_no_record).await;
        fixture.state().faults.push(("ips", Fault::Panic));
        fixture.exit("main", 3).await;
        assert!(fixture.report().fault.unwrap().message.contains("panicked"));
        fixture.advance(1.0).await;
        assert_eq!(["main", "other"].map(|name| fixture.summary(name)), ["1 ready, last Error 3", "0 ready"]);
        assert_eq!((fixture.calls("start").len(), fixture.report().fault), (3, None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_outlives_a_panic_of_the_task() {
    let spec = single("Always", json!({"lifecycle": {"preStop": exec("hook")}}));
    let mut fixture = Fixture::start_with(spec, |state| state.ignoring_sigterm.insert("main")).await;
    fixture.state().faults.push(("ips", Fault::Panic));
    fixture.delete(10).await;
    fixture.advance(10.0).await;
    assert_eq!(fixture.timeline("start kill"), ["0 start main/0", "10 kill main"]);
    assert!(fixture.report().finished && mentions_a_panic(&fixture));
}
