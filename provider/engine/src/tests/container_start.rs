//! What a start depends on: sandboxes, volumes, images and configuration.

use super::*;

fn mounting_a_config_map() -> Value {
    let mut spec = single("Always", json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}));
    spec["volumes"] = json!([{"name": "v", "configMap": {"name": "m"}}]);
    spec
}

#[tokio::test(start_paused = true)]
async fn a_pull_overlaps_the_sandbox_but_shows_after_it() {
    let slow = |state: &mut HostState| state.delays.extend([("sandbox", 2.0), ("pull", 3.0)]);
    let fixture = Fixture::start_with(single("Always", json!({"imagePullPolicy": "Always"})), slow).await;
    assert_eq!(fixture.reasons(), [""; 0]);
    fixture.advance(3.0).await;
    assert_eq!(fixture.timeline("sandbox pull start"), ["0 sandbox", "0 pull app:1", "3 start main/0"]);
    assert_eq!(fixture.reasons(), ["Pulling", "Pulled", "Created", "Started"]);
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
        let fixture =
            Fixture::start_with(single("Always", fields.clone()), |it| it.absent_images.insert("absent:1")).await;
        assert_eq!((fixture.calls("pull").len(), fixture.summary("main").as_str()), (pulls, shown), "{fields}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_pull_backs_off_and_holds_no_other_container() {
    let spec = json!({"containers": [container("a", json!({"image": "bad"})), plain("b")]});
    let fixture = Fixture::start_with(spec, |state| state.errors.insert("pull", Error::retry("denied"))).await;
    assert_eq!(["a", "b"].map(|name| fixture.summary(name)), ["0 ErrImagePull", "0 ready"]);
    fixture.advance(5.0).await;
    assert_eq!(fixture.summary("a"), "0 ImagePullBackOff");
    assert_eq!(fixture.message("a"), "Back-off pulling image \"bad\": ErrImagePull: denied");
    fixture.advance(65.0).await;
    assert_eq!(fixture.timeline("pull"), ["0 pull bad", "10 pull bad", "30 pull bad", "70 pull bad"]);
}

#[tokio::test(start_paused = true)]
async fn a_volumes_image_comes_before_each_attempt_and_holds_only_those_that_mount_it() {
    let mounting = container("a", json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}));
    let volume = |name, image| json!({"name": name, "image": {"reference": image, "pullPolicy": "Always"}});
    let volumes = [volume("v", "data:1"), volume("unused", "other:1")];
    let spec = json!({"containers": [mounting, plain("b")], "volumes": volumes});
    let fixture = Fixture::start_with(spec, |state| state.errors.insert("pull", Error::retry("denied"))).await;
    assert_eq!(["a", "b"].map(|name| fixture.summary(name)), ["0 ErrImagePull", "0 ready"]);
    fixture.advance(5.0).await;
    assert_eq!(fixture.message("a"), "Back-off pulling image \"data:1\": ErrImagePull: denied");
    fixture.state().errors.clear();
    fixture.advance(5.0).await;
    assert_eq!(fixture.summary("a"), "0 ready");
    fixture.exit("a", 1).await;
    fixture.advance(20.0).await;
    assert_eq!(fixture.summary("a"), "1 ready, last Error 1");
    assert_eq!(fixture.calls("pull"), ["pull data:1"; 3]);
}

#[tokio::test(start_paused = true)]
async fn an_invalid_image_name_waits_for_another() {
    let spec = single("Always", json!({"image": "A::1"}));
    let mut fixture =
        Fixture::start_with(spec, |state| state.errors.insert("image A", Error::rejected("bad name"))).await;
    fixture.advance(1000.0).await;
    assert_eq!((fixture.summary("main").as_str(), fixture.calls("image").len()), ("0 InvalidImageName", 1));
    fixture.edit(|spec| spec["containers"][0]["image"] = "app:1".into()).await;
    assert_eq!(fixture.summary("main"), "0 ready");
}

#[tokio::test(start_paused = true)]
async fn a_missing_volume_holds_the_pod_until_the_moment_it_appears() {
    let fixture = Fixture::start(mounting_a_config_map()).await;
    assert_eq!(
        fixture.events("FailedMount"),
        ["MountVolume.SetUp failed for volume \"v\" : configmap \"m\" not found"]
    );
    fixture.advance(100.0).await;
    assert!(!fixture.report().sandbox_ready && fixture.events("Pulled").is_empty());
    fixture.inputs.set_config_map("m", data("a", "1"));
    fixture.advance(0.0).await;
    assert_eq!(fixture.timeline("image start"), ["0 image app:1", "100 image app:1", "100 start main/0"]);
}

#[tokio::test(start_paused = true)]
async fn a_volume_is_provided_again_only_when_it_has_changed() {
    let fixture = Fixture::new(mounting_a_config_map());
    for value in ["1", "1", "2"] {
        fixture.inputs.set_config_map("m", data("a", value));
        fixture.apply().await;
    }
    assert_eq!(fixture.calls("provide start"), ["provide v", "start main/0", "provide v"]);
}

#[tokio::test(start_paused = true)]
async fn a_volume_that_cannot_be_renewed_holds_no_restart() {
    let fixture = Fixture::new(mounting_a_config_map());
    fixture.inputs.set_config_map("m", data("a", "1"));
    fixture.apply().await;
    fixture.advance(1.0).await;
    fixture.state().errors.insert("provide", Error::retry("disk full"));
    fixture.inputs.set_config_map("m", data("a", "2"));
    fixture.exit("main", 1).await;
    assert_eq!((fixture.summary("main").as_str(), fixture.events("FailedMount").len()), ("1 ready, last Error 1", 1));
}

#[tokio::test(start_paused = true)]
async fn a_missing_secret_holds_its_container_until_the_moment_it_appears() {
    let env = json!([{"name": "X", "valueFrom": {"secretKeyRef": {"name": "late", "key": "k"}}}]);
    let fixture = Fixture::start(single("Never", json!({"env": env}))).await;
    assert_eq!(fixture.summary("main"), "0 CreateContainerConfigError");
    fixture.inputs.set_secret("late", data("k", "1"));
    fixture.advance(0.0).await;
    assert_eq!(fixture.summary("main"), "0 ready");
}

#[tokio::test(start_paused = true)]
async fn a_temporary_sandbox_failure_is_shown_and_retried() {
    let fixture =
        Fixture::start_with(single("Never", json!({})), |it| it.errors.insert("sandbox", Error::retry("busy"))).await;
    fixture.advance(2.0).await;
    assert_eq!(
        (fixture.report().fault, fixture.report().finished),
        (Some(Cause::new("ProviderFailed", "busy")), false)
    );
    fixture.state().errors.clear();
    fixture.advance(2.0).await;
    assert_eq!(fixture.timeline("sandbox"), ["0 sandbox", "0.5 sandbox", "1.5 sandbox", "3.5 sandbox"]);
    assert_eq!((fixture.report().fault, fixture.summary("main").as_str()), (None, "0 ready"));
    assert_eq!(fixture.events("FailedCreatePodSandBox")[0], "Failed to create pod sandbox: busy");
}

#[tokio::test(start_paused = true)]
async fn a_rejected_sandbox_fails_the_pod() {
    let fixture =
        Fixture::start_with(single("Always", json!({})), |it| it.errors.insert("sandbox", Error::rejected("no"))).await;
    assert_eq!((fixture.report().fault, fixture.report().finished), (Some(Cause::new("ProviderFailed", "no")), true));
}

#[tokio::test(start_paused = true)]
async fn only_a_rejected_start_counts_as_an_attempt() {
    let fixture =
        Fixture::start_with(single("Never", json!({})), |it| it.errors.insert("start", Error::retry("busy"))).await;
    assert_eq!(fixture.summary("main"), "0 CreateContainerError");
    fixture.state().errors.insert("start", Error::rejected("no such program"));
    fixture.advance(1.0).await;
    assert_eq!(fixture.calls("start"), ["start main/0", "start main/0"]);
    assert_eq!(
        (fixture.summary("main").as_str(), fixture.message("main").as_str()),
        ("0 StartError 128", "no such program")
    );
}

#[tokio::test(start_paused = true)]
async fn every_container_gets_the_resolv_conf_and_the_pod_is_warned_once() {
    let dns = json!({"nameservers": ["::1", "::2", "::3", "::4"]});
    let mut fixture = Fixture::start(json!({"dnsConfig": dns, "containers": [plain("a"), plain("b")]})).await;
    fixture.crash().await;
    fixture.apply().await;
    fixture.exit("a", 1).await;
    assert_eq!(fixture.state().resolv_confs, ["nameserver ::1\nnameserver ::2\nnameserver ::3\n"; 3]);
    assert_eq!(fixture.events("DNSConfigForming").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_nodes_process_limit_reaches_the_sandbox() {
    let mut fixture = Fixture::new(single("Always", json!({})));
    let mut node = NodeFacts::default();
    node.pod_max_pids = Some(77);
    fixture.pod.inputs = Arc::new(MemoryInputs::new(node));
    fixture.apply().await;
    assert_eq!(fixture.state().max_pids, Some(77));
}
