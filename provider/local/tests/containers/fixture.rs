//! One pod on a backend of its own, running the machine's programs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use outrigger_contract::{
    Access, AttemptId, Backend, ContainerSpec, Event, Image, LogRequest, Manifest, PodReport, PodUid, Process,
    Reporter, Runtime, Sandbox, SandboxSpec, Streams,
};
use outrigger_local::Local;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, from_value, json};
use tokio::io::AsyncReadExt;

pub(crate) const OUTPUT: Streams = Streams { stdin: false, stdout: true, stderr: false, tty: false };

#[derive(Default)]
pub(crate) struct Events(pub(crate) Mutex<Vec<Event>>);

impl Reporter for Events {
    fn report(&self, _: PodReport) {}

    fn event(&self, event: Event) {
        self.0.lock().push(event);
    }
}

pub(crate) struct Fixture {
    pub(crate) local: Local,
    pub(crate) sandbox: Arc<dyn Sandbox>,
    pub(crate) uid: PodUid,
    pub(crate) events: Arc<Events>,
    pub(crate) root: PathBuf,
    spec: SandboxSpec,
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub(crate) fn open(root: &std::path::Path) -> Local {
    Local::open(root, from_value(json!({"network": "none", "allowHostImage": true})).unwrap()).unwrap()
}

/// Attempt 0 of a container that runs `script`.
pub(crate) fn sh(name: &str, script: &str, mut fields: Value) -> ContainerSpec {
    (fields["name"], fields["image"]) = (name.into(), Image::HOST.into());
    let attempt = AttemptId { container: name.into(), number: 0 };
    let mut spec = ContainerSpec::new(attempt, from_value(fields).unwrap(), Image::new(Image::HOST));
    spec.argv = ["sh", "-c", script].map(Into::into).into();
    spec
}

/// The machine's processes that have `word` as an argument.
pub(crate) fn processes_with(word: &str) -> usize {
    let lines = std::fs::read_dir("/proc").unwrap().flatten().flat_map(|it| std::fs::read(it.path().join("cmdline")));
    lines.filter(|line| line.split(|byte| *byte == 0).any(|argument| argument == word.as_bytes())).count()
}

/// A time for `sleep` that no other process of the machine has as an argument.
pub(crate) fn unique_seconds() -> String {
    format!("600.{}{}", std::process::id(), jiff::Timestamp::now().subsec_nanosecond())
}

pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    while !holds().await {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// A process's exit code and output.
pub(crate) async fn finish(mut process: Process) -> (i32, String) {
    let (mut text, mut stdout) = (String::new(), process.stdout.take().unwrap());
    let (code, read) = tokio::join!(process.exit, stdout.read_to_string(&mut text));
    read.unwrap();
    (code.unwrap(), text)
}

impl Fixture {
    pub(crate) async fn new(root: PathBuf, mut fields: Value) -> Self {
        fields["containers"] = json!([]);
        let pod = json!({"metadata": {"uid": "u", "namespace": "n", "name": "p"}, "spec": fields});
        let events = Arc::new(Events::default());
        let spec = SandboxSpec::new(Manifest::new(from_value(pod).unwrap()).unwrap(), "box".into(), events.clone());
        let local = open(&root);
        let sandbox = local.sandbox(&spec).await.unwrap();
        Self { local, sandbox, uid: spec.manifest.id().uid.clone(), events, root, spec }
    }

    /// Goes on as the node's next process would.
    pub(crate) async fn reopen(&mut self) {
        self.local = open(&self.root);
        self.sandbox = self.local.sandbox(&self.spec).await.unwrap();
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.join("pods/u").join(name)
    }

    pub(crate) fn record(&self, name: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    pub(crate) fn kill_shim(&self) {
        let shim = Pid::from_raw(self.record("shim.json")["pid"].as_i64().unwrap() as i32).unwrap();
        kill_process(shim, Signal::KILL).unwrap();
    }

    pub(crate) async fn start(&self, spec: ContainerSpec) -> AttemptId {
        self.sandbox.start(&spec).await.unwrap();
        spec.attempt
    }

    pub(crate) async fn log(&self, attempt: &AttemptId) -> String {
        let batches = self.local.logs(&self.uid, attempt, LogRequest::default()).await.unwrap();
        let records = batches.try_concat().await.unwrap();
        records.iter().map(|record| String::from_utf8_lossy(&record.text)).collect()
    }

    /// The log of a container that has run to its end.
    pub(crate) async fn output(&self, spec: ContainerSpec) -> String {
        let attempt = self.start(spec).await;
        self.sandbox.wait(&attempt).await.unwrap();
        self.log(&attempt).await
    }

    pub(crate) async fn exec(&self, attempt: &AttemptId, script: &str, streams: Streams) -> Process {
        self.local.exec(&self.uid, attempt, &["sh", "-c", script].map(Into::into), streams).await.unwrap()
    }

    pub(crate) async fn remove(&self) {
        self.local.remove(&self.uid).await.unwrap();
    }
}
