//! Unpacks a layer's archive into a folder that overlayfs can stack on those below.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads, or once as the store opens")]

mod attributes;
mod lower_layers;
#[cfg(test)]
mod tests;
mod tree;

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Entry, EntryType};
use tokio_util::sync::CancellationToken;

use crate::digest::{Digest, HashingReader};
use attributes::Attributes;
pub use attributes::Owners;
use tree::Tree;

/// Of a layer, compressed or not. The largest layers of machine-learning images are a fifth of this.
pub(crate) const MAX_LAYER_BYTES: u64 = 128 << 30;
/// Of one entry's long names and extended attributes, which are held in memory, and of the archive's final padding.
const MAX_HEADER_BYTES: u64 = 2 << 20;
const BUFFER_BYTES: usize = 128 << 10;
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
    blob: impl Read,
    root: &Path,
    below: &[PathBuf],
    owners: Owners,
    cancel: &CancellationToken,
) -> Result<Unpacked> {
    let mut tree = Tree::create(root, below, owners)?;
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let plain = BufReader::with_capacity(BUFFER_BYTES, HashingReader::new(decompress(blob)?));
    let mut archive = Archive::new(LimitedReader { inner: plain, allowance: &allowance, cancel });
    let mut bytes = 0u64;
    for entry in archive.entries()? {
        let mut entry = entry?;
        bytes = bytes.saturating_add(entry.size()).saturating_add(ENTRY_OVERHEAD_BYTES);
        ensure!(bytes <= MAX_LAYER_BYTES, "it holds more than {} GiB", MAX_LAYER_BYTES >> 30);
        allowance.set(entry.size() + MAX_HEADER_BYTES);
        let path = entry.path()?.into_owned();
        apply(&mut tree, &path, &mut entry).with_context(|| format!("entry {path:?}"))?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    let mut rest = archive.into_inner();
    io::copy(&mut rest, &mut io::sink())?;
    Ok(Unpacked { diff_id: rest.inner.into_inner().digest(), bytes, entries: tree.finish()? })
}

fn decompress<'a>(blob: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut blob = BufReader::with_capacity(BUFFER_BYTES, blob);
    Ok(match blob.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(blob)),
        // The second is a skippable frame, which may come first.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(blob)?)
        }
        _ => Box::new(blob),
    })
}

fn apply(tree: &mut Tree<'_>, path: &Path, entry: &mut Entry<'_, impl Read>) -> Result<()> {
    let kind = entry.header().entry_type();
    if kind.is_pax_global_extensions() || kind.is_pax_local_extensions() {
        return Ok(());
    }
    if let (Some(parent), Some(name)) = (path.parent(), path.file_name())
        && let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX)
    {
        return match hidden {
            OPAQUE => tree.hide_children(parent),
            b"" | b"." | b".." => bail!("a whiteout must name a file"),
            hidden => tree.hide(parent, OsStr::from_bytes(hidden)),
        };
    }
    let attributes = Attributes::of_entry(entry)?;
    let target = || entry.link_name()?.context("a link needs a target");
    match kind {
        EntryType::Directory => tree.add_folder(path, &attributes),
        // Archives from before POSIX mark a folder by its name alone.
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => tree.add_folder(path, &attributes),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let size = entry.size();
            tree.add_file(path, &attributes, |file| {
                let mut file = io::BufWriter::with_capacity(BUFFER_BYTES.min(size as usize), file);
                ensure!(io::copy(entry, &mut file)? == size, "the archive ends within it");
                Ok(io::Write::flush(&mut file)?)
            })
        }
        EntryType::Symlink => tree.add_symlink(path, &target()?, &attributes),
        EntryType::Link => tree.add_hard_link(path, &target()?),
        EntryType::Fifo => tree.add_fifo(path, &attributes),
        // A container's devices come from the runtime, never from its image.
        EntryType::Char | EntryType::Block => tree.add_file(path, &attributes, |_| Ok(())),
        other => bail!("its type {:?} is unknown", char::from(other.as_byte())),
    }
}

/// Fails a read once the allowance is spent or the work is cancelled.
struct LimitedReader<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
    cancel: &'a CancellationToken,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.cancel.is_cancelled() {
            return Err(io::Error::other("cancelled"));
        }
        let count = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        let too_long = || io::Error::other(format!("a header is longer than {} MiB", MAX_HEADER_BYTES >> 20));
        self.allowance.set(left.ok_or_else(too_long)?);
        Ok(count)
    }
}
