//! The agent: the engine inside a job, with the pod's folder in place of a cluster.

mod apptainer;
mod bridge;
mod commands;
mod container_edits;
mod full_disk;
pub(crate) mod gang;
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
use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;

pub(crate) use self::bridge::bridge;
use self::gang::{GangState, MemberEdits};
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
/// While the agent waits for something.
const POLL_PERIOD: Duration = Duration::from_millis(250);
/// Between two looks at the desired state. The node sends SIGURG after a change, so this matters only if that is lost.
const IDLE_POLL_PERIOD: Duration = Duration::from_secs(5);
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

fn grace_period(state: &DesiredState) -> Duration {
    let seconds = state.manifest.parse().spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
    Duration::from_secs(seconds.unwrap_or(30).unsigned_abs())
}

/// Runs the pod to its end, in the working folder that the supervisor has made.
pub(crate) async fn run(pod: PodFolder) -> Result<()> {
    let (mut terminate, wake) = (signal(SignalKind::terminate())?, signal(SignalKind::from_raw(libc::SIGURG))?);
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM));
    // The folders around all that it makes are private, and containers expect the usual modes.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let scratch = std::env::current_dir()?;
    let status = StatusWriter::start(scratch.clone());
    let (folder, own) = (pod.clone(), PodFolder(scratch.clone()));
    let read = move || {
        Ok::<_, Error>((
            read_required::<JobSettings>(&folder, pod_folder::SETTINGS)?,
            own.read::<GangState>(gang::STATE)?,
            folder.version(pod_folder::DESIRED_STATE)?,
            read_required::<DesiredState>(&folder, pod_folder::DESIRED_STATE)?,
        ))
    };
    let (mut settings, gang, version, state) = blocking(read).await?;
    let leaves_cluster = gang.is_some() && settings.joins_cluster();
    if gang.is_some() {
        settings.network = outrigger_local::Network::Host;
    }
    let (settings, domain) = (Arc::new(settings), &state.inputs.node.cluster_domain);
    let member = gang.as_ref().map(|gang| Arc::new(MemberEdits::new(gang, &state.manifest.parse(), domain)));
    let is_host_network = state.manifest.parse().spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
    let (joins_cluster, tunnel) = (settings.joins_cluster() && !is_host_network, Arc::<NodeTunnel>::default());
    status.set_tunnel_use(if joins_cluster { TunnelUse::Always } else { TunnelUse::OnDemand });
    let cluster = joins_cluster.then(|| tunnel.clone() as _);
    let open = async || {
        let (manifest, cluster, status) = (state.manifest.clone(), cluster.clone(), status.clone());
        let runtime = JobRuntime::open(pod.clone(), &scratch, settings.clone(), manifest, cluster, status).await?;
        Ok(runtime.in_gang(member.clone()))
    };
    let runtime = tokio::select! {
        runtime = full_disk::retry(open) => runtime?,
        _ = terminate.recv() => return Err(Error::rejected("the job was ended before its pod started")),
    };
    let (uid, listener) = (state.manifest.id().uid.clone(), UnixListener::bind(SOCKET)?);
    let (has_cluster_dns, engine) = (!runtime.shares_network_in_cluster() && !leaves_cluster, Engine::new(runtime));
    let agent = Arc::new(Agent { pod, uid, settings, engine, inputs: Arc::default(), status, tunnel, has_cluster_dns });
    agent.stop_if_gang_is_lost(gang, &state);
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
        followed = agent.watch_desired_state(state.clone(), version, wake) => followed?,
        () = agent.tell_gang_of_failure(&state), if member.is_some() => {}
        () = agent.publish_usage() => {}
        () = agent.serve(listener, &sessions) => {}
    }
    if member.is_some() && agent.status.has_succeeded(state.manifest.parse().spec.as_ref()) {
        tokio::fs::write(gang::SUCCEEDED, "").await?;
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
        let stop_by = state.stop_within.map(from_now).or(state.stop_by);
        if stop_by.is_some() {
            self.status.set_stopping();
        }
        let for_gang = self.status.is_stopping().then(|| from_now(grace_period(&state)));
        self.engine.apply(self.desired(&state, stop_by.or(for_gang))).await
    }

    /// Returns whether that is news. The next [`apply`](Self::apply) begins the stop.
    fn stop_if_gang_is_lost(&self, gang: Option<GangState>, state: &DesiredState) -> bool {
        let cause = gang.and_then(|gang| gang.stop).filter(|_| state.stop_by.is_none());
        let has_succeeded = || self.status.has_succeeded(state.manifest.parse().spec.as_ref());
        cause.filter(|_| !has_succeeded()).is_some_and(|cause| self.status.set_gang_lost(cause))
    }

    async fn tell_gang_of_failure(&self, state: &DesiredState) {
        let (mut reports, supervisor) = (self.status.reports(), rustix::process::getppid());
        while !self.status.has_finished() && !self.status.is_stopping() && reports.changed().await.is_ok() {}
        // If the supervisor has been killed, the parent is some other process.
        if let Some(supervisor) = supervisor.filter(|pid| Some(*pid) == rustix::process::getppid())
            && !self.status.has_succeeded(state.manifest.parse().spec.as_ref())
        {
            let _ = rustix::process::kill_process(supervisor, gang::FAILED_SIGNAL);
        }
        std::future::pending().await
    }

    fn desired(&self, state: &DesiredState, stop_by: Option<Timestamp>) -> DesiredPod {
        let mut desired =
            DesiredPod::new(state.manifest.clone(), state.start_time, self.inputs.clone(), self.status.clone());
        (desired.stop, desired.traceparent) = (stop_by.map(Stop::by), state.traceparent.clone());
        desired
    }

    /// Returns when the desired state has been deleted: no job runs on without its folder.
    async fn watch_desired_state(
        &self,
        mut latest: DesiredState,
        mut applied: Option<FileVersion>,
        mut wake: tokio::signal::unix::Signal,
    ) -> Result<()> {
        let mut misses = 0;
        while misses < MAX_MISSING_POLLS {
            let _ = timeout(if misses == 0 { IDLE_POLL_PERIOD } else { POLL_PERIOD }, wake.recv()).await;
            let pod = self.pod.clone();
            let poll = move || {
                let version = pod.version(pod_folder::DESIRED_STATE)?;
                Ok::<_, Error>((
                    version,
                    if version == applied { None } else { pod.read::<DesiredState>(pod_folder::DESIRED_STATE)? },
                ))
            };
            // A file system that fails says nothing about the desired state, and the pod runs on.
            if let Ok((version, state)) = blocking(poll).await {
                misses = if version.is_none() { misses + 1 } else { 0 };
                if let Some(state) = state {
                    (latest, applied) = (state, version);
                    self.apply(latest.clone()).await?;
                }
            }
            let gang = blocking(|| PodFolder(".".into()).read(gang::STATE)).await;
            if self.stop_if_gang_is_lost(gang.ok().flatten(), &latest) {
                self.apply(latest.clone()).await?;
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
        stop_within(grace_period(state)).await;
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
            let mut containers: Vec<_> = report.pods.into_iter().flat_map(|pod| pod.containers).collect();
            let now = Timestamp::now();
            containers.iter_mut().for_each(|container| container.usage.time = Some(now));
            let pod = self.pod.clone();
            // The status is written to the same folder, and tells of failures.
            let _ = blocking(move || pod.write(pod_folder::USAGE, &containers)).await;
        }
    }
}
