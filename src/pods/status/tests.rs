use outrigger_contract::{Cause, ContainerReport, Exit, PodUid};
use proptest::prelude::*;
use serde_json::json;

use super::*;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn pod(policy: &str) -> Pod {
    let init = json!([{"name": "init"}, {"name": "side", "restartPolicy": "Always"}]);
    let spec = json!({"restartPolicy": policy, "initContainers": init, "containers": [{"name": "main", "image": "i"}]});
    serde_json::from_value(json!({"metadata": {"uid": "u", "generation": 1}, "spec": spec})).unwrap()
}

const WAITING: ContainerState = ContainerState::Waiting(None);
const RUNNING: ContainerState = ContainerState::Running { since: Timestamp::UNIX_EPOCH };

fn ended(code: i32) -> ContainerState {
    ContainerState::Terminated(Box::new(Exit::new(code, at(1), at(2))))
}

fn report(states: [ContainerState; 3]) -> PodReport {
    let mut report = PodReport::default();
    let names = ["init", "side", "main"].into_iter();
    report.containers = names.zip(states).map(|(name, state)| ContainerReport::new(name, state)).collect();
    report
}

fn status(pod: &Pod, report: &PodReport, transitions: &mut Transitions, now: i64) -> PodStatus {
    let inputs = StatusInputs {
        report,
        phase: phase(pod.spec.as_ref().unwrap(), report),
        ending: None,
        has_pending_resize: false,
        context: &StatusContext {
            backend: "test".into(),
            host_ips: vec!["10.0.0.1".parse().unwrap()],
            ..Default::default()
        },
        start_time: at(0),
        readiness_gates: &ReadinessGates::of(pod),
        not_ready: None,
        extension_conditions: &[],
    };
    generate(pod, &inputs, transitions, at(now))
}

fn ready(status: &PodStatus) -> &k8s_openapi::api::core::v1::PodCondition {
    status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready").unwrap()
}

#[test]
fn the_phase_follows_the_restart_policy_and_waits_for_sidecars() {
    let cases = [
        ("Never", [RUNNING, WAITING, WAITING], Phase::Pending),
        ("Never", [ended(1), WAITING, WAITING], Phase::Failed),
        ("OnFailure", [ended(1), WAITING, WAITING], Phase::Pending),
        ("Never", [ended(0), RUNNING, ended(0)], Phase::Running),
        ("Never", [ended(0), ended(143), ended(0)], Phase::Succeeded),
        ("Never", [ended(0), ended(0), ended(1)], Phase::Failed),
        ("OnFailure", [ended(0), ended(0), ended(1)], Phase::Running),
        ("Always", [ended(0), ended(0), ended(0)], Phase::Running),
    ];
    for (policy, states, expected) in cases {
        assert_eq!(phase(pod(policy).spec.as_ref().unwrap(), &report(states.clone())), expected, "{policy} {states:?}");
    }
}

#[test]
fn a_fault_fails_a_finished_pod_whose_containers_succeeded() {
    let mut report = report([ended(0), ended(0), ended(0)]);
    (report.finished, report.fault) = (true, Some(Cause::new("DeadlineExceeded", "late")));
    let status = status(&pod("Always"), &report, &mut Transitions::default(), 5);
    assert_eq!((Phase::of(&status), status.reason.as_deref()), (Phase::Failed, Some("DeadlineExceeded")));
}

#[test]
fn a_pod_that_ends_early_terminates_only_the_containers_that_its_start_had_reached() {
    let mut report = report([WAITING, WAITING, WAITING]);
    report.finished = true;
    let status = json!(status(&pod("Always"), &report, &mut Transitions::default(), 5));
    assert_eq!(status["initContainerStatuses"][0]["state"]["terminated"]["reason"], Exit::UNKNOWN);
    assert_eq!(status["initContainerStatuses"][1]["state"]["waiting"]["reason"], "PodInitializing");
    assert_eq!(status["containerStatuses"][0]["state"]["waiting"]["reason"], "PodInitializing");
}

#[test]
fn a_transition_time_moves_only_on_a_flip() {
    let (pod, mut transitions) = (pod("Always"), Transitions::default());
    let mut since = |main, now| {
        let status = status(&pod, &report([ended(0), RUNNING, main]), &mut transitions, now);
        ready(&status).last_transition_time.clone().unwrap().0.as_second()
    };
    assert_eq!([since(WAITING, 1), since(RUNNING, 2), since(RUNNING, 3), since(ended(1), 4)], [1, 2, 2, 4]);
}

#[test]
fn a_readiness_gate_holds_a_pod_whose_containers_are_ready() {
    let mut pod = pod("Always");
    pod.spec.as_mut().unwrap().readiness_gates = serde_json::from_value(json!([{"conditionType": "a/b"}])).unwrap();
    let report = report([ended(0), RUNNING, RUNNING]);
    let closed = status(&pod, &report, &mut Transitions::default(), 1);
    assert_eq!(ready(&closed).reason.as_deref(), Some("ReadinessGatesNotReady"));
    pod.status = serde_json::from_value(json!({"conditions": [{"type": "a/b", "status": "True"}]})).unwrap();
    assert_eq!(ready(&status(&pod, &report, &mut Transitions::default(), 1)).status, "True");
}

#[test]
fn a_patch_names_the_uid_and_clears_stale_reasons() {
    let status = status(&pod("Always"), &report([ended(0), RUNNING, RUNNING]), &mut Transitions::default(), 1);
    let patch = patch(&PodUid::new("u").unwrap(), &status);
    assert_eq!(patch["metadata"], json!({"uid": "u"}));
    assert_eq!(patch["status"].get("reason"), Some(&json!(null)));
    assert_eq!(patch["status"]["conditions"][2].get("reason"), Some(&json!(null)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// So a restarted node rewrites nothing.
    #[test]
    fn a_status_read_back_gives_the_same_status(
        states in prop::array::uniform3(prop::sample::select(vec![WAITING, RUNNING, ended(0), ended(1)])),
        policy in prop::sample::select(vec!["Always", "OnFailure"]),
        restarted: bool,
    ) {
        let (pod, mut report) = (pod(policy), report(states));
        if restarted {
            (report.containers[2].attempt, report.containers[2].last) = (3, Some(Box::new(Exit::new(7, at(1), at(2)))));
        }
        prop_assume!(!phase(pod.spec.as_ref().unwrap(), &report).is_terminal());
        let first = status(&pod, &report, &mut Transitions::default(), 10);
        let again = status(&pod, &report_from_status(&first).unwrap(), &mut Transitions::of(&first), 99);
        prop_assert_eq!(fingerprint(&first, &[]), fingerprint(&again, &[]));
    }
}
