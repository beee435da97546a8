//! The engine's rules, each shown on simulated time with one pod on a scripted runtime.

mod adoption;
mod launch;
mod lifecycle;
mod probes;
mod properties;
mod stopping;
mod world;

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::*;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use self::world::{Facts, Scripted, World};
use crate::Engine;
use crate::kit::MemoryInputs;

/// What the node hears of the pod.
struct Heard {
    world: Arc<World>,
    reports: Mutex<Vec<PodReport>>,
    events: Mutex<Vec<Cause>>,
}

impl Reporter for Heard {
    fn report(&self, report: PodReport) {
        let (mut reports, mut facts) = (self.reports.lock(), self.world.facts());
        if report.finished && facts.running().next().is_some() {
            facts.violations.push("finished while a container runs".into());
        }
        if !report.finished && reports.last().is_some_and(|last| last.finished) {
            facts.violations.push("finished was taken back".into());
        }
        reports.push(report);
    }

    fn event(&self, event: Event) {
        self.events.lock().push(event.cause);
    }
}

struct Rig {
    world: Arc<World>,
    engine: Engine<Scripted>,
    heard: Arc<Heard>,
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

fn manifest(spec: &Value) -> Manifest {
    let pod = json!({"metadata": {"uid": "u", "namespace": "ns", "name": "p"}, "spec": spec});
    Manifest::new(serde_json::from_value(pod).unwrap()).unwrap()
}

fn data(key: &str, value: &'static str) -> Data {
    let mut data = Data::default();
    data.entries.insert(key.into(), Sensitive(value.into()));
    data
}

impl Rig {
    /// A pod that has not been applied yet.
    fn new(spec: Value) -> Self {
        let world = World::new();
        let init = spec["initContainers"].as_array().into_iter().flatten();
        world.facts().init =
            init.map(|it| (it["name"].as_str().unwrap().into(), it["restartPolicy"] == "Always")).collect();
        let heard = Arc::new(Heard { world: world.clone(), reports: Mutex::default(), events: Mutex::default() });
        let inputs = Arc::new(MemoryInputs::new(NodeFacts::default()));
        let pod = DesiredPod::new(manifest(&spec), Timestamp::now(), inputs.clone(), heard.clone());
        Self { engine: Engine::new(Scripted(world.clone())), world, heard, inputs, spec, pod }
    }

    async fn start(spec: Value) -> Self {
        Self::start_with(spec, |_| ()).await
    }

    async fn start_with<T>(spec: Value, prepare: impl FnOnce(&mut Facts) -> T) -> Self {
        let rig = Self::new(spec);
        prepare(&mut rig.facts());
        rig.apply().await;
        rig
    }

    fn facts(&self) -> MutexGuard<'_, Facts> {
        self.world.facts()
    }

    /// Lets simulated time go by, and one millisecond more for what is due just then.
    async fn pass(&self, seconds: f64) {
        tokio::time::sleep(Duration::from_secs_f64(seconds) + Duration::from_millis(1)).await;
        assert_eq!(self.facts().violations, [""; 0], "after {:#?}", self.timeline(""));
    }

    async fn apply(&self) {
        self.engine.apply(self.pod.clone()).await.unwrap();
        self.pass(0.0).await;
    }

    async fn edit(&mut self, change: impl FnOnce(&mut Value)) {
        change(&mut self.spec);
        self.pod.manifest = manifest(&self.spec);
        self.apply().await;
    }

    async fn delete(&mut self, grace: u64) {
        self.pod.stop = Some(Stop::by(Timestamp::now() + Duration::from_secs(grace)));
        self.apply().await;
    }

    async fn exit(&self, name: &str, code: i32) {
        self.world.exit(name, code);
        self.pass(0.0).await;
    }

    /// Ends the node's process. The next `apply` goes to a new one, with the last report as the cluster's status.
    async fn crash(&mut self) {
        self.engine = Engine::new(Scripted(self.world.clone()));
        self.pod.prior = self.heard.reports.lock().last().cloned().map(Arc::new);
        self.pass(0.0).await;
    }

    /// The calls that begin with one of the space-separated `verbs`.
    fn calls(&self, verbs: &str) -> Vec<String> {
        self.timeline(verbs).iter().map(|call| call.split_once(' ').unwrap().1.into()).collect()
    }

    /// The same, each after its time in seconds.
    fn timeline(&self, verbs: &str) -> Vec<String> {
        let calls = self.facts().calls.clone().into_iter();
        let wanted = calls.filter(|(_, call)| verbs.split(' ').any(|verb| call.starts_with(verb)));
        wanted.map(|(at, call)| format!("{} {call}", (at.as_millis() / 100) as f64 / 10.0)).collect()
    }

    fn report(&self) -> PodReport {
        self.heard.reports.lock().last().cloned().unwrap_or_default()
    }

    fn status(&self, name: &str) -> ContainerReport {
        let found = self.report().containers.into_iter().find(|container| &*container.name == name);
        found.unwrap_or(ContainerReport::new(name, ContainerState::Waiting(None)))
    }

    /// A container in a few words: `1 ready, last Error 2`.
    fn shows(&self, name: &str) -> String {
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
        self.heard.events.lock().iter().map(|event| event.reason.to_string()).collect()
    }

    fn events(&self, reason: &str) -> Vec<String> {
        self.heard.events.lock().iter().filter(|it| &*it.reason == reason).map(|it| it.message.to_string()).collect()
    }
}
