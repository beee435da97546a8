//! Pulls an image, once for all who wait for it.

mod downloads;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use outrigger_contract::{Error, Image, Sensitive};
use outrigger_fs::blocking;
use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;
use tokio_util::sync::CancellationToken;

use crate::access::Access;
use crate::digest::Digest;
use crate::disk::{Record, StoreDir, Workspace};
use crate::layers::{StagedLayer, chain_ids};
use crate::manifest::{ResolvedImage, architecture};
use crate::name::{Name, Version};
use crate::registry::{Registries, Session};

type Pull = BoxFuture<'static, Result<Image, Error>>;
/// A name and the digests of pull secrets: the registry must admit each pod on its own credentials.
type PullKey = (Name, Vec<Digest>);
/// A registry and a chain id. A slow registry that claims a common layer must not hold up pulls from others.
type LayerKey = (String, Digest);
type Secrets = Vec<Sensitive<Bytes>>;

pub(crate) struct Puller {
    disk: StoreDir,
    pub(crate) registries: Registries,
    pub(crate) access: Access,
    pulls: Mutex<HashMap<PullKey, WeakShared<Pull>>>,
    /// Held by the pull that fetches a layer, for pulls of other names or users to wait on.
    layer_locks: Mutex<HashMap<LayerKey, Weak<AsyncMutex<()>>>>,
}

impl Puller {
    pub(crate) fn new(disk: StoreDir, registries: Registries, access: Access) -> Self {
        Self { disk, registries, access, pulls: Mutex::default(), layer_locks: Mutex::default() }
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
            let record =
                puller.registries.try_each(&name, &secrets, |session| puller.fetch_and_admit(&name, session)).await;
            record
                .map(Record::into_image)
                .map_err(|error| Error::retry(format!("cannot pull {name}: {error:#}")).with_source(error))
        };
        let pull = pull.boxed().shared();
        pulls.retain(|_, pull| running(pull).is_some());
        pulls.extend(pull.downgrade().map(|weak| (key, weak)));
        pull
    }

    async fn fetch_and_admit(&self, name: &Name, session: Arc<Session>) -> Result<Record> {
        let record = self.fetch(name, &session).await?;
        self.access.remember(&self.disk, &record, session.admitted()).await;
        Ok(record)
    }

    async fn fetch(&self, name: &Name, session: &Arc<Session>) -> Result<Record> {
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
        let resolved = ResolvedImage::resolve(&**session, manifest, architecture()).await?;
        let layers = chain_ids(&resolved.config.rootfs.diff_ids, self.disk.owners);
        let (disk, claimed) = (self.disk.clone(), layers.clone());
        let workspace = Arc::new(blocking(move || disk.workspace(&claimed)).await?);
        self.fetch_layers(name, session, &resolved, &layers, &workspace).await?;

        let process = resolved.config.process.unwrap_or_default();
        let (id, subordinate_ids) = (name.at(digest).to_string(), self.disk.has_subordinate_ids());
        let record = Record { id, process, layers, size: resolved.size, imported: false, subordinate_ids };
        let (disk, name) = (self.disk.clone(), name.clone());
        blocking(move || disk.publish(&workspace, &record, &name).map(|()| record)).await
    }

    /// Layers are unpacked in order as they arrive, each while the one before it is synced.
    async fn fetch_layers(
        &self,
        name: &Name,
        session: &Arc<Session>,
        resolved: &ResolvedImage,
        chain: &[Digest],
        workspace: &Arc<Workspace>,
    ) -> Result<()> {
        let mut missing = Vec::new();
        // Every pull locks its layers from the bottom up, so none can wait for another in a circle.
        for (index, id) in chain.iter().enumerate() {
            let layer_lock = self.layer_lock((name.registry.clone(), id.clone())).lock_owned().await;
            if !tokio::fs::metadata(self.disk.layer(id)).await.is_ok_and(|found| found.is_dir()) {
                missing.push((index, layer_lock));
            }
        }
        let wanted = missing.iter().map(|(index, _)| resolved.layers[*index].clone()).collect();
        let (blobs, _downloads) = downloads::start(session, wanted, workspace);
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.drop_guard_ref();
        let mut roots: Vec<_> = chain.iter().map(|id| self.disk.layer_root(id)).collect();
        let (mut committing, mut staged) = (async { Ok(()) }.boxed(), Vec::new());
        for ((index, layer_lock), download) in missing.into_iter().zip(blobs) {
            let layer = format!("layer {}", resolved.layers[index].digest);
            let (id, diff_id) = (chain[index].clone(), resolved.config.rootfs.diff_ids[index].clone());
            let below: Vec<_> = roots[..index].iter().rev().cloned().collect();
            // The thread outlives a pull that is dropped, and with it the descriptors that `below` names.
            let (disk, shared, cancel, open) = (self.disk.clone(), workspace.clone(), cancel.clone(), staged.clone());
            let unpacking = download.read(move |blob| {
                let _open = open;
                StagedLayer::unpack(&disk, &shared, &id, &below, &diff_id, blob, &cancel)
            });
            let ((), unpacked) = futures::try_join!(committing, unpacking.map(Ok))?;
            let unpacked = Arc::new(unpacked.context(layer.clone())?);
            roots[index] = unpacked.root();
            staged.push(unpacked.clone());
            let held = (layer_lock, workspace.clone());
            let commit = move || unpacked.commit().context(layer).map(|()| drop(held));
            committing = blocking(commit).boxed();
        }
        committing.await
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
