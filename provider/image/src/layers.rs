//! Puts layers into the store.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads, or once as the store opens")]

use std::fs::{self, File};
use std::io;
use std::path::Path;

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
    let staged = workspace.path().join(id.hex());
    fs::create_dir(&staged)?;
    let unpacked = unpack(blob, &staged.join("fs"), &below, disk.owners, cancel)?;
    diff_id.verify(&unpacked.diff_id)?;
    fs::write(staged.join("bytes"), unpacked.bytes.to_string())?;
    if unpacked.entries > MAX_ENTRIES_SYNCED_SINGLY || sync_tree(&staged).is_err() {
        rustix::fs::syncfs(File::open(&staged)?)?;
    }
    match fs::rename(&staged, disk.layer(id)) {
        // Another process has unpacked the same layer meanwhile.
        Err(_) if disk.layer(id).is_dir() => Ok(()),
        renamed => Ok(renamed?),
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
