//! Unpacks a layer's archive into a folder that overlayfs can stack on those below.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads, or once as the store opens")]

mod archive;
mod attributes;
mod lower_layers;
mod pipeline;
#[cfg(test)]
mod tests;
mod tree;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, Read};
use std::num::NonZeroU64;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Advice, fadvise};
use tar::EntryType;
use tokio_util::sync::CancellationToken;

use crate::digest::Digest;
use archive::{Archive, Entry};
pub use attributes::Owners;
use tree::Tree;

/// Of a layer, compressed or not. The largest layers of machine-learning images are a fifth of this.
pub(crate) const MAX_LAYER_BYTES: u64 = 128 << 30;
/// The disk is set to work on a file each time that it has grown by this much, which leaves little for the final sync.
const WRITEBACK_BYTES: u64 = 4 << 20;
/// Smaller files are cheaper to write out together.
const MIN_WRITEBACK_BYTES: u64 = 128 << 10;
/// What an entry is taken to cost on disk beside its content.
const ENTRY_OVERHEAD_BYTES: u64 = 2048;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

pub(crate) struct Unpacked {
    /// The digest of the archive without its compression.
    pub(crate) diff_id: Digest,
    /// About what it takes on disk.
    pub(crate) bytes: u64,
    pub(crate) entries: u64,
}

/// Creates `root` and unpacks a plain, gzip or zstd archive into it. `below` holds the lower layers, top first. Blocks.
pub(crate) fn unpack(
    blob: impl Read + Send,
    root: &Path,
    below: &[PathBuf],
    owners: Owners,
    cancel: &CancellationToken,
) -> Result<Unpacked> {
    let mut tree = Tree::create(root, below, owners)?;
    let (bytes, diff_id) = pipeline::read_decompressed(blob, cancel, |content| {
        let (mut archive, mut bytes) = (Archive::new(content), 0);
        while let Some(entry) = archive.next_entry()? {
            bytes += entry.stored_bytes() + ENTRY_OVERHEAD_BYTES;
            ensure!(bytes <= MAX_LAYER_BYTES, "it holds more than {} GiB", MAX_LAYER_BYTES >> 30);
            apply(&mut tree, &entry, &mut archive).with_context(|| format!("entry {:?}", entry.path))?;
        }
        Ok(bytes)
    })?;
    Ok(Unpacked { diff_id, bytes, entries: tree.finish()? })
}

/// The digest of an archive without its compression. Blocks.
pub(crate) fn diff_id(blob: impl Read + Send, cancel: &CancellationToken) -> Result<Digest> {
    pipeline::read_decompressed(blob, cancel, |_| Ok(())).map(|((), diff_id)| diff_id)
}

fn apply(tree: &mut Tree<'_>, entry: &Entry, archive: &mut Archive<impl BufRead>) -> Result<()> {
    let Entry { path, link, attributes, .. } = entry;
    if let (Some(parent), Some(name)) = (path.parent(), path.file_name())
        && let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX)
    {
        return match hidden {
            OPAQUE => tree.hide_children(parent),
            b"" | b"." | b".." => bail!("a whiteout must name a file"),
            hidden => tree.hide(parent, OsStr::from_bytes(hidden)),
        };
    }
    match entry.kind {
        EntryType::Directory => tree.add_folder(path, attributes),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            tree.add_file(path, attributes, |file| write_content(entry, archive, file))
        }
        EntryType::Symlink | EntryType::Link if link.as_os_str().is_empty() => bail!("a link needs a target"),
        EntryType::Symlink => tree.add_symlink(path, link, attributes),
        EntryType::Link => tree.add_hard_link(path, link),
        EntryType::Fifo => tree.add_fifo(path, attributes),
        // A container's devices come from the runtime, never from its image.
        EntryType::Char | EntryType::Block => tree.add_file(path, attributes, |_| Ok(())),
        other => bail!("its type {:?} is unknown", char::from(other.as_byte())),
    }
}

fn write_content(entry: &Entry, archive: &mut Archive<impl BufRead>, file: &File) -> Result<()> {
    let mut start = 0;
    archive.write_to(entry, file, |end| {
        if end - start >= WRITEBACK_BYTES || end == entry.size && end >= MIN_WRITEBACK_BYTES {
            // This begins to write dirty pages out, and keeps them in the cache: it drops only clean ones.
            let _ = fadvise(file, start, NonZeroU64::new(end - start), Advice::DontNeed);
            start = end;
        }
    })
}
