//! The images of a job: which one a name stands for is the node's word, and it is unpacked on this compute node.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Error, ErrorKind, Event, Image, ImageRequest, Reporter, Result};
use outrigger_fs::blocking;
use outrigger_image::blobs::{BlobStore, Cache, Cached, ExtractSif, PackedImage};
use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::POLL_PERIOD;
use super::apptainer::sif;
use super::runtime::resolve_links;
use super::status::StatusWriter;
use crate::paths::AtPath;
use crate::protocol::images::{self, Downloader, ImageAnswer, ImageOutcome, ImageWish, PullPolicy, answer_file};
use crate::protocol::job_settings::JobSettings;
use crate::protocol::pod_folder::PodFolder;

/// A node that has not taken up a wish by then may be down, and jobs go on without it.
const NODE_SILENCE: Duration = Duration::from_secs(15);

/// What is known of one image name.
#[derive(Default)]
struct Known {
    stored: Option<PackedImage>,
    /// How many containers have yet to get the image that the node pulled for them before the job.
    prepaid_pulls: usize,
}

pub(super) struct JobImages {
    cache: Arc<Cache>,
    pod: PodFolder,
    settings: Arc<JobSettings>,
    status: Arc<StatusWriter>,
    known: Mutex<HashMap<String, Arc<AsyncMutex<Known>>>>,
    serial: AtomicU64,
}

/// Withdraws a wish when it is dropped.
struct Wishing<'a>(&'a StatusWriter, &'a str);

impl Drop for Wishing<'_> {
    fn drop(&mut self) {
        self.0.set_image_wish(self.1, None);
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
            let stored = match pod.read(&answer_file(&name)) {
                Ok(Some(ImageAnswer { outcome: ImageOutcome::Stored(image), .. })) => Some(*image),
                _ => None,
            };
            let is_pulled = stored.is_some() && settings.downloader != Downloader::ComputeNode;
            let may_pull = containers.iter().all(|(_, policy)| *policy != PullPolicy::Never);
            let is_prepaid = may_pull && (is_pulled || images::site_path(&name).is_some());
            let prepaid_pulls = if is_prepaid { containers.len() } else { 0 };
            (name, Arc::new(AsyncMutex::new(Known { stored, prepaid_pulls })))
        });
        Self { known: Mutex::new(known.collect()), cache, pod, settings, status, serial: AtomicU64::new(1) }
    }

    fn known(&self, name: &str) -> Arc<AsyncMutex<Known>> {
        self.known.lock().entry(name.into()).or_default().clone()
    }

    /// As [`Runtime::image`](outrigger_contract::Runtime::image).
    pub(super) async fn find(&self, request: &ImageRequest) -> Result<Option<Image>> {
        let (name, mut known) = (&request.name, self.known(&request.name).lock_owned().await);
        if known.prepaid_pulls > 0 {
            // Unpacking can take minutes, which the engine allows a pull.
            return Ok(None);
        }
        if let Some(path) = images::site_path(name) {
            return self.site_image(path).await;
        }
        if let Some(image) = self.unpack(name, &mut known).await? {
            return Ok(Some(image));
        }
        match self.ask(name, false).await {
            Some(ImageOutcome::Stored(stored)) => known.stored = Some(*stored),
            Some(ImageOutcome::Failed(error)) => return Err(error),
            Some(_) if self.settings.downloader != Downloader::ComputeNode => {}
            _ => return self.cache.store().find(request).await,
        }
        self.unpack(name, &mut known).await
    }

    /// As [`Runtime::pull`](outrigger_contract::Runtime::pull).
    pub(super) async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        let (name, mut known) = (&request.name, self.known(&request.name).lock_owned().await);
        let is_prepaid = known.prepaid_pulls > 0;
        known.prepaid_pulls = known.prepaid_pulls.saturating_sub(1);
        if let Some(path) = images::site_path(name) {
            let missing = || Error::retry("no such file or folder on the compute node");
            return self.site_image(path).await?.ok_or_else(missing);
        }
        if is_prepaid && let Some(image) = self.unpack(name, &mut known).await? {
            return Ok(image);
        }
        if self.settings.downloader != Downloader::ComputeNode {
            match self.ask(name, true).await {
                Some(ImageOutcome::Stored(stored)) => {
                    known.stored = Some(*stored);
                    let lost = || Error::retry("a blob in workDir is damaged or gone, and will be fetched again");
                    return self.unpack(name, &mut known).await?.ok_or_else(lost);
                }
                Some(ImageOutcome::Failed(error)) => return Err(error),
                _ => {}
            }
            if let Some(image) = self.unpack(name, &mut known).await? {
                return Ok(image);
            }
        }
        known.stored = None;
        self.cache.store().pull(request).await.inspect(|_| self.collect())
    }

    /// `None` if the node does not take the wish up.
    async fn ask(&self, name: &str, pull: bool) -> Option<ImageOutcome> {
        let (serial, since) = (self.serial.fetch_add(1, Ordering::Relaxed), Instant::now());
        self.status.set_image_wish(name, Some(ImageWish { serial, pull }));
        let (_wishing, mut is_heard) = (Wishing(&self.status, name), false);
        // Once it has, the engine's deadline for the call applies.
        while is_heard || since.elapsed() < NODE_SILENCE {
            sleep(POLL_PERIOD).await;
            let (pod, file) = (self.pod.clone(), answer_file(name));
            let answer = blocking(move || pod.read::<ImageAnswer>(&file)).await.ok().flatten();
            match answer.filter(|answer| answer.serial == serial).map(|answer| answer.outcome) {
                Some(ImageOutcome::Pending) => is_heard = true,
                Some(outcome) => return Some(outcome),
                None => {}
            }
        }
        None
    }

    /// `None` if the node has named no image, or that has to be fetched again.
    async fn unpack(&self, name: &str, known: &mut Known) -> Result<Option<Image>> {
        let Some(stored) = known.stored.clone() else { return Ok(None) };
        let (is_sif, shared) = (stored.is_sif(), BlobStore::new(&self.settings.image_dir));
        match self.fill_cache(name, move |cache, extract, cancel| cache.unpack(&stored, &shared, extract, cancel)).await
        {
            Ok(image) if is_sif => self.describe_sif(image).await.map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.status.event(Event::warning("ImageDamaged", error.to_string()));
                known.stored = None;
                Ok(None)
            }
            unpacked => unpacked.map(Some),
        }
    }

    async fn site_image(&self, path: &Path) -> Result<Option<Image>> {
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
                let unpacked =
                    self.fill_cache(&name, move |cache, extract, cancel| cache.unpack_file(&file, extract, cancel));
                self.describe_sif(unpacked.await?).await?
            }
        };
        Ok(Some(image))
    }

    async fn describe_sif(&self, image: Image) -> Result<Image> {
        let (cache, id) = (self.cache.clone(), image.id.clone());
        let root: PathBuf = blocking(move || cache.flat_root(&id)).await?;
        sif::describe(image, root).await
    }

    async fn fill_cache(
        &self,
        name: &str,
        fill: impl FnOnce(&Cache, ExtractSif<'_>, &CancellationToken) -> Result<Cached> + Send + 'static,
    ) -> Result<Image> {
        let (cache, cancel, since) = (self.cache.clone(), CancellationToken::new(), Instant::now());
        let _cancel_on_drop = cancel.clone().drop_guard();
        let Cached { image, is_new } =
            blocking(move || fill(&cache, &|file, folder| sif::extract(file, folder, &cancel), &cancel)).await?;
        if is_new {
            let (host, took) = (rustix::system::uname(), since.elapsed());
            let message = format!("Unpacked image {name:?} on {} in {took:.1?}", host.nodename().to_string_lossy());
            self.status.event(Event::normal("Unpacked", message));
        }
        self.collect();
        Ok(image)
    }

    /// No container waits for it.
    fn collect(&self) {
        let cache = self.cache.clone();
        tokio::task::spawn_blocking(move || cache.collect().inspect_err(|error| tracing::warn!("{error}")));
    }
}
