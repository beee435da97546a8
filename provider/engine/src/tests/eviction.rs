//! Eviction of a pod that is over a limit on local storage.

use super::*;

const VOLUME_MESSAGE: &str = "Usage of EmptyDir volume \"v\" exceeds the limit \"1Ki\". ";

fn with_size_limit() -> Value {
    single_with_volume("Always", json!({"emptyDir": {"sizeLimit": "1Ki"}}))
}

fn fill_volume(state: &mut HostState) {
    state.disk_usage.volumes.insert("v".into(), 1025);
}

fn assert_evicted(fixture: &Fixture) {
    assert_eq!(
        (fixture.report().fault, fixture.report().finished),
        (Some(Cause::new("Evicted", VOLUME_MESSAGE)), true)
    );
}

#[tokio::test(start_paused = true)]
async fn each_limit_evicts_with_the_kubelets_message() {
    let limited = |name, limit| container(name, json!({"resources": {"limits": {"ephemeral-storage": limit}}}));
    let mut spec = with_size_limit();
    spec["containers"] = json!([limited("a", "2Ki"), limited("b", "4Ki")]);
    let cases = [
        ([1024, 2048, 3072], None),
        ([1025, 9000, 0], Some(VOLUME_MESSAGE)),
        ([1024, 2049, 3072], Some("Pod ephemeral local storage usage exceeds the total limit of containers 6Ki. ")),
        ([0, 2049, 0], Some("Container a exceeded its local ephemeral storage limit \"2Ki\". ")),
    ];
    for ([volume, a, b], message) in cases {
        let fixture = Fixture::start(spec.clone()).await;
        fixture.state().disk_usage.volumes.insert("v".into(), volume);
        fixture.state().disk_usage.containers.extend([("a".into(), a), ("b".into(), b)]);
        fixture.advance(10.0).await;
        assert_eq!(fixture.report().fault, message.map(|message| Cause::new("Evicted", message)));
        assert_eq!(fixture.events("Evicted"), Vec::from_iter(message));
        assert_eq!(fixture.report().finished, message.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn an_evicted_pod_gets_one_second_for_its_hook_and_two_after_sigterm() {
    let mut spec = with_size_limit();
    spec["containers"][0]["lifecycle"] = json!({"preStop": {"sleep": {"seconds": 20}}});
    let fixture = Fixture::start_with(spec, |state| state.ignoring_sigterm.insert("main")).await;
    fill_volume(&mut fixture.state());
    fixture.advance(60.0).await;
    assert_eq!(fixture.timeline("start term kill"), ["0 start main/0", "11 term main", "13 kill main"]);
    assert_eq!(fixture.reasons()[3..], ["Evicted", "Killing"]);
    assert_eq!(fixture.summary("main"), "0 Error 137");
    assert_evicted(&fixture);
}

#[tokio::test(start_paused = true)]
async fn a_long_grace_period_does_not_let_a_deleted_pod_fill_the_disk() {
    let mut fixture = Fixture::start_with(with_size_limit(), |state| state.ignoring_sigterm.insert("main")).await;
    fixture.delete(3600).await;
    fill_volume(&mut fixture.state());
    fixture.advance(11.0).await;
    assert_evicted(&fixture);
}

#[tokio::test(start_paused = true)]
async fn an_evicted_pod_never_runs_again_whenever_the_node_restarts() {
    for tenths in 100..170 {
        let mut fixture = Fixture::start_with(with_size_limit(), fill_volume).await;
        fixture.state().ignoring_sigterm.insert("main");
        fixture.state().delays.extend([("record_eviction", 1.0), ("destroy", 1.0)]);
        // The API server is away, so the cluster keeps this status.
        let running = fixture.report();
        fixture.advance(f64::from(tenths) / 10.0).await;
        fixture.crash().await;
        fixture.recorder.reports.lock().clear();
        fixture.pod.prior = Some(running.into());
        fixture.state().disk_usage = DiskUsage::default();
        fixture.apply().await;
        fixture.advance(60.0).await;
        assert_eq!(fixture.calls("start"), ["start main/0"]);
        assert_evicted(&fixture);
    }
}

#[tokio::test(start_paused = true)]
async fn an_eviction_that_cannot_be_recorded_goes_ahead_and_is_recorded_once_there_is_room() {
    for fault in [Fault::Panic, Fault::HANG_FOR_EVER] {
        let fixture = Fixture::start_with(with_size_limit(), fill_volume).await;
        fixture.state().faults.push(("record_eviction", fault));
        fixture.advance(20.0).await;
        assert_evicted(&fixture);
        assert_eq!(fixture.state().eviction, fixture.report().fault);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_pod_that_can_be_evicted_is_measured() {
    let mut critical = with_size_limit();
    critical["priority"] = 2_000_000_000.into();
    let sources = [json!({}), json!({"sizeLimit": "0"}), json!({"sizeLimit": "1Ki", "medium": "Memory"})];
    let unlimited = sources.map(|source| single_with_volume("Always", json!({"emptyDir": source})));
    for spec in unlimited.into_iter().chain([critical]) {
        let fixture = Fixture::start_with(spec, fill_volume).await;
        fixture.advance(3600.0).await;
        assert_eq!(fixture.calls("disk_usage eviction"), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_measurement_evicts_nothing_and_an_unsupported_one_is_not_repeated() {
    for (error, calls, events) in [(Error::retry("torn"), 6, 6), (Error::unsupported("disk usage"), 1, 0)] {
        let fixture = Fixture::start_with(with_size_limit(), fill_volume).await;
        fixture.state().errors.insert("disk_usage", error);
        fixture.advance(60.0).await;
        assert_eq!((fixture.calls("disk_usage").len(), fixture.events("ProviderFailed").len()), (calls, events));
        assert_eq!(fixture.summary("main"), "0 ready");
    }
}

#[tokio::test(start_paused = true)]
async fn slow_measurements_take_a_tenth_of_the_time_however_many_pods_there_are() {
    for pods in [1, 20] {
        let fixture = Fixture::start_with(with_size_limit(), |state| state.delays.insert("disk_usage", 2.0)).await;
        for other in 1..pods {
            fixture.apply_another_pod(&format!("other{other}")).await;
        }
        fixture.advance(10_000.0).await;
        let seconds = 2 * fixture.calls("disk_usage").len();
        assert!((800..=1100).contains(&seconds), "{seconds} s with {pods} pods");
    }
}
