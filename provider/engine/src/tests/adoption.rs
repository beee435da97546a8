//! Restarts of the node, and lost sandboxes.

use super::*;

fn with_init(policy: &str) -> Value {
    json!({"restartPolicy": policy, "initContainers": [plain("a")], "containers": [plain("main")]})
}

async fn initialized(policy: &str) -> Rig {
    let rig = Rig::start(with_init(policy)).await;
    rig.exit("a", 0).await;
    rig
}

#[tokio::test(start_paused = true)]
async fn a_running_pod_is_adopted_without_a_flap_or_a_repeated_hook() {
    for keeps_no_record in [false, true] {
        let mut spec = with_init("Always");
        let hook = json!({"postStart": exec("hook")});
        let fields = json!({"lifecycle": hook, "startupProbe": exec("up"), "readinessProbe": exec("ready")});
        spec["containers"][0] = container("main", fields);
        let mut rig = Rig::start_with(spec, |facts| facts.keeps_no_record = keeps_no_record).await;
        rig.exit("a", 0).await;
        rig.exit("main", 3).await;
        rig.pass(5.0).await;
        rig.crash().await;
        let before = rig.heard.reports.lock().drain(..).next_back().unwrap();
        rig.facts().calls.clear();
        rig.facts().delays.insert("sandbox", 1.0);
        rig.apply().await;
        rig.pass(5.0).await;
        assert_eq!(*rig.heard.reports.lock(), [before]);
        assert_eq!(rig.shows("main"), "1 ready, last Error 3");
        assert_eq!(rig.calls("start exec"), ["exec ready"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_exit_that_nobody_watched_keeps_its_code_and_message() {
    let spec = single("Never", json!({"terminationMessagePolicy": "FallbackToLogsOnError"}));
    let mut rig = Rig::start_with(spec, |facts| facts.log = "why\n".into()).await;
    rig.crash().await;
    rig.exit("main", 42).await;
    rig.apply().await;
    assert_eq!((rig.shows("main").as_str(), rig.message("main").as_str()), ("0 Error 42", "why\n"));
    assert!(rig.report().finished && !rig.facts().stands);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_the_cluster_never_heard_of_is_not_started_again() {
    let mut rig = initialized("Never").await;
    rig.crash().await;
    rig.pod.prior = None;
    rig.apply().await;
    assert_eq!(["a", "main"].map(|name| rig.shows(name)), ["0 Completed 0", "0 ready"]);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_only_the_cluster_knows_is_lost() {
    for (policy, expected) in
        [("Never", "0 ContainerStatusUnknown 137"), ("OnFailure", "1 ready, last ContainerStatusUnknown 137")]
    {
        let mut rig = Rig::start(single(policy, json!({}))).await;
        rig.crash().await;
        rig.world.lose_sandbox();
        let wiped = std::mem::take(&mut rig.facts().attempts);
        rig.facts().forgotten.extend(wiped.into_keys());
        rig.apply().await;
        assert_eq!(rig.shows("main"), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_sandbox_runs_the_init_containers_again() {
    for node_is_away in [false, true] {
        let mut rig = initialized("Always").await;
        if node_is_away {
            rig.crash().await;
        }
        rig.world.lose_sandbox();
        rig.apply().await;
        assert_eq!(rig.shows("a"), "1 started, last Completed 0");
        rig.exit("a", 0).await;
        assert_eq!(rig.shows("main"), "1 ready, last ContainerStatusUnknown 137");
        assert_eq!(rig.report().ips, [std::net::IpAddr::from([127, 0, 1, 2])]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_init_containers_success_is_not_taken_back_where_the_api_server_forbids_it() {
    let rig = initialized("OnFailure").await;
    rig.world.lose_sandbox();
    rig.pass(0.0).await;
    assert_eq!(
        (rig.calls("start a").last().unwrap().as_str(), rig.shows("a").as_str()),
        ("start a/1", "0 Completed 0")
    );
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_not_to_go_on_gets_no_new_sandbox() {
    for (policy, code) in [("Never", None), ("OnFailure", Some(0))] {
        let mut rig = initialized(policy).await;
        rig.crash().await;
        code.into_iter().for_each(|code| rig.world.exit("main", code));
        rig.world.lose_sandbox();
        rig.apply().await;
        assert_eq!((rig.calls("sandbox").len(), rig.report().finished), (1, true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_finished_pod_stays_as_it_was() {
    let mut spec = single("Always", json!({}));
    spec["activeDeadlineSeconds"] = 5.into();
    let mut rig = Rig::start(spec).await;
    rig.pass(5.0).await;
    let mut before = rig.report();
    before.ips.clear();
    rig.crash().await;
    rig.apply().await;
    assert_eq!((rig.report(), rig.calls("sandbox").len()), (before, 1));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_was_deleted_meanwhile_is_stopped() {
    let mut rig = initialized("Always").await;
    rig.crash().await;
    rig.delete(30).await;
    assert_eq!(rig.calls("term destroy"), ["term main", "destroy"]);
    assert!(rig.report().finished);
}

#[tokio::test(start_paused = true)]
async fn an_image_that_was_changed_meanwhile_is_applied() {
    let mut rig = initialized("Always").await;
    rig.crash().await;
    rig.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    assert_eq!(rig.shows("main"), "1 ready, last Completed 0");
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_record_starts_nothing_and_does_not_outlast_a_deletion() {
    let mut rig = initialized("Always").await;
    rig.crash().await;
    rig.facts().errors.insert("attempts", Error::retry("torn"));
    rig.apply().await;
    assert_eq!(
        (rig.report().fault, rig.shows("main").as_str()),
        (Some(Cause::new("ProviderFailed", "torn")), "0 ready")
    );
    rig.delete(0).await;
    rig.pass(1.0).await;
    assert_eq!((rig.shows("main").as_str(), rig.report().finished), ("0 ContainerStatusUnknown 137", true));
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_was_under_way_is_completed() {
    let mut rig = Rig::start_with(single("Never", json!({})), |facts| facts.delays.insert("image app:2", 1.0)).await;
    rig.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
    rig.crash().await;
    rig.apply().await;
    rig.pass(1.0).await;
    assert_eq!(rig.shows("main"), "1 ready, last Completed 0");
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_is_lost_while_it_is_being_taken_over_is_known_to_be_new() {
    let mut rig = initialized("Always").await;
    rig.crash().await;
    rig.facts().errors.insert("sandbox", Error::retry("busy"));
    rig.apply().await;
    rig.world.lose_sandbox();
    rig.facts().errors.clear();
    rig.pass(2.0).await;
    assert_eq!(rig.calls("start"), ["start a/0", "start main/0", "start a/1"]);
}
