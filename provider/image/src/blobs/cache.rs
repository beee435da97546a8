//! A machine's own unpacked copies of packed images. Every call blocks.
//!
//! The folder is that of a [`Store`], with more in it:
//!
//! | Path under `v1/` | Content |
//! |---|---|
//! | `layers/CHAIN/flat` | This layer and those below as one folder of hard links |
//! | `layers/CHAIN/fs.entries`, `flat.entries` | How many entries each had. A cleaner of `/tmp` deletes some |
//! | `users/POD` | Locked while the pod's job lives. A job that is killed cannot release its images |
//! | `locks/XX` | Locked while a layer whose id begins so is unpacked |
//! | `locks/modes` | See [`copy_tree`] |

#![expect(clippy::disallowed_methods, reason = "called on blocking threads")]

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use outrigger_contract::{Error, Image, PodUid};
use outrigger_fs::{remove_tree, tree_size, unless_missing};
use tokio_util::sync::CancellationToken;

use super::tree::{copy_tree, count_entries, flatten, open_folders, restore};
use super::{Blob, BlobStore, PackedImage, lock, sif};
use crate::digest::Digest;
use crate::disk::{Record, StoreDir, Workspace, list};
use crate::layers::{chain_ids, install};
use crate::manifest::Process;
use crate::name::Name;
use crate::{Owners, Settings, Store, gc};

/// After this a job unpacks for itself: the one that it waits for may be suspended.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(900);
/// About how much larger an image is unpacked.
const GROWTH: u64 = 2;

/// Writes the squashfs at an offset of a SIF file into a new folder. Blocks.
pub type ExtractSif<'a> = &'a dyn Fn(&Path, u64, &Path) -> Result<(), Error>;

/// An image that is ready to run, and stays so while the [`Cache`] is open.
pub struct Cached {
    /// Its id is the one to [check out](Store::checkout).
    pub image: Image,
    /// Whether this call had to unpack any of it.
    pub is_new: bool,
}

/// One pod's handle on the unpacked images that an account keeps on a local disk. Its jobs may all have it open.
pub struct Cache {
    store: Store,
    disk: StoreDir,
    settings: Settings,
    max_bytes: u64,
    pod: PodUid,
    _locks: [File; 2],
}

#[derive(Debug, thiserror::Error)]
#[error("its blob {0} is missing from the shared store, or is damaged")]
struct Lost(Digest);

fn cannot_unpack(id: &str) -> impl FnOnce(anyhow::Error) -> Error {
    move |cause| {
        let error = if cause.is::<Lost>() { Error::not_found } else { Error::retry };
        error(format!("cannot unpack {id}: {cause:#}")).with_source(cause)
    }
}

fn lock_file(folder: &Path, name: &str) -> std::io::Result<File> {
    fs::create_dir_all(folder)?;
    File::options().append(true).create(true).open(folder.join(name))
}

fn is_whole(tree: &Path) -> bool {
    let recorded = fs::read_to_string(tree.with_extension("entries")).ok().and_then(|text| text.parse::<u64>().ok());
    recorded.is_some_and(|recorded| count_entries(tree).is_ok_and(|count| count >= recorded))
}

impl Cache {
    /// Opens or creates the cache in `dir`. Bad settings are [rejected](Error::rejected).
    pub fn open(dir: &Path, settings: Settings, max_bytes: u64, pod: PodUid) -> Result<Self, Error> {
        let store = Store::open(dir, settings.without_absent_files(), Owners::for_this_process())?;
        let open = || {
            let disk = StoreDir::open(dir, Owners::for_this_process())?;
            let _shared = disk.lock(File::lock_shared)?;
            let _locks = [File::open(dir)?, lock_file(&disk.pins.with_file_name("users"), pod.as_str())?];
            // The lock on the folder keeps systemd-tmpfiles out of it.
            let _ = _locks[0].try_lock_shared();
            _locks[1].lock_shared()?;
            Ok(Self { store, disk, settings, max_bytes, pod, _locks })
        };
        open().map_err(crate::store::failed(format!("open the image cache {}", dir.display())))
    }

    /// For checking images out.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Unpacks or mends what the cache lacks of `image`.
    ///
    /// The error is [not found](Error::not_found) if a blob has to be fetched again. A damaged one has been deleted.
    pub fn unpack(
        &self,
        image: &PackedImage,
        from: &BlobStore,
        extract: ExtractSif<'_>,
        cancel: &CancellationToken,
    ) -> Result<Cached, Error> {
        let layers = match image.is_sif() {
            true => image.blobs.iter().map(|blob| blob.digest.clone()).collect(),
            false => chain_ids(&image.diff_ids, self.disk.owners),
        };
        let record = record(image.id.clone(), image.process.clone(), layers.clone(), image.size);
        let fill = |workspace: &Workspace, index: usize| {
            let blob = image.blobs.get(index).context("its record lists too few blobs")?;
            let (path, lost) = (from.blob_path(blob), || Lost(blob.digest.clone()));
            ensure!(from.holds(blob)?, lost());
            let check = || {
                if Blob::of(&unless_missing(File::open(&path))?.ok_or_else(lost)?)? != *blob {
                    unless_missing(fs::remove_file(&path))?;
                    bail!(lost());
                }
                Ok(())
            };
            let Some(diff_id) = image.diff_ids.get(index) else {
                return check().and_then(|()| self.stage_sif(workspace, &blob.digest, &path, extract));
            };
            let file = unless_missing(File::open(&path))?.ok_or_else(lost)?;
            // This verifies the content, so the blob is read again only to find what a failure is due to.
            match install(&self.disk, workspace, &layers[..=index], diff_id, file, cancel) {
                Err(error) if !cancel.is_cancelled() => check().and(Err(error)),
                installed => installed,
            }
        };
        self.provide(record, fill, cancel).map_err(cannot_unpack(&image.id))
    }

    /// The same for a SIF file outside any store. It is unpacked again when it has changed.
    pub fn unpack_file(
        &self,
        path: &Path,
        extract: ExtractSif<'_>,
        cancel: &CancellationToken,
    ) -> Result<Cached, Error> {
        let unpack = || {
            ensure!(path.metadata()?.is_file(), "it is neither a SIF file nor a folder");
            let meta = path.metadata()?;
            let version = (meta.len(), meta.mtime(), meta.mtime_nsec(), meta.ctime());
            let layer = Digest::of(format!("{path:?} {version:?}"));
            let record = record(format!("localhost/sif@{layer}"), Process::default(), vec![layer.clone()], meta.len());
            self.provide(record, |workspace, _| self.stage_sif(workspace, &layer, path, extract), cancel)
        };
        unpack().map_err(cannot_unpack(&path.display().to_string()))
    }

    /// The image with that id as one folder, for a runtime that stacks no layers. Never write to it.
    pub fn flat_root(&self, id: &str) -> Result<PathBuf, Error> {
        let make = || {
            let Record { layers, .. } = self.disk.pin(id, &self.pod, false)?.context("it is no longer stored")?;
            let top = layers.last().context("it has no layer")?;
            if layers.len() == 1 {
                return Ok(self.disk.layer_root(top));
            }
            let root = self.disk.layer(top).join("flat");
            self.unless_whole(&root, top, &CancellationToken::new(), || {
                let workspace = self.disk.workspace(&[])?;
                let (staged, roots) = (workspace.path().join("flat"), layers.iter().rev());
                flatten(&roots.map(|layer| self.disk.layer_root(layer)).collect::<Vec<_>>(), &staged)?;
                Ok(restore(&staged, &root)?)
            })?;
            Ok(root)
        };
        make().map_err(cannot_unpack(id))
    }

    /// Copies a [flat root](Self::flat_root) to the folder `to`, with its modes, times and hard links.
    pub fn copy(&self, root: &Path, to: &Path) -> std::io::Result<()> {
        copy_tree(root, to, &lock_file(&self.disk.pins.with_file_name("locks"), "modes")?)
    }

    /// Removes the images of jobs that have ended, as far as the size limit or the disk's fullness asks.
    pub fn collect(&self) -> Result<(), Error> {
        self.make_room(0).map_err(crate::store::failed("collect unused images".into()))
    }

    /// `fill` stages the layer with an index in the workspace, under its id, or else puts it in place.
    fn provide(
        &self,
        record: Record,
        fill: impl Fn(&Workspace, usize) -> Result<()>,
        cancel: &CancellationToken,
    ) -> Result<Cached> {
        let (workspace, mut is_new) = (self.disk.workspace(&record.layers)?, false);
        for (index, layer) in record.layers.iter().enumerate() {
            self.unless_whole(&self.disk.layer_root(layer), layer, cancel, || {
                if !std::mem::replace(&mut is_new, true) {
                    // If there is no room after all, the unpacking says so.
                    let _ = self.make_room(record.size.saturating_mul(GROWTH));
                }
                fill(&workspace, index)?;
                let staged = workspace.path().join(layer.hex());
                if staged.is_dir() {
                    restore(&staged, &self.disk.layer(layer))?;
                }
                Ok(())
            })?;
        }
        if self.disk.pin(&record.id, &self.pod, false)?.as_ref() != Some(&record) {
            self.disk.publish(&workspace, &record, &Name::parse(&record.id)?)?;
            self.disk.pin(&record.id, &self.pod, false)?;
        }
        Ok(Cached { image: record.into_image(), is_new })
    }

    /// Runs `make` if `tree` is absent or has lost entries, and no other job makes it meanwhile.
    fn unless_whole(
        &self,
        tree: &Path,
        layer: &Digest,
        cancel: &CancellationToken,
        make: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if is_whole(tree) {
            return Ok(());
        }
        let file = lock_file(&self.disk.pins.with_file_name("locks"), &layer.hex()[..2])?;
        lock::wait(&file, File::try_lock, |waited| waited > MAX_LOCK_WAIT || cancel.is_cancelled());
        ensure!(!cancel.is_cancelled(), "cancelled");
        if !is_whole(tree) {
            make()?;
            fs::write(tree.with_extension("entries"), count_entries(tree)?.to_string())?;
        }
        Ok(())
    }

    fn stage_sif(&self, workspace: &Workspace, layer: &Digest, file: &Path, extract: ExtractSif<'_>) -> Result<()> {
        let (staged, offset) = (workspace.path().join(layer.hex()), sif::root_offset(&File::open(file)?)?);
        fs::create_dir(&staged)?;
        if let Err(error) = extract(file, offset, &staged.join("fs")) {
            // It may hold folders that the workspace's own removal cannot enter.
            let _ = remove_tree(&staged);
            return Err(error.into());
        }
        open_folders(&staged.join("fs"))?;
        fs::write(staged.join("bytes"), tree_size(&staged)?.bytes.to_string())?;
        Ok(rustix::fs::syncfs(File::open(&staged)?)?)
    }

    fn make_room(&self, for_bytes: u64) -> Result<()> {
        let (exclusive, users) = (self.disk.lock(File::lock)?, self.disk.pins.with_file_name("users"));
        for (pod, _) in list(&users)?.into_iter().chain(list(&self.disk.pins)?) {
            if lock_file(&users, &pod)?.try_lock().is_ok() {
                remove_tree(&self.disk.pins.join(&pod))?;
                fs::remove_file(users.join(pod))?;
            }
        }
        drop(exclusive);
        let used =
            list(&self.disk.layers)?.iter().map(|(_, it)| gc::layer_bytes(it)).fold(for_bytes, u64::saturating_add);
        let excess = used.saturating_sub(self.max_bytes).max(gc::excess_bytes(&self.disk, &self.settings)?);
        gc::collect(&self.disk, excess, self.settings.gc_max_unused_seconds.map(Duration::from_secs), SystemTime::now())
    }
}

fn record(id: String, process: Process, layers: Vec<Digest>, size: u64) -> Record {
    Record { id, process, layers, size, imported: false, subordinate_ids: false }
}
