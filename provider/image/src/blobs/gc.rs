//! Lists a [`BlobStore`]'s images, removes one, and keeps them within a size. Every call blocks.
//!
//! With no lock, a removal can race with a use. That costs a pull, since whoever misses a blob fetches it again.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads")]

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{bail, ensure};
use outrigger_contract::Result;
use outrigger_fs::unless_missing;

use super::partial::Partial;
use super::store::{Tag, read_record};
use super::{BlobStore, Origin, PackedImage, parse_name};
use crate::disk::list;
use crate::store::failed;
use crate::{Settings, StoredImage};

/// Covers the time between finding an image and recording its use, and the coarseness of the files' times.
const MIN_UNUSED: Duration = Duration::from_secs(180);
/// How long a blob of no image waits for the pull that may be under way on another machine.
const MAX_STRAY: Duration = Duration::from_secs(6 * 3600);

/// By the id of each image that is in use, the UIDs of its pods.
pub type InUse = HashMap<String, Vec<String>>;

fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|meta| meta.modified()).ok()
}

pub(super) fn idle(path: &Path, now: SystemTime) -> Option<Duration> {
    Some(now.duration_since(modified(path)?).unwrap_or_default())
}

fn delete(path: &Path) -> anyhow::Result<()> {
    Ok(unless_missing(fs::remove_file(path)).map(drop)?)
}

/// An image, its tags and its last use.
struct Listed(PackedImage, Vec<String>, SystemTime);

fn digests<'a>(images: impl IntoIterator<Item = &'a Listed>) -> HashSet<&'a str> {
    images.into_iter().flat_map(|image| &image.0.blobs).map(|blob| blob.digest.hex()).collect()
}

impl BlobStore {
    /// All images in the order of their ids, those of release 0.1 included. Blocks.
    pub fn list(&self, in_use: &InUse) -> Result<Vec<StoredImage>> {
        let list = || {
            let describe = |Listed(image, tags, last_used)| {
                let (bytes, pods) = (image.blobs.iter().map(|blob| blob.size).sum(), in_use.get(&image.id));
                StoredImage { pods: pods.map_or(0, Vec::len), id: image.id, tags, bytes, last_used }
            };
            let mut images: Vec<_> = self.images()?.into_iter().map(describe).collect();
            let mut older = self.unpacked.list()?;
            older.retain(|old| images.iter().all(|image| image.id != old.id));
            images.extend(older);
            images.sort_by(|a, b| a.id.cmp(&b.id));
            Ok(images)
        };
        list().map_err(failed("list the images".into()))
    }

    /// Removes the image that has this name, under all its names. Fails if a pod uses it. Blocks.
    pub fn remove(&self, name: &str, in_use: &InUse) -> Result<()> {
        let parsed = parse_name(name)?;
        let remove = || {
            let id = self.id_of(&parsed)?;
            if let Some(pods) = id.as_ref().and_then(|id| in_use.get(id)) {
                bail!("it is in use by the pod with the UID {}", pods.join(", "));
            }
            let was_unpacked = self.unpacked.remove(&parsed)?;
            let (doomed, kept): (Vec<_>, _) = self.images()?.into_iter().partition(|it| Some(&it.0.id) == id.as_ref());
            ensure!(was_unpacked || !doomed.is_empty(), "it is not stored");
            self.delete_images(&doomed, &kept, Duration::ZERO, MAX_STRAY, SystemTime::now())
        };
        remove().map_err(failed(format!("remove {name}")))
    }

    /// Removes unused images, the least recently used first, until the blobs take at most `max_bytes`. The images of
    /// release 0.1 get the room that is left. Of `settings` only the longest time unused counts. `in_use` is called
    /// only if something may have to go. Blocks.
    pub fn collect(
        &self,
        max_bytes: u64,
        settings: &Settings,
        in_use: impl FnOnce() -> Result<InUse>,
        now: SystemTime,
    ) -> Result<()> {
        self.collect_with(max_bytes, settings.gc_max_unused_seconds.map(Duration::from_secs), MAX_STRAY, in_use, now)
    }

    /// For a full file system or quota: removes all unused images, and what failed pulls have left. Blocks.
    pub fn remove_unused(&self, in_use: impl FnOnce() -> Result<InUse>, now: SystemTime) -> Result<()> {
        Partial::remove_idle(&self.download_dir(), MIN_UNUSED, now)?;
        self.collect_with(0, None, MIN_UNUSED, in_use, now)
    }

    fn collect_with(
        &self,
        max_bytes: u64,
        max_unused: Option<Duration>,
        max_stray: Duration,
        in_use: impl FnOnce() -> Result<InUse>,
        now: SystemTime,
    ) -> Result<()> {
        let collect = || {
            let mut images = self.images()?;
            images.sort_by_key(|image| image.2);
            let idle = |image: &Listed| now.duration_since(image.2).unwrap_or_default();
            let mut users = HashMap::<_, (u64, usize)>::new();
            for blob in images.iter().flat_map(|image| &image.0.blobs) {
                users.entry(blob.digest.clone()).or_insert((blob.size, 0)).1 += 1;
            }
            let sizes = users.values().map(|(size, _)| *size);
            let mut bytes = sizes.fold(self.stray_bytes(&images, max_stray, now)?, u64::saturating_add);
            let is_old = |image: &Listed| max_unused.is_some_and(|limit| idle(image) >= limit);
            let (room, is_due) = (max_bytes.saturating_sub(bytes), bytes > max_bytes || images.iter().any(is_old));
            let in_use = if is_due { in_use()? } else { InUse::new() };
            let is_doomed = |image: &mut Listed| {
                let is_kept =
                    in_use.contains_key(&image.0.id) || (image.0.origin == Origin::Imported && !image.1.is_empty());
                if is_kept || idle(image) < MIN_UNUSED || (bytes <= max_bytes && !is_old(image)) {
                    return false;
                }
                for blob in &image.0.blobs {
                    if let Some((size, count)) = users.get_mut(&blob.digest) {
                        *count -= 1;
                        bytes = bytes.saturating_sub(if *count == 0 { *size } else { 0 });
                    }
                }
                true
            };
            let doomed: Vec<_> = images.extract_if(.., is_doomed).collect();
            self.delete_images(&doomed, &images, MIN_UNUSED, max_stray, now)?;
            self.unpacked.collect(room, max_unused, now)
        };
        collect().map_err(failed("collect unused images".into()))
    }

    /// Of the blobs of no image that are too recent to be deleted.
    fn stray_bytes(&self, images: &[Listed], max_stray: Duration, now: SystemTime) -> anyhow::Result<u64> {
        let (needed, mut blobs) = (digests(images), list(&self.root.join("blobs"))?);
        blobs.retain(|(it, path)| !needed.contains(it.as_str()) && idle(path, now).is_some_and(|it| it < max_stray));
        Ok(blobs.iter().flat_map(|(_, path)| path.metadata()).map(|meta| meta.len()).sum())
    }

    fn images(&self) -> anyhow::Result<Vec<Listed>> {
        let mut tags = HashMap::<_, Vec<_>>::new();
        for (_, path) in list(&self.root.join("tags"))? {
            read_record(&path)?.into_iter().for_each(|Tag { name, id }| tags.entry(id).or_default().push(name));
        }
        let mut images = Vec::new();
        for (_, path) in list(&self.root.join("images"))? {
            if let Some((image, used)) = read_record::<PackedImage>(&path)?.zip(modified(&path)) {
                let mut tags = tags.remove(&image.id).unwrap_or_default();
                tags.sort();
                images.push(Listed(image, tags, used));
            }
        }
        Ok(images)
    }

    /// Spares a blob that was used within `min_unused`: a pull of another image may have just found it.
    fn delete_images(
        &self,
        doomed: &[Listed],
        kept: &[Listed],
        min_unused: Duration,
        max_stray: Duration,
        now: SystemTime,
    ) -> anyhow::Result<()> {
        self.unpacked.delete_replaced_tags(&self.root.join("tags"))?;
        for Listed(image, ..) in doomed {
            delete(&self.record_path(&image.id))?;
        }
        for (_, path) in if doomed.is_empty() { Vec::new() } else { list(&self.root.join("tags"))? } {
            if read_record::<Tag>(&path)?.is_some_and(|tag| doomed.iter().any(|image| image.0.id == tag.id)) {
                delete(&path)?;
            }
        }
        let (needed, released) = (digests(kept), digests(doomed));
        for (digest, path) in list(&self.root.join("blobs"))?.iter().filter(|(it, _)| !needed.contains(it.as_str())) {
            let limit = if released.contains(digest.as_str()) { min_unused } else { max_stray };
            if idle(path, now).is_some_and(|idle| idle >= limit) {
                delete(path)?;
            }
        }
        Ok(())
    }
}
