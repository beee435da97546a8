//! Puts layers into the store.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads, or once as the store opens")]

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

use crate::digest::Digest;
use crate::disk::{SUBORDINATE, StoreDir, Workspace, sync};
use crate::unpack::{Owners, unpack};

/// Up to this many entries, syncing each is quicker than syncing a file system that others write to.
const MAX_ENTRIES_SYNCED_SINGLY: u64 = 512;

/// Names each layer together with all below it. What is unpacked depends on those, and overlayfs refuses the same
/// folder twice, which an image with a repeated layer would otherwise ask for.
pub(crate) fn chain_ids(diff_ids: &[Digest], owners: Owners) -> Vec<Digest> {
    let (base, mut chain) = ((owners == Owners::Subordinate).then(|| Digest::of(SUBORDINATE)), Vec::new());
    for diff_id in diff_ids {
        let below = chain.last().or(base.as_ref());
        chain.push(below.map_or_else(|| diff_id.clone(), |below| Digest::of(format!("{below} {diff_id}"))));
    }
    chain
}

/// Unpacks `blob` as the last layer of `chain`, whose others are in the store. Blocks.
pub(crate) fn install(
    disk: &StoreDir,
    workspace: &Workspace,
    chain: &[Digest],
    diff_id: &Digest,
    blob: File,
    cancel: &CancellationToken,
) -> Result<()> {
    let (id, below) = chain.split_last().context("an image needs a layer")?;
    let below: Vec<_> = below.iter().rev().map(|layer| disk.layer_root(layer)).collect();
    StagedLayer::unpack(disk, workspace, id, &below, diff_id, blob, cancel)?.commit()
}

/// A layer that is unpacked and verified, but neither synced nor in the store.
pub(crate) struct StagedLayer {
    folder: File,
    path: PathBuf,
    destination: PathBuf,
    entries: u64,
}

impl StagedLayer {
    /// `below` holds the roots of the lower layers, top first. Blocks.
    pub(crate) fn unpack(
        disk: &StoreDir,
        workspace: &Workspace,
        id: &Digest,
        below: &[PathBuf],
        diff_id: &Digest,
        blob: impl Read + Send,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let path = workspace.path().join(id.hex());
        fs::create_dir(&path)?;
        // Opened first, because `syncfs` reports only the errors of writes since then.
        let folder = File::open(&path)?;
        let unpacked = unpack(blob, &path.join("fs"), below, disk.owners, cancel)?;
        diff_id.verify(&unpacked.diff_id)?;
        fs::write(path.join("bytes"), unpacked.bytes.to_string())?;
        Ok(Self { folder, path, destination: disk.layer(id), entries: unpacked.entries })
    }

    /// Leads to its files for as long as it lives, even while [`commit`](Self::commit) moves them.
    pub(crate) fn root(&self) -> PathBuf {
        format!("/proc/self/fd/{}/fs", self.folder.as_raw_fd()).into()
    }

    /// Blocks.
    pub(crate) fn commit(&self) -> Result<()> {
        if self.entries > MAX_ENTRIES_SYNCED_SINGLY || sync_tree(&self.path).is_err() {
            rustix::fs::syncfs(&self.folder)?;
        }
        match fs::rename(&self.path, &self.destination) {
            // Another process has unpacked the same layer meanwhile.
            Err(_) if self.destination.is_dir() => Ok(()),
            renamed => Ok(renamed?),
        }
    }
}

fn sync_tree(root: &Path) -> io::Result<()> {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir()? {
            let entry = entry?;
            match entry.file_type()? {
                kind if kind.is_dir() => folders.push(entry.path()),
                kind if kind.is_file() => sync(&entry.path())?,
                _ => {}
            }
        }
        sync(&folder)?;
    }
    Ok(())
}
