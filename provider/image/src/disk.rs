//! The store's folder. Every call blocks.
//!
//! | Path under `v1/` | Content |
//! |---|---|
//! | `layers/CHAIN/fs`, `layers/CHAIN/bytes` | A layer as unpacked on top of those below it, and its size |
//! | `images/KEY` | A [`Record`]. Its modification time is the image's last use |
//! | `tags/KEY` | The id of the image that a tag names |
//! | `names/KEY` | The tag itself, for lists |
//! | `pins/POD/KEY` | Keeps `images/KEY` from collection |
//! | `admitted-v1/KEY/WHO` | Who may use `images/KEY`: see [`crate::access`] |
//! | `work/RANDOM` | A [`Workspace`] |
//! | `lock` | Exclusive while collection chooses what goes, shared while anything is claimed |
//!
//! Everything is synced and then renamed into place, layers before the record that lists them.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads, or once as the store opens")]

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use outrigger_contract::{Image, PodUid};
use outrigger_fs::{Durability, WriteOptions, unless_missing, write_atomic};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::digest::Digest;
use crate::manifest::{Process, architecture};
use crate::name::{Name, Version};
use crate::unpack::Owners;

/// In a workspace: the layers that its owner needs, locked for as long as the owner lives.
pub(crate) const WORKSPACE_LOCK: &str = "claim";
/// Sets apart the names of records and layers that have [`Owners::Subordinate`].
pub(crate) const SUBORDINATE: &str = "subordinate ids";

/// An image whose layers are all unpacked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) id: String,
    pub(crate) process: Process,
    /// Chain ids, bottom first.
    pub(crate) layers: Vec<Digest>,
    pub(crate) size: u64,
    /// No registry is known to hold it, so it is kept while a tag names it.
    pub(crate) imported: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) subordinate_ids: bool,
}

impl Record {
    pub(crate) fn key(&self) -> String {
        record_key(&self.id, self.subordinate_ids)
    }

    pub(crate) fn into_image(self) -> Image {
        self.process.into_image(&self.id, self.size)
    }
}

/// A private folder for one pull, import or collection. If its process dies, the next collection removes it.
pub(crate) struct Workspace {
    folder: TempDir,
    _claim: File,
}

impl Workspace {
    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }
}

#[derive(Clone)]
pub(crate) struct StoreDir {
    pub(crate) layers: PathBuf,
    pub(crate) images: PathBuf,
    pub(crate) tags: PathBuf,
    pub(crate) names: PathBuf,
    pub(crate) pins: PathBuf,
    pub(crate) admitted: PathBuf,
    pub(crate) work: PathBuf,
    lock: PathBuf,
    pub(crate) owners: Owners,
}

impl StoreDir {
    pub(crate) fn open(dir: &Path, owners: Owners) -> Result<Self> {
        let root = std::path::absolute(dir)?.join("v1");
        fs::create_dir_all(dir)?;
        // Layers hold set-user-ID programs, which no other user of the machine may reach.
        DirBuilder::new().recursive(true).mode(0o700).create(&root)?;
        let owner = root.metadata()?.uid();
        ensure!(owner == rustix::process::geteuid().as_raw(), "it belongs to user {owner}: run as that user");
        let folders = ["layers", "images", "tags", "pins", "work"].map(|name| root.join(name));
        folders.iter().try_for_each(fs::create_dir_all)?;
        let [layers, images, tags, pins, work] = folders;
        let [names, admitted, lock] = ["names", "admitted-v1", "lock"].map(|name| root.join(name));
        Ok(Self { layers, images, tags, names, pins, admitted, work, lock, owners })
    }

    pub(crate) fn has_subordinate_ids(&self) -> bool {
        self.owners == Owners::Subordinate
    }

    /// Opened anew each time, because a lock belongs to the open file and threads must exclude each other too.
    pub(crate) fn lock(&self, take: fn(&File) -> io::Result<()>) -> Result<File> {
        let file = File::options().read(true).append(true).create(true).open(&self.lock);
        file.and_then(|file| take(&file).map(|()| file)).with_context(|| format!("cannot lock {}", self.lock.display()))
    }

    pub(crate) fn layer(&self, chain: &Digest) -> PathBuf {
        self.layers.join(chain.hex())
    }

    pub(crate) fn layer_root(&self, chain: &Digest) -> PathBuf {
        self.layer(chain).join("fs")
    }

    /// A workspace that keeps `layers` from collection.
    pub(crate) fn workspace(&self, layers: &[Digest]) -> Result<Workspace> {
        let _shared = self.lock(File::lock_shared)?;
        let folder = TempDir::new_in(&self.work)?;
        let mut claim = File::create(folder.path().join(WORKSPACE_LOCK))?;
        claim.lock()?;
        // Nothing is written for no layers, so that collection works on a full disk.
        claim.write_all(layers.iter().flat_map(|layer| [layer.hex(), "\n"]).collect::<String>().as_bytes())?;
        Ok(Workspace { folder, _claim: claim })
    }

    /// The image of that name, which counts as a use of it.
    pub(crate) fn find(&self, name: &Name) -> Result<Option<Record>> {
        let _shared = self.lock(File::lock_shared)?;
        let id = match name.version {
            Version::Tag(_) => read(&self.tags.join(key(&name.to_string())))?,
            Version::Digest(_) => Some(name.to_string().into()),
        };
        let Some(id) = id else { return Ok(None) };
        self.record_name(name);
        self.use_either(&String::from_utf8_lossy(&id), true)
    }

    /// Release 0.1 did not, so it is done at each use. A failure only leaves the tag out of lists.
    fn record_name(&self, name: &Name) {
        let path = self.names.join(key(&name.to_string()));
        if matches!(name.version, Version::Tag(_)) && !path.exists() {
            let _ = fs::create_dir_all(&self.names).and_then(|()| fs::write(path, name.to_string()));
        }
    }

    /// With subordinate ids an image may be stored twice, with its owners and without.
    fn use_either(&self, id: &str, prefers_owners: bool) -> Result<Option<Record>> {
        let order: &[_] = if self.has_subordinate_ids() { &[prefers_owners, !prefers_owners] } else { &[false] };
        order
            .iter()
            .find_map(|subordinate_ids| self.use_record(&record_key(id, *subordinate_ids)).transpose())
            .transpose()
    }

    /// A damaged image counts as absent, so that it is pulled again.
    fn use_record(&self, key: &str) -> Result<Option<Record>> {
        let path = self.images.join(key);
        let record = read(&path)?.and_then(|text| serde_json::from_slice::<Record>(&text).ok());
        let record = record.filter(|record| record.layers.iter().all(|layer| self.layer(layer).is_dir()));
        if record.is_some() {
            touch(&path);
        }
        Ok(record)
    }

    /// Publishes an image under its id and `name`, by way of the workspace that claims its layers.
    pub(crate) fn publish(&self, workspace: &Workspace, record: &Record, name: &Name) -> Result<()> {
        let _shared = self.lock(File::lock_shared)?;
        sync(&self.layers)?;
        replace(workspace, &self.images, &record.key(), &serde_json::to_vec(record)?)?;
        if let Version::Tag(_) = name.version {
            replace(workspace, &self.tags, &key(&name.to_string()), record.id.as_bytes())?;
        }
        self.record_name(name);
        Ok(())
    }

    /// Not synced: a pin matters only to running containers, and none outlives a loss of power.
    pub(crate) fn pin(&self, id: &str, pod: &PodUid, prefers_owners: bool) -> Result<Option<Record>> {
        let _shared = self.lock(File::lock_shared)?;
        let Some(record) = self.use_either(id, prefers_owners)? else { return Ok(None) };
        let folder = self.pins.join(pod.as_str());
        fs::create_dir_all(&folder)?;
        File::create(folder.join(record.key()))?;
        Ok(Some(record))
    }

    pub(crate) fn unpin(&self, pod: &PodUid) -> Result<()> {
        let _shared = self.lock(File::lock_shared)?;
        let folder = self.pins.join(pod.as_str());
        for (key, _) in list(&folder)? {
            touch(&self.images.join(key));
        }
        unless_missing(fs::remove_dir_all(folder))?;
        Ok(())
    }
}

/// The file name for an id or a tag. Machines of different architectures that share a store keep their images apart.
pub(crate) fn key(name: &str) -> String {
    Digest::of(format!("{} {name}", architecture())).hex().to_owned()
}

pub(crate) fn record_key(id: &str, subordinate_ids: bool) -> String {
    if subordinate_ids { key(&format!("{SUBORDINATE} {id}")) } else { key(id) }
}

/// A failure only makes the image look older than it is.
fn touch(path: &Path) {
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}

fn replace(workspace: &Workspace, folder: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let options = WriteOptions { temp_dir: Some(workspace.path()), ..WriteOptions::private(Durability::Full) };
    write_atomic(&folder.join(name), content, options).map(drop)
}

pub(crate) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub(crate) fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    unless_missing(fs::read(path)).with_context(|| format!("cannot read {}", path.display()))
}

/// The names and paths in a folder that may be missing.
pub(crate) fn list(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let entries = unless_missing(folder.read_dir())?.into_iter().flatten();
    entries.map(|entry| entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))).collect()
}
