//! Pulls an image, once for all who wait for it.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use outrigger_contract::{Error, Image, Sensitive};
use outrigger_fs::blocking;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::digest::Digest;
use crate::disk::{Record, StoreDir, Workspace};
use crate::layers::{chain_ids, install};
use crate::manifest::ResolvedImage;
use crate::name::{Name, Version};
use crate::registry::{Registries, Session};

/// Of one pull, as containerd has it.
const PARALLEL_DOWNLOADS: usize = 3;

type Pull = BoxFuture<'static, Result<Image, Error>>;
/// A name and the digests of pull secrets: the registry must admit each pod on its own credentials.
type PullKey = (Name, Vec<Digest>);
/// A registry and a chain id. A slow registry that claims a common layer must not hold up pulls from others.
type LayerKey = (String, Digest);
type Secrets = Vec<Sensitive<Bytes>>;

pub(crate) struct Puller {
    disk: StoreDir,
    registries: Registries,
    pulls: Mutex<HashMap<PullKey, WeakShared<Pull>>>,
    /// Held by the pull that fetches a layer, for pulls of other names or users to wait on.
    layer_locks: Mutex<HashMap<LayerKey, Weak<AsyncMutex<()>>>>,
}

impl Puller {
    pub(crate) fn new(disk: StoreDir, registries: Registries) -> Self {
        Self { disk, registries, pulls: Mutex::default(), layer_locks: Mutex::default() }
    }

    /// Joins the pull that is under way, or begins one. It runs only while someone holds it.
    pub(crate) fn pull(self: &Arc<Self>, name: Name, secrets: &Secrets) -> Shared<Pull> {
        let key = (name.clone(), secrets.iter().map(|secret| Digest::of(&secret.0)).collect());
        let mut pulls = self.pulls.lock();
        let running = |pull: &WeakShared<Pull>| pull.upgrade().filter(|pull| pull.peek().is_none());
        if let Some(pull) = pulls.get(&key).and_then(running) {
            return pull;
        }
        let (puller, secrets) = (self.clone(), secrets.clone());
        let pull = async move {
            let record = puller.registries.try_each(&name, &secrets, |session| puller.fetch(&name, session)).await;
            record
                .map(Record::into_image)
                .map_err(|error| Error::retry(format!("cannot pull {name}: {error:#}")).with_source(error))
        };
        let pull = pull.boxed().shared();
        pulls.retain(|_, pull| running(pull).is_some());
        pulls.extend(pull.downgrade().map(|weak| (key, weak)));
        pull
    }

    async fn fetch(&self, name: &Name, session: Arc<Session>) -> Result<Record> {
        let (disk, wanted) = (self.disk.clone(), name.clone());
        if let Some(held) = blocking(move || disk.find(&wanted)).await?
            && held.subordinate_ids == self.disk.has_subordinate_ids()
            && let Some(digest) = session.current_digest(&name.version).await?
            && held.id == name.at(digest).to_string()
        {
            return Ok(held);
        }
        let manifest = session.top_manifest(&name.version).await?;
        let digest = Digest::of(&manifest);
        if let Version::Digest(expected) = &name.version {
            expected.verify(&digest)?;
        }
        let resolved = ResolvedImage::resolve(&*session, manifest).await?;
        let layers = chain_ids(&resolved.config.rootfs.diff_ids, self.disk.owners);
        let (disk, claimed) = (self.disk.clone(), layers.clone());
        let workspace = Arc::new(blocking(move || disk.workspace(&claimed)).await?);
        self.fetch_layers(name, &session, &resolved, &layers, &workspace).await?;

        let process = resolved.config.process.unwrap_or_default();
        let (id, subordinate_ids) = (name.at(digest).to_string(), self.disk.has_subordinate_ids());
        let record = Record { id, process, layers, size: resolved.size, imported: false, subordinate_ids };
        let (disk, name) = (self.disk.clone(), name.clone());
        blocking(move || disk.publish(&workspace, &record, &name).map(|()| record)).await
    }

    /// Downloads run ahead while layers are unpacked in order.
    async fn fetch_layers(
        &self,
        name: &Name,
        session: &Arc<Session>,
        resolved: &ResolvedImage,
        chain: &[Digest],
        workspace: &Arc<Workspace>,
    ) -> Result<()> {
        let slots = Arc::new(Semaphore::new(PARALLEL_DOWNLOADS));
        let mut missing = Vec::new();
        // Every pull locks its layers from the bottom up, so none can wait for another in a circle.
        for (index, (id, layer)) in chain.iter().zip(&resolved.layers).enumerate() {
            let layer_lock = self.layer_lock((name.registry.clone(), id.clone())).lock_owned().await;
            if !tokio::fs::metadata(self.disk.layer(id)).await.is_ok_and(|found| found.is_dir()) {
                let (session, layer, slots, workspace) =
                    (session.clone(), layer.clone(), slots.clone(), workspace.clone());
                let download = tokio::spawn(async move {
                    let _slot = slots.acquire().await?;
                    let path = workspace.path().join(index.to_string());
                    session.download(&layer, &path).await.map(|()| path)
                });
                missing.push((index, layer_lock, AbortOnDropHandle::new(download)));
            }
        }
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.drop_guard_ref();
        for (index, _guard, download) in missing {
            let layer = || format!("layer {}", resolved.layers[index].digest);
            let path = download.await?.with_context(layer)?;
            let (disk, workspace, cancel) = (self.disk.clone(), workspace.clone(), cancel.clone());
            let (chain, diff_id) = (chain[..=index].to_vec(), resolved.config.rootfs.diff_ids[index].clone());
            #[expect(clippy::disallowed_methods, reason = "inside `blocking`")]
            let installed = blocking(move || {
                install(&disk, &workspace, &chain, &diff_id, File::open(&path)?, &cancel)?;
                anyhow::Ok(std::fs::remove_file(path)?)
            });
            installed.await.with_context(layer)?;
        }
        Ok(())
    }

    fn layer_lock(&self, key: LayerKey) -> Arc<AsyncMutex<()>> {
        let mut layer_locks = self.layer_locks.lock();
        layer_locks.retain(|_, layer_lock| layer_lock.strong_count() > 0);
        layer_locks.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let layer_lock = Arc::default();
            layer_locks.insert(key, Arc::downgrade(&layer_lock));
            layer_lock
        })
    }
}

#[cfg(test)]
mod tests;
