//! A container's own restart policy and rules, and what else the engine adds to a runtime's support or takes from it.

use super::*;

fn on_42(action: &str) -> Value {
    json!({"restartPolicy": "Never", "restartPolicyRules": [{"action": action, "exitCodes": {"operator": "In", "values": [42]}}]})
}

#[tokio::test(start_paused = true)]
async fn a_rule_holds_across_a_restart_of_the_node_and_an_unknown_outcome_matches_only_137() {
    let mut fixture = Fixture::start(single("Always", on_42("Restart"))).await;
    fixture.crash().await;
    fixture.host.exit("main", 42);
    fixture.apply().await;
    assert_eq!(fixture.summary("main"), "1 ready, last Error 42");
    fixture.host.lose_sandbox();
    fixture.advance(100.0).await;
    assert!(fixture.report().finished);
    assert_eq!(fixture.calls("start"), ["start main/0", "start main/1"]);
}

#[tokio::test(start_paused = true)]
async fn a_containers_own_policy_gets_its_pod_no_new_sandbox() {
    let containers = [container("main", json!({"restartPolicy": "OnFailure"}))];
    let spec = json!({"restartPolicy": "Never", "initContainers": [plain("once")], "containers": containers});
    let fixture = Fixture::start(spec).await;
    fixture.exit("once", 0).await;
    fixture.host.lose_sandbox();
    fixture.advance(5.0).await;
    assert!(fixture.report().finished);
    assert_eq!((fixture.calls("sandbox").len(), fixture.summary("once").as_str()), (1, "0 Completed 0"));
}

#[tokio::test(start_paused = true)]
async fn what_the_engine_cannot_provide_is_refused_whatever_the_runtime_declares() {
    let support = Fixture::new(single("Always", json!({}))).engine.support();
    let check = |spec: Value| support.check(&serde_json::from_value(spec).unwrap()).map_err(|error| error.to_string());
    let from_file =
        json!({"env": [{"name": "A", "valueFrom": {"fileKeyRef": {"volumeName": "v", "path": "p", "key": "A"}}}]});
    for (spec, field) in [
        (single_with_volume("Always", json!({"nfs": {"server": "a", "path": "/"}})), "spec.volumes[v]"),
        (
            single_with_volume("Always", json!({"projected": {"sources": [{"clusterTrustBundle": {"path": "a"}}]}})),
            "spec.volumes[v]",
        ),
        (single("Always", from_file), "fileKeyRef"),
        (single("Always", on_42("RestartAllContainers")), "restartPolicyRules[RestartAllContainers]"),
    ] {
        assert!(check(spec).is_err_and(|refusal| refusal.contains(field)), "{field}");
    }
    assert_eq!(check(single("Never", on_42("Restart"))), Ok(()));
}
