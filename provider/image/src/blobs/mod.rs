//! Images for many machines that share a file system.
//!
//! Such a file system is bad at what unpacked layers need: small files, overlay mounts, whiteouts and locks. So a
//! [`BlobStore`] there keeps the registry's own blobs, a [`Fetcher`] fills it, and each machine unpacks into a
//! [`Cache`] on its own disk.

mod cache;
mod fetch;
mod gc;
mod import;
mod lock;
mod partial;
mod sif;
mod store;
#[cfg(test)]
mod tests;
mod tree;
mod unpacked_store;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use async_trait::async_trait;
use outrigger_contract::{Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

pub use self::cache::{Cache, Cached, ExtractSif};
pub use self::fetch::{Fetcher, UNREACHABLE};
pub use self::gc::InUse;
pub use self::import::import;
pub use self::store::BlobStore;
use crate::Settings;
use crate::access::Access;
use crate::digest::Digest;
use crate::manifest::Process;
pub use crate::manifest::architecture;
use crate::name::Name;

/// Shared file systems are quick only with large reads and writes.
const BUFFER_BYTES: usize = 1 << 20;

/// A layer as its registry serves it, or a SIF file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    digest: Digest,
    size: u64,
}

impl Blob {
    /// Reads the whole file. Blocks.
    fn of(file: &File) -> io::Result<Self> {
        let (mut hasher, mut buffer, mut size) = (Sha256::new(), vec![0; BUFFER_BYTES], 0);
        while let count @ 1.. = file.read_at(&mut buffer, size)? {
            hasher.update(&buffer[..count]);
            size += count as u64;
        }
        Ok(Self { digest: Digest::finish(hasher), size })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Origin {
    Pulled,
    /// No registry is known to hold it, so it is kept while a tag names it.
    Imported,
    /// Packed from the layers that release 0.1 pulled, which no digest vouches for. A pull replaces it.
    Repacked,
}

/// All that it takes to unpack and run an image, but for its blobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackedImage {
    id: String,
    process: Process,
    /// Bottom first.
    blobs: Vec<Blob>,
    /// One for each layer, and none for a SIF file.
    diff_ids: Vec<Digest>,
    size: u64,
    origin: Origin,
}

impl PackedImage {
    fn sif(id: String, blob: Blob, origin: Origin) -> Self {
        Self { id, process: Process::default(), size: blob.size, blobs: vec![blob], diff_ids: Vec::new(), origin }
    }

    /// Its name by digest.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The bytes that a pull of it transfers.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether the settings let a pod use it only after its registry has admitted that pod. No login is remembered.
    pub fn needs_verification(&self, settings: &Settings) -> Result<bool> {
        let access = Access::new(settings).map_err(|cause| Error::retry(format!("image settings: {cause:#}")))?;
        Ok(!access.exempts(self.origin == Origin::Imported, &parse_name(&self.id)?))
    }

    /// Whether it is a SIF file, and has no layers.
    pub fn is_sif(&self) -> bool {
        self.diff_ids.is_empty()
    }
}

/// Where pulls and imports put images: a [`BlobStore`], or a connection to one.
#[async_trait]
pub trait Destination: Send + Sync {
    /// The image of that name, if all its blobs are there.
    async fn find(&self, name: &str) -> Result<Option<PackedImage>>;

    /// Whether the blob is there.
    async fn has(&self, blob: &Blob) -> Result<bool>;

    /// Stores `content` as the blob, unless its digest is another.
    async fn put(&self, blob: &Blob, content: &mut (dyn tokio::io::AsyncRead + Send + Unpin)) -> Result<()>;

    /// The same for a verified file, which may be moved away.
    async fn take(&self, blob: &Blob, file: &std::path::Path) -> Result<()> {
        self.put(blob, &mut tokio::fs::File::open(file).await?).await
    }

    /// Gives a name to an image whose blobs are stored.
    async fn publish(&self, name: &str, image: &PackedImage) -> Result<()>;
}

/// Apptainer's users write `oras://` before the name of a SIF file in a registry.
fn parse_name(name: &str) -> Result<Name> {
    crate::store::parse_name(name.strip_prefix("oras://").unwrap_or(name))
}
