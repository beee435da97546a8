//! The engine's rules, each shown on simulated time with one pod on a fake runtime.

mod adoption;
mod clock_steps;
mod container_start;
mod eviction;
mod fake_runtime;
mod graceful_stop;
mod hangs;
mod held_status;
mod lifecycle;
mod panics;
mod probes;
mod properties;
mod resize;
mod restart_rules;

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::*;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use self::fake_runtime::{FakeHost, FakeRuntime, Fault, HostState};
use crate::Engine;
use crate::kit::MemoryInputs;
use crate::time::wall_clock;

/// Records the pod's reports and events.
struct Recorder {
    host: Arc<FakeHost>,
    reports: Mutex<Vec<PodReport>>,
    events: Mutex<Vec<Cause>>,
}

impl Reporter for Recorder {
    fn report(&self, report: PodReport) {
        let (mut reports, mut state) = (self.reports.lock(), self.host.state());
        if report.finished && state.running().next().is_some() {
            state.violations.push("finished while a container runs".into());
        }
        if !report.finished && reports.last().is_some_and(|last| last.finished) {
            state.violations.push("finished was taken back".into());
        }
        reports.push(report);
    }

    fn event(&self, event: Event) {
        let mut state = self.host.state();
        state.eviction_is_known |= &*event.cause.reason == "Evicted" && state.eviction.is_some();
        self.events.lock().push(event.cause);
    }
}

struct Fixture {
    host: Arc<FakeHost>,
    engine: Engine<FakeRuntime>,
    recorder: Arc<Recorder>,
    inputs: Arc<MemoryInputs>,
    spec: Value,
    pod: DesiredPod,
}

/// A container of the image `app:1`.
fn container(name: &str, mut fields: Value) -> Value {
    fields["name"] = name.into();
    fields.as_object_mut().unwrap().entry("image").or_insert("app:1".into());
    fields
}

fn plain(name: &str) -> Value {
    container(name, json!({}))
}

fn sidecar(name: &str) -> Value {
    container(name, json!({"restartPolicy": "Always"}))
}

fn exec(program: &str) -> Value {
    json!({"exec": {"command": [program]}})
}

/// The spec of a pod with the one container `main`.
fn single(policy: &str, fields: Value) -> Value {
    json!({"restartPolicy": policy, "containers": [container("main", fields)]})
}

/// The same, with the volume `v` from `source`.
fn single_with_volume(policy: &str, source: Value) -> Value {
    let mut spec = single(policy, json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}));
    spec["volumes"] = json!([source]);
    spec["volumes"][0]["name"] = "v".into();
    spec
}

/// A pod whose start makes every call to the runtime.
fn using_every_call() -> Value {
    let mut spec = single_with_volume("Never", json!({"emptyDir": {}}));
    spec["containers"][0]["imagePullPolicy"] = "Always".into();
    spec
}

fn manifest(spec: &Value) -> Manifest {
    let pod = json!({"metadata": {"uid": "u", "namespace": "ns", "name": "p"}, "spec": spec});
    Manifest::new(serde_json::from_value(pod).unwrap()).unwrap()
}

fn data(key: &str, value: &'static str) -> Data {
    let mut data = Data::default();
    data.entries.insert(key.into(), Sensitive(value.into()));
    data
}

impl Fixture {
    /// A pod that has not been applied yet.
    fn new(spec: Value) -> Self {
        let host = FakeHost::new();
        let init = spec["initContainers"].as_array().into_iter().flatten();
        host.state().init =
            init.map(|it| (it["name"].as_str().unwrap().into(), it["restartPolicy"] == "Always")).collect();
        let recorder = Arc::new(Recorder { host: host.clone(), reports: Mutex::default(), events: Mutex::default() });
        let inputs = Arc::new(MemoryInputs::new(NodeFacts::default()));
        let pod = DesiredPod::new(manifest(&spec), wall_clock(), inputs.clone(), recorder.clone());
        Self { engine: Engine::new(FakeRuntime(host.clone())), host, recorder, inputs, spec, pod }
    }

    async fn start(spec: Value) -> Self {
        Self::start_with(spec, |_| ()).await
    }

    async fn start_with<T>(spec: Value, prepare: impl FnOnce(&mut HostState) -> T) -> Self {
        let fixture = Self::new(spec);
        prepare(&mut fixture.state());
        fixture.apply().await;
        fixture
    }

    fn state(&self) -> MutexGuard<'_, HostState> {
        self.host.state()
    }

    /// Lets simulated time go by, and one millisecond more for what is due just then.
    async fn advance(&self, seconds: f64) {
        tokio::time::sleep(Duration::from_secs_f64(seconds) + Duration::from_millis(1)).await;
        let violations = self.state().violations.clone();
        assert_eq!(violations, [""; 0], "after {:#?}", self.timeline(""));
    }

    async fn apply(&self) {
        self.engine.apply(self.pod.clone()).await.unwrap();
        self.advance(0.0).await;
    }

    /// Applies a copy of the pod, with `name` as its UID and as the name of its container.
    async fn apply_another_pod(&self, name: &str) -> Arc<Recorder> {
        let mut pod = k8s::Pod::clone(&self.pod.manifest.parse());
        pod.metadata.uid = Some(name.into());
        pod.spec.as_mut().unwrap().containers[0].name = name.into();
        let recorder =
            Arc::new(Recorder { host: self.host.clone(), reports: Mutex::default(), events: Mutex::default() });
        let pod = DesiredPod::new(Manifest::new(pod).unwrap(), wall_clock(), self.inputs.clone(), recorder.clone());
        self.engine.apply(pod).await.unwrap();
        self.advance(0.0).await;
        recorder
    }

    async fn edit(&mut self, change: impl FnOnce(&mut Value)) {
        change(&mut self.spec);
        self.pod.manifest = manifest(&self.spec);
        self.apply().await;
    }

    async fn delete(&mut self, grace: u64) {
        self.pod.stop = Some(Stop::by(wall_clock() + Duration::from_secs(grace)));
        self.apply().await;
    }

    async fn remove(&self) -> Result<()> {
        self.engine.remove(&self.pod.manifest.id().uid).await
    }

    async fn exit(&self, name: &str, code: i32) {
        self.host.exit(name, code);
        self.advance(0.0).await;
    }

    /// Ends the node's process. The next `apply` goes to a new one, with the last report as the cluster's status.
    async fn crash(&mut self) {
        self.engine = Engine::new(FakeRuntime(self.host.clone()));
        self.pod.prior = self.recorder.reports.lock().last().cloned().map(Arc::new);
        self.advance(0.0).await;
    }

    /// The calls that begin with one of the space-separated `verbs`.
    fn calls(&self, verbs: &str) -> Vec<String> {
        self.timeline(verbs).iter().map(|call| call.split_once(' ').unwrap().1.into()).collect()
    }

    /// The same, each after its time in seconds.
    fn timeline(&self, verbs: &str) -> Vec<String> {
        let calls = self.state().calls.clone().into_iter();
        let wanted = calls.filter(|(_, call)| verbs.split(' ').any(|verb| call.starts_with(verb)));
        wanted.map(|(at, call)| format!("{} {call}", (at.as_millis() / 100) as f64 / 10.0)).collect()
    }

    fn report(&self) -> PodReport {
        self.recorder.reports.lock().last().cloned().unwrap_or_default()
    }

    fn status(&self, name: &str) -> ContainerReport {
        let found = self.report().containers.into_iter().find(|container| &*container.name == name);
        found.unwrap_or(ContainerReport::new(name, ContainerState::Waiting(None)))
    }

    /// A container in a few words: `1 ready, last Error 2`.
    fn summary(&self, name: &str) -> String {
        let status = self.status(name);
        let state = match &status.state {
            ContainerState::Waiting(cause) => cause.as_ref().map_or("waiting", |cause| &cause.reason).into(),
            ContainerState::Running { .. } if status.ready => "ready".into(),
            ContainerState::Running { .. } if status.started => "started".into(),
            ContainerState::Running { .. } => "running".into(),
            ContainerState::Terminated(exit) => format!("{} {}", exit.reason, exit.code),
        };
        let last = status.last.map(|exit| format!(", last {} {}", exit.reason, exit.code));
        format!("{} {state}{}", status.attempt, last.unwrap_or_default())
    }

    fn message(&self, name: &str) -> String {
        match self.status(name).state {
            ContainerState::Waiting(Some(cause)) => cause.message.into(),
            ContainerState::Terminated(exit) => exit.message.into(),
            state => panic!("{state:?} has no message"),
        }
    }

    fn reasons(&self) -> Vec<String> {
        self.recorder.events.lock().iter().map(|event| event.reason.to_string()).collect()
    }

    fn events(&self, reason: &str) -> Vec<String> {
        self.recorder.events.lock().iter().filter(|it| &*it.reason == reason).map(|it| it.message.to_string()).collect()
    }
}
