//! The unpacked images that release 0.1 kept on the shared file system. Every call blocks.
//!
//! Its jobs go on using them, so they stay in place until they are collected. One is packed if a new pod needs it
//! and no registry supplies it.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads")]

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use outrigger_contract::PodUid;
use outrigger_fs::{remove_tree, unless_missing};
use sha2::{Digest as _, Sha256};
use tar::{Builder, EntryType, Header};

use super::gc::idle;
use super::partial::{MAX_SILENCE, Partial};
use super::store::{Tag, read_record};
use super::tree::open_whatever_its_mode;
use super::{BUFFER_BYTES, Blob, BlobStore, Origin, PackedImage};
use crate::digest::Digest;
use crate::disk::{Record, StoreDir, key, list, read};
use crate::name::{Name, Version};
use crate::{Owners, StoredImage, gc, listing};

/// What release 0.1 added to a layer's size for each entry.
const ENTRY_OVERHEAD_BYTES: u64 = 2048;

pub(super) struct UnpackedStore {
    dir: PathBuf,
    /// Held while an image is packed.
    pub(super) packing: Arc<tokio::sync::Mutex<()>>,
}

impl UnpackedStore {
    pub(super) fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), packing: Arc::default() }
    }

    fn path(&self, folder: &str) -> PathBuf {
        self.dir.join("v1").join(folder)
    }

    /// Takes no lock, which the file system may refuse.
    fn record(&self, name: &Name) -> Result<Option<Record>> {
        let id = match name.version {
            Version::Tag(_) => read(&self.path("tags").join(key(&name.to_string())))?,
            Version::Digest(_) => Some(name.to_string().into()),
        };
        id.map_or(Ok(None), |id| read_record(&self.path("images").join(key(&String::from_utf8_lossy(&id)))))
    }

    pub(super) fn list(&self) -> Result<Vec<StoredImage>> {
        if list(&self.path("images"))?.is_empty() {
            return Ok(Vec::new());
        }
        listing::list_images(&StoreDir::open(&self.dir, Owners::for_this_process())?)
    }

    /// Returns whether there was such an image.
    pub(super) fn remove(&self, name: &Name) -> Result<bool> {
        let Some(record) = self.record(name)? else { return Ok(false) };
        gc::remove(&StoreDir::open(&self.dir, Owners::for_this_process())?, &record.id).map(|()| true)
    }

    /// Deletes each tag that names another image in `newer_tags`, or it would be back once that one has gone. A job of
    /// release 0.1 looks its image up at each restart, so the tags of pinned images stay.
    pub(super) fn delete_replaced_tags(&self, newer_tags: &Path) -> Result<()> {
        for (tag, path) in list(&self.path("tags"))? {
            let Some((newer, id)) = read_record::<Tag>(&newer_tags.join(&tag))?.zip(read(&path)?) else { continue };
            let id = String::from_utf8_lossy(&id);
            if newer.id != id && !list(&self.path("pins"))?.iter().any(|(_, pod)| pod.join(key(&id)).exists()) {
                unless_missing(fs::remove_file(path))?;
                unless_missing(fs::remove_file(self.path("names").join(tag)))?;
            }
        }
        Ok(())
    }

    /// Removes images that no job has pinned, until at most `max_bytes` are left.
    pub(super) fn collect(&self, max_bytes: u64, max_unused: Option<Duration>, now: SystemTime) -> Result<()> {
        let layers = list(&self.path("layers"))?;
        // The lock of a pull on a compute node may not show here.
        let is_pull = |(name, path): &(String, PathBuf)| {
            !name.starts_with("collected-") && idle(path, now).is_some_and(|idle| idle < MAX_SILENCE)
        };
        if layers.is_empty() || list(&self.path("work"))?.iter().any(is_pull) {
            return Ok(());
        }
        let bytes = layers.iter().map(|(_, layer)| gc::layer_bytes(layer)).fold(0, u64::saturating_add);
        let disk = StoreDir::open(&self.dir, Owners::for_this_process())?;
        let exclusive = disk.lock(|file| Ok(file.try_lock()?))?;
        gc::collect_locked(&disk, exclusive, bytes.saturating_sub(max_bytes), max_unused, gc::MAX_STRAY, now)
    }

    /// `None` if the image is absent, or has lost much to a purge. For `last_resort` see [`BlobStore::find_or_repack`].
    pub(super) fn repack(&self, name: &Name, last_resort: bool, store: &BlobStore) -> Result<Option<PackedImage>> {
        // If the tag has moved on since, and that image has been damaged, the older one is no substitute.
        let is_current = |id: &String, newer: Option<String>| newer.is_none_or(|newer| newer == *id);
        let Some(Record { id, process, layers, size, imported, .. }) = self.record(name)? else { return Ok(None) };
        if !(imported || last_resort) || !is_current(&id, store.id_of(name)?) {
            return Ok(None);
        }
        let (mut blobs, mut diff_ids) = (Vec::new(), Vec::new());
        for layer in layers.iter().map(|layer| self.path("layers").join(layer.hex())) {
            let (partial, recorded) = (Partial::new(&store.download_dir())?, gc::layer_bytes(&layer));
            if recorded == 0 && !layer.join("bytes").try_exists()? || !layer.join("fs").try_exists()? {
                return Ok(None);
            }
            let (diff_id, bytes) = pack(&layer.join("fs"), File::create(&partial.0)?)?;
            // The recorded size also counts entries that left no file, so only a large loss can be told.
            if bytes.saturating_add(4 * ENTRY_OVERHEAD_BYTES) < recorded / 10 * 9 {
                return Ok(None);
            }
            let blob = Blob::of(&File::open(&partial.0)?)?;
            store.move_in(&blob, &partial.0)?;
            blobs.push(blob);
            diff_ids.push(diff_id);
        }
        let origin = if imported { Origin::Imported } else { Origin::Repacked };
        let image = PackedImage { id, process, blobs, diff_ids, size, origin };
        store.write_records(name, &image).map(|()| Some(image))
    }
}

impl BlobStore {
    /// Lets go of the images that a job of release 0.1 has used for `pod`. Blocks.
    pub fn release(&self, pod: &PodUid) -> io::Result<()> {
        remove_tree(&self.unpacked.path("pins").join(pod.as_str()))
    }
}

struct HashingWriter<W>(W, Sha256);

impl<W: Write> Write for HashingWriter<W> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.0.write(buffer).inspect(|count| self.1.update(&buffer[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Writes a layer's folder as a zstd archive. Returns the digest before compression, and the size as 0.1 counted it.
fn pack(root: &Path, file: File) -> Result<(Digest, u64)> {
    let compressed = zstd::Encoder::new(BufWriter::with_capacity(BUFFER_BYTES, file), 1)?;
    let mut archive = Builder::new(HashingWriter(compressed, Sha256::new()));
    let (mut ahead, mut linked, mut bytes) = (vec![PathBuf::from(".")], HashMap::<_, PathBuf>::new(), 0);
    while let Some(mut name) = ahead.pop() {
        let (path, mut header) = (root.join(&name), Header::new_gnu());
        let meta = path.symlink_metadata()?;
        header.set_metadata(&meta);
        header.set_size(0);
        bytes += ENTRY_OVERHEAD_BYTES;
        if meta.is_dir() {
            let mut children =
                fs::read_dir(&path)?.map(|it| Ok(name.join(it?.file_name()))).collect::<Result<Vec<_>>>()?;
            // In a fixed order, so that images which share a layer share its blob.
            children.sort_by(|a, b| b.cmp(a));
            ahead.extend(children);
        } else if meta.is_symlink() {
            archive.append_link(&mut header, &name, path.read_link()?)?;
            continue;
        } else if meta.file_type().is_char_device() {
            let mut whiteout = std::ffi::OsString::from(".wh.");
            whiteout.push(name.file_name().unwrap_or_default());
            name.set_file_name(whiteout);
            header.set_entry_type(EntryType::Regular);
        } else if let Some(first) = linked.get(&meta.ino()) {
            header.set_entry_type(EntryType::Link);
            archive.append_link(&mut header, &name, first)?;
            continue;
        } else if meta.is_file() {
            header.set_size(meta.len());
            archive.append_data(&mut header, &name, open_whatever_its_mode(&path, &meta)?)?;
            linked.extend((meta.nlink() > 1).then(|| (meta.ino(), name)));
            bytes += meta.len();
            continue;
        }
        archive.append_data(&mut header, &name, io::empty())?;
    }
    let HashingWriter(compressed, hasher) = archive.into_inner()?;
    compressed.finish()?.flush()?;
    Ok((Digest::finish(hasher), bytes))
}
