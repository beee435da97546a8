//! Takes images from an OCI layout or a `docker save` file.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads, or once as the store opens")]

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use crate::digest::Digest;
use crate::disk::{Record, StoreDir};
use crate::json;
use crate::layers::{chain_ids, install};
use crate::manifest::{
    Config, Descriptor, Document, MAX_DOCUMENT_BYTES, ResolvedImage, Source, architecture, for_architecture,
};
use crate::name::{Name, is_tag};
use crate::unpack::{Owners, unpack};

const FULL_NAME: &str = "io.containerd.image.name";
/// Some tools put a whole name here, and others a tag alone.
const REFERENCE: &str = "org.opencontainers.image.ref.name";

/// An entry of a `docker save` file's `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

/// An image that is ready to be unpacked.
pub(crate) struct Found {
    pub(crate) name: Name,
    pub(crate) digest: Digest,
    pub(crate) config: Config,
    pub(crate) layers: Vec<PathBuf>,
    pub(crate) size: u64,
}

/// Imports a folder, or a plain, gzip or zstd archive of one. Returns the images' names. Blocks.
pub(crate) fn import(disk: &StoreDir, path: &Path, cancel: &CancellationToken) -> Result<Vec<String>> {
    let scratch = disk.workspace(&[])?;
    let layout = Layout::of(path, scratch.path(), cancel)?;
    let mut names = Vec::new();
    for Found { name, digest, config, layers: blobs, size } in layout.images(architecture())? {
        let layers = chain_ids(&config.rootfs.diff_ids, disk.owners);
        let workspace = disk.workspace(&layers)?;
        for (index, (blob, diff_id)) in blobs.iter().zip(&config.rootfs.diff_ids).enumerate() {
            if !disk.layer(&layers[index]).is_dir() {
                install(disk, &workspace, &layers[..=index], diff_id, layout.open(blob)?, cancel)
                    .with_context(|| format!("layer {blob:?} of {name}"))?;
            }
        }
        let process = config.process.unwrap_or_default();
        let (id, subordinate_ids) = (name.at(digest).to_string(), disk.has_subordinate_ids());
        let record = Record { id, process, layers, size, imported: true, subordinate_ids };
        disk.publish(&workspace, &record, &name)?;
        names.push(name.to_string());
    }
    Ok(names)
}

/// The repository for an image that has none, from its file's name.
pub(crate) fn repository_of(path: &Path) -> String {
    let stem = path.file_name().and_then(|name| name.to_str()?.split('.').next()).unwrap_or_default();
    format!("localhost/{}", stem.to_ascii_lowercase())
}

pub(crate) struct Layout {
    root: PathBuf,
    fallback: String,
}

impl Layout {
    /// An archive is unpacked into `scratch`.
    pub(crate) fn of(path: &Path, scratch: &Path, cancel: &CancellationToken) -> Result<Self> {
        let mut root = path.to_owned();
        if !path.is_dir() {
            root = scratch.join("archive");
            unpack(File::open(path)?, &root, &[], Owners::ThisUser, cancel).context("it is not a whole tar archive")?;
        }
        Ok(Self { root: root.canonicalize()?, fallback: repository_of(path) })
    }

    /// Docker writes both lists. Its index is preferred, for the digests that a registry would give.
    pub(crate) fn images(&self, architecture: &str) -> Result<Vec<Found>> {
        let has = |file| self.root.join(file).exists();
        let mut index = Vec::new();
        if has("index.json") {
            let document: Document = json::from_slice(&self.read("index.json")?).context("index.json")?;
            index = document.manifests.unwrap_or_default();
        }
        if has("manifest.json") && index.iter().all(|entry| annotation(entry, FULL_NAME).is_none()) {
            return self.saved_images();
        }
        ensure!(!index.is_empty(), "it lists no image in index.json or manifest.json");
        self.indexed_images(index, architecture)
    }

    fn indexed_images(&self, index: Vec<Descriptor>, architecture: &str) -> Result<Vec<Found>> {
        // Entries of one name are that image's platforms.
        let mut by_name = std::collections::BTreeMap::<_, Vec<_>>::new();
        for entry in index {
            let name = match annotation(&entry, FULL_NAME).or(annotation(&entry, REFERENCE)) {
                Some(tag) if is_tag(tag) => format!("{}:{tag}", self.fallback),
                name => name.unwrap_or(&self.fallback).to_owned(),
            };
            by_name.entry(name).or_default().push(entry);
        }
        let images = by_name.iter().map(|(name, entries)| {
            let digest = for_architecture(entries, architecture)?.digest.clone();
            let document = self.read(blob_path(&digest))?;
            digest.verify(&Digest::of(&document))?;
            let resolved = futures::FutureExt::now_or_never(ResolvedImage::resolve(self, document, architecture));
            let ResolvedImage { config, layers, size } = resolved.context("reading a layout never waits")??;
            let layers = layers.iter().map(|layer| blob_path(&layer.digest)).collect();
            Ok(Found { name: parse_name(name)?, digest, config, layers, size })
        });
        images.collect()
    }

    /// This form has no manifest to take a digest of, so the configuration's stands in.
    fn saved_images(&self) -> Result<Vec<Found>> {
        let saved: Vec<Saved> = json::from_slice(&self.read("manifest.json")?).context("manifest.json")?;
        let mut images = Vec::new();
        for Saved { config, repo_tags, layers } in saved {
            let text = self.read(config)?;
            let size = layers.iter().map(|layer| Ok(self.open(layer)?.metadata()?.len())).sum::<Result<u64>>()?;
            for name in repo_tags.filter(|tags| !tags.is_empty()).unwrap_or_else(|| vec![self.fallback.clone()]) {
                let (name, config) = (parse_name(&name)?, Config::parse(&text, layers.len())?);
                images.push(Found { name, digest: Digest::of(&text), config, layers: layers.clone(), size });
            }
        }
        Ok(images)
    }

    /// Links are followed, because `docker save` stores a repeated layer as one, but not out of the layout.
    pub(crate) fn open(&self, path: &Path) -> Result<File> {
        let real = self.root.join(path).canonicalize().with_context(|| format!("cannot find {path:?} in it"))?;
        ensure!(real.starts_with(&self.root) && real.is_file(), "{path:?} is not a file inside it");
        Ok(File::open(real)?)
    }

    fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let (path, mut text) = (path.as_ref(), Vec::new());
        self.open(path)?.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut text)?;
        ensure!(text.len() as u64 <= MAX_DOCUMENT_BYTES, "{path:?} is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20);
        Ok(text)
    }
}

impl Source for Layout {
    async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.read(blob_path(digest))
    }

    async fn config(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.read(blob_path(digest))
    }
}

fn blob_path(digest: &Digest) -> PathBuf {
    Path::new("blobs/sha256").join(digest.hex())
}

fn annotation<'a>(entry: &'a Descriptor, key: &str) -> Option<&'a str> {
    entry.annotations.as_ref()?.get(key).map(String::as_str)
}

pub(crate) fn parse_name(name: &str) -> Result<Name> {
    Name::parse(name).with_context(|| format!("an image would be named {name:?}: tag it, or rename the file"))
}

#[cfg(test)]
mod tests;
