//! A complete backend. It runs a pod whose image is `host` as plain processes of this user, with no isolation.
//!
//! The engine adds init containers, sidecars, restarts, probes, hooks, variables and live volumes. Each volume is a
//! folder of its name in the working folder. No record is kept, so delete the pods before you stop the node.
//!
//!     cargo run --example runtime -- --nodename example --root-dir /tmp/example

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::{fs, os::unix::process::ExitStatusExt, sync::Arc};

use futures::{FutureExt, StreamExt, future::BoxFuture, future::Shared, stream};
use outrigger::contract::*;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal as UnixSignal, kill_process_group};
use tokio::{net::TcpStream, process::Command};

fn main() -> ExitCode {
    outrigger::main_with(|setup| Ok(outrigger::Engine::new(Processes::new(setup.root_dir().join("pods")))))
}

pub(crate) struct Processes {
    root: PathBuf,
    pods: Mutex<HashMap<PodUid, Arc<Pod>>>,
}

struct Pod {
    id: PodRef,
    folder: PathBuf,
    runs: Mutex<HashMap<AttemptId, Run>>,
}

#[derive(Clone)]
struct Run {
    spec: ContainerSpec,
    started: Timestamp,
    group: Option<Pid>,
    exit: Shared<BoxFuture<'static, Exit>>,
}

impl Processes {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root, pods: Mutex::default() }
    }

    fn find(&self, uid: &PodUid, attempt: &AttemptId) -> Result<(Arc<Pod>, Run)> {
        let pod = self.pods.lock().get(uid).cloned();
        let run = pod.as_ref().and_then(|pod| pod.runs.lock().get(attempt).cloned());
        pod.zip(run).ok_or_else(|| Error::not_found(format!("container {} has not started", attempt.container)))
    }
}

#[async_trait]
impl Backend for Processes {
    fn name(&self) -> &str {
        "processes"
    }

    fn support(&self) -> Support {
        Support::none().allow(Feature::HostImage).allow(Feature::HostNetwork)
    }

    async fn recover(&self, _: &NodeIdentity) -> Result<Vec<PodRef>> {
        Ok(self.pods.lock().values().map(|pod| pod.id.clone()).collect())
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let Some(pod) = self.pods.lock().get(uid).cloned() else { return Ok(()) };
        pod.destroy().await?;
        tokio::fs::remove_dir_all(&pod.folder).await?;
        self.pods.lock().remove(uid);
        Ok(())
    }
}

#[async_trait]
impl Runtime for Processes {
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        let id = spec.manifest.id().clone();
        let pod = Pod { folder: self.root.join(id.uid.as_str()), id, runs: Mutex::default() };
        tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(&pod.folder).await?;
        Ok(self.pods.lock().entry(pod.id.uid.clone()).or_insert(pod.into()).clone())
    }
}

#[async_trait]
impl Sandbox for Pod {
    async fn provide(&self, volume: &Volume) -> Result<()> {
        let folder = self.folder.join(&volume.name);
        fs::create_dir_all(&folder)?;
        let VolumeSource::Files(files) = &volume.source else { return Ok(()) };
        Ok(outrigger::write_files(&folder, files, None)?)
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let mut runs = self.runs.lock();
        if let Some(run) = runs.get(&spec.attempt) {
            return Ok(Started::at(run.started));
        }
        let is_confined = spec.container.security_context.as_ref().is_some_and(|own| *own != Default::default());
        if *spec.image.id != *Image::HOST || is_confined {
            return Err(Error::rejected("this node runs only the image \"host\", with no securityContext"));
        }
        let log = fs::File::create(self.log(&spec.attempt))?;
        let spawned = self.command(spec, &spec.argv).stdout(log.try_clone()?).stderr(log).process_group(0).spawn();
        let mut child = spawned.map_err(|error| Error::rejected(format!("cannot run the command: {error}")))?;
        let (started, group) = (Timestamp::now(), child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
        let exit = async move {
            let code = child.wait().await.ok().and_then(|status| status.code().or(status.signal().map(|n| 128 + n)));
            group.map(|group| kill_process_group(group, UnixSignal::KILL));
            Exit::new(code.unwrap_or(137), started, Timestamp::now())
        };
        runs.insert(spec.attempt.clone(), Run { spec: spec.clone(), started, group, exit: exit.boxed().shared() });
        Ok(Started::at(started))
    }

    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        let run = self.runs.lock().get(attempt).cloned();
        Ok(if let Some(run) = run { run.exit.await } else { Exit::unknown("the node has restarted") })
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        let group = self.runs.lock().get(attempt).filter(|run| run.exit.peek().is_none()).and_then(|run| run.group);
        group
            .map(|id| kill_process_group(id, if signal == Signal::Stop { UnixSignal::TERM } else { UnixSignal::KILL }));
        Ok(())
    }

    async fn destroy(&self) -> Result<()> {
        let attempts: Vec<_> = self.runs.lock().keys().cloned().collect();
        for attempt in attempts {
            self.signal(&attempt, Signal::Kill).await?;
            self.wait(&attempt).await?;
        }
        Ok(())
    }
}

impl Pod {
    fn log(&self, attempt: &AttemptId) -> PathBuf {
        self.folder.join(format!("{}.{}.log", attempt.container, attempt.number))
    }

    fn command(&self, spec: &ContainerSpec, argv: &[String]) -> Command {
        let mut command = Command::new(argv.first().map_or("", String::as_str));
        command.args(argv.iter().skip(1)).current_dir(&self.folder).stdin(Stdio::null()).kill_on_drop(true);
        command.env_clear().env("PATH", "/usr/bin:/bin").envs(spec.env.iter().cloned());
        command
    }
}

#[async_trait]
impl Access for Processes {
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        let (pod, run) = self.find(uid, attempt)?;
        if request.follow {
            return Err(Error::unsupported("logs --follow"));
        }
        let text = tokio::fs::read(pod.log(attempt)).await?;
        let lines = text.split_inclusive(|byte| *byte == b'\n').rev().take(request.tail.unwrap_or(u64::MAX) as usize);
        let mut records: Vec<_> = lines.map(|line| LogRecord::new(run.started, line.to_vec())).collect();
        records.reverse();
        Ok(stream::iter([Ok(records)]).boxed())
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, argv: &[String], streams: Streams) -> Result<Process> {
        let (pod, run) = self.find(uid, attempt)?;
        if streams.tty || streams.stdin || run.exit.peek().is_some() {
            return Err(Error::unsupported("exec with input, with a terminal or after the end"));
        }
        let pipe = |wanted| if wanted { Stdio::piped() } else { Stdio::null() };
        let mut child =
            pod.command(&run.spec, argv).stdout(pipe(streams.stdout)).stderr(pipe(streams.stderr)).spawn()?;
        let pipes =
            (child.stdout.take().map(|out| Box::new(out) as _), child.stderr.take().map(|out| Box::new(out) as _));
        let mut process = Process::new(async move { Ok(child.wait().await?.code().unwrap_or(137)) });
        (process.stdout, process.stderr) = pipes;
        Ok(process)
    }

    async fn dial(&self, _: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        Ok(Box::new(TcpStream::connect((host.unwrap_or("localhost"), port)).await?))
    }
}
