//! The backend, as the node sees it.

mod course;
mod examine;
mod install;
mod link;
mod pod;
mod poll;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::{
    Access, AttemptId, Backend, Connection, DesiredPod, Error, LogBatches, LogRequest, NodeIdentity, NodeProfile,
    PodRef, PodUid, Process, Provider, Result, Streams, Support, Timestamp, Usage, UsageReport,
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

pub use self::examine::examine;
use self::link::Link;
use self::pod::{Task, Wish};
use self::poll::Poll;
use crate::folder::{Claim, PodFolder, Record};
use crate::queue::Capacity;
use crate::relay::{Jobs, Request};
use crate::session::{self, Call};
use crate::settings::JobSettings;
use crate::wire::{self, lane};
use crate::{Settings, job, logs};

/// `sinfo` is asked once in this many periods of `squeue`.
const PERIODS_PER_SURVEY: u32 = 12;

/// Runs each pod as a Slurm job. The jobs outlive it, and another `Slurm` with the same `workDir` adopts them.
pub struct Slurm {
    cluster: Arc<Cluster>,
    /// Where this node's pods are, once the cluster is known.
    home: OnceLock<PathBuf>,
    /// A finished pod stays until it is removed, so that it never runs again.
    pods: Mutex<HashMap<PodUid, Tracked>>,
    survey: Mutex<Option<(Instant, Capacity)>>,
    _polling: AbortOnDropHandle<()>,
}

/// What all pods share.
struct Cluster {
    settings: Arc<Settings>,
    for_jobs: JobSettings,
    link: Arc<Link>,
    poll: Arc<Poll>,
    period: Duration,
    /// For every submission.
    gate: Arc<Gate>,
    /// For those of one partition, account and QOS.
    gates: Mutex<HashMap<Vec<String>, Weak<Gate>>>,
    opened: Timestamp,
}

/// The earliest time for an `sbatch`. Held for as long as one runs.
type Gate = tokio::sync::Mutex<Instant>;

impl Cluster {
    fn gate_of(&self, options: Vec<String>) -> Arc<Gate> {
        let mut gates = self.gates.lock();
        gates.get(&options).and_then(Weak::upgrade).unwrap_or_else(|| {
            let gate = Arc::new(Gate::new(Instant::now()));
            gates.retain(|_, gate| gate.strong_count() > 0);
            gates.insert(options, Arc::downgrade(&gate));
            gate
        })
    }
}

struct Tracked {
    wish: watch::Sender<Wish>,
    /// Whether the task ended with no job left to wait for.
    settled: Shared<BoxFuture<'static, bool>>,
}

impl Slurm {
    /// Checks the settings and begins to connect. Call it inside tokio.
    pub fn open(settings: Settings) -> Result<Self> {
        let (for_jobs, period) = (settings.for_jobs()?, Duration::from_secs_f64(settings.poll_seconds));
        let settings = Arc::new(settings);
        let (link, poll) = (Arc::new(Link::new(settings.clone())), Arc::new(Poll::default()));
        let _polling = AbortOnDropHandle::new(tokio::spawn(poll.clone().run(link.clone(), period)));
        let (gate, gates, opened) = (Arc::new(Gate::new(Instant::now())), Mutex::default(), Timestamp::now());
        let cluster = Arc::new(Cluster { settings, for_jobs, link, poll, period, gate, gates, opened });
        Ok(Self { cluster, home: OnceLock::new(), pods: Mutex::default(), survey: Mutex::default(), _polling })
    }

    fn volume(&self, name: &str) -> Result<PathBuf> {
        // A UID's rules make any name safe in a path.
        PodUid::new(name).map(|_| self.cluster.settings.work_dir.join("volumes").join(name))
    }

    fn folder(&self, uid: &PodUid) -> Result<PodFolder> {
        let home = self.home.get().ok_or_else(|| Error::retry("the node has not listed its jobs yet"))?;
        Ok(PodFolder(home.join(uid.as_str())))
    }

    fn admit(&self, pod: &DesiredPod) -> Result<()> {
        let pod = pod.manifest.parse();
        job::options(&pod, &self.cluster.settings).map_err(|error| error.with_reason("Unsupported"))?;
        let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let mut paths = volumes.filter_map(|volume| volume.host_path.as_ref());
        paths.try_for_each(|host| self.cluster.for_jobs.admit_path(Path::new(&host.path), Path::to_owned).map(drop))
    }

    async fn capacity(&self) -> Result<Capacity> {
        let Cluster { settings, link, period, .. } = &*self.cluster;
        let recent = self.survey.lock().clone().filter(|(at, _)| at.elapsed() < *period * PERIODS_PER_SURVEY);
        if let Some((_, capacity)) = recent {
            return Ok(capacity);
        }
        let pods_choose = settings.allowed_annotations.iter().any(|name| name == "partition");
        let partitions = settings.sbatch.get("partition").filter(|_| !pods_choose).cloned();
        let capacity: Capacity = link.call(Request::Capacity(partitions)).await?;
        *self.survey.lock() = Some((Instant::now(), capacity.clone()));
        Ok(capacity)
    }

    /// Ends the pod's jobs, whatever state they are in, and waits for one that was running.
    async fn evict(&self, uid: &PodUid, folder: &PodFolder) -> Result<()> {
        let Cluster { link, poll, .. } = &*self.cluster;
        // With the quota full this fails. The next two calls need no space, and free some for the next try.
        let record: Result<Record> = link.call(Request::Withdraw(folder.clone())).await;
        link.call::<()>(Request::Close(folder.clone())).await?;
        let finished = |record: &Record| record.status.as_ref().is_some_and(|status| status.report.finished);
        if record
            .as_ref()
            .is_ok_and(|record| record.submission.as_ref().is_none_or(|it| !it.repeated && finished(record)))
        {
            return Ok(());
        }
        link.call::<()>(Request::Cancel(uid.clone(), Jobs::All)).await?;
        if let Some(Claim::Job(_)) = record?.claim {
            let mut queue = poll.listen(uid);
            while queue.next().await.iter().any(|job| job.end().is_none()) {}
        }
        Ok(())
    }

    async fn enter(&self, uid: &PodUid, call: Call) -> Result<Process> {
        let ((), channel) = self.cluster.link.begin(Request::Enter(self.folder(uid)?)).await?;
        session::open(channel, &call).await
    }
}

#[async_trait]
impl Provider for Slurm {
    async fn apply(&self, pod: DesiredPod) -> Result<()> {
        let uid = pod.manifest.id().uid.clone();
        let folder = self.folder(&uid)?;
        match self.pods.lock().entry(uid) {
            Entry::Occupied(known) => {
                // A pod whose removal has begun stays dismissed.
                known.get().wish.send_modify(|wish| *wish = wish.take().and(Some(pod)));
            }
            Entry::Vacant(new) => {
                // An adopted pod was admitted under the settings of its day.
                if pod.prior.is_none() {
                    self.admit(&pod)?;
                }
                let (wish, wishes) = watch::channel(Some(pod.clone()));
                let task =
                    AbortOnDropHandle::new(tokio::spawn(Task::new(self.cluster.clone(), folder, pod, wishes).run()));
                new.insert(Tracked { wish, settled: task.map(Result::unwrap_or_default).boxed().shared() });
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

    fn support(&self) -> Support {
        self.cluster.for_jobs.support()
    }

    async fn recover(&self, node: &NodeIdentity) -> Result<Vec<PodRef>> {
        let plain = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c), "_");
        let name = format!("{}@{}", plain(&node.node), plain(&node.cluster));
        let home = self.home.get_or_init(|| self.cluster.settings.work_dir.join(crate::folder::PODS).join(name));
        self.cluster.link.call(Request::Inventory(home.clone())).await
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let folder = self.folder(uid)?;
        let task = self.pods.lock().get(uid).map(|pod| {
            pod.wish.send_replace(None);
            pod.settled.clone()
        });
        if futures::future::OptionFuture::from(task).await != Some(true) {
            self.evict(uid, &folder).await?;
        }
        let delete = Request::Delete(folder, uid.clone(), Box::new(self.cluster.for_jobs.clone()));
        self.cluster.link.call::<()>(delete).await?;
        self.pods.lock().remove(uid);
        Ok(())
    }

    /// Private to the account, which every container of the node runs as.
    async fn create_volume(&self, name: &str) -> Result<PathBuf> {
        let path = self.volume(name)?;
        self.cluster.link.call(Request::MakeVolume(path.clone())).await.map(|()| path)
    }

    async fn delete_volume(&self, name: &str) -> Result<()> {
        self.cluster.link.call(Request::DeleteVolume(self.volume(name)?)).await
    }

    async fn profile(&self) -> Result<NodeProfile> {
        let Cluster { settings, link, poll, .. } = &*self.cluster;
        let architecture = link.architecture().await?;
        poll.failure.lock().clone().map_or(Ok(()), Err)?;
        let capacity = self.capacity().await?;
        let scaled = |amount: u64| (amount as f64 * settings.queue_factor).ceil() as u64;
        let gres = settings.gres.iter().filter_map(|(resource, gres)| {
            Some((resource.as_str(), scaled(*capacity.gres.get(&gres.name)?).to_string()))
        });
        let usual = [
            ("cpu", scaled(capacity.cpus).to_string()),
            ("memory", format!("{}Mi", scaled(capacity.mebibytes))),
            ("pods", settings.max_pods.to_string()),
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
        let channel = self.cluster.link.open(&Request::Logs(self.folder(uid)?, attempt.clone(), request)).await?;
        Ok(logs::batches(futures::stream::try_unfold(channel, async |mut channel| {
            match wire::next(&mut channel).await? {
                (lane::OUTPUT, records) => Ok(Some((records, channel))),
                (_, end) => wire::parse::<Result<()>>(&end)?.map(|()| None),
            }
        })))
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        self.enter(uid, Call::Exec { attempt: attempt.clone(), command: command.into(), streams }).await
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        self.enter(uid, Call::Attach { attempt: attempt.clone(), streams }).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        session::connection(self.enter(uid, Call::Dial { host: host.map(Into::into), port }).await?)
    }

    /// The node's own figures are the sum of its pods': the rest of the cluster is other people's.
    async fn usage(&self) -> Result<UsageReport> {
        let live = |(uid, pod): (&PodUid, &Tracked)| pod.settled.clone().now_or_never().is_none().then(|| uid.clone());
        let uids: Vec<_> = self.pods.lock().iter().filter_map(live).collect();
        let pods = uids.into_iter().map(|uid| self.folder(&uid).map(|folder| (uid, folder))).collect::<Result<_>>()?;
        let mut report = UsageReport::default();
        report.pods = self.cluster.link.call(Request::Usage(pods)).await?;
        let all = || report.pods.iter().flat_map(|pod| &pod.containers).map(|container| container.usage);
        report.node = Usage::new(all().map(|one| one.cpu).sum(), all().map(|one| one.working_set_bytes).sum());
        Ok(report)
    }
}
