//! Containers that a test watches and controls through a folder of the machine, so with no node and no API server.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Case, Fields, Node, Pod, leftovers, scratch, until};

/// Notes its start, prints what it is told to, and ends with the code that it is told to, or 5 on SIGTERM.
const SCRIPT: &str = r#"cd /control; trap 'stop=1' TERM; echo started; echo $POD_UID >> $NAME.starts
until [ "$stop" ]; do
  [ -e $NAME.say ] && cat $NAME.say && rm $NAME.say
  [ -e $NAME.exit ] && read code < $NAME.exit && rm $NAME.exit && exit $code
  sleep 0.2
done
exit 5"#;

/// The folder, which the pods of [`Control::spec`] have at `/control`.
pub(crate) struct Control<'a> {
    case: &'a Case,
    pub(crate) folder: PathBuf,
}

impl Node {
    /// Runs a test that has this node to itself, and may leave it stopped. Then checks that all its pods are cleared away.
    pub(crate) async fn exclusive_case(&self, test: impl AsyncFnOnce(&Case, &Control) -> Result<()>) -> Result<()> {
        self.case(async |case| test(case, &Control::new(case, scratch("control"))).await).await?;
        if self.program.pid().is_none() {
            self.program.start().await?;
        }
        self.emptied().await
    }
}

impl<'a> Control<'a> {
    pub(crate) fn new(case: &'a Case, folder: PathBuf) -> Self {
        Self { case, folder }
    }

    /// A container `main` that runs a script, with the folder and with the variables `NAME` and `POD_UID`.
    pub(crate) fn container(&self, script: &str) -> Value {
        let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        self.case.sh(script).with(json!({
            "env": [field("NAME", "metadata.name"), field(leftovers::UID_VARIABLE, "metadata.uid")],
            "volumeMounts": [{"name": "control", "mountPath": "/control"}],
        }))
    }

    /// A container that obeys [`Control::say`] and [`Control::exit`].
    pub(crate) fn controlled(&self) -> Value {
        self.container(SCRIPT)
    }

    /// A controlled container with a probe, `liveness` or `readiness`, that fails while the folder has the file `NAME.failing`.
    pub(crate) fn probed(&self, kind: &str) -> Value {
        let command = ["sh", "-c", "test ! -e /control/$NAME.failing"];
        let probe =
            json!({"exec": {"command": command}, "periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 30});
        self.controlled().with(json!({format!("{kind}Probe"): probe}))
    }

    pub(crate) fn spec(&self, container: Value) -> Value {
        self.case.spec([container]).with(json!({"volumes": [{"name": "control", "hostPath": {"path": self.folder}}]}))
    }

    /// Starts a pod with a controlled container, and returns it once that is ready and listens.
    pub(crate) async fn start(&self, name: &str, spec: Value) -> Result<Pod> {
        let earlier = self.starts(name);
        self.case.start_with(name, json!({"labels": {"app": name}}), spec).await?;
        self.started(name, earlier + 1).await?;
        self.case.ready(name).await
    }

    /// The same for a plain one with this restart policy.
    pub(crate) async fn start_controlled(&self, name: &str, policy: &str) -> Result<Pod> {
        self.start(name, self.spec(self.controlled()).restarting(policy)).await
    }

    /// How often the containers of pods of this name have started.
    pub(crate) fn starts(&self, name: &str) -> usize {
        fs::read_to_string(self.folder.join(format!("{name}.starts"))).unwrap_or_default().lines().count()
    }

    pub(crate) async fn started(&self, name: &str, times: usize) -> Result<()> {
        let what = format!("start {times} of {name}");
        until(&what, async || Ok(self.starts(name)), |&starts| starts >= times).await.map(drop)
    }

    /// Has a controlled container print a line.
    pub(crate) async fn say(&self, name: &str, line: &str) -> Result<()> {
        self.command(&format!("{name}.say"), line).await
    }

    /// Has a controlled container end.
    pub(crate) async fn exit(&self, name: &str, code: u8) -> Result<()> {
        self.command(&format!("{name}.exit"), &code.to_string()).await
    }

    pub(crate) fn set_probe_failing(&self, name: &str, failing: bool) -> Result<()> {
        let path = self.folder.join(format!("{name}.failing"));
        Ok(if failing { fs::write(path, "") } else { fs::remove_file(path) }?)
    }

    /// Leaves a line in a file, and waits for the container to take it.
    async fn command(&self, file: &str, line: &str) -> Result<()> {
        let (path, draft) = (self.folder.join(file), self.folder.join(format!("{file}.draft")));
        fs::write(&draft, format!("{line}\n"))?;
        fs::rename(draft, &path)?;
        until(&format!("{file} to be taken"), async || Ok(path.exists()), |there| !there).await.map(drop)
    }
}
