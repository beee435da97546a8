//! What a kubelet would never show is not shown.

use super::*;

/// Whether any report since the one numbered `first` has had `main` ready, and whether any has had it unready.
fn readiness_since(recorder: &Recorder, first: usize) -> (bool, bool) {
    let reports = recorder.reports.lock();
    let mut ready = reports[first..].iter().map(|report| report.containers.iter().any(|container| container.ready));
    (ready.clone().any(|it| it), ready.any(|it| !it))
}

fn of_replica_set(fixture: &mut Fixture) {
    let mut pod = fixture.pod.manifest.to_json();
    pod["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r", "controller": true}]);
    fixture.pod.manifest = Manifest::from_json(pod).unwrap();
}

/// Replaces the pod with another of its ReplicaSet, on the same engine.
async fn replace(fixture: &Fixture) {
    fixture.remove().await.unwrap();
    fixture.state().attempts.clear();
    fixture.recorder.reports.lock().clear();
    fixture.apply().await;
}

#[tokio::test(start_paused = true)]
async fn a_container_that_has_crashed_at_once_must_run_for_a_second() {
    let fixture = Fixture::start(single("Always", json!({}))).await;
    assert_eq!(fixture.summary("main"), "0 ready");
    let first = fixture.recorder.reports.lock().len();
    fixture.exit("main", 1).await;
    fixture.advance(0.9).await;
    assert_eq!((fixture.summary("main"), fixture.calls("start").len()), ("0 Error 1".into(), 2));
    fixture.exit("main", 2).await;
    assert_eq!(fixture.summary("main"), "1 CrashLoopBackOff, last Error 2");
    fixture.advance(10.9).await;
    assert_eq!(readiness_since(&fixture.recorder, first), (false, true));
    fixture.advance(0.1).await;
    assert_eq!(fixture.summary("main"), "2 ready, last Error 2");
}

#[tokio::test(start_paused = true)]
async fn only_a_new_or_crashing_replica_set_waits() {
    let mut fixture = Fixture::new(single("Always", json!({})));
    of_replica_set(&mut fixture);
    fixture.apply().await;
    let time_to_ready = async || {
        let began = tokio::time::Instant::now();
        while !fixture.status("main").ready {
            fixture.advance(0.049).await;
        }
        began.elapsed().as_millis()
    };
    assert_eq!(time_to_ready().await, 200);
    replace(&fixture).await;
    assert_eq!(time_to_ready().await, 0);
    fixture.exit("main", 1).await;
    replace(&fixture).await;
    assert_eq!(time_to_ready().await, 1000);
    replace(&fixture).await;
    assert_eq!(time_to_ready().await, 0);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_held_where_the_status_is_the_only_record() {
    let fixture = Fixture::start_with(single("Always", json!({})), |state| state.keeps_no_record = true).await;
    fixture.exit("main", 1).await;
    assert_eq!(fixture.summary("main"), "1 ready, last Error 1");
}

#[tokio::test(start_paused = true)]
async fn a_pod_stays_ready_through_a_new_image_unless_that_is_slow_or_fails() {
    for (delay, fails, stays) in [(29.0, false, true), (31.0, false, false), (1.0, true, false)] {
        let mut fixture = Fixture::start(single("Always", json!({}))).await;
        fixture.state().delays.insert("image app:2", delay);
        fixture.state().errors.extend(fails.then(|| ("image app:2", Error::retry("absent"))));
        let first = fixture.recorder.reports.lock().len();
        fixture.edit(|spec| spec["containers"][0]["image"] = "app:2".into()).await;
        fixture.advance(delay).await;
        assert_eq!(readiness_since(&fixture.recorder, first), (!fails, !stays), "{delay}");
    }
}
