//! The images of a job: the node says which one a name stands for, and it is unpacked on this compute node.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Error, ErrorKind, Event, Image, ImageRequest, Reporter, Result};
use outrigger_fs::blocking;
use outrigger_image::blobs::{self, BlobStore, Cache, Cached, Destination, ExtractSif, Fetcher, PackedImage};
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OnceCell};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::POLL_PERIOD;
use super::apptainer::sif;
use super::runtime::resolve_links;
use super::status::StatusWriter;
use crate::paths::AtPath;
use crate::protocol::images::{
    self, Downloader, ImageAnswer, ImageOutcome, ImageQuery, PENDING_PERIOD, PullPolicy, answer_file,
};
use crate::protocol::job_settings::JobSettings;
use crate::protocol::pod_folder::{FileVersion, PodFolder};

/// A node that has not taken up a request by then may be down, and jobs go on without it.
const FIRST_SILENCE: Duration = Duration::from_secs(15);
/// The same once it has.
const LATER_SILENCE: Duration = PENDING_PERIOD.saturating_mul(4);

/// What is known of one image name.
#[derive(Default)]
struct Known {
    stored: Option<PackedImage>,
    /// How many containers have yet to get the image that the node pulled for them before the job.
    pulls_done_by_node: usize,
    /// Why the node has left the next pull to the job.
    unreachable: Option<Error>,
    /// By the image's id or path. It outlasts a call that the engine ends for its deadline and repeats.
    unpacking: Option<(String, AbortOnDropHandle<Result<Image>>)>,
}

pub(super) struct JobImages {
    cache: Arc<Cache>,
    shared: BlobStore,
    fetcher: OnceCell<Arc<Fetcher>>,
    pod: PodFolder,
    settings: Arc<JobSettings>,
    status: Arc<StatusWriter>,
    known: Mutex<HashMap<String, Arc<AsyncMutex<Known>>>>,
    serial: AtomicU64,
}

/// Withdraws a request when it is dropped.
struct OpenRequest<'a>(&'a StatusWriter, &'a str);

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        self.0.set_image_query(self.1, None);
    }
}

impl JobImages {
    /// Blocks.
    pub(super) fn open(
        cache: Arc<Cache>,
        pod: PodFolder,
        manifest: &Pod,
        settings: Arc<JobSettings>,
        status: Arc<StatusWriter>,
    ) -> Self {
        let known = images::of_pod(manifest).into_iter().map(|(name, containers)| {
            let mut known = Known::default();
            match pod.read::<ImageAnswer>(&answer_file(&name, 0)).ok().flatten().map(|answer| answer.outcome) {
                Some(ImageOutcome::Stored(image)) => known.stored = Some(*image),
                Some(ImageOutcome::Unreachable(error)) => known.unreachable = Some(error),
                _ => {}
            }
            let is_pulled = known.stored.is_some() && settings.downloader != Downloader::ComputeNode;
            let may_pull = containers.iter().all(|(_, policy)| *policy != PullPolicy::Never);
            if may_pull && (is_pulled || images::site_path(&name).is_some()) {
                known.pulls_done_by_node = containers.len();
            }
            (name, Arc::new(AsyncMutex::new(known)))
        });
        let (known, shared) = (Mutex::new(known.collect()), BlobStore::new(&settings.image_dir));
        Self { known, cache, shared, fetcher: OnceCell::new(), pod, settings, status, serial: AtomicU64::new(1) }
    }

    fn known(&self, name: &str) -> Arc<AsyncMutex<Known>> {
        self.known.lock().entry(name.into()).or_default().clone()
    }

    /// As [`Runtime::image`](outrigger_contract::Runtime::image).
    pub(super) async fn find(&self, request: &ImageRequest) -> Result<Option<Image>> {
        let (name, mut known) = (&request.name, self.known(&request.name).lock_owned().await);
        if known.pulls_done_by_node > 0 {
            // Unpacking can take minutes, which the engine allows a pull.
            return Ok(None);
        }
        if let Some(path) = images::site_path(name) {
            return self.site_image(path, &mut known).await;
        }
        if let Some(image) = self.unpack(name, &mut known).await? {
            return Ok(Some(image));
        }
        known.stored = match self.ask(name, false).await {
            Some(ImageOutcome::Stored(stored)) => Some(*stored),
            Some(ImageOutcome::Failed(error)) => return Err(error),
            Some(_) => None,
            None => self.settings.admit_stored(self.shared.find(name).await?)?,
        };
        self.unpack(name, &mut known).await
    }

    /// As [`Runtime::pull`](outrigger_contract::Runtime::pull).
    pub(super) async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        let (name, mut known) = (&request.name, self.known(&request.name).lock_owned().await);
        let is_pulled = known.pulls_done_by_node > 0;
        known.pulls_done_by_node = known.pulls_done_by_node.saturating_sub(1);
        if let Some(path) = images::site_path(name) {
            let missing = || Error::retry("no such file or folder on the compute node");
            return self.site_image(path, &mut known).await?.ok_or_else(missing);
        }
        if is_pulled && let Some(image) = self.unpack(name, &mut known).await? {
            return Ok(image);
        }
        // The node is asked again after a failure, which may have been the registry's own.
        let outcome = match known.unreachable.take() {
            Some(error) => Some(ImageOutcome::Unreachable(error)),
            None if self.settings.downloader == Downloader::ComputeNode => Some(ImageOutcome::Absent),
            None => self.ask(name, true).await,
        };
        let stored = match outcome {
            Some(ImageOutcome::Stored(stored)) => *stored,
            Some(ImageOutcome::Failed(error)) => return Err(error),
            Some(ImageOutcome::Unreachable(elsewhere)) => {
                let pulled = self.pull_here(request).await;
                pulled.map_err(|error| Error::retry(format!("on the compute node: {error}; {elsewhere}")))?
            }
            None => match self.unpack(name, &mut known).await? {
                Some(image) => return Ok(image),
                None => self.pull_here(request).await?,
            },
            Some(_) => self.pull_here(request).await?,
        };
        known.stored = Some(stored);
        let lost = || Error::retry("a blob in workDir is damaged or gone, and will be fetched again");
        self.unpack(name, &mut known).await?.ok_or_else(lost)
    }

    /// Into the shared store, from which later jobs get the image and the cache is mended.
    async fn pull_here(&self, request: &ImageRequest) -> Result<PackedImage> {
        let (store, settings, architecture) =
            (self.shared.clone(), self.settings.clone(), blobs::architecture().into());
        let make = move || {
            Fetcher::on_behalf(&settings.images, store.download_dir(), Arc::new(store), architecture).map(Arc::new)
        };
        let fetcher = self.fetcher.get_or_try_init(|| blocking(make)).await?;
        self.settings.admit_pulled(fetcher.pull(&request.name, &request.credentials).await?)
    }

    /// `None` if the node does not take the request up, or falls silent.
    async fn ask(&self, name: &str, pull: bool) -> Option<ImageOutcome> {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        self.status.set_image_query(name, Some(ImageQuery { serial, pull }));
        let _request = OpenRequest(&self.status, name);
        let read = || {
            let (pod, file) = (self.pod.clone(), answer_file(name, serial));
            blocking(move || Ok(pod.version(&file)?.zip(pod.read(&file)?)))
        };
        wait_for_answer(serial, read).await
    }

    /// `None` if the node has named no image, or that has to be fetched again.
    async fn unpack(&self, name: &str, known: &mut Known) -> Result<Option<Image>> {
        let Some(stored) = known.stored.clone() else { return Ok(None) };
        let (is_sif, id, shared) = (stored.is_sif(), stored.id().to_owned(), self.shared.clone());
        let unpack =
            self.fill_cache(name, move |cache, extract, cancel| cache.unpack(&stored, &shared, extract, cancel));
        match known.join(id, unpack).await {
            Ok(image) if is_sif => self.describe_sif(image).await.map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.status.event(Event::warning("ImageDamaged", error.to_string()));
                known.stored = None;
                Ok(None)
            }
            unpacked => unpacked.map(Some),
        }
    }

    async fn site_image(&self, path: &Path, known: &mut Known) -> Result<Option<Image>> {
        let (name, named, settings) = (path.to_string_lossy(), path.to_owned(), self.settings.clone());
        #[expect(clippy::disallowed_methods, reason = "the closure runs on a blocking thread")]
        let inspect = move || {
            // The node has checked the path as written. A pod may have left a link in it since.
            let real = resolve_links(&named);
            settings.admit_site_image(&real, resolve_links)?;
            Ok::<_, Error>(real.metadata().if_present(&real)?.map(|meta| (real, meta.is_dir())))
        };
        let image = match blocking(inspect).await? {
            None => return Ok(None),
            Some((folder, true)) => sif::describe(Image::new(folder.to_string_lossy()), folder).await?,
            Some((file, false)) => {
                let id = file.to_string_lossy().into_owned();
                let unpack =
                    self.fill_cache(&name, move |cache, extract, cancel| cache.unpack_file(&file, extract, cancel));
                self.describe_sif(known.join(id, unpack).await?).await?
            }
        };
        Ok(Some(image))
    }

    async fn describe_sif(&self, image: Image) -> Result<Image> {
        let (cache, id) = (self.cache.clone(), image.id.clone());
        let root: PathBuf = blocking(move || cache.flat_root(&id)).await?;
        sif::describe(image, root).await
    }

    fn fill_cache<F>(&self, name: &str, fill: F) -> impl Future<Output = Result<Image>> + use<F>
    where
        F: FnOnce(&Cache, ExtractSif<'_>, &CancellationToken) -> Result<Cached> + Send + 'static,
    {
        let (cache, status, name) = (self.cache.clone(), self.status.clone(), name.to_owned());
        async move {
            let (filled, cancel, since) = (cache.clone(), CancellationToken::new(), Instant::now());
            let _cancel_on_drop = cancel.clone().drop_guard();
            let fill = move || fill(&filled, &|file, offset, to| sif::extract(file, offset, to, &cancel), &cancel);
            let Cached { image, is_new } = blocking(fill).await?;
            if is_new {
                let (host, took) = (rustix::system::uname(), since.elapsed());
                let message = format!("Unpacked image {name:?} on {} in {took:.1?}", host.nodename().to_string_lossy());
                status.event(Event::normal("Unpacked", message));
            }
            // No container waits for it.
            tokio::task::spawn_blocking(move || cache.collect().inspect_err(|error| tracing::warn!("{error}")));
            Ok(image)
        }
    }
}

impl Known {
    /// Waits for the unpacking of `id` that is under way, or else starts `unpack`.
    async fn join(
        &mut self,
        id: String,
        unpack: impl Future<Output = Result<Image>> + Send + 'static,
    ) -> Result<Image> {
        self.unpacking.take_if(|(other, _)| *other != id);
        let (_, task) = self.unpacking.get_or_insert_with(|| (id, AbortOnDropHandle::new(tokio::spawn(unpack))));
        let unpacked = task.await;
        self.unpacking = None;
        unpacked.map_err(|error| Error::retry(format!("the unpacking has failed: {error}")))?
    }
}

async fn wait_for_answer<F>(serial: u64, read: impl Fn() -> F) -> Option<ImageOutcome>
where
    F: Future<Output = Result<Option<(FileVersion, ImageAnswer)>>>,
{
    let (mut deadline, mut seen) = (Instant::now() + FIRST_SILENCE, None);
    while Instant::now() < deadline {
        sleep(POLL_PERIOD).await;
        let Ok(Some((version, answer))) = read().await else { continue };
        match answer.outcome {
            _ if answer.serial != serial => {}
            ImageOutcome::Pending if seen.replace(version) != Some(version) => {
                deadline = Instant::now() + LATER_SILENCE
            }
            ImageOutcome::Pending => {}
            outcome => return Some(outcome),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_job_waits_for_the_node_only_while_that_renews_its_answer() {
        for (renewals, expected) in [(u64::MAX, Some(ImageOutcome::Absent)), (10, None)] {
            let since = Instant::now();
            let read = || {
                let periods = since.elapsed().as_secs() / PENDING_PERIOD.as_secs();
                let outcome = if periods < 20 { ImageOutcome::Pending } else { ImageOutcome::Absent };
                std::future::ready(Ok(Some(((periods.min(renewals), 0, 0, 0), ImageAnswer { serial: 1, outcome }))))
            };
            assert_eq!(wait_for_answer(1, read).await, expected);
        }
    }

    #[tokio::test]
    async fn a_repeated_call_joins_the_unpacking_of_the_same_image() {
        let (mut known, unpack) = (Known::default(), async |result: &'static str| Ok(Image::new(result)));
        for (id, expected) in [("a", "first"), ("b", "second")] {
            assert!(known.join("a".into(), unpack("first")).now_or_never().is_none());
            assert_eq!(&*known.join(id.into(), unpack("second")).await.unwrap().id, expected);
        }
    }
}
