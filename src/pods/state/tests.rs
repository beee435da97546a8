use k8s_openapi::api::core::v1::Pod;
use outrigger_contract::{Cause, ContainerReport, ContainerState, ErrorKind, Exit, Verdict};
use serde_json::{Value, json};

use super::status_writes::{FIRST_PENDING_DELAY, MINOR_CHANGE_DELAY};
use super::*;
use crate::pods::status::StatusContext;

const CONDITIONS: &[&str] = &["example.com/Kept"];

fn at(second: i64) -> Now {
    Now::at(second)
}

fn wall(second: i64) -> Timestamp {
    at(second).wall
}

fn instant(second: i64) -> Instant {
    at(second).instant
}

fn object(version: u64, mut metadata: Value, status: Value) -> Pod {
    for (key, value) in [("uid", "u"), ("namespace", "n"), ("name", "p"), ("resourceVersion", &version.to_string())] {
        metadata[key] = value.into();
    }
    let spec = json!({"restartPolicy": "Always", "containers": [{"name": "main"}]});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn deleted(grace: i64, ends_at: i64) -> Value {
    json!({"deletionGracePeriodSeconds": grace, "deletionTimestamp": wall(ends_at)})
}

fn first_seen(pod: Pod, in_backend: InBackend, now: i64) -> PodState {
    let history = PodHistory::of(&pod, CONDITIONS);
    PodState::new(PodUpdate::new(pod, CONDITIONS).unwrap(), history, in_backend, at(now))
}

fn update(state: &mut PodState, pod: Pod, now: i64) {
    state.handle_update(PodUpdate::new(pod, CONDITIONS).unwrap(), UpdateSource::Watch, at(now));
}

fn report_container(state: &mut PodState, container: ContainerState) {
    let mut report = PodReport::default();
    report.finished = matches!(container, ContainerState::Terminated(_));
    report.containers = vec![ContainerReport::new("main", container)];
    state.handle_report(report, &[], at(0));
}

/// Writes the status, and returns it.
fn write_status(state: &mut PodState, version: u64) -> Value {
    let context =
        StatusContext { backend: "test".into(), host_ips: Vec::new(), extension_conditions: CONDITIONS.into() };
    let write = state.begin_write(&context, at(1)).unwrap();
    state.handle_written(&write, Some(&version.to_string()));
    json!(write.status)
}

fn running() -> (PodState, Value) {
    let mut state = first_seen(object(1, json!({}), json!({})), InBackend::No, 0);
    state.begin_apply();
    report_container(&mut state, ContainerState::Running { since: wall(0) });
    let status = write_status(&mut state, 10);
    (state, status)
}

fn actions(state: &PodState, now: i64) -> (BackendAction, ApiAction) {
    (state.next_backend_action(at(now)), state.next_api_action(at(now)))
}

const IDLE: (BackendAction, ApiAction) = (BackendAction::Idle, ApiAction::Idle);

#[test]
fn a_first_pending_is_delayed_but_readiness_goes_at_once() {
    let mut state = first_seen(object(1, json!({}), json!({})), InBackend::No, 0);
    assert_eq!(
        actions(&state, 0),
        (BackendAction::Apply, ApiAction::WaitUntil(later(instant(0), FIRST_PENDING_DELAY + MINOR_CHANGE_DELAY)))
    );
    report_container(&mut state, ContainerState::Waiting(Some(Cause::new("ErrImagePull", ""))));
    assert_eq!(state.next_api_action(at(0)), ApiAction::WaitUntil(later(instant(0), FIRST_PENDING_DELAY)));
    report_container(&mut state, ContainerState::Running { since: wall(0) });
    assert_eq!(state.next_api_action(at(0)), ApiAction::WriteStatus);
}

#[test]
fn a_ready_sandbox_is_written_with_the_first_container_or_after_a_delay() {
    let mut state = first_seen(object(1, json!({}), json!({})), InBackend::No, 0);
    write_status(&mut state, 2);
    let mut report = PodReport::default();
    report.sandbox_ready = true;
    state.handle_report(report, &[], at(1));
    let due = later(instant(1), MINOR_CHANGE_DELAY);
    assert_eq!(
        [state.next_api_action(at(1)), state.next_api_action(Now { instant: due, ..at(3) })],
        [ApiAction::WaitUntil(due), ApiAction::WriteStatus]
    );
    report_container(&mut state, ContainerState::Waiting(Some(Cause::new("ErrImagePull", ""))));
    assert_eq!(state.next_api_action(at(1)), ApiAction::WriteStatus);
}

#[test]
fn a_warning_ends_the_delay_of_the_first_status() {
    let mut state = first_seen(object(1, json!({}), json!({})), InBackend::No, 0);
    state.end_write_delays();
    assert_eq!((state.next_api_action(at(0)), state.awaits_first_status()), (ApiAction::WriteStatus, true));
    write_status(&mut state, 2);
    assert!(!state.awaits_first_status());
}

#[test]
fn a_prompt_deletion_costs_one_status_write() {
    let (mut state, status) = running();
    let mut metadata = deleted(30, 35);
    metadata["generation"] = 2.into();
    update(&mut state, object(11, metadata, status), 5);
    let mut report = PodReport::default();
    let exit = ContainerState::Terminated(Box::new(Exit::new(0, wall(0), wall(6))));
    report.containers = vec![ContainerReport::new("main", exit.clone())];
    state.handle_report(report, &[], at(6));
    assert_eq!(state.next_api_action(at(6)), ApiAction::WaitUntil(later(instant(5), MINOR_CHANGE_DELAY)));
    report_container(&mut state, exit);
    assert_eq!(write_status(&mut state, 12)["observedGeneration"], 2);
    state.handle_removed();
    assert_eq!(state.next_api_action(at(6)), ApiAction::Delete);
}

#[test]
fn echoes_and_changes_without_meaning_cause_no_work() {
    let (mut state, status) = running();
    update(&mut state, object(5, json!({}), json!({"phase": "Pending"})), 2);
    update(&mut state, object(11, json!({"finalizers": ["a/b"]}), status.clone()), 2);
    assert_eq!(actions(&state, 2), IDLE);
    update(&mut state, object(12, json!({"labels": {"a": "b"}}), status), 2);
    assert_eq!(state.next_backend_action(at(2)), BackendAction::Apply);
}

#[test]
fn a_status_that_someone_overwrote_is_restored() {
    let (mut state, status) = running();
    let mut overwritten = status.clone();
    overwritten["conditions"][2]["status"] = "False".into();
    update(&mut state, object(11, json!({}), overwritten), 2);
    assert_eq!(state.next_api_action(at(2)), ApiAction::WriteStatus);
    assert_eq!(write_status(&mut state, 12), status);
}

#[test]
fn deletion_stops_then_writes_the_status_then_removes_then_deletes() {
    let (mut state, status) = running();
    update(&mut state, object(11, deleted(30, 35), status), 5);
    assert_eq!((actions(&state, 5), state.stop_by()), ((BackendAction::Apply, ApiAction::Idle), Some(instant(35))));
    state.begin_apply();
    report_container(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, wall(0), wall(6)))));
    assert_eq!(actions(&state, 6), (BackendAction::Idle, ApiAction::WriteStatus));
    assert_eq!(write_status(&mut state, 12)["phase"], "Succeeded");
    assert_eq!(actions(&state, 6), (BackendAction::Remove, ApiAction::Idle));
    state.handle_removed();
    assert_eq!(actions(&state, 6), (BackendAction::Idle, ApiAction::Delete));
}

/// The status of a pod that has ended.
fn final_status() -> Value {
    let (mut state, _) = running();
    report_container(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, wall(0), wall(1)))));
    write_status(&mut state, 11)
}

#[test]
fn a_deletion_that_was_cut_between_its_two_writes_is_repeated_once() {
    let cut = || object(12, deleted(0, 5), final_status());
    let seen_cut_after = |metadata| {
        let mut state = first_seen(object(11, metadata, final_status()), InBackend::No, 2);
        update(&mut state, cut(), 5);
        state
    };
    // The last is cut while the node itself deletes the pod.
    for mut state in [first_seen(cut(), InBackend::No, 5), seen_cut_after(json!({})), seen_cut_after(deleted(30, 32))] {
        assert_eq!(state.next_api_action(at(5)), ApiAction::WaitUntil(instant(7)));
        assert_eq!(state.next_api_action(at(7)), ApiAction::Delete);
        state.handle_deletion(DeletionStage::Accepted, at(7));
        update(&mut state, cut(), 8);
        assert_eq!(actions(&state, 60), IDLE);
    }
}

#[test]
fn a_pod_that_only_finalizers_keep_is_not_deleted_again() {
    let mut metadata = deleted(0, 5);
    metadata["finalizers"] = json!(["a/b"]);
    assert_eq!(actions(&first_seen(object(12, metadata, final_status()), InBackend::No, 5), 60), IDLE);
}

#[test]
fn a_held_stop_keeps_its_deadline_and_a_forced_deletion_is_never_held() {
    for (grace, expected) in [(30, None), (0, Some(instant(5)))] {
        let (mut state, status) = running();
        state.set_overrides(|overrides| overrides.hold_stop = true, at(1));
        update(&mut state, object(11, deleted(grace, 5 + grace), status), 5);
        state.begin_apply();
        assert_eq!(state.desired_stop(), expected);
        state.set_overrides(|overrides| overrides.hold_stop = false, at(9));
        assert_eq!(state.next_backend_action(at(9)) == BackendAction::Apply, expected.is_none());
        assert_eq!(state.desired_stop(), Some(instant(5 + grace)));
    }
}

#[test]
fn failing_a_pod_spares_only_a_pod_that_had_ended_by_itself_in_time() {
    for (policy, ended_at, expected) in
        [("Never", 9, Phase::Succeeded), ("Never", 11, Phase::Failed), ("Always", 9, Phase::Failed)]
    {
        let mut pod = object(1, json!({}), json!({}));
        pod.spec.as_mut().unwrap().restart_policy = Some(policy.into());
        let mut state = first_seen(pod, InBackend::No, 0);
        state.set_overrides(|overrides| overrides.fail = Some((Cause::new("Late", ""), wall(10))), at(20));
        report_container(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, wall(0), wall(ended_at)))));
        assert_eq!(state.phase, expected);
    }
}

#[test]
fn an_old_version_does_not_revive_a_pod_that_a_write_found_gone() {
    let (mut state, _) = running();
    state.handle_deletion(DeletionStage::NotFound, at(5));
    state.handle_removed();
    update(&mut state, object(11, json!({"labels": {"a": "b"}}), json!({"phase": "Pending"})), 6);
    assert_eq!((actions(&state, 6), state.deletion_stage()), (IDLE, Some(DeletionStage::NotFound)));
}

#[test]
fn a_failed_call_leaves_no_reason_on_a_pod_that_ran_anyway() {
    let (mut state, _) = running();
    state.handle_apply_error(Cause::new(Cause::PROVIDER_FAILED, "timed out"), ErrorKind::Retry);
    report_container(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, wall(0), wall(6)))));
    assert_eq!(write_status(&mut state, 11).get("reason"), None);
}

#[test]
fn a_pod_that_ended_before_a_deletion_that_the_node_missed_was_not_deleted_before_its_end() {
    for (ended_at, expected) in [(39, false), (91, true)] {
        let mut pod = object(11, deleted(60, 100), running().1);
        pod.spec.as_mut().unwrap().restart_policy = Some("Never".into());
        let mut state = first_seen(pod, InBackend::Yes, 90);
        report_container(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, wall(0), wall(ended_at)))));
        assert_eq!(state.was_deleted_before_end(), expected);
    }
}

#[test]
fn a_stop_deadline_only_shortens() {
    let (mut state, status) = running();
    for (grace, now, expected) in [(60, 0, 60), (60, 3, 60), (2, 4, 6)] {
        update(&mut state, object(11, deleted(grace, now + grace), status.clone()), now);
        assert_eq!(state.stop_by(), Some(instant(expected)));
    }
}

#[test]
fn a_grace_period_that_began_before_the_node_started_is_not_renewed() {
    let state = first_seen(object(11, deleted(60, 100), running().1), InBackend::Yes, 90);
    assert_eq!(state.stop_by(), Some(instant(100)));
}

#[test]
fn a_pod_that_the_backend_does_not_stop_is_removed_by_force() {
    let (mut state, status) = running();
    update(&mut state, object(11, deleted(1, 1), status), 0);
    state.begin_apply();
    assert_eq!(state.next_backend_action(at(2)), BackendAction::WaitUntil(instant(31)));
    assert_eq!(state.next_backend_action(at(31)), BackendAction::Remove);
    state.handle_removed();
    assert_eq!(write_status(&mut state, 12)["containerStatuses"][0]["state"]["terminated"]["exitCode"], 137);
}

#[test]
fn a_step_of_the_wall_clock_moves_no_deadline() {
    for step in [3600, -3600] {
        let (mut state, status) = running();
        update(&mut state, object(11, deleted(30, 35), status.clone()), 5);
        state.begin_apply();
        let now = at(6).stepped(step);
        let echo = PodUpdate::new(object(12, deleted(30, 35), status), CONDITIONS).unwrap();
        state.handle_update(echo, UpdateSource::List, now);
        assert_eq!(state.next_backend_action(now), BackendAction::WaitUntil(instant(65)));
        assert_eq!(state.desired_stop().map(|deadline| now.wall_of(deadline)), Some(at(35).stepped(step).wall));
        assert_eq!(state.next_backend_action(at(65).stepped(step)), BackendAction::Remove);
    }
}

#[test]
fn a_backends_verdict_stands_over_the_exit_codes() {
    for (code, verdict, expected) in [(0, Verdict::Failed, Phase::Failed), (3, Verdict::Succeeded, Phase::Succeeded)] {
        let ((mut state, _), mut report) = (running(), PodReport::default());
        let exit = ContainerState::Terminated(Box::new(Exit::new(code, wall(0), wall(6))));
        (report.containers, report.verdict) = (vec![ContainerReport::new("main", exit)], Some(Verdict::Open));
        state.handle_report(report.clone(), &[], at(6));
        assert_eq!((state.phase, state.is_terminated()), (Phase::Running, false));
        (report.finished, report.verdict) = (true, Some(verdict));
        state.handle_report(report, &[], at(7));
        assert_eq!((state.phase, state.next_backend_action(at(7))), (expected, BackendAction::Idle));
    }
}

#[test]
fn a_finished_pod_is_never_applied_again() {
    let (mut state, _) = running();
    report_container(&mut state, ContainerState::Terminated(Box::new(Exit::new(3, wall(0), wall(6)))));
    let status = write_status(&mut state, 11);
    report_container(&mut state, ContainerState::Running { since: wall(7) });
    assert_eq!(state.phase, Phase::Failed);
    let mut restarted = first_seen(object(11, json!({}), status.clone()), InBackend::Yes, 8);
    for state in [&mut state, &mut restarted] {
        assert_eq!(actions(state, 8), (BackendAction::Acknowledge, ApiAction::Idle));
        state.handle_acknowledged();
        assert_eq!(actions(state, 8), IDLE);
    }
    update(&mut restarted, object(12, json!({"labels": {"a": "b"}}), status), 9);
    assert_eq!(restarted.next_backend_action(at(9)), BackendAction::Idle);
}

#[test]
fn a_temporary_failure_is_shown_and_retried_and_a_permanent_one_fails_the_pod() {
    let mut state = first_seen(object(1, json!({}), json!({})), InBackend::No, 0);
    state.begin_apply();
    state.handle_apply_error(Cause::new(Cause::PROVIDER_FAILED, "busy"), ErrorKind::Retry);
    assert_eq!(actions(&state, 0), (BackendAction::Apply, ApiAction::WriteStatus));
    let status = write_status(&mut state, 2);
    assert_eq!([&status["phase"], &status["reason"], &status["message"]], ["Pending", "ProviderFailed", "busy"]);

    state.begin_apply();
    state.handle_apply_error(Cause::new(Cause::PROVIDER_FAILED, "never"), ErrorKind::Rejected);
    assert_eq!(state.next_backend_action(at(1)), BackendAction::Remove);
    state.handle_removed();
    let status = write_status(&mut state, 3);
    assert_eq!([&status["phase"], &status["reason"], &status["message"]], ["Failed", "ProviderFailed", "never"]);
}

#[test]
fn a_pod_that_someone_else_has_failed_is_stopped_and_stays_failed() {
    let (mut state, mut status) = running();
    status["phase"] = "Failed".into();
    update(&mut state, object(11, json!({}), status), 5);
    assert_eq!((state.next_backend_action(at(5)), state.stop_by()), (BackendAction::Apply, Some(instant(35))));
    report_container(&mut state, ContainerState::Terminated(Box::new(Exit::new(0, wall(0), wall(6)))));
    assert_eq!(write_status(&mut state, 12)["phase"], "Failed");
}

#[test]
fn a_change_that_comes_during_a_retry_is_applied_after_it() {
    let (mut state, status) = running();
    state.handle_apply_error(Cause::new(Cause::PROVIDER_FAILED, "busy"), ErrorKind::Retry);
    state.begin_apply();
    update(&mut state, object(11, json!({"labels": {"a": "b"}}), status), 2);
    state.handle_applied();
    assert_eq!((state.next_backend_action(at(2)), state.fault()), (BackendAction::Apply, None));
    state.begin_apply();
    state.handle_applied();
    assert_eq!(state.next_backend_action(at(2)), BackendAction::Idle);
}

#[test]
fn a_held_start_shows_its_message_and_keeps_the_pod_from_the_backend() {
    let mut state = first_seen(object(1, json!({}), json!({})), InBackend::No, 0);
    state.set_overrides(|overrides| overrides.hold_start = Some(Cause::new("Queued", "behind q")), at(0));
    assert_eq!(state.next_backend_action(at(0)), BackendAction::Idle);
    let status = write_status(&mut state, 2);
    assert_eq!([&status["reason"], &status["message"]], ["Queued", "behind q"]);
    state.set_overrides(|overrides| overrides.hold_start = None, at(1));
    assert_eq!(actions(&state, 1), (BackendAction::Apply, ApiAction::WriteStatus));
}

#[test]
fn an_extensions_condition_is_written_restored_and_adopted() {
    let (mut state, without) = running();
    state.set_overrides(|overrides| overrides.set_condition(CONDITIONS[0], "7".into()), at(1));
    let status = write_status(&mut state, 11);
    let expected = json!({"type": CONDITIONS[0], "status": "True", "message": "7", "lastTransitionTime": wall(0)});
    assert_eq!(status["conditions"][5], expected);
    update(&mut state, object(12, json!({}), status.clone()), 2);
    assert_eq!(actions(&state, 2), IDLE);
    update(&mut state, object(13, json!({}), without), 2);
    assert_eq!(write_status(&mut state, 14), status);
    assert_eq!(first_seen(object(14, json!({}), status), InBackend::Yes, 9).overrides(), state.overrides());
}

/// Every pod has one, so a field that few pods need belongs in a box.
#[test]
fn the_state_stays_small() {
    assert!(size_of::<PodState>() <= 256, "{} bytes", size_of::<PodState>());
}
