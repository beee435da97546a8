//! The contract's calls: pods, volumes, capacity, logs and exec.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::{
    Access, AttemptId, Backend, Connection, DesiredPod, Error, Event, LogBatches, LogRequest, NodeIdentity,
    NodeProfile, PodRef, PodUid, Process, Provider, Result, Streams, Support, Timestamp, UsageReport,
};
use outrigger_image::StoredImage;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::connection::RelayConnection;
use super::gangs::Gangs;
use super::image_store::ImageStore;
use super::job_tunnel::JobTunnel;
use super::pod_task::{Cluster, PodTask, Update};
use super::relay_client::RelayClient;
use super::squeue::SqueuePoller;
use super::submit_limit::SubmitLimiter;
use super::submitted::SubmittedPods;
use super::usage::NodeUsage;
use super::{Settings, inspect, sbatch_options};
use crate::protocol::frames::{self, kind};
use crate::protocol::images::ImageCall;
use crate::protocol::logs;
use crate::protocol::pod_folder::{self, PodFolder};
use crate::protocol::records::PodRecords;
use crate::protocol::requests::{Capacity, JobFilter, Request};
use crate::protocol::session::{self, Call};

/// `sinfo` is asked once in this many periods of `squeue`.
const POLLS_PER_SINFO: u32 = 12;
/// How long a removal waits for the pod's folder before it cancels the jobs without it.
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs each pod as a Slurm job. The jobs outlive it, and another `Slurm` with the same `workDir` adopts them.
pub struct Slurm {
    pub(super) cluster: Arc<Cluster>,
    pub(super) connection: Arc<RelayConnection>,
    root: PathBuf,
    has_standby: bool,
    listed: OnceCell<Listed>,
    /// A finished pod stays until it is removed, so that it never runs again.
    pods: Mutex<HashMap<PodUid, TrackedPod>>,
    cached_capacity: Mutex<Option<(Instant, Capacity)>>,
    usage: Mutex<NodeUsage>,
    pod_network: Option<Arc<dyn outrigger_tunnel::Cluster>>,
    _polling: AbortOnDropHandle<()>,
}

/// Where this node's pods are, once the node and its cluster are known.
struct Listed {
    pods_dir: PathBuf,
    submitted: Arc<SubmittedPods>,
}

struct TrackedPod {
    /// `None` cancels the task.
    desired: watch::Sender<Option<Update>>,
    /// Whether the task ended with no job left to wait for.
    ended: Shared<BoxFuture<'static, bool>>,
    tunnel: Arc<JobTunnel>,
}

impl Slurm {
    /// Checks the settings and begins to connect. Call it inside tokio.
    ///
    /// `root` is a folder of the node's own machine, where it records which pods it has submitted. `pod_network` is
    /// what pods join under `network: cluster`.
    pub fn open(
        root: &Path,
        settings: Settings,
        pod_network: Option<Arc<dyn outrigger_tunnel::Cluster>>,
    ) -> Result<Self> {
        let (for_jobs, period) = (settings.for_jobs()?, Duration::from_secs_f64(settings.poll_seconds));
        let settings = Arc::new(settings);
        let connection = Arc::new(RelayConnection::new(settings.clone()));
        let (relay, squeue) = (RelayClient::new(connection.clone()), Arc::new(SqueuePoller::default()));
        let _polling = AbortOnDropHandle::new(tokio::spawn(squeue.clone().run(relay.clone(), period)));
        let (limiter, clock, opened) = (SubmitLimiter::new(), Box::new(Timestamp::now), Timestamp::now());
        let images = ImageStore::new(relay.clone(), for_jobs.clone(), root.join("downloads"));
        let gangs = Gangs::default();
        let cluster =
            Arc::new(Cluster { settings, for_jobs, relay, images, squeue, period, limiter, gangs, clock, opened });
        Ok(Self {
            cluster,
            connection,
            root: root.to_owned(),
            has_standby: false,
            listed: OnceCell::new(),
            pods: Mutex::default(),
            cached_capacity: Mutex::default(),
            usage: Mutex::default(),
            pod_network,
            _polling,
        })
    }

    /// Says that another replica, whose submissions this one has no record of, may have served the node until now.
    #[must_use]
    pub fn with_standby(mut self, has_standby: bool) -> Self {
        self.has_standby = has_standby;
        self
    }

    /// Copies a SIF file, an OCI layout or a `docker save` file of this machine into the cluster's store, and returns
    /// the names that pods can now use. Like the two calls below, it works beside a node that is running.
    pub async fn import_image(&self, path: &Path) -> Result<Vec<String>> {
        self.cluster.images.import(path).await
    }

    /// The images in the cluster's store, in the order of their ids.
    pub async fn list_images(&self) -> Result<Vec<StoredImage>> {
        self.cluster.images.remote.call(ImageCall::List).await?
    }

    /// Removes the image that has this name from the cluster's store, under all its names. Fails if a pod uses it.
    pub async fn remove_image(&self, name: &str) -> Result<()> {
        self.cluster.images.remote.call(ImageCall::Remove(name.into())).await?
    }

    fn volume(&self, name: &str) -> Result<PathBuf> {
        // A UID's rules make any name safe in a path.
        PodUid::new(name).map(|_| self.cluster.settings.work_dir.join(inspect::VOLUMES).join(name))
    }

    fn listed(&self) -> Result<&Listed> {
        self.listed.get().ok_or_else(|| Error::retry("the node has not listed its jobs yet"))
    }

    fn folder(&self, uid: &PodUid) -> Result<PodFolder> {
        Ok(PodFolder(self.listed()?.pods_dir.join(uid.as_str())))
    }

    fn admit(&self, pod: &DesiredPod) -> Result<()> {
        if self.cluster.for_jobs.joins_cluster() && self.pod_network.is_none() {
            return Err(Error::rejected("network: cluster needs a node in a cluster: use host or none"));
        }
        let pod = pod.manifest.parse();
        sbatch_options::for_pods(&[&pod], &self.cluster.settings).map_err(|error| error.with_reason("Unsupported"))?;
        let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let mut paths = volumes.filter_map(|volume| volume.host_path.as_ref());
        paths.try_for_each(|host| self.cluster.for_jobs.admit_path(Path::new(&host.path), Path::to_owned).map(drop))
    }

    pub(super) async fn capacity(&self) -> Result<Capacity> {
        let Cluster { settings, relay, period, .. } = &*self.cluster;
        let recent = self.cached_capacity.lock().clone().filter(|(at, _)| at.elapsed() < *period * POLLS_PER_SINFO);
        if let Some((_, capacity)) = recent {
            return Ok(capacity);
        }
        let pods_choose = settings.allowed_annotations.iter().any(|name| name == "partition");
        let partitions = settings.site_option("partition").filter(|_| !pods_choose);
        let capacity: Capacity = relay.call(Request::Sinfo(partitions)).await?;
        *self.cached_capacity.lock() = Some((Instant::now(), capacity.clone()));
        Ok(capacity)
    }

    /// Ends the pod's jobs, whatever state they and its folder are in, and waits for one that may be running.
    async fn cancel_jobs(&self, uid: &PodUid, folder: &PodFolder) -> Result<()> {
        let Cluster { relay, squeue, .. } = &*self.cluster;
        let withdraw = async {
            let record = relay.call::<PodRecords>(Request::Withdraw(folder.clone())).await;
            let _ = relay.call::<Result<()>>(Request::DeleteDesiredState(folder.clone())).await;
            record.ok()
        };
        let record = timeout(WITHDRAW_TIMEOUT, withdraw).await.ok().flatten();
        let submitted = &self.listed()?.submitted;
        let (is_recorded, membership) = (submitted.contains(uid), submitted.membership(uid));
        let in_folder = || Some(record.as_ref()?.submission.as_ref()?.gang.as_ref()?.key.clone());
        let gang_job = membership.as_ref().map(|membership| membership.job.clone()).or_else(in_folder);
        let has_no_job = |record: &PodRecords| match &record.submission {
            // The other members of a gang run on without one that has ended.
            Some(submission) => {
                (gang_job.is_some() || !submission.repeated)
                    && record.status.as_ref().is_some_and(|it| it.report.finished)
            }
            None => !is_recorded && record.owning_job().is_none(),
        };
        if !record.as_ref().is_some_and(has_no_job) && !membership.is_some_and(|it| it.has_ended()) {
            let key = gang_job.as_ref().unwrap_or(uid);
            submitted.abandon_gang(uid).await;
            relay.call::<()>(Request::Scancel(key.clone(), JobFilter::All)).await?;
            if !record.is_some_and(|record| record.is_withdrawn_unstarted()) {
                squeue.watch_pod(key).ended().await;
            }
        }
        Ok(())
    }

    async fn open_session(&self, uid: &PodUid, call: Call) -> Result<Process> {
        let known = self.pods.lock().get(uid).map(|pod| pod.tunnel.clone());
        known.map_or_else(|| self.new_tunnel(uid), Ok)?.call(&call).await
    }

    fn new_tunnel(&self, uid: &PodUid) -> Result<Arc<JobTunnel>> {
        Ok(JobTunnel::new(uid.clone(), self.folder(uid)?, self.cluster.relay.clone(), self.pod_network.clone()))
    }
}

#[async_trait]
impl Provider for Slurm {
    async fn apply(&self, pod: DesiredPod) -> Result<()> {
        let uid = pod.manifest.id().uid.clone();
        let (folder, submitted, now) = (self.folder(&uid)?, self.listed()?.submitted.clone(), Timestamp::now());
        match self.pods.lock().entry(uid) {
            Entry::Occupied(known) => {
                // A pod whose removal has begun stays cancelled.
                let next = |previous| Update::new(pod, Some(&previous), now);
                known.get().desired.send_modify(|update| *update = update.take().map(next));
            }
            Entry::Vacant(new) => {
                // An adopted pod was admitted under the settings of that time.
                if pod.prior.is_none() {
                    self.admit(&pod)?;
                }
                let (tunnel, reporter) = (self.new_tunnel(new.key())?, pod.reporter.clone());
                let first = Update::new(pod, None, now);
                let (desired, updates) = watch::channel(Some(first.clone()));
                let task = PodTask::new(self.cluster.clone(), submitted, folder, first, updates, tunnel.wanted.clone());
                let kept = tunnel.clone();
                let task = AbortOnDropHandle::new(tokio::spawn(async move {
                    tokio::select! {
                        has_ended = task.run() => has_ended,
                        never = kept.keep_open(|message| reporter.event(Event::warning("NetworkNotReady", message))) => match never {},
                    }
                }));
                new.insert(TrackedPod { desired, ended: task.map(Result::unwrap_or_default).boxed().shared(), tunnel });
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Backend for Slurm {
    fn name(&self) -> &str {
        "slurm"
    }

    fn is_linux_only(&self) -> bool {
        true
    }

    fn support(&self) -> Support {
        self.cluster.for_jobs.support()
    }

    async fn recover(&self, node: &NodeIdentity) -> Result<Vec<PodRef>> {
        let name = inspect::folder_name(node);
        let open = async || {
            let submitted = SubmittedPods::open(self.root.join(format!("{name}.json")), self.cluster.opened).await?;
            if self.has_standby {
                submitted.cover_only_from(self.cluster.opened);
            }
            let pods_dir = self.cluster.settings.work_dir.join(pod_folder::PODS).join(&name);
            Ok::<_, Error>(Listed { pods_dir, submitted })
        };
        let Listed { pods_dir, submitted } = self.listed.get_or_try_init(open).await?;
        let with_folder: Vec<PodRef> = self.cluster.relay.call(Request::ListPods(pods_dir.clone())).await?;
        // A pod whose folder is gone may still have a job.
        let all = submitted.list().into_iter().chain(with_folder).map(|pod| (pod.uid.clone(), pod));
        Ok(all.collect::<HashMap<_, _>>().into_values().collect())
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let folder = self.folder(uid)?;
        let task = self.pods.lock().get(uid).map(|pod| {
            pod.desired.send_replace(None);
            pod.ended.clone()
        });
        if futures::future::OptionFuture::from(task).await != Some(true) {
            self.cancel_jobs(uid, &folder).await?;
        }
        let delete = Request::DeletePod(folder, uid.clone(), Box::new(self.cluster.for_jobs.clone()));
        self.cluster.relay.call::<()>(delete).await?;
        self.listed()?.submitted.remove(uid).await;
        self.pods.lock().remove(uid);
        Ok(())
    }

    /// Private to the account, which every container of the node runs as.
    async fn create_volume(&self, name: &str) -> Result<PathBuf> {
        let path = self.volume(name)?;
        inspect::record_volume(&self.root, name, true).await?;
        self.cluster.relay.call(Request::CreateVolume(path.clone())).await.map(|()| path)
    }

    async fn delete_volume(&self, name: &str) -> Result<()> {
        self.cluster.relay.call::<()>(Request::DeleteVolume(self.volume(name)?)).await?;
        inspect::record_volume(&self.root, name, false).await
    }

    async fn profile(&self) -> Result<NodeProfile> {
        let Cluster { settings, squeue, .. } = &*self.cluster;
        let architecture = self.connection.architecture().await?;
        squeue.failure.lock().clone().map_or(Ok(()), Err)?;
        let capacity = self.capacity().await?;
        let scaled = |amount: u64| (amount as f64 * settings.queue_factor).ceil() as u64;
        let gres = settings.gres.iter().filter_map(|(resource, gres)| {
            Some((resource.as_str(), scaled(*capacity.gres.get(&gres.name)?).to_string()))
        });
        let usual = [
            ("cpu", scaled(capacity.cpus).to_string()),
            ("memory", format!("{}Mi", scaled(capacity.mebibytes))),
            ("pods", settings.max_pods.to_string()),
            // Slurm does not allocate scratch space. The scheduler needs a figure, and the agent enforces limits.
            ("ephemeral-storage", "1Pi".into()),
        ];
        let mut profile = NodeProfile::default();
        profile.capacity = gres.chain(usual).map(|(name, amount)| (name.into(), Quantity(amount))).collect();
        profile.architecture = Some(architecture.replace("x86_64", "amd64").replace("aarch64", "arm64"));
        Ok(profile)
    }
}

#[async_trait]
impl Access for Slurm {
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        let channel = self.cluster.relay.open(&Request::Logs(self.folder(uid)?, attempt.clone(), request)).await?;
        Ok(logs::batches(futures::stream::try_unfold(channel, async |mut channel| {
            match frames::next(&mut channel).await? {
                (kind::STDOUT, records) => Ok(Some((records, channel))),
                (_, end) => frames::parse::<Result<()>>(&end)?.map(|()| None),
            }
        })))
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        self.open_session(uid, Call::Exec { attempt: attempt.clone(), command: command.into(), streams }).await
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        self.open_session(uid, Call::Attach { attempt: attempt.clone(), streams }).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        session::connection(self.open_session(uid, Call::Dial { host: host.map(Into::into), port }).await?)
    }

    async fn usage(&self) -> Result<UsageReport> {
        let live = |(uid, pod): (&PodUid, &TrackedPod)| pod.ended.clone().now_or_never().is_none().then(|| uid.clone());
        let uids: HashSet<_> = self.pods.lock().iter().filter_map(live).collect();
        let pods =
            uids.iter().map(|uid| self.folder(uid).map(|folder| (uid.clone(), folder))).collect::<Result<_>>()?;
        let mut report = UsageReport::default();
        report.pods = self.cluster.relay.call(Request::Usage(pods)).await?;
        report.node = self.usage.lock().add(&report.pods, |uid| uids.contains(uid), Timestamp::now());
        Ok(report)
    }
}
