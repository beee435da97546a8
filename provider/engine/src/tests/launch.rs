//! Sandboxes, volumes, images and configuration.

use super::*;

fn mounting_a_config_map() -> Value {
    let mut spec = single("Always", json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}));
    spec["volumes"] = json!([{"name": "v", "configMap": {"name": "m"}}]);
    spec
}

#[tokio::test(start_paused = true)]
async fn a_pull_overlaps_the_sandbox_but_shows_after_it() {
    let slow = |facts: &mut Facts| facts.delays.extend([("sandbox", 2.0), ("pull", 3.0)]);
    let rig = Rig::start_with(single("Always", json!({"imagePullPolicy": "Always"})), slow).await;
    assert_eq!(rig.reasons(), [""; 0]);
    rig.pass(3.0).await;
    assert_eq!(rig.timeline("sandbox pull start"), ["0 sandbox", "0 pull app:1", "3 start main/0"]);
    assert_eq!(rig.reasons(), ["Pulling", "Pulled", "Created", "Started"]);
}

#[tokio::test(start_paused = true)]
async fn the_pull_policy_decides_whether_to_pull() {
    let cases = [
        (json!({"imagePullPolicy": "IfNotPresent"}), 0, "0 ready"),
        (json!({"imagePullPolicy": "IfNotPresent", "image": "absent:1"}), 1, "0 ready"),
        (json!({"imagePullPolicy": "Never", "image": "absent:1"}), 0, "0 ErrImageNeverPull"),
        (json!({"image": "localhost:5000/app"}), 1, "0 ready"),
        (json!({"image": "app:latest"}), 1, "0 ready"),
        (json!({"image": "app@sha256:0"}), 0, "0 ready"),
    ];
    for (fields, pulls, shown) in cases {
        let rig = Rig::start_with(single("Always", fields.clone()), |it| it.absent_images.insert("absent:1")).await;
        assert_eq!((rig.calls("pull").len(), rig.shows("main").as_str()), (pulls, shown), "{fields}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_pull_backs_off_and_holds_no_other_container() {
    let spec = json!({"containers": [container("a", json!({"image": "bad"})), plain("b")]});
    let rig = Rig::start_with(spec, |facts| facts.errors.insert("pull", Error::retry("denied"))).await;
    assert_eq!(["a", "b"].map(|name| rig.shows(name)), ["0 ErrImagePull", "0 ready"]);
    rig.pass(5.0).await;
    assert_eq!(rig.shows("a"), "0 ImagePullBackOff");
    assert_eq!(rig.message("a"), "Back-off pulling image \"bad\": ErrImagePull: denied");
    rig.pass(65.0).await;
    assert_eq!(rig.timeline("pull"), ["0 pull bad", "10 pull bad", "30 pull bad", "70 pull bad"]);
}

#[tokio::test(start_paused = true)]
async fn an_invalid_image_name_waits_for_another() {
    let spec = single("Always", json!({"image": "A::1"}));
    let mut rig = Rig::start_with(spec, |facts| facts.errors.insert("image A", Error::rejected("bad name"))).await;
    rig.pass(1000.0).await;
    assert_eq!((rig.shows("main").as_str(), rig.calls("image").len()), ("0 InvalidImageName", 1));
    rig.edit(|spec| spec["containers"][0]["image"] = "app:1".into()).await;
    assert_eq!(rig.shows("main"), "0 ready");
}

#[tokio::test(start_paused = true)]
async fn a_missing_volume_holds_the_pod_until_the_moment_it_appears() {
    let rig = Rig::start(mounting_a_config_map()).await;
    assert_eq!(rig.events("FailedMount"), ["MountVolume.SetUp failed for volume \"v\" : configmap \"m\" not found"]);
    rig.pass(100.0).await;
    assert!(!rig.report().sandbox_ready && rig.events("Pulled").is_empty());
    rig.inputs.set_config_map("m", data("a", "1"));
    rig.pass(0.0).await;
    assert_eq!(rig.timeline("image start"), ["0 image app:1", "100 image app:1", "100 start main/0"]);
}

#[tokio::test(start_paused = true)]
async fn a_volume_is_provided_again_only_when_it_has_changed() {
    let rig = Rig::new(mounting_a_config_map());
    for value in ["1", "1", "2"] {
        rig.inputs.set_config_map("m", data("a", value));
        rig.apply().await;
    }
    assert_eq!(rig.calls("provide start"), ["provide v", "start main/0", "provide v"]);
}

#[tokio::test(start_paused = true)]
async fn a_volume_that_cannot_be_renewed_holds_no_restart() {
    let rig = Rig::new(mounting_a_config_map());
    rig.inputs.set_config_map("m", data("a", "1"));
    rig.apply().await;
    rig.facts().errors.insert("provide", Error::retry("disk full"));
    rig.inputs.set_config_map("m", data("a", "2"));
    rig.exit("main", 1).await;
    assert_eq!((rig.shows("main").as_str(), rig.events("FailedMount").len()), ("1 ready, last Error 1", 1));
}

#[tokio::test(start_paused = true)]
async fn a_missing_secret_holds_its_container_until_the_moment_it_appears() {
    let env = json!([{"name": "X", "valueFrom": {"secretKeyRef": {"name": "late", "key": "k"}}}]);
    let rig = Rig::start(single("Never", json!({"env": env}))).await;
    assert_eq!(rig.shows("main"), "0 CreateContainerConfigError");
    rig.inputs.set_secret("late", data("k", "1"));
    rig.pass(0.0).await;
    assert_eq!(rig.shows("main"), "0 ready");
}

#[tokio::test(start_paused = true)]
async fn a_temporary_sandbox_failure_is_shown_and_retried() {
    let rig = Rig::start_with(single("Never", json!({})), |it| it.errors.insert("sandbox", Error::retry("busy"))).await;
    rig.pass(2.0).await;
    assert_eq!((rig.report().fault, rig.report().finished), (Some(Cause::new("ProviderFailed", "busy")), false));
    rig.facts().errors.clear();
    rig.pass(2.0).await;
    assert_eq!(rig.timeline("sandbox"), ["0 sandbox", "0.5 sandbox", "1.5 sandbox", "3.5 sandbox"]);
    assert_eq!((rig.report().fault, rig.shows("main").as_str()), (None, "0 ready"));
    assert_eq!(rig.events("FailedCreatePodSandBox")[0], "Failed to create pod sandbox: busy");
}

#[tokio::test(start_paused = true)]
async fn a_rejected_sandbox_fails_the_pod() {
    let rig =
        Rig::start_with(single("Always", json!({})), |it| it.errors.insert("sandbox", Error::rejected("no"))).await;
    assert_eq!((rig.report().fault, rig.report().finished), (Some(Cause::new("ProviderFailed", "no")), true));
}

#[tokio::test(start_paused = true)]
async fn only_a_rejected_start_uses_its_attempt_up() {
    let rig = Rig::start_with(single("Never", json!({})), |it| it.errors.insert("start", Error::retry("busy"))).await;
    assert_eq!(rig.shows("main"), "0 CreateContainerError");
    rig.facts().errors.insert("start", Error::rejected("no such program"));
    rig.pass(1.0).await;
    assert_eq!(rig.calls("start"), ["start main/0", "start main/0"]);
    assert_eq!((rig.shows("main").as_str(), rig.message("main").as_str()), ("0 StartError 128", "no such program"));
}
