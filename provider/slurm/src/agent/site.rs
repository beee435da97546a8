//! Fits a container runtime into a job: it lends containers the job's equipment, keeps them within the site's folders,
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
use outrigger_contract::k8s::Pod;
use outrigger_contract::{
    Access, Attempt, AttemptId, Backend, Connection, ContainerSpec, ErrorKind, Event, Exit, Image, ImageRequest,
    LogBatches, LogRequest, Mount, PodUid, Process, Reporter, Result, Runtime, Sandbox, SandboxSpec, Signal, Started,
    Streams, Support, UsageReport, Volume, VolumeSource,
};
use outrigger_local::Local;
use outrigger_local::files::remove_tree;
use parking_lot::Mutex;

use super::equipment::Equipment;
use crate::apptainer::Apptainer;
use crate::folder::PodFolder;
use crate::settings::{ContainerRuntime, JobSettings};
use crate::{blocking, logs};

#[derive(Clone)]
pub(super) struct Site {
    runtime: Arc<dyn Runtime>,
    pod: PodFolder,
    settings: Arc<JobSettings>,
    equipment: Arc<Equipment>,
    /// The compute node's, for a pod that shares its network.
    address: Option<IpAddr>,
    /// By container, its latest attempt and the end of that attempt's log.
    copies: Arc<Mutex<Copies>>,
}

type Copies = HashMap<Arc<str>, (u32, Shared<BoxFuture<'static, ()>>)>;

fn local(root: &Path, settings: &JobSettings, devices: Vec<PathBuf>) -> Result<Local> {
    let mut local = outrigger_local::Settings::default();
    (local.image_dir, local.images) = (Some(settings.image_dir.clone()), settings.images.clone());
    (local.network, local.allow_host_image, local.devices) = (settings.network, settings.allow_host_image, devices);
    Local::open(root, local)
}

async fn own_address() -> Option<IpAddr> {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    tokio::net::lookup_host((name, 0)).await.ok()?.map(|found| found.ip()).find(|ip| ip.is_ipv4() && !ip.is_loopback())
}

/// Follows the links in the part of `path` that exists.
fn resolved(path: &Path) -> PathBuf {
    let real =
        |above: &Path| Some(fs::canonicalize(above).ok()?.iter().chain(path.strip_prefix(above).ok()?).collect());
    path.ancestors().find_map(real).unwrap_or_else(|| path.into())
}

impl Site {
    pub(super) async fn open(pod: PodFolder, scratch: &Path, settings: Arc<JobSettings>, spec: &Pod) -> Result<Self> {
        let equipment = Arc::new(Equipment::gather(&settings, spec));
        let runtime: Arc<dyn Runtime> = match settings.runtime {
            ContainerRuntime::Local => Arc::new(local(&scratch.join("local"), &settings, equipment.devices())?),
            ContainerRuntime::Apptainer => Arc::new(Apptainer::open(scratch.join("apptainer"), &settings)?),
        };
        let address = if settings.shares_network() { own_address().await } else { None };
        Ok(Self { runtime, pod, settings, equipment, address, copies: Arc::default() })
    }

    async fn copy_log(self, uid: PodUid, attempt: AttemptId, reporter: Arc<dyn Reporter>) -> Result<()> {
        let (pod, id, settings) = (self.pod.clone(), attempt.clone(), self.settings.clone());
        let mut writer = blocking(move || {
            if let Some(number) = id.number.checked_sub(2) {
                let _ = remove_tree(&pod.log(&AttemptId { number, ..id.clone() }));
            }
            Ok(logs::Writer::new(pod.log(&id), settings.log_file_bytes, settings.log_files))
        })
        .await?;
        let mut request = LogRequest::default();
        request.follow = true;
        let (mut batches, mut failing) = (self.runtime.logs(&uid, &attempt, request).await?, false);
        while let Some(batch) = batches.try_next().await? {
            let written;
            (written, writer) = blocking(move || Ok((writer.append(&batch), writer))).await?;
            if let (false, Err(error)) = (std::mem::replace(&mut failing, written.is_err()), written) {
                let event = Event::warning("LogLost", format!("Output is being dropped: {error}"));
                reporter.event(event.of(attempt.container.clone()));
            }
        }
        blocking(move || writer.finish()).await
    }
}

#[async_trait]
impl Backend for Site {
    fn name(&self) -> &str {
        "slurm"
    }

    fn support(&self) -> Support {
        self.settings.support()
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        self.runtime.remove(uid).await
    }
}

#[async_trait]
impl Runtime for Site {
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        Ok(Arc::new(SiteSandbox {
            inner: self.runtime.sandbox(spec).await?,
            site: self.clone(),
            uid: spec.manifest.id().uid.clone(),
            reporter: spec.reporter.clone(),
            read_only: Mutex::default(),
            loans: AtomicU64::default(),
        }))
    }

    async fn attempts(&self, uid: &PodUid) -> Result<Option<Vec<Attempt>>> {
        self.runtime.attempts(uid).await
    }

    async fn image(&self, request: &ImageRequest) -> Result<Option<Image>> {
        self.runtime.image(request).await
    }

    async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        self.runtime.pull(request).await
    }
}

#[async_trait]
impl Access for Site {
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
        self.runtime.dial(uid, host, port).await
    }

    async fn usage(&self) -> Result<UsageReport> {
        self.runtime.usage().await
    }
}

struct SiteSandbox {
    inner: Arc<dyn Sandbox>,
    site: Site,
    uid: PodUid,
    reporter: Arc<dyn Reporter>,
    /// The volumes that lie in a read-only site folder.
    read_only: Mutex<HashSet<String>>,
    loans: AtomicU64,
}

impl SiteSandbox {
    fn begin_copy(&self, attempt: &AttemptId) {
        let mut copies = self.site.copies.lock();
        if copies.get(&attempt.container).is_none_or(|(number, _)| *number < attempt.number) {
            let copy = self.site.clone().copy_log(self.uid.clone(), attempt.clone(), self.reporter.clone());
            let task =
                tokio::spawn(async { copy.await.inspect_err(|error| tracing::warn!("a log is cut short: {error}")) });
            copies.insert(attempt.container.clone(), (attempt.number, task.map(drop).boxed().shared()));
        }
    }
}

#[async_trait]
impl Sandbox for SiteSandbox {
    fn ips(&self) -> Vec<IpAddr> {
        self.site.address.into_iter().collect()
    }

    async fn provide(&self, volume: &Volume) -> Result<()> {
        let mut volume = volume.clone();
        if let VolumeSource::HostPath { path, .. } = &mut volume.source {
            // The node has checked the path as written. A pod may have left a link in it since.
            *path = resolved(path);
            if self.site.settings.admit_path(path, resolved)? {
                self.read_only.lock().insert(volume.name.clone());
            }
        }
        if let VolumeSource::Claim(path) = &volume.source
            && self.site.settings.admit_path(&resolved(path), resolved) == Ok(true)
        {
            self.read_only.lock().insert(volume.name.clone());
        }
        self.inner.provide(&volume).await
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let mut spec = spec.clone();
        spec.mounts.iter_mut().for_each(|mount| mount.read_only |= self.read_only.lock().contains(&mount.volume));
        for loan in self.site.equipment.equip(&mut spec) {
            if spec.mounts.iter().all(|own| own.path != loan.target) {
                let mut mount = Mount::default();
                // No volume of a pod has capitals in its name.
                mount.volume = format!("Loan-{}", self.loans.fetch_add(1, Ordering::Relaxed));
                (mount.path, mount.read_only) = (loan.target, loan.read_only);
                let source = VolumeSource::HostPath { path: loan.source, kind: String::new() };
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

    /// Whoever hears of the end finds the whole log.
    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        let exit = self.inner.wait(attempt).await?;
        let copy =
            self.site.copies.lock().get(&attempt.container).filter(|(number, _)| *number == attempt.number).cloned();
        if let Some((_, copy)) = copy {
            copy.await;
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
