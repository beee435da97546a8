//! Fits a container runtime into a job: it gives containers the job's GPUs and variables, keeps them within the site's folders,
//! and copies their logs to the shared file system.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryStreamExt};
use outrigger_contract::{
    Access, Attempt, AttemptId, Backend, Connection, ContainerSpec, DiskUsage, Error, ErrorKind, Event, Exit, Image,
    ImageRequest, LogBatches, LogRequest, Manifest, Mount, PodUid, Process, Reporter, Result, Runtime, Sandbox,
    SandboxSpec, Signal, Started, Streams, Support, UsageReport, Volume, VolumeSource,
};
use outrigger_fs::{blocking, remove_tree};
use outrigger_image::blobs::Cache;
use outrigger_local::{Local, Network};
use outrigger_tunnel::Cluster;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::apptainer::Apptainer;
use super::container_edits::ContainerEdits;
use super::gang::MemberEdits;
use super::image_cache;
use super::images::JobImages;
use super::shared_network::{self, SharedMember};
use super::status::StatusWriter;
use crate::protocol::job_settings::{ContainerRuntime, JobSettings};
use crate::protocol::logs;
use crate::protocol::pod_folder::PodFolder;

#[derive(Clone)]
pub(super) struct JobRuntime {
    runtime: Arc<dyn Runtime>,
    images: Arc<JobImages>,
    pod: PodFolder,
    settings: Arc<JobSettings>,
    support: Support,
    edits: Arc<ContainerEdits>,
    member: Option<Arc<MemberEdits>>,
    /// The compute node's, for a pod that shares its network.
    address: Option<IpAddr>,
    /// For a pod that joins the cluster's network with no network namespace.
    shared: Option<Arc<Joining>>,
    /// By container, its latest attempt and the end of that attempt's log.
    log_copies: Arc<Mutex<LogCopies>>,
}

type LogCopies = HashMap<Arc<str>, (u32, Shared<BoxFuture<'static, ()>>)>;

struct Joining {
    cluster: Arc<dyn Cluster>,
    member: OnceCell<Arc<SharedMember>>,
}

/// Apptainer's guide for administrators advises turning network namespaces off this way. Blocks.
#[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
fn has_network_namespaces(settings: &JobSettings) -> bool {
    let limit = fs::read_to_string("/proc/sys/user/max_net_namespaces");
    settings.runtime == ContainerRuntime::Local && !limit.is_ok_and(|limit| limit.trim() == "0")
}

fn local(
    root: &Path,
    images: PathBuf,
    settings: &JobSettings,
    network: Network,
    devices: Vec<PathBuf>,
) -> Result<Local> {
    let mut local = outrigger_local::Settings::default();
    (local.image_dir, local.images) = (Some(images), settings.images.without_absent_files());
    (local.network, local.allow_host_image, local.devices) = (Some(network), settings.allow_host_image, devices);
    // Slurm assigns the devices and owns the cgroups, and an account has no subordinate ids on every compute node.
    (local.cdi_spec_dirs, local.delegated_cgroup, local.subordinate_ids) = (Vec::new(), false, false);
    local.seccomp_profile_dir = settings.seccomp_profile_dir.clone().unwrap_or(local.seccomp_profile_dir);
    Local::open(root, local)
}

pub(super) async fn own_address() -> Option<IpAddr> {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    tokio::net::lookup_host((name, 0)).await.ok()?.map(|found| found.ip()).find(|ip| ip.is_ipv4() && !ip.is_loopback())
}

/// Follows the links in the part of `path` that exists.
#[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
pub(super) fn resolve_links(path: &Path) -> PathBuf {
    let real =
        |above: &Path| Some(fs::canonicalize(above).ok()?.iter().chain(path.strip_prefix(above).ok()?).collect());
    path.ancestors().find_map(real).unwrap_or_else(|| path.into())
}

/// Refuses a `hostPath` that is not allowed, and returns whether the volume must be read-only. Blocks.
fn admit(source: &mut VolumeSource, settings: &JobSettings) -> Result<bool> {
    match source {
        VolumeSource::HostPath { path, .. } => {
            // The node has checked the path as written. A pod may have left a link in it since.
            *path = resolve_links(path);
            settings.admit_path(path, resolve_links)
        }
        VolumeSource::Claim(path) => Ok(settings.admit_path(&resolve_links(path), resolve_links).unwrap_or(false)),
        _ => Ok(false),
    }
}

impl JobRuntime {
    pub(super) async fn open(
        pod: PodFolder,
        scratch: &Path,
        settings: Arc<JobSettings>,
        manifest: Manifest,
        cluster: Option<Arc<dyn Cluster>>,
        status: Arc<StatusWriter>,
    ) -> Result<Self> {
        let is_on_host = settings.shares_network() || (settings.joins_cluster() && cluster.is_none());
        let address = if is_on_host { own_address().await } else { None };
        let scratch = scratch.to_owned();
        blocking(move || {
            let edits = Arc::new(ContainerEdits::discover(&settings, &manifest.parse()));
            let shared = cluster.clone().filter(|_| !has_network_namespaces(&settings));
            let shared = shared.map(|cluster| Arc::new(Joining { cluster, member: OnceCell::new() }));
            let (cache_dir, uid) = (image_cache::folder(&scratch, &settings, &*status), manifest.id().uid.clone());
            let cache = Arc::new(Cache::open(&cache_dir, settings.images.clone(), settings.image_cache_bytes, uid)?);
            let images = JobImages::open(cache.clone(), pod.clone(), &manifest.parse(), settings.clone(), status);
            let runtime: Arc<dyn Runtime> = match settings.runtime {
                ContainerRuntime::Local => {
                    let network = if shared.is_some() { Network::Host } else { settings.network };
                    let local = local(&scratch.join("local"), cache_dir, &settings, network, edits.devices())?;
                    cluster.into_iter().for_each(|cluster| local.set_cluster(cluster));
                    Arc::new(local)
                }
                ContainerRuntime::Apptainer => Arc::new(Apptainer::open(scratch.join("apptainer"), &settings, cache)?),
            };
            Ok(Self {
                runtime,
                images: Arc::new(images),
                pod,
                support: outrigger_local::allow_absent_security_modules(settings.support()),
                settings,
                edits,
                member: None,
                address,
                shared,
                log_copies: Arc::default(),
            })
        })
        .await
    }

    pub(super) fn in_gang(self, member: Option<Arc<MemberEdits>>) -> Self {
        let address = member.as_ref().and_then(|member| member.address).filter(|address| !address.is_loopback());
        Self { address: address.or(self.address), member, ..self }
    }

    pub(super) fn shares_network_in_cluster(&self) -> bool {
        self.shared.is_some()
    }

    fn shared_member(&self) -> Option<&Arc<SharedMember>> {
        self.shared.as_ref()?.member.get()
    }

    async fn copy_log(self, uid: PodUid, attempt: AttemptId, reporter: Arc<dyn Reporter>) -> Result<()> {
        let (pod, id, settings) = (self.pod.clone(), attempt.clone(), self.settings.clone());
        let mut writer = blocking(move || {
            if let Some(number) = id.number.checked_sub(2) {
                let _ = remove_tree(&pod.log(&AttemptId { number, ..id.clone() }));
            }
            Ok::<_, Error>(logs::Writer::new(pod.log(&id), settings.log_file_bytes, settings.log_files))
        })
        .await?;
        let mut request = LogRequest::default();
        request.follow = true;
        let (mut batches, mut failing) = (self.runtime.logs(&uid, &attempt, request).await?, false);
        while let Some(batch) = batches.try_next().await? {
            let written;
            (written, writer) = blocking(move || Ok::<_, Error>((writer.append(&batch), writer))).await?;
            if let (false, Err(error)) = (std::mem::replace(&mut failing, written.is_err()), written) {
                let event = Event::warning("LogLost", format!("Output is being dropped: {error}"));
                reporter.event(event.of(attempt.container.clone()));
            }
        }
        blocking(move || writer.finish()).await
    }
}

#[async_trait]
impl Backend for JobRuntime {
    fn name(&self) -> &str {
        "slurm"
    }

    fn support(&self) -> Support {
        self.support.clone()
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        self.runtime.remove(uid).await
    }
}

#[async_trait]
impl Runtime for JobRuntime {
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        if let Some(Joining { cluster, member }) = self.shared.as_deref() {
            member.get_or_try_init(|| SharedMember::join(spec.manifest.id().uid.clone(), cluster.clone())).await?;
            spec.reporter.event(Event::warning("NetworkLimited", shared_network::LIMITS));
        }
        // The handler has chosen this runtime already.
        let mut plain = spec.clone();
        plain.runtime_handler = None;
        Ok(Arc::new(JobSandbox {
            inner: self.runtime.sandbox(&plain).await?,
            job: self.clone(),
            uid: spec.manifest.id().uid.clone(),
            reporter: spec.reporter.clone(),
            read_only: Mutex::default(),
            binds: AtomicU64::default(),
        }))
    }

    fn reads_volumes(&self) -> bool {
        self.runtime.reads_volumes()
    }

    async fn attempts(&self, uid: &PodUid) -> Result<Option<Vec<Attempt>>> {
        self.runtime.attempts(uid).await
    }

    async fn image(&self, request: &ImageRequest) -> Result<Option<Image>> {
        if request.name == Image::HOST { self.runtime.image(request).await } else { self.images.find(request).await }
    }

    async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        if request.name == Image::HOST { self.runtime.pull(request).await } else { self.images.pull(request).await }
    }
}

#[async_trait]
impl Access for JobRuntime {
    async fn logs(&self, _: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        Ok(logs::batches(logs::read(self.pod.clone(), self.pod.log(attempt), request)))
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        self.runtime.exec(uid, attempt, command, streams).await
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        self.runtime.attach(uid, attempt, streams).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        let Some(member) = self.shared_member() else { return self.runtime.dial(uid, host, port).await };
        // A probe names the pod's address, which the compute node does not have.
        let connection = self.runtime.dial(uid, host.filter(|host| host.parse() != Ok(member.address)), port).await?;
        member.clone().publish(port).await;
        Ok(connection)
    }

    async fn usage(&self) -> Result<UsageReport> {
        self.runtime.usage().await
    }

    async fn disk_usage(&self, uid: &PodUid) -> Result<DiskUsage> {
        self.runtime.disk_usage(uid).await
    }
}

struct JobSandbox {
    inner: Arc<dyn Sandbox>,
    job: JobRuntime,
    uid: PodUid,
    reporter: Arc<dyn Reporter>,
    /// The volumes that lie in a read-only site folder.
    read_only: Mutex<HashSet<String>>,
    binds: AtomicU64,
}

impl JobSandbox {
    fn begin_copy(&self, attempt: &AttemptId) {
        let mut log_copies = self.job.log_copies.lock();
        if log_copies.get(&attempt.container).is_none_or(|(number, _)| *number < attempt.number) {
            let copy = self.job.clone().copy_log(self.uid.clone(), attempt.clone(), self.reporter.clone());
            let task =
                tokio::spawn(async { copy.await.inspect_err(|error| tracing::warn!("a log is cut short: {error}")) });
            log_copies.insert(attempt.container.clone(), (attempt.number, task.map(drop).boxed().shared()));
        }
    }
}

#[async_trait]
impl Sandbox for JobSandbox {
    fn ips(&self) -> Vec<IpAddr> {
        match (self.job.shared_member(), self.job.address) {
            (Some(member), _) => vec![member.address.into()],
            (None, Some(address)) => vec![address],
            (None, None) => self.inner.ips(),
        }
    }

    fn name_server(&self) -> Option<IpAddr> {
        self.inner.name_server()
    }

    async fn provide(&self, volume: &Volume) -> Result<()> {
        let mut volume = volume.clone();
        if matches!(volume.source, VolumeSource::HostPath { .. } | VolumeSource::Claim(_)) {
            let (settings, read_only) = (self.job.settings.clone(), &self.read_only);
            let is_read_only;
            (is_read_only, volume) =
                blocking(move || admit(&mut volume.source, &settings).map(|it| (it, volume))).await?;
            read_only.lock().extend(is_read_only.then(|| volume.name.clone()));
        }
        self.inner.provide(&volume).await
    }

    async fn read_file(&self, volume: &str, path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        self.inner.read_file(volume, path, max_bytes).await
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let mut spec = spec.clone();
        self.job.shared_member().inspect(|member| member.edit(&mut spec));
        spec.mounts.iter_mut().for_each(|mount| mount.read_only |= self.read_only.lock().contains(&mount.volume));
        let for_gang = self.job.member.as_ref().and_then(|member| member.apply(&mut spec));
        for bind in self.job.edits.apply(&mut spec).into_iter().chain(for_gang) {
            if spec.mounts.iter().all(|own| own.path != bind.target) {
                let mut mount = Mount::default();
                // No volume of a pod has capitals in its name.
                mount.volume = format!("Bind-{}", self.binds.fetch_add(1, Ordering::Relaxed));
                (mount.path, mount.read_only) = (bind.target, bind.read_only);
                let source = VolumeSource::HostPath { path: bind.source, kind: String::new() };
                self.inner.provide(&Volume::new(mount.volume.as_str(), source)).await?;
                spec.mounts.push(mount);
            }
        }
        spec.mounts.sort_by_key(|mount| mount.path.components().count());
        let started = self.inner.start(&spec).await;
        if started.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Rejected) {
            self.begin_copy(&spec.attempt);
        }
        started
    }

    /// Returns only after the whole log has been copied.
    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        let exit = self.inner.wait(attempt).await?;
        let copy =
            self.job.log_copies.lock().get(&attempt.container).filter(|(number, _)| *number == attempt.number).cloned();
        if let Some((_, copy)) = copy {
            copy.await;
        }
        // `local` says so by itself.
        if exit.code != 0
            && self.job.settings.runtime == ContainerRuntime::Apptainer
            && let Ok(log) = self.job.logs(&self.uid, attempt, outrigger_local::last_lines()).await
            && let Some(event) = outrigger_local::second_user_event(log).await
        {
            self.reporter.event(Apptainer::explain_second_user(event).of(attempt.container.clone()));
        }
        Ok(exit)
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        self.inner.signal(attempt, signal).await
    }

    async fn destroy(&self) -> Result<()> {
        self.inner.destroy().await
    }
}
