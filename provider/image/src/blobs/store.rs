//! The folder on the shared file system.
//!
//! | Path under `v2/` | Content |
//! |---|---|
//! | `blobs/DIGEST` | A [`Blob`] |
//! | `images/KEY` | A [`PackedImage`] |
//! | `tags/KEY` | A [`Tag`] |
//! | `partial/RANDOM` | A blob that is being written |
//!
//! Everything is synced and then renamed into place, and nothing is locked. Any file may vanish at any time: an image
//! that lacks one is absent. A file's times are those of its last use, which is what a site's purge goes by.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads")]

use std::fs::{self, File, FileTimes};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use outrigger_contract::Result;
use outrigger_fs::{Durability, WriteOptions, blocking, unless_missing, write_atomic};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::partial::{Partial, make_private};
use super::unpacked_store::UnpackedStore;
use super::{BUFFER_BYTES, Blob, Destination, PackedImage, gc, parse_name};
use crate::digest::Digest;
use crate::disk::{key, read, sync};
use crate::name::{Name, Version};
use crate::store::failed;

/// A sweep of pods costs the file system one change of times in this period.
const TOUCH_PERIOD: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(super) struct Tag {
    pub(super) name: String,
    pub(super) id: String,
}

/// Images as few large files. Cheap to clone, and processes on any number of machines may use the folder.
#[derive(Clone)]
pub struct BlobStore {
    pub(super) root: PathBuf,
    pub(super) unpacked: Arc<UnpackedStore>,
}

/// A damaged record counts as absent, so that its image is pulled again.
pub(super) fn read_record<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    Ok(read(path)?.and_then(|text| serde_json::from_slice(&text).ok()))
}

/// A failure only makes the file look older than it is.
fn touch(path: &Path) {
    let now = SystemTime::now();
    if gc::idle(path, now).is_some_and(|idle| idle >= TOUCH_PERIOD) {
        let _ = File::open(path).and_then(|file| file.set_times(FileTimes::new().set_accessed(now).set_modified(now)));
    }
}

impl BlobStore {
    /// The store in `dir`, beside what release 0.1 keeps there. Its folders are made as they are needed.
    pub fn new(dir: &Path) -> Self {
        Self { root: dir.join("v2"), unpacked: Arc::new(UnpackedStore::new(dir)) }
    }

    /// Where a [`Fetcher`](super::Fetcher) on this machine should download to.
    pub fn download_dir(&self) -> PathBuf {
        self.root.join("partial")
    }

    /// Like [`Destination::find`], but an image that only release 0.1 has stored is packed first. A malformed name is
    /// [rejected](outrigger_contract::Error::rejected).
    ///
    /// A purge may have taken files from it unnoticed, so one that a registry holds counts only as a `last_resort`.
    pub async fn find_or_repack(&self, name: &str, last_resort: bool) -> Result<Option<PackedImage>> {
        if let Some(image) = self.find(name).await? {
            return Ok(Some(image));
        }
        let (store, parsed) = (self.clone(), parse_name(name)?);
        let packing = self.unpacked.packing.clone().lock_owned().await;
        let repack = move || {
            let _packing = packing;
            match store.look_up(&parsed)? {
                None => store.unpacked.repack(&parsed, last_resort, &store),
                found => Ok(found),
            }
        };
        blocking(repack).await.map_err(failed(format!("take over {name} from release 0.1")))
    }

    pub(super) fn blob_path(&self, blob: &Blob) -> PathBuf {
        self.root.join("blobs").join(blob.digest.hex())
    }

    pub(super) fn record_path(&self, id: &str) -> PathBuf {
        self.root.join("images").join(key(id))
    }

    fn tag_path(&self, name: &Name) -> PathBuf {
        self.root.join("tags").join(key(&name.to_string()))
    }

    pub(super) fn id_of(&self, name: &Name) -> anyhow::Result<Option<String>> {
        match name.version {
            Version::Tag(_) => Ok(read_record::<Tag>(&self.tag_path(name))?.map(|tag| tag.id)),
            Version::Digest(_) => Ok(Some(name.to_string())),
        }
    }

    /// Counts as a use.
    fn look_up(&self, name: &Name) -> anyhow::Result<Option<PackedImage>> {
        let Some(path) = self.id_of(name)?.map(|id| self.record_path(&id)) else { return Ok(None) };
        let Some(image) = read_record::<PackedImage>(&path)? else { return Ok(None) };
        if self.first_missing(&image)?.is_some() {
            return Ok(None);
        }
        [path, self.tag_path(name)].iter().for_each(|path| touch(path));
        Ok(Some(image))
    }

    /// Counts as a use. Only the size is checked here, and the digest when the blob is unpacked.
    pub(super) fn holds(&self, blob: &Blob) -> anyhow::Result<bool> {
        let path = self.blob_path(blob);
        // Opening it is what makes NFS ask its server.
        let found = unless_missing(File::open(&path).and_then(|file| file.metadata()));
        let is_whole = found.with_context(|| path.display().to_string())?.is_some_and(|meta| meta.len() == blob.size);
        if is_whole {
            touch(&path);
        }
        Ok(is_whole)
    }

    fn first_missing<'a>(&self, image: &'a PackedImage) -> anyhow::Result<Option<&'a Blob>> {
        image.blobs.iter().find_map(|blob| self.holds(blob).map(|held| (!held).then_some(blob)).transpose()).transpose()
    }

    pub(super) fn move_in(&self, blob: &Blob, file: &Path) -> io::Result<()> {
        sync(file)?;
        make_private(&self.root.join("blobs"))?;
        fs::rename(file, self.blob_path(blob))
    }

    pub(super) fn write_records(&self, name: &Name, image: &PackedImage) -> anyhow::Result<()> {
        let missing = self.first_missing(image)?;
        ensure!(missing.is_none(), "its blob {} has been deleted meanwhile", missing.map_or("", |it| it.digest.hex()));
        let write = |path: PathBuf, text: Vec<u8>| {
            path.parent().map(make_private).transpose()?;
            let written = write_atomic(&path, &text, WriteOptions::private(Durability::Content));
            written.map(drop).with_context(|| path.display().to_string())
        };
        write(self.record_path(&image.id), serde_json::to_vec(image)?)?;
        if let Version::Tag(_) = name.version {
            write(self.tag_path(name), serde_json::to_vec(&Tag { name: name.to_string(), id: image.id.clone() })?)?;
        }
        Ok(())
    }

    async fn receive(&self, blob: &Blob, content: &mut (dyn AsyncRead + Send + Unpin)) -> anyhow::Result<()> {
        let folder = self.download_dir();
        let partial = blocking(move || Partial::new(&folder)).await?;
        let mut file = tokio::io::BufWriter::with_capacity(BUFFER_BYTES, tokio::fs::File::create(&partial.0).await?);
        let (mut content, mut hasher, mut buffer) = (content.take(blob.size), Sha256::new(), vec![0; BUFFER_BYTES]);
        while let count @ 1.. = content.read(&mut buffer).await? {
            hasher.update(&buffer[..count]);
            file.write_all(&buffer[..count]).await?;
        }
        file.flush().await?;
        blob.digest.verify(&Digest::finish(hasher))?;
        let (store, blob) = (self.clone(), blob.clone());
        Ok(blocking(move || store.move_in(&blob, &partial.0)).await?)
    }

    fn cannot_store(&self, blob: &Blob) -> impl FnOnce(anyhow::Error) -> outrigger_contract::Error + use<> {
        failed(format!("store {} in {}", blob.digest, self.root.display()))
    }
}

#[async_trait]
impl Destination for BlobStore {
    async fn find(&self, name: &str) -> Result<Option<PackedImage>> {
        let (store, parsed) = (self.clone(), parse_name(name)?);
        blocking(move || store.look_up(&parsed)).await.map_err(failed(format!("look up {name}")))
    }

    async fn has(&self, blob: &Blob) -> Result<bool> {
        let (store, wanted) = (self.clone(), blob.clone());
        blocking(move || store.holds(&wanted)).await.map_err(failed(format!("look up {}", blob.digest)))
    }

    async fn put(&self, blob: &Blob, content: &mut (dyn AsyncRead + Send + Unpin)) -> Result<()> {
        self.receive(blob, content).await.map_err(self.cannot_store(blob))
    }

    async fn take(&self, blob: &Blob, file: &Path) -> Result<()> {
        let (store, moved, file) = (self.clone(), blob.clone(), file.to_owned());
        blocking(move || anyhow::Ok(store.move_in(&moved, &file)?)).await.map_err(self.cannot_store(blob))
    }

    async fn publish(&self, name: &str, image: &PackedImage) -> Result<()> {
        let (store, parsed, image) = (self.clone(), parse_name(name)?, image.clone());
        blocking(move || store.write_records(&parsed, &image)).await.map_err(failed(format!("store {name}")))
    }
}
