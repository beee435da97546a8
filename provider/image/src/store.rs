//! The crate's interface.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use outrigger_contract::{Error, Image, ImageRequest, PodUid, Result};
use outrigger_fs::blocking;
use tokio_util::sync::CancellationToken;

use crate::access::Access;
use crate::disk::{Record, StoreDir};
use crate::name::Name;
use crate::pull::Puller;
use crate::registry::Registries;
use crate::{Owners, Settings, StoredImage, gc, import, listing};

/// Unpacked images in a folder. Cheap to clone, and any number of one user's processes may have the folder open.
#[derive(Clone)]
pub struct Store {
    disk: Arc<StoreDir>,
    settings: Arc<Settings>,
    puller: Arc<Puller>,
}

/// What it takes to run an image.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkout {
    /// The absolute paths of overlayfs's lower layers, top first: at least one, and none twice. Never write to them.
    pub layers: Vec<PathBuf>,
    /// The image's `StopSignal`, a name or a number.
    pub stop_signal: Option<String>,
    /// The image's `Volumes`: folders that stay writable under a read-only root.
    pub volumes: Vec<PathBuf>,
    /// Whether the layers have [`Owners::Subordinate`].
    pub has_subordinate_ids: bool,
}

impl Store {
    /// Opens the store in `dir`, or creates it. Bad settings are [rejected](Error::rejected).
    pub fn open(dir: &Path, settings: Settings, owners: Owners) -> Result<Self> {
        let invalid = |cause: anyhow::Error| Error::rejected(format!("image settings: {cause:#}"));
        if !(settings.gc_low_threshold_percent..=100).contains(&settings.gc_high_threshold_percent) {
            return Err(invalid(anyhow::anyhow!("gcHighThresholdPercent must be from gcLowThresholdPercent to 100")));
        }
        let registries = Registries::new(&settings).map_err(invalid)?;
        let access = Access::new(&settings).map_err(invalid)?;
        let disk = StoreDir::open(dir, owners).map_err(failed(format!("open the image store {}", dir.display())))?;
        let puller = Arc::new(Puller::new(disk.clone(), registries, access));
        Ok(Self { disk: Arc::new(disk), settings: Arc::new(settings), puller })
    }

    /// The image if the store has it and the settings let this pod use it, without asking a registry. A malformed name
    /// is [rejected](Error::rejected).
    pub async fn find(&self, request: &ImageRequest) -> Result<Option<Image>> {
        let (disk, name) = (self.disk.clone(), parse_name(&request.name)?);
        let (puller, secrets) = (self.puller.clone(), request.credentials.clone());
        let find = move || {
            let admits = |record: &Record| puller.access.admits(&disk, record, &name, &puller.registries, &secrets);
            Ok(disk.find(&name)?.filter(admits))
        };
        Ok(blocking(find).await.map_err(failed(format!("look up {}", request.name)))?.map(Record::into_image))
    }

    /// Asks the registry with the request's own credentials, and fetches what the store lacks.
    ///
    /// Equal requests share one pull, which ends when the last of them is dropped.
    pub async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        self.puller.pull(parse_name(&request.name)?, &request.credentials).await
    }

    /// The layers of the image with that [id](Image::id), which stay until `pod` is [released](Self::release). Blocks.
    pub fn checkout(&self, image_id: &str, pod: &PodUid) -> Result<Checkout> {
        self.pin(image_id, pod, true)
    }

    /// The same for a pod that has a single user. It gets layers with subordinate ids only if there are no others.
    pub fn checkout_without_owners(&self, image_id: &str, pod: &PodUid) -> Result<Checkout> {
        self.pin(image_id, pod, false)
    }

    fn pin(&self, image_id: &str, pod: &PodUid, prefers_owners: bool) -> Result<Checkout> {
        let record = self.disk.pin(image_id, pod, prefers_owners).map_err(failed(format!("check out {image_id}")))?;
        let record = record.ok_or_else(|| Error::retry(format!("{image_id} is no longer stored: pull it again")))?;
        Ok(Checkout {
            layers: record.layers.iter().rev().map(|layer| self.disk.layer_root(layer)).collect(),
            stop_signal: record.process.stop_signal.filter(|signal| !signal.is_empty()),
            volumes: record.process.volumes.unwrap_or_default().into_keys().collect(),
            has_subordinate_ids: record.subordinate_ids,
        })
    }

    /// Lets go of all that `pod` has checked out. Idempotent. Blocks.
    pub fn release(&self, pod: &PodUid) -> Result<()> {
        self.disk.unpin(pod).map_err(failed(format!("release the images of pod {pod}")))
    }

    /// Removes unused images as the settings say, and what crashes have left. Call it every few minutes.
    pub async fn collect(&self) -> Result<()> {
        let (disk, settings) = (self.disk.clone(), self.settings.clone());
        let collected = blocking(move || {
            let max_unused = settings.gc_max_unused_seconds.map(Duration::from_secs);
            gc::collect(&disk, gc::excess_bytes(&disk, &settings)?, max_unused, SystemTime::now())
        });
        collected.await.map_err(failed("collect unused images".into()))
    }

    /// Removes every image that no pod has used for two minutes.
    pub async fn remove_unused(&self) -> Result<()> {
        let disk = self.disk.clone();
        let removed = blocking(move || gc::collect(&disk, u64::MAX, None, SystemTime::now()));
        removed.await.map_err(failed("remove unused images".into()))
    }

    /// All images, in the order of their ids.
    pub async fn list(&self) -> Result<Vec<StoredImage>> {
        let disk = self.disk.clone();
        blocking(move || listing::list_images(&disk)).await.map_err(failed("list the images".into()))
    }

    /// Removes the image that has this name, under all its names. Fails if a pod uses it.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let (disk, parsed) = (self.disk.clone(), parse_name(name)?);
        let remove = move || gc::remove(&disk, &disk.find(&parsed)?.context("it is not stored")?.id);
        blocking(remove).await.map_err(failed(format!("remove {name}")))
    }

    /// Imports an OCI layout or a `docker save` file, and returns the names that pods can now use.
    pub async fn import(&self, path: impl AsRef<Path>) -> Result<Vec<String>> {
        let (disk, path, cancel) = (self.disk.clone(), path.as_ref().to_owned(), CancellationToken::new());
        let (failed, _cancel_on_drop) = (failed(format!("import {}", path.display())), cancel.clone().drop_guard());
        blocking(move || import::import(&disk, &path, &cancel)).await.map_err(failed)
    }
}

pub(crate) fn parse_name(name: &str) -> Result<Name> {
    Name::parse(name).map_err(|cause| {
        Error::rejected(format!("{name:?} is not an image name: {cause}")).with_reason("InvalidImageName")
    })
}

pub(crate) fn failed(action: String) -> impl FnOnce(anyhow::Error) -> Error {
    move |cause| Error::retry(format!("cannot {action}: {cause:#}")).with_source(cause)
}
