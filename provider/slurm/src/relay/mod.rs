//! The relay: the node's hands on the login host. It keeps no state, and ends with its standard input.
//!
//! Its standard streams carry HTTP/2, for the flow control and the pings. Each `CONNECT` stream carries one
//! [`Request`] and its answers.

mod commands;
mod programs;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use http_body_util::Empty;
use hyper_util::rt::{TokioExecutor, TokioIo};
use outrigger_contract::{AttemptId, ContainerUsage, Error, LogRequest, PodRef, PodUid, PodUsage, Result, Timestamp};
use outrigger_image::Store;
use outrigger_local::files::remove_tree;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::folder::{self, Claim, Order, PodFolder, Record, Status, Submission};
use crate::queue::Submitted;
use crate::settings::{JobSettings, MOST_PODS};
use crate::wire::{self, Channel, lane};
use crate::{AtPath, blocking, logs};

/// What the relay prints first, followed by its [`VERSION`].
pub(crate) const GREETING: &str = "outrigger-relay";
/// Node and relay are the same program, so the protocol between them has the program's version.
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// What a stream may hold unread. The connection's own window is the largest there is, so none can stall the others.
pub(crate) const STREAM_WINDOW: u32 = 1 << 20;
pub(crate) const CONNECTION_WINDOW: u32 = u32::MAX >> 1;

const MOST_STREAMS: u32 = MOST_PODS + 4096;
/// Each pod that is watched adds this to the time between two looks at one, which bounds the load on the file system.
const WATCH_COST: Duration = Duration::from_millis(5);
const SHORTEST_WATCH_PERIOD: Duration = Duration::from_millis(100);
const COLLECT_EVERY: Duration = Duration::from_secs(300);
const OUTPUT_TAIL_BYTES: u64 = 1024;

/// What the node asks. The comments name the answers, each of which may be an error instead.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// `Vec<PodRef>`: the pods in a node's folder.
    Inventory(PathBuf),
    /// [`Capacity`](crate::queue::Capacity), of some partitions or of all.
    Capacity(Option<String>),
    /// `Vec<Job>`: the account's jobs that stand for pods.
    Queue,
    /// `Option<Job>`: what accounting remembers.
    History(PodUid, u64),
    /// `()`: cancels jobs of the pod.
    Cancel(PodUid, Jobs),
    /// `()`: makes the folder and replaces the order.
    Put(PodFolder, Box<Order>),
    /// A [`Record`] now, and another at each change of the status.
    Watch(PodFolder),
    /// [`Submitted`].
    Submit(PodFolder, Box<Batch>),
    /// The [`Record`], after the claim has been taken if it was free.
    Withdraw(PodFolder),
    /// `String`: the end of the job's own output.
    Output(PodFolder),
    /// `()`: deletes the order, which ends an agent that still runs.
    Close(PodFolder),
    /// `()`: deletes the folder and lets go of the pod's images.
    Delete(PodFolder, PodUid, Box<JobSettings>),
    /// Records on the output lane, then `()`.
    Logs(PodFolder, AttemptId, LogRequest),
    /// `Vec<PodUsage>`.
    Usage(Vec<(PodUid, PodFolder)>),
    /// `()`, after which the stream leads to the agent.
    Enter(PodFolder),
    /// `()`: makes a persistent volume's folder.
    MakeVolume(PathBuf),
    /// `()`: deletes it.
    DeleteVolume(PathBuf),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Jobs {
    Queued,
    All,
}

/// A job to submit.
#[derive(Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) uid: PodUid,
    pub(crate) options: Vec<String>,
    pub(crate) setup: String,
    pub(crate) settings: JobSettings,
}

#[derive(Default)]
struct Relay {
    watched: AtomicU32,
    /// The image store once it has been needed, and when it was last collected.
    images: Mutex<Option<(Store, Instant)>>,
}

pub(crate) async fn run() -> Result<()> {
    let mut output = tokio::io::stdout();
    output.write_all(format!("{GREETING} {VERSION}\n").as_bytes()).await?;
    output.flush().await?;
    let relay = Arc::new(Relay::default());
    let service = hyper::service::service_fn(move |request| {
        let relay = relay.clone();
        tokio::spawn(async move {
            if let Ok(stream) = hyper::upgrade::on(request).await {
                relay.serve(wire::channel(TokioIo::new(stream))).await;
            }
        });
        std::future::ready(Ok::<_, Infallible>(http::Response::new(Empty::<Bytes>::new())))
    });
    let serve = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(MOST_STREAMS)
        .max_pending_accept_reset_streams(MOST_STREAMS as usize)
        .max_local_error_reset_streams(None)
        .max_frame_size(wire::PIPE_BYTES as u32)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .serve_connection(TokioIo::new(tokio::io::join(tokio::io::stdin(), output)), service);
    tokio::select! {
        served = serve => served.map_err(wire::broken),
        error = programs::tend() => Err(error),
    }
}

/// Resolves when the node has closed a stream on which it has no more to say.
async fn closed(channel: &mut Channel) {
    while let Some(Ok(_)) = channel.next().await {}
}

/// Drops `work` if the node gives up on it, so that no backlog grows while Slurm is out.
async fn while_wanted<T>(channel: &mut Channel, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        done = work => done,
        () = closed(channel) => Err(wire::broken("it was closed")),
    }
}

impl Relay {
    async fn serve(&self, mut channel: Channel) {
        if let Err(error) = self.answer(&mut channel).await {
            let _ = wire::send(&mut channel, &Err::<(), _>(error)).await;
        }
        // Dropping the stream first would reset it, and might lose the answer.
        closed(&mut channel).await;
    }

    async fn answer(&self, channel: &mut Channel) -> Result<()> {
        async fn reply(channel: &mut Channel, value: impl Serialize + Send + Sync) -> Result<()> {
            wire::send(channel, &Ok::<_, Error>(value)).await
        }
        match wire::receive(channel).await? {
            Request::Inventory(node) => reply(channel, blocking(move || inventory(&node)).await?).await,
            Request::Capacity(partitions) => reply(channel, commands::sinfo(partitions).await?).await,
            Request::Queue => reply(channel, commands::squeue().await?).await,
            Request::History(uid, job) => {
                let job = while_wanted(channel, commands::sacct(&uid, job)).await?;
                reply(channel, job).await
            }
            Request::Cancel(uid, jobs) => {
                while_wanted(channel, commands::scancel(&uid, jobs)).await?;
                reply(channel, ()).await
            }
            Request::Put(pod, order) => reply(channel, blocking(move || put(&pod, &order)).await?).await,
            Request::Watch(pod) => {
                self.watched.fetch_add(1, Ordering::Relaxed);
                let ended = self.watch(channel, pod).await;
                self.watched.fetch_sub(1, Ordering::Relaxed);
                ended
            }
            Request::Submit(pod, batch) => reply(channel, submit(pod, *batch).await?).await,
            Request::Withdraw(pod) => reply(channel, blocking(move || withdraw(&pod)).await?).await,
            Request::MakeVolume(path) => reply(channel, blocking(move || folder::make_private(&path)).await?).await,
            Request::DeleteVolume(path) => reply(channel, blocking(move || Ok(remove_tree(&path)?)).await?).await,
            Request::Output(pod) => reply(channel, blocking(move || output_tail(&pod)).await?).await,
            Request::Close(pod) => reply(channel, blocking(move || pod.delete(folder::ORDER)).await?).await,
            Request::Delete(pod, uid, settings) => {
                // A store that does not open has given the pod no image.
                let images = self.images(&settings).ok();
                let delete =
                    move || images.map_or(Ok(()), |it| it.release(&uid)).and(remove_tree(&pod.0).map_err(Error::from));
                reply(channel, blocking(delete).await?).await
            }
            Request::Logs(pod, attempt, request) => {
                let log = pod.log(&attempt);
                let mut chunks = std::pin::pin!(logs::read(pod, log, request));
                loop {
                    tokio::select! {
                        chunk = chunks.next() => match chunk {
                            Some(chunk) => channel.send((lane::OUTPUT, chunk?)).await?,
                            None => return reply(channel, ()).await,
                        },
                        () = closed(channel) => return Ok(()),
                    }
                }
            }
            Request::Usage(pods) => {
                let of_pod = |(uid, pod): (PodUid, PodFolder)| {
                    let containers: Vec<ContainerUsage> = pod.read(folder::USAGE).ok()??;
                    (!containers.is_empty()).then_some(PodUsage::new(uid, containers))
                };
                reply(channel, blocking(move || Ok(Vec::from_iter(pods.into_iter().filter_map(of_pod)))).await?).await
            }
            Request::Enter(pod) => {
                let (agent, record) = (pod.path(folder::AGENT), blocking(move || pod.record()).await?);
                let (Some(Claim::Job(job)), Some(Status { scratch, .. })) = (record.claim, record.status) else {
                    return Err(Error::not_found("the pod's job has not started"));
                };
                let step = commands::Step::start(job, &agent, &scratch).await?;
                reply(channel, ()).await?;
                step.join(channel.get_mut()).await;
                Ok(())
            }
        }
    }

    async fn watch(&self, channel: &mut Channel, pod: PodFolder) -> Result<()> {
        let mut sent = None;
        loop {
            let pod = pod.clone();
            let look = move || {
                let stamp = Some(pod.stamp(folder::STATUS)?);
                Ok((stamp, (stamp != sent).then(|| pod.record())))
            };
            let news;
            (sent, news) = blocking(look).await?;
            if let Some(record) = news {
                wire::send(channel, &record).await?;
            }
            let period = SHORTEST_WATCH_PERIOD.max(WATCH_COST * self.watched.load(Ordering::Relaxed));
            if tokio::time::timeout(period, closed(channel)).await.is_ok() {
                return Ok(());
            }
        }
    }

    /// Also starts a collection when one is due: jobs are too short-lived to be trusted with it.
    fn images(&self, settings: &JobSettings) -> Result<Store> {
        let mut images = self.images.lock();
        let store = match &*images {
            Some((store, collected)) if collected.elapsed() < COLLECT_EVERY => return Ok(store.clone()),
            Some((store, _)) => store.clone(),
            None => Store::open(&settings.image_dir, settings.images.clone())?,
        };
        let collector = images.insert((store.clone(), Instant::now())).0.clone();
        tokio::spawn(async move { collector.collect().await.inspect_err(|error| eprintln!("{error}")) });
        Ok(store)
    }
}

fn inventory(node: &Path) -> Result<Vec<PodRef>> {
    let mut pods = Vec::new();
    for entry in fs::read_dir(node).if_present(node)?.into_iter().flatten() {
        let entry = entry.at(node)?;
        let Ok(uid) = PodUid::new(&entry.file_name().to_string_lossy()) else { continue };
        // A pod whose record cannot be read is still there to be adopted or removed.
        pods.push(match PodFolder(entry.path()).read(folder::POD) {
            Ok(Some(named)) => PodRef { uid, ..named },
            _ => PodRef { namespace: "unknown".into(), name: uid.as_str().into(), uid },
        });
    }
    Ok(pods)
}

fn put(pod: &PodFolder, order: &Order) -> Result<()> {
    if pod.stamp(folder::POD)?.is_none() {
        folder::make_private(&pod.0)?;
        pod.write(folder::POD, order.manifest.id())?;
    }
    pod.write(folder::ORDER, order)
}

async fn submit(pod: PodFolder, batch: Batch) -> Result<Submitted> {
    let (at, noting, settings) = (Timestamp::now(), pod.clone(), batch.settings.clone());
    let repeated = blocking(move || {
        let link = noting.path(folder::AGENT);
        if fs::symlink_metadata(&link).if_present(&link)?.is_none() {
            noting.write(folder::SETTINGS, &settings)?;
            symlink(programs::own()?, &link).at(&link)?;
        }
        let before: Option<Submission> = noting.read(folder::SUBMISSION)?;
        noting
            .write(folder::SUBMISSION, &Submission { at, job: None, repeated: before.is_some() })
            .map(|()| before.is_some())
    })
    .await?;
    let submitted = commands::sbatch(&pod, &batch).await?;
    blocking(move || {
        match (&submitted, repeated) {
            (Submitted::Job(id), _) => pod.write(folder::SUBMISSION, &Submission { at, job: Some(*id), repeated })?,
            (Submitted::Later(_) | Submitted::Refused(_), false) => pod.delete(folder::SUBMISSION)?,
            _ => {}
        }
        Ok(submitted)
    })
    .await
}

fn withdraw(pod: &PodFolder) -> Result<Record> {
    if pod.0.try_exists().at(&pod.0)? {
        pod.take(Claim::Withdrawn)?;
    }
    pod.record()
}

fn output_tail(pod: &PodFolder) -> Result<String> {
    let (path, mut tail) = (pod.path(folder::OUTPUT), Vec::new());
    let read = |mut file: File| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(OUTPUT_TAIL_BYTES)))?;
        file.take(OUTPUT_TAIL_BYTES).read_to_end(&mut tail)
    };
    File::open(&path).and_then(read).if_present(&path)?;
    Ok(String::from_utf8_lossy(&tail).trim().into())
}
