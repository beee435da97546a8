//! Serves the shared image store, and keeps it within its size. Jobs cannot, since they may end at any moment.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt};
use outrigger_contract::{Error, Result};
use outrigger_fs::blocking;
use outrigger_image::blobs::{self, BlobStore, Destination, Fetcher, InUse};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{Notify, OnceCell};
use tokio_util::io::StreamReader;

use super::handler::unless_closed;
use crate::paths::AtPath;
use crate::protocol::frames::Channel;
use crate::protocol::images::{ANSWER_PREFIX, ImageAnswer, ImageCall, ImageOutcome, answer_file};
use crate::protocol::job_settings::JobSettings;
use crate::protocol::pod_folder::{self, PodFolder};

const COLLECT_PERIOD: Duration = Duration::from_secs(300);
/// A collection reads every record, so a sweep of pulls shares one.
const MIN_COLLECT_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct SharedImages {
    pub(super) store: BlobStore,
    settings: JobSettings,
    fetcher: OnceCell<Arc<Fetcher>>,
    has_grown: Notify,
    /// A write has failed for want of room since the last collection.
    is_full: AtomicBool,
}

fn json(value: impl Serialize) -> Result<Value> {
    Ok(serde_json::to_value(value).map_err(io::Error::from)?)
}

/// Goes by the message, which is all that is left of the failures of a pull's endpoints.
fn is_for_want_of_room(error: &Error) -> bool {
    let message = error.to_string();
    [libc::ENOSPC, libc::EDQUOT].iter().any(|code| message.contains(&io::Error::from_raw_os_error(*code).to_string()))
}

impl SharedImages {
    /// Collects for as long as the relay lives.
    pub(super) fn start(settings: JobSettings) -> Arc<Self> {
        let store = BlobStore::new(&settings.image_dir);
        let (fetcher, has_grown, is_full) = Default::default();
        let images = Arc::new(Self { store, settings, fetcher, has_grown, is_full });
        tokio::spawn(images.clone().collect_periodically());
        images
    }

    async fn collect_periodically(self: Arc<Self>) {
        loop {
            let _ = tokio::time::timeout(COLLECT_PERIOD, self.has_grown.notified()).await;
            let images = self.clone();
            let collect = move || {
                let Self { store, settings, is_full, .. } = &*images;
                if is_full.swap(false, Ordering::Relaxed) {
                    return store.remove_unused(|| images.in_use(), SystemTime::now());
                }
                store.collect(settings.image_store_bytes, &settings.images, || images.in_use(), SystemTime::now())
            };
            let _ = blocking(collect).await.inspect_err(|error| eprintln!("{error}"));
            tokio::time::sleep(MIN_COLLECT_PAUSE).await;
        }
    }

    pub(super) async fn respond(self: Arc<Self>, call: ImageCall, channel: &mut Channel) -> Result<Value> {
        let response = self.clone().serve(call, channel).await;
        if response.as_ref().is_err_and(is_for_want_of_room) {
            self.is_full.store(true, Ordering::Relaxed);
            self.has_grown.notify_one();
        }
        response
    }

    async fn serve(self: Arc<Self>, call: ImageCall, channel: &mut Channel) -> Result<Value> {
        match call {
            ImageCall::Find(name) => json(unless_closed(channel, self.store.find_or_repack(&name, false)).await?),
            ImageCall::FindLastResort(name) => {
                json(unless_closed(channel, self.store.find_or_repack(&name, true)).await?)
            }
            ImageCall::FindPacked(name) => json(self.store.find(&name).await?),
            ImageCall::Pull(name, secrets) => {
                let pulled = unless_closed(channel, self.fetcher().await?.pull(&name, &secrets)).await;
                self.has_grown.notify_one();
                json(pulled?)
            }
            ImageCall::Answer(pod, name, answer) => {
                json(blocking(move || pod.write(&answer_file(&name, answer.serial), &answer)).await?)
            }
            ImageCall::IsMissing(path) => json(blocking(move || Ok::<_, Error>(self.is_missing(&path))).await?),
            ImageCall::Architecture => json(blobs::architecture()),
            ImageCall::HasBlob(blob) => json(self.store.has(&blob).await?),
            ImageCall::PutBlob(blob) => {
                let pieces = channel.map_ok(|(_, piece)| piece);
                let pieces = pieces.try_take_while(|piece| std::future::ready(Ok(!piece.is_empty())));
                json(self.store.put(&blob, &mut StreamReader::new(pieces.fuse())).await?)
            }
            ImageCall::Publish(name, image) => {
                self.store.publish(&name, &image).await?;
                self.has_grown.notify_one();
                json(())
            }
            ImageCall::List => json(blocking(move || self.store.list(&self.in_use()?)).await?),
            ImageCall::Remove(name) => json(blocking(move || self.store.remove(&name, &self.in_use()?)).await?),
        }
    }

    async fn fetcher(&self) -> Result<&Arc<Fetcher>> {
        let (store, settings) = (self.store.clone(), self.settings.images.clone());
        let make = move || Fetcher::new(&settings, store.download_dir(), Arc::new(store)).map(Arc::new);
        self.fetcher.get_or_try_init(|| blocking(make)).await
    }

    /// A site folder that is absent or empty here may be mounted only on the compute nodes. Blocks.
    fn is_missing(&self, path: &Path) -> bool {
        let mut around = self.settings.site_folders.iter().filter(|folder| path.starts_with(&folder.path));
        #[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
        let is_absent = path.try_exists().is_ok_and(|exists| !exists);
        is_absent && around.clone().count() > 0 && around.all(|it| entries(&it.path).is_ok_and(|all| !all.is_empty()))
    }

    /// From the folders of the pods of every node that shares `workDir`. Blocks.
    fn in_use(&self) -> Result<InUse> {
        let mut in_use = InUse::new();
        for node in entries(&self.settings.image_dir.with_file_name(pod_folder::PODS))? {
            for pod in entries(&node)?.into_iter().map(PodFolder) {
                let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                for file in entries(&pod.0)?.iter().map(|it| name(it)).filter(|it| it.starts_with(ANSWER_PREFIX)) {
                    if let Ok(Some(ImageAnswer { outcome: ImageOutcome::Stored(image), .. })) = pod.read(&file) {
                        in_use.entry(image.id().into()).or_default().push(name(&pod.0));
                    }
                }
            }
        }
        in_use.values_mut().for_each(Vec::dedup);
        Ok(in_use)
    }
}

#[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    match folder.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(Vec::new()),
        listed => listed.if_present(folder)?.into_iter().flatten().map(|it| Ok(it.at(folder)?.path())).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_or_quota_is_told_from_other_failures() {
        for (code, is_full) in [(libc::ENOSPC, true), (libc::EDQUOT, true), (libc::EIO, false)] {
            let error = Err::<(), _>(io::Error::from_raw_os_error(code)).at(Path::new("blob")).unwrap_err();
            assert_eq!(is_for_want_of_room(&error), is_full);
        }
    }
}
