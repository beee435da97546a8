//! The backend, as the node and the engine see it.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::{
    Access, Attempt, AttemptId, Backend, Cause, Connection, DiskUsage, Error, Image, ImageRequest, LogBatches,
    LogRequest, NodeIdentity, NodeProfile, PodRef, PodUid, PodUsage, Process, Result, Runtime, Sandbox, SandboxSpec,
    Streams, Support, UsageReport,
};
use outrigger_fs::blocking;
use outrigger_image::Store;
use outrigger_tunnel::Cluster;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::linux::cgroup::Cgroup;
use crate::node::cni::Cni;
use crate::node::devices::Devices;
use crate::node::dial;
use crate::node::disk_usage;
use crate::node::exec;
use crate::node::folders::{Folders, VOLUMES, private_folder};
use crate::node::host::{self, Host};
use crate::node::logs;
use crate::node::pod::{Pod, continue_shim};
use crate::node::policy;
use crate::node::sandbox::{LocalSandbox, check_name};
use crate::node::settings::{Network, Settings};
use crate::node::spawner::Spawner;
use crate::node::volumes::Claims;
use crate::protocol::records::{self, PodDir};
use crate::protocol::{Reply, Request};

const VOLUME_DELETIONS_AT_ONCE: usize = 4;
/// The node asks for a profile every 10 s.
const PROFILES_PER_CONTINUE: u32 = 6;
const COLLECT_EVERY: Duration = Duration::from_secs(300);
/// A pod whose shim is slower than this is left out of a usage report.
const USAGE_TIMEOUT: Duration = Duration::from_secs(2);
const USAGE_AT_ONCE: usize = 32;

/// Runs OCI containers on this machine. Its pods outlive it, and another `Local` on the same folder adopts them.
pub struct Local {
    node: Arc<Node>,
    /// So that all who work on a pod share its `shim_lock`.
    pods: Mutex<HashMap<PodUid, Weak<Pod>>>,
    collected: Mutex<Instant>,
    volume_deletions: Arc<Semaphore>,
    profiles: AtomicU32,
}

/// What all pods share.
pub(crate) struct Node {
    pub(crate) settings: Settings,
    pub(crate) host: Host,
    pub(crate) images: Store,
    pub(crate) spawner: Spawner,
    pub(crate) claims: Claims,
    pub(super) devices: Devices,
    pub(super) folders: Folders,
    /// The node's own folders.
    pub(crate) private: Vec<PathBuf>,
    pods: PathBuf,
    /// Tells this folder's cgroups from those of another node of the machine.
    tag: String,
    cni: Option<Cni>,
    cluster: OnceLock<Arc<dyn Cluster>>,
}

impl Node {
    pub(crate) fn cgroup_of(&self, uid: &PodUid) -> Option<Cgroup> {
        self.host.cgroup.as_ref().map(|own| own.child(&format!("outrigger-{}/pod-{uid}", self.tag)))
    }

    pub(crate) fn cluster(&self) -> Result<Arc<dyn Cluster>> {
        let no_node = || Error::rejected("network: cluster needs a node in a cluster: use host or none");
        self.cluster.get().cloned().ok_or_else(no_node)
    }

    /// Loaded on demand where the setting has changed since a pod got its address.
    pub(crate) fn cni(&self) -> Result<Cni> {
        self.cni.clone().map_or_else(|| Cni::load(&self.settings.cni_conf_dir, &self.settings.cni_bin_dir), Ok)
    }

    fn uids(&self) -> io::Result<Vec<PodUid>> {
        records::uids(&self.pods)
    }

    fn volume(&self, name: &str) -> Result<PathBuf> {
        crate::node::sandbox::check_name(name).map(|()| self.pods.with_file_name(VOLUMES).join(name))
    }

    fn dir(&self, uid: &PodUid) -> PodDir {
        PodDir(self.pods.join(uid.as_str()))
    }
}

impl Local {
    /// Opens or creates the folder `root`, which no other process may be using.
    #[expect(clippy::disallowed_methods, reason = "runs once, as the node starts")]
    pub fn open(root: &Path, settings: Settings) -> Result<Self> {
        let fatal = |error: io::Error| Error::rejected(error.to_string()).with_source(error);
        settings.rotation()?;
        let host = Host::probe(&settings)?;
        let cni = match settings.network() {
            Network::Cni if host.rootless => {
                return Err(Error::rejected("network: cni needs root: use host or none"));
            }
            Network::Cni => Some(Cni::load(&settings.cni_conf_dir, &settings.cni_bin_dir)?),
            _ => None,
        };
        let folders = Folders::open(root, &settings, host.ids).map_err(fatal)?;
        if let Some(refusal) = crate::node::process::refusal().filter(|_| settings.subordinate_ids) {
            if folders.had_subordinate_ids() {
                let remedy = "or set subordinateIds: false, and lose the use of those files";
                return Err(Error::rejected(format!("pods' files have subordinate ids, but {refusal}; {remedy}")));
            }
            tracing::info!("each container has a single user, because {refusal}");
        }
        folders.record_ids().map_err(fatal)?;
        let Folders { root, images: image_dir, .. } = &folders;
        let pods = private_folder(&root.join(records::PODS)).map_err(fatal)?;
        let images = folders.open_store(&settings)?;
        let has_shim = |uid: &PodUid| !PodDir(pods.join(uid.as_str())).open_shims().is_ok_and(|all| all.is_empty());
        let devices = Devices::open(root, settings.cdi_spec_dirs.clone(), has_shim).map_err(fatal)?;
        let tag = fs::metadata(&pods).map(|meta| format!("{:x}.{:x}", meta.dev(), meta.ino()))?;
        // The node keeps its keys beside the backend's folder.
        let whole = root.parent().filter(|_| root.ends_with("local")).unwrap_or(root).to_owned();
        let private = if image_dir.starts_with(&whole) { vec![whole] } else { vec![whole, image_dir.clone()] };
        let (spawner, claims) = Default::default();
        let node = Node {
            settings,
            host,
            images,
            spawner,
            claims,
            devices,
            folders,
            private,
            pods,
            tag,
            cni,
            cluster: OnceLock::new(),
        };
        Ok(Self {
            node: Arc::new(node),
            pods: Mutex::default(),
            collected: Mutex::new(Instant::now()),
            profiles: AtomicU32::new(0),
            volume_deletions: Arc::new(Semaphore::new(VOLUME_DELETIONS_AT_ONCE)),
        })
    }

    /// Names the network that pods join under `network: cluster`.
    pub fn set_cluster(&self, cluster: Arc<dyn Cluster>) {
        let _ = self.node.cluster.set(cluster);
    }

    fn pod(&self, uid: &PodUid) -> Arc<Pod> {
        let mut pods = self.pods.lock();
        pods.get(uid).and_then(Weak::upgrade).unwrap_or_else(|| {
            if pods.len() == pods.capacity() {
                pods.retain(|_, pod| pod.strong_count() > 0);
            }
            let pod = Arc::new(Pod::new(self.node.clone(), uid.clone(), self.node.dir(uid)));
            pods.insert(uid.clone(), Arc::downgrade(&pod));
            pod
        })
    }

    fn host_image(&self, request: &ImageRequest) -> Option<Result<Image>> {
        let refusal = || Error::rejected("image \"host\" is not allowed on this node: set allowHostImage: true");
        let allowed = || self.node.settings.allow_host_image.then(|| Image::new(Image::HOST)).ok_or_else(refusal);
        (request.name == Image::HOST).then(allowed)
    }

    fn collect_images_when_due(&self) {
        let mut collected = self.collected.lock();
        if collected.elapsed() >= COLLECT_EVERY {
            *collected = Instant::now();
            let node = self.node.clone();
            tokio::spawn(async move {
                if let Err(error) = node.images.collect().await {
                    tracing::warn!(%error, "unused images could not be collected");
                }
            });
        }
    }
}

#[async_trait]
impl Backend for Local {
    fn name(&self) -> &str {
        "local"
    }

    fn is_linux_only(&self) -> bool {
        true
    }

    fn support(&self) -> Support {
        let Node { settings, host, cni, .. } = &*self.node;
        policy::support(settings, host, cni.as_ref().is_some_and(Cni::supports_port_mappings))
    }

    async fn recover(&self, _: &NodeIdentity) -> Result<Vec<PodRef>> {
        let node = self.node.clone();
        for uid in blocking(move || node.uids()).await? {
            let pod = self.pod(&uid);
            // A backup made while the pod is being removed would be left behind.
            let Ok(_guard) = pod.shim_lock.try_lock() else { continue };
            if let Err(error) = pod.with_dir(PodDir::back_up_if_present).await {
                tracing::warn!(k8s.pod.uid = %uid, %error, "a pod's records have no backup");
            }
        }
        let node = self.node.clone();
        blocking(move || Ok(node.uids()?.into_iter().map(|uid| node.dir(&uid).names(uid)).collect())).await
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        self.pod(uid).destroy(true).await
    }

    async fn profile(&self) -> Result<NodeProfile> {
        self.collect_images_when_due();
        let node = self.node.clone();
        let is_due = self.profiles.fetch_add(1, Ordering::Relaxed).is_multiple_of(PROFILES_PER_CONTINUE);
        blocking(move || {
            // A stopped shim would never tell of a container's end.
            for uid in is_due.then(|| node.uids()).into_iter().flatten().flatten() {
                let _ = continue_shim(&node.dir(&uid));
            }
            let mut profile = node.host.profile(&node.pods, &node.folders.images, node.settings.max_pods)?;
            let devices = node.devices.capacity().into_iter();
            profile.capacity.extend(devices.map(|(resource, count)| (resource, Quantity(count.to_string()))));
            Ok(profile)
        })
        .await
    }

    async fn reclaim_disk(&self) -> Result<()> {
        self.node.images.remove_unused().await
    }

    async fn create_volume(&self, name: &str) -> Result<PathBuf> {
        let path = self.node.volume(name)?;
        blocking(move || Ok(crate::node::volumes::scratch(&path, None).map(|()| path)?)).await
    }

    async fn delete_volume(&self, name: &str) -> Result<()> {
        let path = self.node.volume(name)?;
        // The thread outlives a call that is cancelled, so calls that are repeated must not each take another.
        let permit = self.volume_deletions.clone().acquire_owned().await;
        blocking(move || Ok(outrigger_fs::remove_tree(&path).map(|()| drop(permit))?)).await
    }
}

#[async_trait]
impl Runtime for Local {
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        Ok(Arc::new(LocalSandbox::open(self.pod(&spec.manifest.id().uid), spec).await?))
    }

    async fn attempts(&self, uid: &PodUid) -> Result<Option<Vec<Attempt>>> {
        self.pod(uid).attempts().await.map(Some)
    }

    fn reads_volumes(&self) -> bool {
        true
    }

    async fn record_eviction(&self, uid: &PodUid, cause: &Cause) -> Result<()> {
        let cause = cause.clone();
        Ok(self.pod(uid).with_dir(move |dir| dir.record_eviction(&cause)).await?)
    }

    async fn eviction(&self, uid: &PodUid) -> Result<Option<Cause>> {
        Ok(self.pod(uid).with_dir(PodDir::eviction).await?)
    }

    async fn image(&self, request: &ImageRequest) -> Result<Option<Image>> {
        match self.host_image(request) {
            Some(image) => image.map(Some),
            None => self.node.images.find(request).await,
        }
    }

    async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        match self.host_image(request) {
            Some(image) => image,
            None => self.node.images.pull(request).await,
        }
    }
}

#[async_trait]
impl Access for Local {
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        check_name(&attempt.container)?;
        let (pod, attempt) = (self.pod(uid), attempt.clone());
        let path = pod.dir.attempt(&attempt).log();
        let ended = Box::pin(async move { drop(pod.wait(&attempt).await) });
        blocking(move || logs::read(path, request, ended)).await
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        let pod = self.pod(uid);
        exec::exec(&pod, attempt, command, streams).await.inspect(|_| pod.expect_listeners())
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        exec::attach(&self.pod(uid), attempt, streams).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        let pod = self.pod(uid);
        let stream = dial::dial(&pod, host, port).await?;
        let network = pod.cluster_network.lock().clone();
        if let Some(network) = network.filter(|_| stream.peer_addr().is_ok_and(|peer| !peer.ip().is_loopback())) {
            network.publish(port).await;
        }
        Ok(Box::new(stream))
    }

    async fn usage(&self) -> Result<UsageReport> {
        let node = self.node.clone();
        let mut report = UsageReport::default();
        let uids;
        (report.node, uids) = blocking(move || io::Result::Ok((host::usage()?, node.uids()?))).await?;
        let of_pod = |uid: PodUid| async move {
            let answer = tokio::time::timeout(USAGE_TIMEOUT, self.pod(&uid).ask(Request::Usage, &[])).await;
            match answer.ok()?.ok()??.reply {
                Reply::Usage(containers) if !containers.is_empty() => {
                    let mut usage = PodUsage::new(uid, containers);
                    usage.processes = self.node.cgroup_of(&usage.uid).as_ref().and_then(Cgroup::processes);
                    Some(usage)
                }
                _ => None,
            }
        };
        let all = futures::stream::iter(uids).map(of_pod).buffer_unordered(USAGE_AT_ONCE);
        report.pods = all.filter_map(std::future::ready).collect().await;
        Ok(report)
    }

    async fn disk_usage(&self, uid: &PodUid) -> Result<DiskUsage> {
        Ok(self.pod(uid).with_dir(disk_usage::measure).await?)
    }
}
