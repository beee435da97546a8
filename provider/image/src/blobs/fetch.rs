//! Downloads an image's blobs, once for all who wait for it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared, try_join_all};
use outrigger_contract::{Error, Sensitive};
use outrigger_fs::blocking;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, Semaphore};
use tokio::time::error::Elapsed;

use super::partial::Partial;
use super::{Blob, Destination, Origin, PackedImage, parse_name};
use crate::Settings;
use crate::digest::Digest;
use crate::manifest::{Descriptor, ResolvedImage, architecture};
use crate::name::{Name, Version};
use crate::registry::{NoAnswer, Registries, Session};

/// The [reason](Error::reason) of a pull that another machine may succeed in: the registry has not answered.
pub const UNREACHABLE: &str = "RegistryUnavailable";
/// Of one pull, as containerd has it.
const PARALLEL_DOWNLOADS: usize = 3;

type Pull = BoxFuture<'static, Result<PackedImage, Error>>;
/// A name and the digests of pull secrets: the registry must admit each pod on its own credentials.
type PullKey = (Name, Vec<Digest>);

/// Pulls images into a [`Destination`].
pub struct Fetcher {
    registries: Registries,
    destination: Arc<dyn Destination>,
    download_dir: PathBuf,
    /// Of the machines that run the images, as images name it.
    architecture: String,
    pulls: Mutex<HashMap<PullKey, WeakShared<Pull>>>,
    /// By an image's name, or by a registry and a blob's digest.
    locks: Mutex<HashMap<String, Weak<AsyncMutex<()>>>>,
}

impl Fetcher {
    /// For the machine that the settings were written for. Bad settings are [rejected](Error::rejected). Blocks.
    pub fn new(settings: &Settings, download_dir: PathBuf, destination: Arc<dyn Destination>) -> Result<Self, Error> {
        let registries =
            Registries::new(settings).map_err(|cause| Error::rejected(format!("image settings: {cause:#}")))?;
        let (pulls, locks) = Default::default();
        Ok(Self { registries, destination, download_dir, architecture: architecture().into(), pulls, locks })
    }

    /// For another machine, which may lack the files that the settings name, and have another `architecture`. Blocks.
    pub fn on_behalf(
        settings: &Settings,
        download_dir: PathBuf,
        destination: Arc<dyn Destination>,
        architecture: String,
    ) -> Result<Self, Error> {
        Ok(Self { architecture, ..Self::new(&settings.without_absent_files(), download_dir, destination)? })
    }

    /// Asks the registry with these pull secrets, and fetches what the destination lacks.
    ///
    /// Equal requests share one pull, which ends when the last of them is dropped.
    pub async fn pull(self: &Arc<Self>, name: &str, secrets: &[Sensitive<Bytes>]) -> Result<PackedImage, Error> {
        self.join(parse_name(name)?, secrets).await
    }

    fn join(self: &Arc<Self>, name: Name, secrets: &[Sensitive<Bytes>]) -> Shared<Pull> {
        let key = (name.clone(), secrets.iter().map(|secret| Digest::of(&secret.0)).collect());
        let mut pulls = self.pulls.lock();
        let running = |pull: &WeakShared<Pull>| pull.upgrade().filter(|pull| pull.peek().is_none());
        if let Some(pull) = pulls.get(&key).and_then(running) {
            return pull;
        }
        let pull = self.clone().try_endpoints(name, secrets.to_vec()).boxed().shared();
        pulls.retain(|_, pull| running(pull).is_some());
        pulls.extend(pull.downgrade().map(|weak| (key, weak)));
        pull
    }

    async fn try_endpoints(self: Arc<Self>, name: Name, secrets: Vec<Sensitive<Bytes>>) -> Result<PackedImage, Error> {
        let is_unreachable = &AtomicBool::new(false);
        let note = |outcome: &Result<PackedImage>| {
            let is_silence = |error: &anyhow::Error| error.is::<NoAnswer>() || error.is::<Elapsed>();
            is_unreachable.store(outcome.as_ref().is_err_and(is_silence), Ordering::Relaxed);
        };
        let pulled = self.registries.try_each(&name, &secrets, |session| self.fetch(&name, session).inspect(note));
        pulled.await.map_err(|cause| {
            let error = Error::retry(format!("cannot pull {name}: {cause:#}")).with_source(cause);
            if is_unreachable.load(Ordering::Relaxed) { error.with_reason(UNREACHABLE) } else { error }
        })
    }

    async fn fetch(&self, name: &Name, session: Arc<Session>) -> Result<PackedImage> {
        let current = session.current_digest(&name.version).await?.map(|digest| name.at(digest).to_string());
        // Pods with other secrets wait here, and then find the image.
        let _lock = self.lock(name.to_string()).await;
        if let Some(held) = self.destination.find(&name.to_string()).await?
            && held.origin != Origin::Repacked
            && current.is_some_and(|id| id == held.id)
        {
            return Ok(held);
        }
        let manifest = session.top_manifest(&name.version).await?;
        let digest = Digest::of(&manifest);
        if let Version::Digest(expected) = &name.version {
            expected.verify(&digest)?;
        }
        let id = name.at(digest).to_string();
        let (image, layers) = match sif_layer(&manifest) {
            Some(layer) => (PackedImage::sif(id, blob_of(&layer), Origin::Pulled), vec![layer]),
            None => {
                let ResolvedImage { config, layers, size } =
                    ResolvedImage::resolve(&*session, manifest, &self.architecture).await?;
                let (process, diff_ids) = (config.process.unwrap_or_default(), config.rootfs.diff_ids);
                let blobs = layers.iter().map(blob_of).collect();
                (PackedImage { id, process, blobs, diff_ids, size, origin: Origin::Pulled }, layers)
            }
        };
        let (slots, session) = (&Semaphore::new(PARALLEL_DOWNLOADS), &session);
        let downloads = layers.iter().map(|layer| async move {
            let _slot = slots.acquire().await?;
            self.fetch_blob(name, session, layer).await.with_context(|| format!("layer {}", layer.digest))
        });
        try_join_all(downloads.collect::<Vec<_>>()).await?;
        self.destination.publish(&name.to_string(), &image).await?;
        Ok(image)
    }

    async fn fetch_blob(&self, name: &Name, session: &Session, layer: &Descriptor) -> Result<()> {
        // A slow registry that claims a common layer must not hold up pulls from others.
        let (_lock, blob) = (self.lock(format!("{} {}", name.registry, layer.digest)).await, blob_of(layer));
        if !self.destination.has(&blob).await? {
            let folder = self.download_dir.clone();
            let partial = blocking(move || Ok::<_, Error>(Partial::new(&folder)?)).await?;
            session.download(layer, &partial.0).await.map_err(|error| {
                match error.downcast_ref::<std::io::Error>() {
                    Some(cause) => Error::retry(format!("{}: {cause}", self.download_dir.display())).into(),
                    None => error,
                }
            })?;
            self.destination.take(&blob, &partial.0).await?;
        }
        Ok(())
    }

    async fn lock(&self, key: String) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

fn blob_of(layer: &Descriptor) -> Blob {
    Blob { digest: layer.digest.clone(), size: layer.size }
}

/// The file of a manifest that `apptainer push` has written.
fn sif_layer(manifest: &[u8]) -> Option<Descriptor> {
    let manifest: Value = serde_json::from_slice(manifest).ok()?;
    let is_sif = |layer: &&Value| layer["mediaType"].as_str().is_some_and(|it| it.contains("/vnd.sylabs.sif.layer."));
    serde_json::from_slice(manifest["layers"].as_array()?.iter().find(is_sif)?.to_string().as_bytes()).ok()
}
