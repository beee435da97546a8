//! Removes the images that no pod uses, the least recently used first, and what crashes have left behind.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads, or once as the store opens")]

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use outrigger_fs::unless_missing;

use crate::Settings;
use crate::disk::{Record, StoreDir, WORKSPACE_LOCK, list, read, record_key, sync};

/// As the kubelet's. It also covers the time between finding an image and checking it out.
const MIN_UNUSED: Duration = Duration::from_secs(120);
/// How long the layers of a failed pull wait for its next try while there is room.
pub(crate) const MAX_STRAY: Duration = Duration::from_secs(3600);

/// How many bytes must go for the file system to be back at the low threshold.
pub(crate) fn excess_bytes(disk: &StoreDir, settings: &Settings) -> Result<u64> {
    let space = rustix::fs::statvfs(&disk.layers)?;
    Ok(excess(space.f_blocks.saturating_mul(space.f_frsize), space.f_bavail.saturating_mul(space.f_frsize), settings))
}

fn excess(capacity: u64, available: u64, settings: &Settings) -> u64 {
    let (used, share) = (capacity.saturating_sub(available), |percent: u8| capacity / 100 * u64::from(percent));
    let high = settings.gc_high_threshold_percent;
    if high < 100 && used >= share(high) { used.saturating_sub(share(settings.gc_low_threshold_percent)) } else { 0 }
}

/// Frees `excess` bytes if it can, and removes what has been unused for `max_unused`. Blocks.
pub(crate) fn collect(disk: &StoreDir, excess: u64, max_unused: Option<Duration>, now: SystemTime) -> Result<()> {
    collect_locked(disk, disk.lock(File::lock)?, excess, max_unused, MAX_STRAY, now)
}

/// Removes an image under all its names, unless a pod uses it. Blocks.
pub(crate) fn remove(disk: &StoreDir, id: &str) -> Result<()> {
    let (exclusive, keys) = (disk.lock(File::lock)?, record_keys(id));
    if let Some((_, pods)) = list_pins(disk)?.iter().find(|(key, _)| keys.contains(key)) {
        bail!("it is in use by the pod with the UID {}", pods.join(", "));
    }
    keys.iter().try_for_each(|key| unless_missing(fs::remove_file(disk.images.join(key))).map(drop))?;
    collect_locked(disk, exclusive, 0, None, Duration::ZERO, SystemTime::now())
}

pub(crate) fn collect_locked(
    disk: &StoreDir,
    exclusive: File,
    excess: u64,
    max_unused: Option<Duration>,
    max_stray: Duration,
    now: SystemTime,
) -> Result<()> {
    let (mut users, mut trash) = list_workspaces(disk)?;
    let unused = list_unused_images(disk, &mut users, now)?;

    let mut doomed = Vec::new();
    for (layer, path) in list(&disk.layers)? {
        if !users.contains_key(&layer) && (excess > 0 || idle(&path, now)? >= max_stray) {
            doomed.push(path);
        }
    }
    let mut freed: u64 = doomed.iter().map(|layer| layer_bytes(layer)).sum();
    for image in unused {
        if freed >= excess && max_unused.is_none_or(|limit| image.idle < limit) {
            break;
        }
        fs::remove_file(&image.path)?;
        tracing::info!(image = image.record.id, "collected an unused image");
        for layer in &image.record.layers {
            if let Some(count) = users.get_mut(layer.hex()) {
                *count -= 1;
                if *count == 0 {
                    freed += layer_bytes(&disk.layer(layer));
                    doomed.push(disk.layer(layer));
                }
            }
        }
    }
    if !doomed.is_empty() {
        sync(&disk.images)?;
    }
    // Moved aside, which needs no free space, so that no layer is ever seen half deleted.
    for layer in doomed {
        let aside = disk.work.join(format!("collected-{:016x}", fastrand::u64(..)));
        trash.extend(unless_missing(fs::rename(layer, &aside))?.map(|()| aside));
    }
    for (key, tag) in list(&disk.tags)? {
        let [plain, subordinate] = image_keys(&tag)?.map(|key| disk.images.join(key).try_exists());
        if !(plain? || subordinate?) {
            unless_missing(fs::remove_file(disk.names.join(key)))?;
            fs::remove_file(tag)?;
        }
    }
    for (key, folder) in list(&disk.admitted)? {
        if !disk.images.join(key).try_exists()? {
            trash.push(folder);
        }
    }
    drop(exclusive);
    for folder in trash {
        unless_missing(fs::remove_dir_all(&folder)).with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(())
}

/// By layer, how many images and workspaces need it.
type Users = HashMap<String, usize>;

/// The layers that live workspaces claim, and the workspaces whose owners have died.
fn list_workspaces(disk: &StoreDir) -> Result<(Users, Vec<PathBuf>)> {
    let (mut users, mut abandoned) = (Users::new(), Vec::new());
    for (_, folder) in list(&disk.work)? {
        let claim = unless_missing(File::options().read(true).write(true).open(folder.join(WORKSPACE_LOCK)))?;
        match claim.as_ref().map(|claim| (claim, claim.try_lock())) {
            Some((claim, Err(TryLockError::WouldBlock))) => {
                users.extend(std::io::read_to_string(claim)?.lines().map(|layer| (layer.to_owned(), 1)));
            }
            Some((_, Err(TryLockError::Error(error)))) => return Err(error.into()),
            None | Some((_, Ok(()))) => abandoned.push(folder),
        }
    }
    Ok((users, abandoned))
}

struct Unused {
    path: PathBuf,
    record: Record,
    idle: Duration,
}

/// Counts every image among its layers' users, and returns those that may go, the longest unused first.
fn list_unused_images(disk: &StoreDir, users: &mut Users, now: SystemTime) -> Result<Vec<Unused>> {
    let pinned = list_pins(disk)?;
    let tagged = list(&disk.tags)?.iter().map(|(_, tag)| image_keys(tag)).collect::<Result<Vec<_>>>()?;
    let tagged: HashSet<_> = tagged.into_iter().flatten().collect();
    let mut unused = Vec::new();
    for (key, path) in list(&disk.images)? {
        let record: Record = match serde_json::from_slice(&fs::read(&path)?) {
            Ok(record) => record,
            Err(_) if !pinned.contains_key(&key) => {
                fs::remove_file(path)?;
                continue;
            }
            // Any layer might be one that a container stands on.
            Err(error) => return Err(error).context(format!("{} is damaged and in use", path.display())),
        };
        record.layers.iter().for_each(|layer| *users.entry(layer.hex().to_owned()).or_default() += 1);
        let (kept, idle) = (pinned.contains_key(&key) || record.imported && tagged.contains(&key), idle(&path, now)?);
        if !kept && idle >= MIN_UNUSED {
            unused.push(Unused { path, record, idle });
        }
    }
    unused.sort_by_key(|image| std::cmp::Reverse(image.idle));
    Ok(unused)
}

/// By the key of each image that is in use, the UIDs of its pods.
pub(crate) fn list_pins(disk: &StoreDir) -> Result<HashMap<String, Vec<String>>> {
    let mut pinned = HashMap::<_, Vec<_>>::new();
    for (uid, pod) in list(&disk.pins)? {
        list(&pod)?.into_iter().for_each(|(key, _)| pinned.entry(key).or_default().push(uid.clone()));
    }
    Ok(pinned)
}

fn record_keys(id: &str) -> [String; 2] {
    [false, true].map(|subordinate_ids| record_key(id, subordinate_ids))
}

fn image_keys(tag: &Path) -> Result<[String; 2]> {
    Ok(record_keys(&String::from_utf8_lossy(&read(tag)?.unwrap_or_default())))
}

fn idle(path: &Path, now: SystemTime) -> Result<Duration> {
    Ok(now.duration_since(path.metadata()?.modified()?).unwrap_or_default())
}

pub(crate) fn layer_bytes(layer: &Path) -> u64 {
    fs::read_to_string(layer.join("bytes")).ok().and_then(|bytes| bytes.parse().ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests;
