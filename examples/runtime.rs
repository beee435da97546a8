//! A backend that runs a pod whose image is `host` as plain processes of this user, with no isolation.
//!
//! The engine adds init containers, sidecars, restarts, variables and live volumes, each a folder of its name in the
//! working folder. No record is kept, so delete the pods before you stop the node.
//!
//!     cargo run --example runtime -- --nodename example --root-dir /tmp/example

use std::os::unix::process::ExitStatusExt;
use std::{collections::HashMap, path::PathBuf, process::ExitCode, process::Stdio, sync::Arc};

use outrigger::contract::*;
use outrigger::futures::future::{BoxFuture, FutureExt, Shared};
use outrigger::tokio::{fs, process::Command, sync::Mutex, task::spawn_blocking};

pub(crate) fn main() -> ExitCode {
    outrigger::main_with(|setup| Ok(outrigger::Engine::new(processes(setup.root_dir().join("pods")))))
}

pub(crate) fn processes(root: PathBuf) -> impl Runtime {
    Processes { root, pods: Mutex::default() }
}

struct Processes {
    root: PathBuf,
    pods: Mutex<HashMap<PodUid, Arc<Pod>>>,
}

struct Pod {
    id: PodRef,
    folder: PathBuf,
    runs: Mutex<HashMap<AttemptId, Run>>,
}

/// When an attempt started, its process group, and its end.
type Run = (Timestamp, Option<u32>, Shared<BoxFuture<'static, Exit>>);

#[async_trait]
impl Backend for Processes {
    fn name(&self) -> &str {
        "processes"
    }

    fn support(&self) -> Support {
        Support::none().allow(Feature::HostImage).allow(Feature::HostNetwork)
    }

    async fn recover(&self, _: &NodeIdentity) -> Result<Vec<PodRef>> {
        Ok(self.pods.lock().await.values().map(|pod| pod.id.clone()).collect())
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let Some(pod) = self.pods.lock().await.remove(uid) else { return Ok(()) };
        pod.destroy().await?;
        Ok(fs::remove_dir_all(&pod.folder).await?)
    }
}

#[async_trait]
impl Runtime for Processes {
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        let id = spec.manifest.id().clone();
        let pod = Pod { folder: self.root.join(id.uid.as_str()), id, runs: Mutex::default() };
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&pod.folder).await?;
        Ok(self.pods.lock().await.entry(pod.id.uid.clone()).or_insert(pod.into()).clone())
    }
}

#[async_trait]
impl Sandbox for Pod {
    async fn provide(&self, volume: &Volume) -> Result<()> {
        let folder = self.folder.join(&volume.name);
        fs::create_dir_all(&folder).await?;
        let VolumeSource::Files(files) = volume.source.clone() else { return Ok(()) };
        #[expect(clippy::disallowed_methods, reason = "runs on a blocking thread")]
        let written = spawn_blocking(move || outrigger::write_files(&folder, &files, None)).await;
        Ok(written.map_err(std::io::Error::from)??)
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let mut runs = self.runs.lock().await;
        if let Some((started, ..)) = runs.get(&spec.attempt) {
            return Ok(Started::at(*started));
        }
        let is_confined = spec.container.security_context.as_ref().is_some_and(|own| *own != Default::default());
        let argv = spec.argv.split_first().filter(|_| *spec.image.id == *Image::HOST && !is_confined);
        let (program, args) =
            argv.ok_or(Error::rejected("use the image \"host\", a command and no securityContext"))?;
        let mut command = Command::new(program);
        command.args(args).env_clear().env("PATH", "/usr/bin:/bin").envs(spec.env.iter().cloned());
        let log = fs::File::create(self.folder.join(format!("{}.log", spec.attempt.container))).await?;
        let log = log.into_std().await;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let child = command.current_dir(&self.folder).process_group(0).spawn();
        let mut child =
            child.map_err(|error| Error::rejected(format!("cannot run {program}: {error}")).with_source(error))?;
        let (started, group) = (Timestamp::now(), child.id());
        let exit = async move {
            let code = child.wait().await.ok().and_then(|status| status.code().or(status.signal().map(|n| 128 + n)));
            kill(group, "KILL").await;
            Exit::new(code.unwrap_or(137), started, Timestamp::now())
        };
        runs.insert(spec.attempt.clone(), (started, group, exit.boxed().shared()));
        Ok(Started::at(started))
    }

    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        let run = self.runs.lock().await.get(attempt).cloned();
        Ok(if let Some((.., exit)) = run { exit.await } else { Exit::unknown("the node has restarted") })
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        let group = self.runs.lock().await.get(attempt).filter(|run| run.2.peek().is_none()).and_then(|run| run.1);
        kill(group, if signal == Signal::Stop { "TERM" } else { "KILL" }).await;
        Ok(())
    }

    async fn destroy(&self) -> Result<()> {
        let attempts: Vec<_> = self.runs.lock().await.keys().cloned().collect();
        for attempt in attempts {
            self.signal(&attempt, Signal::Kill).await.and(self.wait(&attempt).await)?;
        }
        Ok(())
    }
}

/// Signals a process group, which may have ended.
async fn kill(group: Option<u32>, signal: &str) {
    let Some(group) = group else { return };
    let _ = Command::new("sh").args(["-c", &format!("kill -s {signal} -- -{group}")]).output().await;
}

/// Logs, exec, probes and port-forward would go here. Output is in `CONTAINER.log` in the working folder.
impl Access for Processes {}
