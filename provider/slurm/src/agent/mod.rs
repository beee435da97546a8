//! The agent: the engine inside a job, with the pod's folder in place of a cluster.

mod apptainer;
mod bridge;
mod commands;
mod container_edits;
mod full_disk;
mod gpus;
mod image_cache;
mod images;
mod node_tunnel;
mod processes;
mod runtime;
mod server;
mod shared_network;
mod status;
mod supervisor;

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Backend, DesiredPod, Error, PodUid, Provider, Result, Stop, Timestamp};
use outrigger_engine::Engine;
use outrigger_fs::blocking;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

pub(crate) use self::bridge::bridge;
use self::node_tunnel::NodeTunnel;
use self::runtime::JobRuntime;
use self::status::StatusWriter;
pub(crate) use self::supervisor::supervise;
use crate::protocol::inputs::SnapshotInputs;
use crate::protocol::job_settings::JobSettings;
use crate::protocol::pod_folder::{self, FileVersion, PodFolder};
use crate::protocol::records::DesiredState;
use crate::protocol::tunnel::TunnelUse;

/// In the job's scratch folder. The name is the version of the protocol.
const SOCKET: &str = "agent-v1.sock";
const SYSTEMD_RESOLV_CONF: &str = "/run/systemd/resolve/resolv.conf";
const POLL_PERIOD: Duration = Duration::from_millis(250);
/// A file that is being replaced can seem absent from another host for a moment.
const MAX_MISSING_POLLS: u32 = 20;
const USAGE_PERIOD: Duration = Duration::from_secs(10);
/// How long the pod's end waits for those who are still reading from it.
const SESSION_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The part of Slurm's `KillWait` that is kept back for clearing up.
const CLEANUP_TIME: Duration = Duration::from_secs(3);
/// How long a stop waits for the latest desired state, if the file system stalls.
const STOP_READ_TIMEOUT: Duration = Duration::from_secs(5);

struct Agent {
    pod: PodFolder,
    uid: PodUid,
    settings: Arc<JobSettings>,
    engine: Engine<JobRuntime>,
    inputs: Arc<SnapshotInputs>,
    status: Arc<StatusWriter>,
    tunnel: Arc<NodeTunnel>,
    /// False for a pod that cannot reach the cluster's name server, though the node's other pods can.
    has_cluster_dns: bool,
}

fn read_required<T: serde::de::DeserializeOwned>(pod: &PodFolder, name: &str) -> Result<T> {
    pod.read(name)?.ok_or_else(|| Error::rejected(format!("{} is gone", pod.path(name).display())))
}

fn from_now(time: Duration) -> Timestamp {
    Timestamp::now().checked_add(time).unwrap_or(Timestamp::MAX)
}

/// Runs the pod to its end, in the working folder that the supervisor has made.
pub(crate) async fn run(pod: PodFolder) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM));
    // The folders around all that it makes are private, and containers expect the usual modes.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let scratch = std::env::current_dir()?;
    let status = StatusWriter::start(scratch.clone());
    let folder = pod.clone();
    let read = move || {
        let settings: Arc<JobSettings> = read_required(&folder, pod_folder::SETTINGS)?;
        Ok::<_, Error>((
            settings,
            folder.version(pod_folder::DESIRED_STATE)?,
            read_required::<DesiredState>(&folder, pod_folder::DESIRED_STATE)?,
        ))
    };
    let (settings, version, state) = blocking(read).await?;
    let is_host_network = state.manifest.parse().spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
    let (joins_cluster, tunnel) = (settings.joins_cluster() && !is_host_network, Arc::<NodeTunnel>::default());
    status.set_tunnel_use(if joins_cluster { TunnelUse::Always } else { TunnelUse::OnDemand });
    let cluster = joins_cluster.then(|| tunnel.clone() as _);
    let open = async || {
        let manifest = state.manifest.clone();
        JobRuntime::open(pod.clone(), &scratch, settings.clone(), manifest, cluster.clone(), status.clone()).await
    };
    let runtime = tokio::select! {
        runtime = full_disk::retry(open) => runtime?,
        _ = terminate.recv() => return Err(Error::rejected("the job was ended before its pod started")),
    };
    let (uid, listener) = (state.manifest.id().uid.clone(), UnixListener::bind(SOCKET)?);
    let (has_cluster_dns, engine) = (!runtime.shares_network_in_cluster(), Engine::new(runtime));
    let agent = Arc::new(Agent { pod, uid, settings, engine, inputs: Arc::default(), status, tunnel, has_cluster_dns });
    agent.apply(state.clone()).await?;

    let sessions = TaskTracker::new();
    let stop_when_told = async {
        while terminate.recv().await.is_some() {
            agent.status.set_signalled();
            agent.stop_for_signal(&state).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = stop_when_told => {}
        published = agent.status.publish(&agent.pod) => published?,
        followed = agent.watch_desired_state(version) => followed?,
        () = agent.publish_usage() => {}
        () = agent.serve(listener, &sessions) => {}
    }
    sessions.close();
    if !sessions.is_empty() {
        let _ = timeout(SESSION_DRAIN_TIMEOUT, sessions.wait()).await;
    }
    let removed = agent.engine.remove(&agent.uid).await;
    agent.drain_connections().await;
    removed
}

impl Agent {
    async fn apply(&self, state: DesiredState) -> Result<()> {
        let mut inputs = state.inputs.clone();
        let facts = Arc::make_mut(&mut inputs.node);
        facts.hostname = rustix::system::uname().nodename().to_string_lossy().into();
        facts.hosts = tokio::fs::read_to_string("/etc/hosts").await.unwrap_or_default();
        if self.settings.node_is_remote {
            // `/etc/resolv.conf` then names a loopback address, which a pod with its own network cannot reach.
            let resolved = tokio::fs::read_to_string(SYSTEMD_RESOLV_CONF).await.ok();
            facts.resolv_conf = match resolved.filter(|_| self.settings.joins_cluster()) {
                Some(text) => text,
                None => tokio::fs::read_to_string("/etc/resolv.conf").await.unwrap_or_default(),
            };
        }
        if !self.has_cluster_dns {
            facts.cluster_dns.clear();
        }
        self.inputs.replace(inputs);
        self.engine.apply(self.desired(&state, state.stop_within.map(from_now).or(state.stop_by))).await
    }

    fn desired(&self, state: &DesiredState, stop_by: Option<Timestamp>) -> DesiredPod {
        let mut desired =
            DesiredPod::new(state.manifest.clone(), state.start_time, self.inputs.clone(), self.status.clone());
        (desired.stop, desired.traceparent) = (stop_by.map(Stop::by), state.traceparent.clone());
        desired
    }

    /// Returns when the desired state has been deleted: no job runs on without its folder.
    async fn watch_desired_state(&self, mut applied: Option<FileVersion>) -> Result<()> {
        let mut misses = 0;
        while misses < MAX_MISSING_POLLS {
            sleep(POLL_PERIOD).await;
            let pod = self.pod.clone();
            let poll = move || {
                let version = pod.version(pod_folder::DESIRED_STATE)?;
                Ok::<_, Error>((
                    version,
                    if version == applied { None } else { pod.read::<DesiredState>(pod_folder::DESIRED_STATE)? },
                ))
            };
            // A file system that fails says nothing about the desired state, and the pod runs on.
            let Ok((version, state)) = blocking(poll).await else { continue };
            misses = if version.is_none() { misses + 1 } else { 0 };
            if let Some(state) = state {
                self.apply(state).await?;
                applied = version;
            }
        }
        Err(Error::rejected(format!("{} has been deleted", self.pod.path(pod_folder::DESIRED_STATE).display())))
    }

    /// Stops the pod within its grace period and, if Slurm is ending the job, in time to say so before it is killed.
    async fn stop_for_signal(&self, first: &DesiredState) {
        let (signalled, pod) = (Instant::now(), self.pod.clone());
        let latest =
            timeout(STOP_READ_TIMEOUT, blocking(move || pod.read::<DesiredState>(pod_folder::DESIRED_STATE))).await;
        let latest = latest.ok().and_then(Result::ok).flatten();
        let state = latest.as_ref().unwrap_or(first);
        let stop_within = async |time: Duration| {
            let deadline = from_now(time.saturating_sub(signalled.elapsed()));
            let _ = self.engine.apply(self.desired(state, Some(deadline))).await;
        };
        let grace = state.manifest.parse().spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
        stop_within(Duration::from_secs(grace.unwrap_or(30).unsigned_abs())).await;
        if let Some(wait) = commands::kill_wait().await {
            self.status.set_job_ending();
            stop_within(wait.saturating_sub(CLEANUP_TIME)).await;
        }
    }

    async fn publish_usage(&self) {
        let mut reports = self.status.reports();
        loop {
            let _ = timeout(USAGE_PERIOD, reports.changed()).await;
            let Ok(report) = outrigger_contract::Access::usage(&self.engine).await else { continue };
            let containers: Vec<_> = report.pods.into_iter().flat_map(|pod| pod.containers).collect();
            let pod = self.pod.clone();
            // The status is written to the same folder, and tells of failures.
            let _ = blocking(move || pod.write(pod_folder::USAGE, &containers)).await;
        }
    }
}
