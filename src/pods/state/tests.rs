use outrigger_contract::{ContainerReport, ContainerState, Exit};
use serde_json::{Value, json};

use super::*;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn object(version: u64, mut metadata: Value, status: Value) -> Pod {
    for (key, value) in [("uid", "u"), ("namespace", "n"), ("name", "p"), ("resourceVersion", &version.to_string())] {
        metadata[key] = value.into();
    }
    let spec = json!({"restartPolicy": "Always", "containers": [{"name": "main"}]});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn deleted(grace: i64, ends_at: i64) -> Value {
    json!({"deletionGracePeriodSeconds": grace, "deletionTimestamp": at(ends_at)})
}

fn first_sight(pod: Pod, held: bool, now: i64) -> State {
    let past = Past::of(&pod);
    State::new(Observed::new(pod).unwrap(), past, held, at(now))
}

fn see(state: &mut State, pod: Pod, now: i64) {
    state.observe(Observed::new(pod).unwrap(), false, at(now));
}

fn tell(state: &mut State, container: ContainerState) {
    let mut report = PodReport::default();
    report.finished = matches!(container, ContainerState::Terminated(_));
    report.containers = vec![ContainerReport::new("main", container)];
    state.take_report(report, &[], at(0));
}

/// Publishes, and returns what was written.
fn publish(state: &mut State, version: u64) -> Value {
    let publication = state.begin_publish("test", &[], at(1)).unwrap();
    state.note_published(&publication, Some(&version.to_string()));
    json!(publication.status)
}

fn running() -> (State, Value) {
    let mut state = first_sight(object(1, json!({}), json!({})), false, 0);
    state.begin_apply();
    tell(&mut state, ContainerState::Running { since: at(0) });
    let status = publish(&mut state, 10);
    (state, status)
}

fn steps(state: &State, now: i64) -> (BackendStep, ApiStep) {
    (state.backend_step(at(now)), state.api_step(at(now)))
}

const IDLE: (BackendStep, ApiStep) = (BackendStep::Rest, ApiStep::Rest);

#[test]
fn a_first_pending_is_held_but_readiness_goes_at_once() {
    let mut state = first_sight(object(1, json!({}), json!({})), false, 0);
    assert_eq!(steps(&state, 0), (BackendStep::Apply, ApiStep::WaitUntil(later(at(0), PENDING_HOLD + MINOR_HOLD))));
    tell(&mut state, ContainerState::Waiting(Some(Cause::new("ErrImagePull", ""))));
    assert_eq!(state.api_step(at(0)), ApiStep::WaitUntil(later(at(0), PENDING_HOLD)));
    tell(&mut state, ContainerState::Running { since: at(0) });
    assert_eq!(state.api_step(at(0)), ApiStep::Publish);
}

#[test]
fn a_sandbox_alone_waits_for_the_container_and_then_goes_by_itself() {
    let mut state = first_sight(object(1, json!({}), json!({})), false, 0);
    publish(&mut state, 2);
    let mut report = PodReport::default();
    report.sandbox_ready = true;
    state.take_report(report, &[], at(1));
    let due = later(at(1), MINOR_HOLD);
    assert_eq!([state.api_step(at(1)), state.api_step(due)], [ApiStep::WaitUntil(due), ApiStep::Publish]);
    tell(&mut state, ContainerState::Waiting(Some(Cause::new("ErrImagePull", ""))));
    assert_eq!(state.api_step(at(1)), ApiStep::Publish);
}

#[test]
fn trouble_ends_the_hold() {
    let mut state = first_sight(object(1, json!({}), json!({})), false, 0);
    state.publish_now();
    assert_eq!((state.api_step(at(0)), state.is_introduced()), (ApiStep::Publish, false));
    publish(&mut state, 2);
    assert!(state.is_introduced());
}

#[test]
fn a_prompt_deletion_costs_one_status_write() {
    let (mut state, status) = running();
    let mut metadata = deleted(30, 35);
    metadata["generation"] = 2.into();
    see(&mut state, object(11, metadata, status), 5);
    let mut report = PodReport::default();
    let exit = ContainerState::Terminated(Box::new(Exit::new(0, at(0), at(6))));
    report.containers = vec![ContainerReport::new("main", exit.clone())];
    state.take_report(report, &[], at(6));
    assert_eq!(state.api_step(at(6)), ApiStep::WaitUntil(later(at(5), MINOR_HOLD)));
    tell(&mut state, exit);
    assert_eq!(publish(&mut state, 12)["observedGeneration"], 2);
    state.note_removed();
    assert_eq!(state.api_step(at(6)), ApiStep::Delete);
}

#[test]
fn echoes_and_changes_without_meaning_cause_no_work() {
    let (mut state, status) = running();
    see(&mut state, object(5, json!({}), json!({"phase": "Pending"})), 2);
    see(&mut state, object(11, json!({"finalizers": ["a/b"]}), status.clone()), 2);
    assert_eq!(steps(&state, 2), IDLE);
    see(&mut state, object(12, json!({"labels": {"a": "b"}}), status), 2);
    assert_eq!(state.backend_step(at(2)), BackendStep::Apply);
}

#[test]
fn a_status_that_someone_overwrote_is_restored() {
    let (mut state, status) = running();
    let mut overwritten = status.clone();
    overwritten["conditions"][2]["status"] = "False".into();
    see(&mut state, object(11, json!({}), overwritten), 2);
    assert_eq!(state.api_step(at(2)), ApiStep::Publish);
    assert_eq!(publish(&mut state, 12), status);
}

#[test]
fn deletion_stops_then_publishes_then_removes_then_deletes() {
    let (mut state, status) = running();
    see(&mut state, object(11, deleted(30, 35), status), 5);
    assert_eq!((steps(&state, 5), state.stop_by), ((BackendStep::Apply, ApiStep::Rest), Some(at(35))));
    state.begin_apply();
    tell(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, at(0), at(6)))));
    assert_eq!(steps(&state, 6), (BackendStep::Rest, ApiStep::Publish));
    assert_eq!(publish(&mut state, 12)["phase"], "Succeeded");
    assert_eq!(steps(&state, 6), (BackendStep::Remove, ApiStep::Rest));
    state.note_removed();
    assert_eq!(steps(&state, 6), (BackendStep::Rest, ApiStep::Delete));
}

#[test]
fn a_held_stop_keeps_its_deadline_and_a_forced_deletion_is_never_held() {
    for (grace, expected) in [(30, None), (0, Some(at(5)))] {
        let (mut state, status) = running();
        state.steer(|steering| steering.hold_stop = true, at(1));
        see(&mut state, object(11, deleted(grace, 5 + grace), status), 5);
        state.begin_apply();
        assert_eq!(state.stop_order(), expected);
        state.steer(|steering| steering.hold_stop = false, at(9));
        assert_eq!(state.backend_step(at(9)) == BackendStep::Apply, expected.is_none());
        assert_eq!(state.stop_order(), Some(at(5 + grace)));
    }
}

#[test]
fn a_verdict_spares_only_a_pod_that_had_run_its_course_in_time() {
    for (policy, ended_at, expected) in
        [("Never", 9, Phase::Succeeded), ("Never", 11, Phase::Failed), ("Always", 9, Phase::Failed)]
    {
        let mut pod = object(1, json!({}), json!({}));
        pod.spec.as_mut().unwrap().restart_policy = Some(policy.into());
        let mut state = first_sight(pod, false, 0);
        state.steer(|steering| steering.verdict = Some((Cause::new("Late", ""), at(10))), at(20));
        tell(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, at(0), at(ended_at)))));
        assert_eq!(state.phase, expected);
    }
}

#[test]
fn an_old_version_does_not_revive_a_pod_that_a_write_found_gone() {
    let (mut state, _) = running();
    state.note_gone(Object::Missing, at(5));
    state.note_removed();
    see(&mut state, object(11, json!({"labels": {"a": "b"}}), json!({"phase": "Pending"})), 6);
    assert_eq!((steps(&state, 6), state.object), (IDLE, Object::Missing));
}

#[test]
fn a_failed_call_does_not_mark_a_pod_that_ran_all_the_same() {
    let (mut state, _) = running();
    state.note_apply_failed(Cause::new(Cause::PROVIDER_FAILED, "timed out"), false);
    tell(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, at(0), at(6)))));
    assert_eq!(publish(&mut state, 11).get("reason"), None);
}

#[test]
fn a_pod_that_ended_before_a_deletion_that_the_node_missed_is_not_aborted() {
    for (ended_at, expected) in [(39, false), (91, true)] {
        let mut pod = object(11, deleted(60, 100), running().1);
        pod.spec.as_mut().unwrap().restart_policy = Some("Never".into());
        let mut state = first_sight(pod, true, 90);
        tell(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, at(0), at(ended_at)))));
        assert_eq!(state.is_aborted, expected);
    }
}

#[test]
fn a_stop_deadline_only_shortens() {
    let (mut state, status) = running();
    for (grace, now, expected) in [(60, 0, 60), (60, 3, 60), (2, 4, 6)] {
        see(&mut state, object(11, deleted(grace, now + grace), status.clone()), now);
        assert_eq!(state.stop_by, Some(at(expected)));
    }
}

#[test]
fn a_grace_period_that_began_before_the_node_started_is_not_renewed() {
    let state = first_sight(object(11, deleted(60, 100), running().1), true, 90);
    assert_eq!(state.stop_by, Some(at(100)));
}

#[test]
fn a_backend_that_ignores_a_stop_loses_the_pod() {
    let (mut state, status) = running();
    see(&mut state, object(11, deleted(1, 1), status), 0);
    state.begin_apply();
    assert_eq!(state.backend_step(at(2)), BackendStep::WaitUntil(at(31)));
    assert_eq!(state.backend_step(at(31)), BackendStep::Remove);
    state.note_removed();
    assert_eq!(publish(&mut state, 12)["containerStatuses"][0]["state"]["terminated"]["exitCode"], 137);
}

#[test]
fn a_finished_pod_is_never_applied_again() {
    let (mut state, _) = running();
    tell(&mut state, ContainerState::Terminated(Box::new(Exit::new(3, at(0), at(6)))));
    let status = publish(&mut state, 11);
    tell(&mut state, ContainerState::Running { since: at(7) });
    assert_eq!((steps(&state, 7), state.phase), (IDLE, Phase::Failed));
    let mut restarted = first_sight(object(11, json!({}), status.clone()), true, 8);
    assert_eq!(steps(&restarted, 8), IDLE);
    see(&mut restarted, object(12, json!({"labels": {"a": "b"}}), status), 9);
    assert_eq!(restarted.backend_step(at(9)), BackendStep::Rest);
}

#[test]
fn a_temporary_failure_is_shown_and_retried_and_a_permanent_one_fails_the_pod() {
    let mut state = first_sight(object(1, json!({}), json!({})), false, 0);
    state.begin_apply();
    state.note_apply_failed(Cause::new(Cause::PROVIDER_FAILED, "busy"), false);
    assert_eq!(steps(&state, 0), (BackendStep::Apply, ApiStep::Publish));
    let status = publish(&mut state, 2);
    assert_eq!([&status["phase"], &status["reason"], &status["message"]], ["Pending", "ProviderFailed", "busy"]);

    state.begin_apply();
    state.note_apply_failed(Cause::new(Cause::PROVIDER_FAILED, "never"), true);
    assert_eq!(state.backend_step(at(1)), BackendStep::Remove);
    state.note_removed();
    let status = publish(&mut state, 3);
    assert_eq!([&status["phase"], &status["reason"], &status["message"]], ["Failed", "ProviderFailed", "never"]);
}

#[test]
fn a_pod_that_someone_else_has_failed_is_stopped_and_stays_failed() {
    let (mut state, mut status) = running();
    status["phase"] = "Failed".into();
    see(&mut state, object(11, json!({}), status), 5);
    assert_eq!((state.backend_step(at(5)), state.stop_by), (BackendStep::Apply, Some(at(35))));
    tell(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, at(0), at(6)))));
    assert_eq!(publish(&mut state, 12)["phase"], "Failed");
}
