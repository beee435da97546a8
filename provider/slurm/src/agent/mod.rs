//! The agent: the engine inside a job, with the pod's folder in place of a cluster.

mod equipment;
mod journal;
mod keeper;
mod site;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Backend, DesiredPod, Error, PodUid, Provider, Result, Stop, Timestamp};
use outrigger_engine::Engine;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use self::journal::Journal;
pub(crate) use self::keeper::keep;
use self::site::Site;
use crate::folder::{self, Order, PodFolder, Stamp};
use crate::inputs::Delivered;
use crate::settings::JobSettings;
use crate::{AtPath, blocking, session, wire};

/// What a bridge prints once it has reached the agent.
pub(crate) const BRIDGE_GREETING: &str = "outrigger-bridge";

/// In the job's scratch folder. The name is the version of the protocol.
const SOCKET: &str = "agent-v1.sock";
const ORDER_PERIOD: Duration = Duration::from_millis(250);
/// A file that is being replaced can seem absent from another host for a moment.
const LOOKS_BEFORE_GIVING_UP: u32 = 20;
const USAGE_PERIOD: Duration = Duration::from_secs(10);
/// How long the pod's end waits for those who are still reading from it.
const SESSION_PATIENCE: Duration = Duration::from_secs(5);
const SRUN_DELIVERY: Duration = Duration::from_secs(1);
/// The part of Slurm's `KillWait` that is kept back for clearing up.
const CLEARING_UP: Duration = Duration::from_secs(3);

struct Agent {
    pod: PodFolder,
    uid: PodUid,
    settings: Arc<JobSettings>,
    engine: Engine<Site>,
    inputs: Arc<Delivered>,
    journal: Arc<Journal>,
}

fn required<T: serde::de::DeserializeOwned>(pod: &PodFolder, name: &str) -> Result<T> {
    pod.read(name)?.ok_or_else(|| Error::rejected(format!("{} is gone", pod.path(name).display())))
}

/// Runs the pod to its end, in the working folder that the keeper has made.
pub(crate) async fn run(pod: PodFolder) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM));
    // The folders around all that it makes are private, and containers expect the usual modes.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let scratch = std::env::current_dir()?;
    let journal = Journal::start(scratch.clone());
    let settings: Arc<JobSettings> = required(&pod, folder::SETTINGS)?;
    let (stamp, order) = (pod.stamp(folder::ORDER)?, required::<Order>(&pod, folder::ORDER)?);
    let site = Site::open(pod.clone(), &scratch, settings.clone(), &order.manifest.parse()).await?;
    let (uid, listener) = (order.manifest.id().uid.clone(), UnixListener::bind(SOCKET)?);
    let agent = Arc::new(Agent { pod, uid, settings, engine: Engine::new(site), inputs: Arc::default(), journal });
    agent.apply(order.clone()).await?;

    let sessions = TaskTracker::new();
    let stop_when_told = async {
        terminate.recv().await;
        agent.journal.note_signal();
        agent.stop_for_slurm(&order).await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = stop_when_told => {}
        () = agent.journal.publish(&agent.pod) => {}
        followed = agent.follow_orders(stamp) => followed?,
        () = agent.publish_usage() => {}
        () = agent.serve(listener, &sessions) => {}
    }
    sessions.close();
    if !sessions.is_empty() {
        let _ = timeout(SESSION_PATIENCE, sessions.wait()).await;
    }
    agent.engine.remove(&agent.uid).await
}

impl Agent {
    async fn apply(&self, order: Order) -> Result<()> {
        let mut inputs = order.inputs.clone();
        let facts = Arc::make_mut(&mut inputs.node);
        facts.hostname = rustix::system::uname().nodename().to_string_lossy().into();
        facts.hosts = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
        if self.settings.node_is_remote {
            facts.resolv_conf = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        }
        self.inputs.replace(inputs);
        self.engine.apply(self.desired(&order, order.stop_by)).await
    }

    fn desired(&self, order: &Order, stop_by: Option<Timestamp>) -> DesiredPod {
        let mut desired =
            DesiredPod::new(order.manifest.clone(), order.start_time, self.inputs.clone(), self.journal.clone());
        (desired.stop, desired.traceparent) = (stop_by.map(Stop::by), order.traceparent.clone());
        desired
    }

    /// Returns when the node has taken the order back.
    async fn follow_orders(&self, mut applied: Option<Stamp>) -> Result<()> {
        let mut misses = 0;
        while misses < LOOKS_BEFORE_GIVING_UP {
            sleep(ORDER_PERIOD).await;
            let pod = self.pod.clone();
            let look = move || {
                let stamp = pod.stamp(folder::ORDER)?;
                Ok((stamp, if stamp == applied { None } else { pod.read::<Order>(folder::ORDER)? }))
            };
            // A file system that is out says nothing about the order, and the pod runs on.
            let Ok((stamp, order)) = blocking(look).await else { continue };
            misses = if stamp.is_none() { misses + 1 } else { 0 };
            if let Some(order) = order {
                self.apply(order).await?;
                applied = stamp;
            }
        }
        Err(Error::rejected("the node has taken the pod's order back"))
    }

    /// Stops the pod within its grace period, and in time to say so before Slurm kills the job.
    async fn stop_for_slurm(&self, first: &Order) {
        let (now, latest) = (Timestamp::now(), self.pod.read::<Order>(folder::ORDER).ok().flatten());
        let order = latest.as_ref().unwrap_or(first);
        let stop_within = async |time: Duration| {
            let _ = self.engine.apply(self.desired(order, Some(now.checked_add(time).unwrap_or(Timestamp::MAX)))).await;
        };
        let grace = order.manifest.parse().spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
        stop_within(Duration::from_secs(grace.unwrap_or(30).unsigned_abs())).await;
        if let Some(wait) = kill_wait().await {
            stop_within(wait.saturating_sub(CLEARING_UP)).await;
        }
    }

    async fn publish_usage(&self) {
        let mut reports = self.journal.reports();
        loop {
            let _ = timeout(USAGE_PERIOD, reports.changed()).await;
            let Ok(report) = outrigger_contract::Access::usage(&self.engine).await else { continue };
            let containers: Vec<_> = report.pods.into_iter().flat_map(|pod| pod.containers).collect();
            let pod = self.pod.clone();
            // The status is written to the same folder, and tells of failures.
            let _ = blocking(move || pod.write(folder::USAGE, &containers)).await;
        }
    }

    async fn serve(self: &Arc<Self>, listener: UnixListener, sessions: &TaskTracker) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ORDER_PERIOD).await;
                continue;
            };
            let agent = self.clone();
            sessions.spawn(async move {
                // The caller has been told, or has gone.
                let _ = session::serve(wire::channel(stream), &agent.engine, &agent.uid).await;
                // The job's end would cut off what srun has not delivered yet.
                sleep(SRUN_DELIVERY).await;
            });
        }
    }
}

async fn kill_wait() -> Option<Duration> {
    let mut scontrol = tokio::process::Command::new("scontrol");
    let output = scontrol.args(["show", "config"]).kill_on_drop(true).output().await.ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let value = text.lines().find_map(|line| line.strip_prefix("KillWait"))?;
    value.split_whitespace().nth(1)?.parse().ok().map(Duration::from_secs)
}

/// Joins this process's standard streams to the agent whose folder is `scratch`. `srun` starts it inside the job.
pub(crate) async fn bridge(scratch: PathBuf) -> Result<()> {
    // Through a descriptor, since a socket's path may have only 107 bytes.
    let folder = File::open(&scratch).at(&scratch)?;
    let agent = UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())).await.at(&scratch)?;
    let ((mut from_agent, mut to_agent), mut input, mut output) =
        (agent.into_split(), tokio::io::stdin(), tokio::io::stdout());
    output.write_all(format!("{BRIDGE_GREETING}\n").as_bytes()).await?;
    output.flush().await?;
    let down = async {
        // An agent that reads no more may still have something to say.
        if wire::pour(&mut input, &mut to_agent).await.is_err() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = down => {}
        _ = wire::pour(&mut from_agent, &mut output) => {}
    }
    Ok(output.flush().await?)
}
