//! Restarts of the node, and lost sandboxes.

use super::*;

fn with_init(policy: &str) -> Value {
    json!({"restartPolicy": policy, "initContainers": [plain("a")], "containers": [plain("main")]})
}

async fn initialized(policy: &str) -> Fixture {
    let fixture = Fixture::start(with_init(policy)).await;
    fixture.exit("a", 0).await;
    fixture
}

#[tokio::test(start_paused = true)]
async fn a_running_pod_is_adopted_without_a_flap_or_a_repeated_hook() {
    for keeps_no_record in [false, true] {
        let mut spec = with_init("Always");
        let hook = json!({"postStart": exec("hook")});
        let fields = json!({"lifecycle": hook, "startupProbe": exec("up"), "readinessProbe": exec("ready")});
        spec["containers"][0] = container("main", fields);
        let mut fixture = Fixture::start_with(spec, |state| state.keeps_no_record = keeps_no_record).await;
        fixture.exit("a", 0).await;
        fixture.exit("main", 3).await;
        fixture.advance(5.0).await;
        fixture.crash().await;
        let before = fixture.recorder.reports.lock().drain(..).next_back().unwrap();
        fixture.state().calls.clear();
        fixture.state().delays.insert("sandbox", 1.0);
        fixture.apply().await;
        fixture.advance(5.0).await;
        assert_eq!(*fixture.recorder.reports.lock(), [before]);
        assert_eq!(fixture.summary("main"), "1 ready, last Error 3");
        assert_eq!(fixture.calls("start exec"), ["exec ready"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_exit_that_nobody_watched_keeps_its_code_and_message() {
    let spec = single("Never", json!({"terminationMessagePolicy": "FallbackToLogsOnError"}));
    let mut fixture = Fixture::start_with(spec, |state| state.log = "why\n".into()).await;
    fixture.crash().await;
    fixture.exit("main", 42).await;
    fixture.apply().await;
    assert_eq!((fixture.summary("main").as_str(), fixture.message("main").as_str()), ("0 Error 42", "why\n"));
    assert!(fixture.report().finished && !fixture.state().sandbox_exists);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_the_cluster_never_heard_of_is_not_started_again() {
    let mut fixture = initialized("Never").await;
    fixture.crash().await;
    fixture.pod.prior = None;
    fixture.apply().await;
    assert_eq!(["a", "main"].map(|name| fixture.summary(name)), ["0 Completed 0", "0 ready"]);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_only_the_cluster_knows_is_lost() {
    for (policy, expected) in
        [("Never", "0 ContainerStatusUnknown 137"), ("OnFailure", "1 ready, last ContainerStatusUnknown 137")]
    {
        let mut fixture = Fixture::start(single(policy, json!({}))).await;
        fixture.crash().await;
        fixture.host.lose_sandbox();
        let wiped = std::mem::take(&mut fixture.state().attempts);
        fixture.state().forgotten.extend(wiped.into_keys());
        fixture.apply().await;
        assert_eq!(fixture.summary("main"), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_sandbox_runs_the_init_containers_again() {
    for node_is_away in [false, true] {
        let mut fixture = initialized("Always").await;
        if node_is_away {
            fixture.crash().await;
        }
        fixture.host.lose_sandbox();
        fixture.apply().await;
        assert_eq!(fixture.summary("a"), "1 started, last Completed 0");
        fixture.exit("a", 0).await;
        fixture.advance(1.0).await;
        assert_eq!(fixture.summary("main"), "1 ready, last ContainerStatusUnknown 137");
        assert_eq!(fixture.report().ips, [std::net::IpAddr::from([127, 0, 1, 2])]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_init_containers_success_is_not_taken_back_where_the_api_server_forbids_it() {
    let fixture = initialized("OnFailure").await;
    fixture.host.lose_sandbox();
    fixture.advance(0.0).await;
    assert_eq!(
        (fixture.calls("start a").last().unwrap().as_str(), fixture.summary("a").as_str()),
        ("start a/1", "0 Completed 0")
    );
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_will_not_restart_gets_no_new_sandbox() {
    for (policy, code) in [("Never", None), ("OnFailure", Some(0))] {
        let mut fixture = initialized(policy).await;
        fixture.crash().await;
        code.into_iter().for_each(|code| fixture.host.exit("main", code));
        fixture.host.lose_sandbox();
        fixture.apply().await;
        assert_eq!((fixture.calls("sandbox").len(), fixture.report().finished), (1, true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_finished_pod_stays_as_it_was() {
    let mut spec = single("Always", json!({}));
    spec["activeDeadlineSeconds"] = 5.into();
    let mut fixture = Fixture::start(spec).await;
    fixture.advance(5.0).await;
    let mut before = fixture.report();
    before.ips.clear();
    fixture.crash().await;
    fixture.apply().await;
    assert_eq!((fixture.report(), fixture.calls("sandbox").len()), (before, 1));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_was_deleted_meanwhile_is_stopped() {
    let mut fixture = initialized("Always").await;
    fixture.crash().await;
    fixture.delete(30).await;
    assert_eq!(fixture.calls("term destroy"), ["term main", "destroy"]);
    assert!(fixture.report().finished);
}

#[tokio::test(start_paused = true)]
async fn an_image_that_was_changed_meanwhile_is_applied() {
    let mut fixture = initialized("Always").await;
    fixture.crash().await;
    fixture.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    assert_eq!(fixture.summary("main"), "1 ready, last Completed 0");
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_record_starts_nothing_and_does_not_outlast_a_deletion() {
    let mut fixture = initialized("Always").await;
    fixture.crash().await;
    fixture.state().errors.insert("attempts", Error::retry("torn"));
    fixture.apply().await;
    assert_eq!(
        (fixture.report().fault, fixture.summary("main").as_str()),
        (Some(Cause::new("ProviderFailed", "torn")), "0 ready")
    );
    fixture.delete(0).await;
    fixture.advance(1.0).await;
    assert_eq!((fixture.summary("main").as_str(), fixture.report().finished), ("0 ContainerStatusUnknown 137", true));
}

#[tokio::test(start_paused = true)]
async fn a_restart_for_a_new_image_survives_a_node_restart() {
    let mut fixture =
        Fixture::start_with(single("Never", json!({})), |state| state.delays.insert("image app:2", 1.0)).await;
    fixture.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    fixture.crash().await;
    fixture.apply().await;
    fixture.advance(1.0).await;
    assert_eq!(fixture.summary("main"), "1 ready, last Completed 0");
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_is_lost_during_adoption_runs_init_again() {
    let mut fixture = initialized("Always").await;
    fixture.crash().await;
    fixture.state().errors.insert("sandbox", Error::retry("busy"));
    fixture.apply().await;
    fixture.host.lose_sandbox();
    fixture.state().errors.clear();
    fixture.advance(2.0).await;
    assert_eq!(fixture.calls("start"), ["start a/0", "start main/0", "start a/1"]);
}
