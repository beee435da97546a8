//! A runtime on the site's Apptainer, for one pod and for the life of one agent.

mod container;
mod invocation;
mod namespaces;
mod overlay;
mod program;
mod root;
pub(super) mod sif;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures::StreamExt;
use outrigger_contract::{
    Access, AttemptId, Backend, Connection, ContainerSpec, ContainerUsage, DiskUsage, Error, Event, Exit, Image,
    ImageRequest, LogBatches, LogRequest, PodUid, PodUsage, Process, Result, Runtime, Sandbox, SandboxSpec, Signal,
    Started, Streams, Usage, UsageReport, Volume, VolumeSource,
};
use outrigger_fs::{blocking, prepare_host_path, remove_tree, tree_size};
use outrigger_image::blobs::Cache;
use outrigger_local::SharedNetwork;
use parking_lot::Mutex;
use rustix::process::{Signal as Number, getpid, kill_process};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;

use self::container::Container;
use self::invocation::Invocation;
use self::overlay::Overlay;
use self::root::{Base, Root};
use super::processes;
use crate::paths::AtPath;
use crate::protocol::images::site_path;
use crate::protocol::job_settings::JobSettings;

/// The file of an attempt's folder that takes its termination message.
const MESSAGE: &str = "termination-log";

#[derive(Clone)]
pub(crate) struct Apptainer {
    folder: PathBuf,
    images: Arc<Cache>,
    may_overlay: Arc<OnceCell<bool>>,
    allow_host_image: bool,
    /// By name, each container's latest attempt.
    containers: Arc<Mutex<Containers>>,
    /// The folder of each `emptyDir`, by its name.
    empty_dirs: Arc<Mutex<HashMap<String, PathBuf>>>,
    network: Arc<OnceLock<SharedNetwork>>,
}

type Containers = HashMap<Arc<str>, (PodUid, u32, Arc<Container>)>;

impl Apptainer {
    #[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
    pub(crate) fn open(folder: PathBuf, settings: &JobSettings, images: Arc<Cache>) -> Result<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        if !std::env::split_paths(&path).any(|folder| folder.join("apptainer").is_file()) {
            return Err(Error::rejected("apptainer is not on the job's PATH: load it in the setting jobSetup"));
        }
        let (may_overlay, containers, empty_dirs, network) = Default::default();
        let allow_host_image = settings.allow_host_image;
        Ok(Self { folder, images, may_overlay, allow_host_image, containers, empty_dirs, network })
    }

    /// Replaces the advice to set `runAsUser`: Apptainer refuses to start as a uid that the compute node does not know.
    pub(crate) fn explain_second_user(event: Event) -> Event {
        let message = "The container has failed to switch user or change a file's owner, because Apptainer runs it as \
            the job's account. Use an image or command that does neither, or set runtime: local in the node's provider \
            settings";
        Event::warning(&event.cause.reason, message)
    }

    fn find(&self, attempt: &AttemptId) -> Result<Arc<Container>> {
        let containers = self.containers.lock();
        let latest = containers.get(&attempt.container).filter(|(_, number, _)| *number == attempt.number);
        latest.map(|(.., container)| container.clone()).ok_or_else(|| Error::not_found("the container is not running"))
    }

    fn running(&self, attempt: &AttemptId) -> Result<Arc<Container>> {
        Some(self.find(attempt)?).filter(|it| it.runs()).ok_or_else(|| Error::not_found("the container is not running"))
    }

    /// The job itself sees to every other image.
    fn host_image(&self) -> Result<Image> {
        let refusal = || Error::rejected("image \"host\" needs allowHostImage: true");
        self.allow_host_image.then(|| Image::new(Image::HOST)).ok_or_else(refusal)
    }
}

#[async_trait]
impl Backend for Apptainer {
    fn name(&self) -> &str {
        "apptainer"
    }

    /// Processes and files are left to the job's supervisor.
    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let (images, uid) = (self.images.clone(), uid.clone());
        blocking(move || images.store().release(&uid)).await
    }
}

#[async_trait]
impl Runtime for Apptainer {
    fn reads_volumes(&self) -> bool {
        true
    }

    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        self.network.get_or_init(|| SharedNetwork::new(spec));
        Ok(Arc::new(ApptainerSandbox { runtime: self.clone(), spec: spec.clone(), volumes: Mutex::default() }))
    }

    async fn image(&self, _: &ImageRequest) -> Result<Option<Image>> {
        self.host_image().map(Some)
    }

    async fn pull(&self, _: &ImageRequest) -> Result<Image> {
        self.host_image()
    }
}

#[async_trait]
impl Access for Apptainer {
    async fn logs(&self, _: &PodUid, attempt: &AttemptId, _: LogRequest) -> Result<LogBatches> {
        Ok(self.find(attempt).ok().and_then(|it| it.take_log()).unwrap_or_else(|| futures::stream::empty().boxed()))
    }

    async fn exec(&self, _: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        let container = self.running(attempt)?;
        let mut process = container.exec(command, streams).await?;
        let (own, containers) = (process.exit, container.exit.clone());
        process.exit = Box::pin(async move {
            tokio::select! {
                exit = own => exit,
                _ = containers => Ok(128 + libc::SIGKILL),
            }
        });
        Ok(process)
    }

    async fn attach(&self, _: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        Ok(self.running(attempt)?.attach(streams))
    }

    async fn dial(&self, _: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        if let Some(host) = host {
            return Ok(Box::new(TcpStream::connect((host, port)).await?));
        }
        let network = self.network.get().ok_or_else(|| Error::not_found("the pod has not started"))?;
        // The agent runs one pod, so all processes beneath it are that pod's.
        let own = network.own_addresses(getpid().as_raw_nonzero().get(), port).await?;
        let addresses: Vec<_> = own.into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
        Ok(Box::new(TcpStream::connect(addresses.as_slice()).await?))
    }

    async fn disk_usage(&self, _: &PodUid) -> Result<DiskUsage> {
        let (containers, empty_dirs) = (self.containers.lock().clone(), self.empty_dirs.lock().clone());
        blocking(move || {
            let mut usage = DiskUsage::default();
            for (name, (.., container)) in containers.into_iter().filter(|(_, (.., it))| it.runs()) {
                let size = container.invocation.written()?;
                usage.containers.insert(name.to_string(), size.bytes);
                usage.inodes += size.inodes;
            }
            for (name, path) in empty_dirs {
                let size = tree_size(&path)?;
                usage.volumes.insert(name, size.bytes);
                usage.inodes += size.inodes;
            }
            Ok(usage)
        })
        .await
    }

    async fn usage(&self) -> Result<UsageReport> {
        let containers = self.containers.lock().clone();
        blocking(move || {
            let mut report = UsageReport::default();
            for (container, (uid, number, running)) in containers.into_iter().filter(|(_, (.., it))| it.runs()) {
                let all = processes::descendants(running.pid);
                let (cpu, bytes) = (all.iter().map(|(_, it)| it.cpu), all.iter().map(|(_, it)| it.working_set_bytes));
                let usage = ContainerUsage::new(AttemptId { container, number }, Usage::new(cpu.sum(), bytes.sum()));
                match report.pods.first_mut() {
                    Some(pod) => pod.containers.push(usage),
                    None => report.pods.push(PodUsage::new(uid, vec![usage])),
                }
            }
            Ok(report)
        })
        .await
    }
}

struct ApptainerSandbox {
    runtime: Apptainer,
    spec: SandboxSpec,
    volumes: Mutex<HashMap<String, PathBuf>>,
}

fn stop_signal(name: Option<&str>) -> Number {
    let named = [
        ("HUP", Number::HUP),
        ("INT", Number::INT),
        ("QUIT", Number::QUIT),
        ("USR1", Number::USR1),
        ("USR2", Number::USR2),
        ("WINCH", Number::WINCH),
    ];
    let name = name.unwrap_or_default().trim_start_matches("SIG");
    let known = named.into_iter().find(|(known, number)| *known == name || name.parse() == Ok(number.as_raw()));
    known.map_or(Number::TERM, |(_, number)| number)
}

impl ApptainerSandbox {
    /// Tells the pod what it asks for and does not get.
    fn warn_not_enforced(&self, spec: &ContainerSpec) {
        let security = spec.container.security_context.clone().unwrap_or_default();
        let pod = self.spec.manifest.parse().spec.clone().unwrap_or_default();
        let groups = pod.security_context.is_some_and(|it| it.fs_group.is_some() || it.supplemental_groups.is_some());
        let limits = spec.container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
        let mut folders = pod.volumes.iter().flatten().filter_map(|volume| volume.empty_dir.as_ref());
        let unset: Vec<_> = spec.env.iter().map(|(name, _)| name).filter(|name| !invocation::can_set(name)).collect();
        let unset_note = format!("Apptainer cannot set variables with the names {unset:?}");
        let unenforced = [
            (!unset.is_empty(), unset_note.as_str()),
            (
                groups || security.run_as_user.or(security.run_as_group).is_some() || !spec.image.user.is_empty(),
                "the user and groups are not enforced: Apptainer runs containers as the job's account",
            ),
            (security.capabilities.is_some_and(|it| it.add.is_some()), "Apptainer adds no capabilities"),
            (
                limits.into_iter().any(|(name, _)| matches!(name.as_str(), "cpu" | "memory")),
                "CPU and memory limits are not enforced for one container: Slurm limits the job as a whole",
            ),
            (
                folders.any(|folder| folder.medium.as_deref() == Some("Memory")),
                "emptyDir.medium is not enforced, nor its sizeLimit: the folder is on the compute node's scratch disk",
            ),
        ];
        for (_, note) in unenforced.into_iter().filter(|(asked, _)| *asked) {
            self.spec.reporter.event(Event::warning("NotEnforced", note).of(spec.attempt.container.clone()));
        }
    }
}

#[async_trait]
impl Sandbox for ApptainerSandbox {
    async fn provide(&self, volume: &Volume) -> Result<()> {
        let (own, source) =
            (self.runtime.folder.join("volumes").join(volume.name.replace(['/', '.'], "_")), volume.source.clone());
        #[expect(clippy::disallowed_methods, reason = "the closure runs on a blocking thread")]
        let path = blocking(move || match source {
            VolumeSource::Files(mut files) => {
                files.iter_mut().for_each(|file| file.owner = None);
                std::fs::create_dir_all(&own)
                    .and_then(|()| outrigger_engine::write_files(&own, &files, None))
                    .at(&own)
                    .map(|()| own)
            }
            VolumeSource::Scratch { .. } => std::fs::create_dir_all(&own).at(&own).map(|()| own),
            VolumeSource::HostPath { path, kind } => Ok(prepare_host_path(&path, &kind).map(|()| path)?),
            VolumeSource::Claim(path) => Ok(prepare_host_path(&path, "Directory").map(|()| path)?),
            _ => Err(Error::unsupported("this kind of volume")),
        })
        .await?;
        if matches!(volume.source, VolumeSource::Scratch { memory: false, .. }) {
            self.runtime.empty_dirs.lock().insert(volume.name.clone(), path.clone());
        }
        self.volumes.lock().insert(volume.name.clone(), path);
        Ok(())
    }

    async fn read_file(&self, volume: &str, path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let (Some(folder), path) = (self.volumes.lock().get(volume).cloned(), path.to_owned()) else { return Ok(None) };
        blocking(move || root::read(&folder, &path, max_bytes)).await
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        if let Ok(begun) = self.runtime.find(&spec.attempt) {
            return Ok(Started::at(begun.started));
        }
        let (uid, AttemptId { container: name, number }) = (self.spec.manifest.id().uid.clone(), spec.attempt.clone());
        let home = self.runtime.folder.join(format!("container-{}", name.replace('/', "_")));
        let (message, images, pod) = (home.join(MESSAGE), self.runtime.images.clone(), uid.clone());
        let (wanted, hostname, mut volumes) = (spec.clone(), self.spec.hostname.clone(), self.volumes.lock().clone());
        let is_host = &*spec.image.id == Image::HOST;
        let try_overlay = || Overlay::is_usable(self.runtime.folder.join("overlay-trial"));
        let may_overlay = !is_host && *self.runtime.may_overlay.get_or_init(try_overlay).await;
        let (invocation, signal) = blocking(move || {
            let id = &*wanted.image.id;
            let (base, signal) = match site_path(id) {
                _ if is_host => (Base::Host, None),
                Some(folder) => (Base::Site(folder.into()), None),
                None => (
                    Base::Cached(images.flat_root(id)?, images.clone()),
                    images.store().checkout(id, &pod)?.stop_signal,
                ),
            };
            for (mount, id) in wanted.mounts.iter().filter_map(|mount| Some((mount, mount.image.as_deref()?))) {
                let folder = site_path(id).map_or_else(|| images.flat_root(id), |folder| Ok(folder.into()))?;
                volumes.insert(mount.volume.clone(), folder);
            }
            remove_tree(&home)?;
            let invocation = Invocation::prepare(&home, &wanted, &hostname, &base, may_overlay, &volumes)?;
            Ok::<_, Error>((invocation, stop_signal(signal.as_deref())))
        })
        .await?;
        if number == 0 {
            self.warn_not_enforced(spec);
            let instead = match invocation.root {
                Root::Own(_) if !is_host => Some("it is copied at each start"),
                Root::InPlace(_) => Some("what the container writes to it is kept in Apptainer's small tmpfs"),
                _ => None,
            };
            if let Some(instead) = instead {
                let message = format!(
                    "The job cannot put an overlay on the image, so {instead}. An overlay takes \
                    user namespaces, Linux 5.11, and file systems that overlayfs accepts"
                );
                self.spec.reporter.event(Event::warning("NoOverlay", message).of(name.clone()));
            }
        }
        let container = Container::start(invocation, spec, signal, message)
            .map_err(|error| Error::rejected(format!("cannot run apptainer: {error}")).with_source(error))?;
        let started = Started::at(container.started);
        self.runtime.containers.lock().insert(name, (uid, number, Arc::new(container)));
        Ok(started)
    }

    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        Ok(self.runtime.find(attempt)?.exit.clone().await)
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        if let Ok(container) = self.runtime.running(attempt) {
            // Apptainer passes a signal on, and its container dies with it. A failure means that it has ended.
            let _ =
                kill_process(container.pid, if signal == Signal::Kill { Number::KILL } else { container.stop_signal });
        }
        Ok(())
    }
}
