//! Containers that a test watches and steers through a folder of the machine, so with no node and no API server.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Case, Fields, Node, Pod, residue, scratch, until};

/// Notes its start, prints what it is told to, and ends with the code that it is told to, or 5 on SIGTERM.
const SCRIPT: &str = r#"cd /stage; trap 'stop=1' TERM; echo started; echo $POD_UID >> $NAME.starts
until [ "$stop" ]; do
  [ -e $NAME.say ] && cat $NAME.say && rm $NAME.say
  [ -e $NAME.exit ] && read code < $NAME.exit && rm $NAME.exit && exit $code
  sleep 0.2
done
exit 5"#;

/// The folder, which the pods of [`Stage::spec`] have at `/stage`.
pub(crate) struct Stage<'a> {
    case: &'a Case,
    pub(crate) folder: PathBuf,
}

impl Node {
    /// Runs a test that has this node to itself, and may leave it stopped. Then checks that all its pods are cleared away.
    pub(crate) async fn play(&self, test: impl AsyncFnOnce(&Case, &Stage) -> Result<()>) -> Result<()> {
        self.case(async |case| test(case, &Stage { case, folder: scratch("stage") }).await).await?;
        if self.program.pid().is_none() {
            self.program.start().await?;
        }
        self.emptied().await
    }
}

impl Stage<'_> {
    /// A container `main` that runs a script, with the folder and with the variables `NAME` and `POD_UID`.
    pub(crate) fn container(&self, script: &str) -> Value {
        let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        self.case.sh(script).with(json!({
            "env": [field("NAME", "metadata.name"), field(residue::MARK, "metadata.uid")],
            "volumeMounts": [{"name": "stage", "mountPath": "/stage"}],
        }))
    }

    /// A container that obeys [`Stage::say`] and [`Stage::exit`].
    pub(crate) fn puppet(&self) -> Value {
        self.container(SCRIPT)
    }

    /// A puppet with a probe, `liveness` or `readiness`, that fails while the folder has the file `NAME.sick`.
    pub(crate) fn probed(&self, kind: &str) -> Value {
        let command = ["sh", "-c", "test ! -e /stage/$NAME.sick"];
        let probe =
            json!({"exec": {"command": command}, "periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 30});
        self.puppet().with(json!({format!("{kind}Probe"): probe}))
    }

    pub(crate) fn spec(&self, container: Value) -> Value {
        self.case.spec([container]).with(json!({"volumes": [{"name": "stage", "hostPath": {"path": self.folder}}]}))
    }

    /// Starts a pod with a puppet, and returns it once that is ready and listens.
    pub(crate) async fn start(&self, name: &str, spec: Value) -> Result<Pod> {
        let earlier = self.starts(name);
        self.case.start_with(name, json!({"labels": {"app": name}}), spec).await?;
        self.started(name, earlier + 1).await?;
        self.case.ready(name).await
    }

    /// The same for a plain puppet with this restart policy.
    pub(crate) async fn start_puppet(&self, name: &str, policy: &str) -> Result<Pod> {
        self.start(name, self.spec(self.puppet()).restarting(policy)).await
    }

    /// How often the puppets of pods of this name have started.
    pub(crate) fn starts(&self, name: &str) -> usize {
        fs::read_to_string(self.folder.join(format!("{name}.starts"))).unwrap_or_default().lines().count()
    }

    pub(crate) async fn started(&self, name: &str, times: usize) -> Result<()> {
        let what = format!("start {times} of {name}");
        until(&what, async || Ok(self.starts(name)), |&starts| starts >= times).await.map(drop)
    }

    /// Has a puppet print a line.
    pub(crate) async fn say(&self, name: &str, line: &str) -> Result<()> {
        self.order(&format!("{name}.say"), line).await
    }

    /// Has a puppet end.
    pub(crate) async fn exit(&self, name: &str, code: u8) -> Result<()> {
        self.order(&format!("{name}.exit"), &code.to_string()).await
    }

    pub(crate) fn set_sick(&self, name: &str, sick: bool) -> Result<()> {
        let path = self.folder.join(format!("{name}.sick"));
        Ok(if sick { fs::write(path, "") } else { fs::remove_file(path) }?)
    }

    /// Leaves a line in a file, and waits for the puppet to take it.
    async fn order(&self, file: &str, line: &str) -> Result<()> {
        let (path, draft) = (self.folder.join(file), self.folder.join(format!("{file}.draft")));
        fs::write(&draft, format!("{line}\n"))?;
        fs::rename(draft, &path)?;
        until(&format!("{file} to be taken"), async || Ok(path.exists()), |there| !there).await.map(drop)
    }
}
