//! Serves each kind of request.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use outrigger_contract::{Error, Result, Timestamp};
use outrigger_fs::{blocking, remove_tree};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::images::SharedImages;
use super::srun::AgentStep;
use super::{pod_folders, slurm_commands};
use crate::protocol::frames::{self, Channel, kind};
use crate::protocol::job_settings::JobSettings;
use crate::protocol::logs;
use crate::protocol::pod_folder::{self, PodFolder};
use crate::protocol::records::Owner;
use crate::protocol::requests::{Request, SbatchOutcome, SbatchRequest};

/// The pause between two polls of one pod grows by this for each watched pod, which bounds the load on the file system.
const WATCH_PERIOD_PER_POD: Duration = Duration::from_millis(5);
const USUAL_WATCH_PERIOD: Duration = Duration::from_millis(100);
/// The pause for a short time after a job has been submitted or told to change, when its status is likely to follow.
const SHORT_WATCH_PERIOD: Duration = Duration::from_millis(10);
const SHORT_WATCH_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Handler {
    /// How many pods are being watched.
    watched: AtomicU32,
    short_watch_until: watch::Sender<Option<Instant>>,
    /// A relay serves one node, whose settings do not change.
    images: OnceLock<Arc<SharedImages>>,
}

/// Resolves when the node closes the stream. Any more frames are dropped.
async fn closed(channel: &mut Channel) {
    while let Some(Ok(_)) = channel.next().await {}
}

/// Drops `work` if the node gives up on it, so that no backlog grows while Slurm is down.
pub(super) async fn unless_closed<T>(channel: &mut Channel, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        done = work => done,
        () = closed(channel) => Err(frames::connection_error("it was closed")),
    }
}

impl Handler {
    /// Serves the one request on `channel`.
    pub(super) async fn serve(&self, mut channel: Channel) {
        if let Err(error) = self.respond(&mut channel).await {
            let _ = frames::send(&mut channel, &Err::<(), _>(error)).await;
        }
        // Dropping the stream first would reset it, and might lose the answer.
        closed(&mut channel).await;
    }

    async fn respond(&self, channel: &mut Channel) -> Result<()> {
        async fn reply(channel: &mut Channel, value: impl Serialize + Send + Sync) -> Result<()> {
            frames::send(channel, &Ok::<_, Error>(value)).await
        }
        match frames::receive(channel).await? {
            Request::ListPods(node) => reply(channel, blocking(move || pod_folders::list(&node)).await?).await,
            Request::Sinfo(partitions) => reply(channel, slurm_commands::sinfo(partitions).await?).await,
            Request::Squeue => reply(channel, slurm_commands::squeue().await?).await,
            Request::Sacct(uid, job) => {
                let job = unless_closed(channel, slurm_commands::sacct(&uid, job)).await?;
                reply(channel, job).await
            }
            Request::Scancel(uid, jobs) => {
                unless_closed(channel, slurm_commands::scancel(&uid, jobs)).await?;
                reply(channel, ()).await
            }
            Request::SacctByName(uid, age) => {
                let has_job = unless_closed(channel, slurm_commands::sacct_by_name(&uid, age)).await?;
                reply(channel, has_job).await
            }
            Request::SignalJob(uid) => {
                unless_closed(channel, slurm_commands::signal_job(&uid)).await?;
                reply(channel, ()).await
            }
            Request::CreatePodFolder(pod, id) => {
                reply(channel, blocking(move || pod_folders::create(&pod, &id)).await?).await
            }
            Request::WriteDesiredState(pod, state) => {
                reply(channel, blocking(move || pod_folders::write_desired_state(&pod, &state)).await).await
            }
            Request::Watch(pod) => {
                self.watched.fetch_add(1, Ordering::Relaxed);
                let ended = self.watch(channel, pod).await;
                self.watched.fetch_sub(1, Ordering::Relaxed);
                ended
            }
            Request::WakeAgent(pod) => {
                if let Some(Owner::Job(id)) = blocking(move || pod.owner()).await? {
                    self.expect_changes();
                    tokio::spawn(slurm_commands::wake_agent(id));
                }
                reply(channel, ()).await
            }
            Request::Sbatch(request) => {
                let outcome = submit(*request).await?;
                self.expect_changes();
                reply(channel, outcome).await
            }
            Request::Withdraw(pod) => reply(channel, blocking(move || pod_folders::withdraw(&pod)).await?).await,
            Request::CreateVolume(path) => {
                reply(channel, blocking(move || pod_folder::make_private(&path)).await?).await
            }
            Request::DeleteVolume(path) => reply(channel, blocking(move || remove_tree(&path)).await?).await,
            Request::JobOutput(pod) => {
                reply(channel, blocking(move || pod_folders::job_output_tail(&pod)).await?).await
            }
            Request::DeleteDesiredState(pod) => {
                reply(channel, blocking(move || pod.delete(pod_folder::DESIRED_STATE)).await).await
            }
            Request::DeletePod(pod, uid, settings) => {
                let images = self.images(*settings);
                let delete = move || {
                    let released = images.store.release(&uid);
                    released.and(remove_tree(&pod.0))
                };
                reply(channel, blocking(delete).await?).await
            }
            Request::Images(settings, call) => {
                let outcome = self.images(*settings).respond(call, channel).await;
                reply(channel, outcome).await
            }
            Request::Logs(pod, attempt, request) => {
                let log = pod.log(&attempt);
                let mut chunks = std::pin::pin!(logs::read(pod, log, request));
                loop {
                    tokio::select! {
                        chunk = chunks.next() => match chunk {
                            Some(chunk) => channel.send((kind::STDOUT, chunk?)).await?,
                            None => return reply(channel, ()).await,
                        },
                        () = closed(channel) => return Ok(()),
                    }
                }
            }
            Request::Usage(pods) => {
                reply(channel, blocking(move || Ok::<_, Error>(pod_folders::usage(pods))).await?).await
            }
            Request::ConnectToAgent(pod) => {
                let (agent, record) = (pod.path(pod_folder::AGENT), blocking(move || pod.read_records()).await?);
                let (Some(Owner::Job(job)), Some(status)) = (record.owner, record.status) else {
                    return Err(Error::not_found("the pod's job has not started"));
                };
                let step = AgentStep::start(job, &agent, &status).await?;
                reply(channel, ()).await?;
                step.copy_streams(channel.get_mut()).await;
                Ok(())
            }
        }
    }

    fn images(&self, settings: JobSettings) -> Arc<SharedImages> {
        self.images.get_or_init(|| SharedImages::start(settings)).clone()
    }

    fn expect_changes(&self) {
        self.short_watch_until.send_replace(Some(Instant::now() + SHORT_WATCH_TIME));
    }

    /// Polls the folder, since a shared file system sends no notice of another host's writes.
    async fn watch(&self, channel: &mut Channel, pod: PodFolder) -> Result<()> {
        let (mut read, mut sent, mut short_until) = (None, None, self.short_watch_until.subscribe());
        loop {
            let pod = pod.clone();
            let poll = move || {
                let versions = (pod.version(pod_folder::STATUS)?, pod.own_version()?);
                Ok::<_, Error>((versions, (Some(versions) != read).then(|| pod.read_records()).transpose()?))
            };
            let (versions, records) = blocking(poll).await?;
            read = Some(versions);
            if let Some(records) = records {
                // The folder also changes with each write of the pod's usage, which is no news.
                let news = Some((versions.0, records.owner, records.is_unstarted, records.has_desired_state));
                if std::mem::replace(&mut sent, news) != news {
                    frames::send(channel, &Ok::<_, Error>(records)).await?;
                }
            }
            let least = WATCH_PERIOD_PER_POD * self.watched.load(Ordering::Relaxed);
            let is_short = *short_until.borrow_and_update() > Some(Instant::now());
            tokio::select! {
                () = closed(channel) => return Ok(()),
                () = sleep(least.max(if is_short { SHORT_WATCH_PERIOD } else { USUAL_WATCH_PERIOD })) => {}
                _ = short_until.changed(), if !is_short && least < USUAL_WATCH_PERIOD => {}
            }
        }
    }
}

async fn submit(request: SbatchRequest) -> Result<SbatchOutcome> {
    let (at, request) = (Timestamp::now(), Arc::new(request));
    let shared = request.clone();
    let begin = move || shared.pods.iter().map(|pod| pod_folders::begin_submission(pod, &shared, at)).collect();
    let begun: Vec<_> = blocking::<_, Error>(begin).await?;
    let outcome = slurm_commands::sbatch(&request).await?;
    blocking(move || {
        for (pod, submission) in request.pods.iter().zip(begun) {
            // The outcome holds even if it cannot be written, and a job is also found by its name.
            let _ = pod_folders::finish_submission(pod, &outcome, submission);
        }
        Ok(outcome)
    })
    .await
}
