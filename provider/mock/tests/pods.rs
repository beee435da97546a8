//! The mock under the engine, on paused time.

#![allow(clippy::unwrap_used, reason = "a panic fails the test that it is in")]

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{
    Access, Backend, ContainerReport, ContainerState, DesiredPod, Event, Manifest, NodeFacts, PodReport, Provider,
    Reporter, Stop, Timestamp,
};
use outrigger_engine::Engine;
use outrigger_engine::kit::{Kit, MemoryInputs};
use outrigger_mock::{Mock, Settings};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

#[derive(Default)]
struct Reports(watch::Sender<PodReport>);

impl Reporter for Reports {
    fn report(&self, report: PodReport) {
        self.0.send_replace(report);
    }

    fn event(&self, _: Event) {}
}

impl Reports {
    async fn until(&self, reached: impl FnMut(&PodReport) -> bool) -> PodReport {
        let mut reports = self.0.subscribe();
        let report = timeout(Duration::from_secs(7200), reports.wait_for(reached)).await;
        report.unwrap_or_else(|_| panic!("stuck at {:?}", self.0.borrow())).unwrap().clone()
    }

    async fn main(&self, reached: impl Fn(&ContainerReport) -> bool) -> ContainerReport {
        let is_reached = |container: &ContainerReport| &*container.name == "main" && reached(container);
        self.until(|report| report.containers.iter().any(is_reached))
            .await
            .containers
            .into_iter()
            .find(is_reached)
            .unwrap()
    }
}

fn mock() -> Mock {
    Mock::new(&Settings::default(), "node").unwrap()
}

fn pod(annotations: &[(&str, &str)], mut spec: Value, mut main: Value) -> (DesiredPod, Arc<Reports>) {
    (main["name"], main["image"]) = ("main".into(), "app".into());
    spec["containers"] = json!([main]);
    let mut pod = json!({"metadata": {"name": "p", "namespace": "n", "uid": "u"}, "spec": spec});
    for (key, value) in annotations {
        pod["metadata"]["annotations"][format!("mock.outrigger/{key}")] = json!(value);
    }
    let (manifest, reports) = (Manifest::new(serde_json::from_value(pod).unwrap()).unwrap(), Arc::<Reports>::default());
    let inputs = Arc::new(MemoryInputs::new(NodeFacts::default()));
    (DesiredPod::new(manifest, Timestamp::now(), inputs, reports.clone()), reports)
}

async fn started(annotations: &[(&str, &str)], spec: Value, main: Value) -> (Engine<Mock>, DesiredPod, Arc<Reports>) {
    let (engine, (pod, reports)) = (Engine::new(mock()), pod(annotations, spec, main));
    engine.apply(pod.clone()).await.unwrap();
    (engine, pod, reports)
}

#[tokio::test(start_paused = true)]
async fn the_mock_keeps_the_contract() {
    let kit = Kit::new("app").adapt(|pod, code| {
        pod.metadata.annotations = code.map(|code| [("mock.outrigger/exit-code".into(), code.to_string())].into());
    });
    for findings in [kit.check_runtime(mock()).await, kit.check_restart(|| Ok(mock())).await] {
        assert!(findings.failed.is_empty() && findings.skipped.is_empty(), "{findings:#?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_kit_fails_a_backend_that_loses_exit_codes() {
    let kit = Kit::new("app").adapt(|pod, _| {
        pod.metadata.annotations = Some([("mock.outrigger/exit-code".into(), "0".into())].into());
    });
    let failed: Vec<_> = kit.check_runtime(mock()).await.failed.into_iter().map(|(name, _)| name).collect();
    for name in ["an_attempt_starts_once", "a_pod_ends_with_its_code_and_for_good", "a_pod_restarts_by_its_policy"] {
        assert!(failed.contains(&name), "{failed:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_starts_late_runs_and_ends_with_its_code() {
    let inits = json!([{"name": "init", "image": "a"}, {"name": "side", "image": "a", "restartPolicy": "Always"}]);
    let spec = json!({"restartPolicy": "Never", "initContainers": inits});
    let absent = json!({"envFrom": [{"secretRef": {"name": "absent"}}]});
    let begun = Instant::now();
    let (_engine, _, reports) =
        started(&[("start-after", "20s"), ("run-for", "1m"), ("exit-code", "7")], spec, absent).await;
    reports.main(|main| main.ready).await;
    assert_eq!(begun.elapsed().as_secs(), 20);
    reports.until(|report| report.finished).await;
    assert_eq!(begun.elapsed().as_secs(), 80);
    assert!(matches!(reports.main(|_| true).await.state, ContainerState::Terminated(exit) if exit.code == 7));
}

#[tokio::test(start_paused = true)]
async fn a_deletion_cuts_a_slow_start_short() {
    let begun = Instant::now();
    let (engine, mut pod, reports) = started(&[("start-after", "1h")], json!({}), json!({})).await;
    reports.until(|report| report.sandbox_ready).await;
    pod.stop = Some(Stop::by(Timestamp::now() + Duration::from_secs(30)));
    engine.apply(pod).await.unwrap();
    reports.until(|report| report.finished).await;
    assert_eq!(begun.elapsed().as_secs(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_slow_stop_ends_by_itself_or_with_the_grace_period() {
    for (delay, code) in [("10s", 0), ("1h", 137)] {
        let (engine, mut pod, reports) = started(&[("stop-after", delay)], json!({}), json!({})).await;
        reports.main(|main| main.ready).await;
        let begun = Instant::now();
        pod.stop = Some(Stop::by(Timestamp::now() + Duration::from_secs(600)));
        engine.apply(pod).await.unwrap();
        reports.until(|report| report.finished).await;
        assert!(matches!(reports.main(|_| true).await.state, ContainerState::Terminated(exit) if exit.code == code));
        assert_eq!(begun.elapsed().as_secs() == 10, code == 0);
    }
}

#[tokio::test(start_paused = true)]
async fn usage_follows_the_latest_annotations_and_no_counter_falls() {
    let main = json!({"resources": {"requests": {"cpu": "2"}}});
    let (engine, first, reports) = started(&[("cpu", "50%"), ("memory", "1Gi")], json!({}), main.clone()).await;
    reports.main(|main| main.ready).await;
    let quieter = pod(&[("cpu", "100m")], json!({}), main).0;
    let mut readings = Vec::new();
    for pods in [vec![first.manifest], vec![quieter.manifest], vec![]] {
        tokio::time::sleep(Duration::from_secs(100)).await;
        let report = engine.usage_of_node("node", &pods).await.unwrap();
        let container = report.pods.first().map(|pod| pod.containers[0].usage);
        readings.push((report.node.cpu.as_secs(), container.map(|it| (it.cpu.as_secs(), it.working_set_bytes >> 20))));
    }
    assert_eq!(readings, [(0, Some((100, 1024))), (20, Some((110, 8))), (30, None)]);
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_probe_and_hook_passes() {
    let main = json!({
        "startupProbe": {"grpc": {"port": 1}},
        "livenessProbe": {"exec": {"command": ["false"]}},
        "readinessProbe": {"httpGet": {"port": 1, "scheme": "HTTPS"}},
        "lifecycle": {"postStart": {"httpGet": {"port": 1, "scheme": "HTTPS"}}},
    });
    let (_engine, _, reports) = started(&[], json!({}), main).await;
    let ready = reports.main(|main| main.ready).await;
    tokio::time::sleep(Duration::from_secs(600)).await;
    assert_eq!((ready.attempt, reports.main(|_| true).await), (0, ready));
}

#[tokio::test(start_paused = true)]
async fn only_the_named_probe_fails() {
    let probe = json!({"tcpSocket": {"port": 1}});
    let main = json!({"livenessProbe": probe, "readinessProbe": probe});
    let (_unready, _, unready) = started(&[("fail-probe", "readiness")], json!({}), main.clone()).await;
    let (_dying, _, dying) = started(&[("fail-probe", "liveness")], json!({}), main).await;
    dying.main(|main| main.attempt == 3).await;
    let main = unready.main(|_| true).await;
    assert_eq!((main.started, main.ready, main.attempt), (true, false, 0));
}

#[tokio::test(start_paused = true)]
async fn a_bad_annotation_fails_the_pod() {
    let (_engine, _, reports) = started(&[("run-for", "soon")], json!({}), json!({})).await;
    let fault = reports.until(|report| report.finished).await.fault.unwrap();
    assert!(fault.message.contains("mock.outrigger/run-for"), "{fault:?}");
}

#[tokio::test(start_paused = true)]
async fn a_restarted_node_adopts_a_pod_unchanged() {
    let spec = json!({"initContainers": [{"name": "init", "image": "a"}]});
    let (first, before, reports) = started(&[("start-after", "1m")], spec.clone(), json!({})).await;
    reports.main(|main| main.ready).await;
    let mut prior = reports.until(|_| true).await;
    prior.ips = vec![[5, 6, 7, 8].into()];
    first.remove(&before.manifest.id().uid).await.unwrap();

    let (second, (mut after, reports)) = (Engine::new(mock()), pod(&[("start-after", "spoilt")], spec, json!({})));
    after.prior = Some(prior.clone().into());
    second.apply(after).await.unwrap();
    tokio::time::sleep(Duration::from_secs(600)).await;
    assert_eq!(reports.until(|_| true).await, prior);
}

#[tokio::test(start_paused = true)]
async fn any_port_answers_http() {
    let (engine, pod, reports) = started(&[], json!({}), json!({})).await;
    reports.main(|main| main.ready).await;
    let (mut connection, mut answer) = (engine.dial(&pod.manifest.id().uid, None, 8080).await.unwrap(), String::new());
    connection.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").await.unwrap();
    connection.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200 OK\r\n") && answer.ends_with("\r\n\r\nmock: n/p port 8080\n"), "{answer}");
}
