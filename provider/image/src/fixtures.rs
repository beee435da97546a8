//! Archives and images for tests.

#![expect(clippy::disallowed_methods, reason = "tests may block")]

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use outrigger_contract::{ImageRequest, PodUid};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::digest::Digest;
use crate::manifest::architecture;
use crate::{Settings, Store};

/// A header whose name and link are taken as they are, however hostile.
pub(crate) fn header(kind: EntryType, name: &str, link: &str, size: usize) -> Header {
    let mut header = Header::new_ustar();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name_literal(link).unwrap();
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_size(size as u64);
    header.set_cksum();
    header
}

/// Entries are `folder/`, `file`, `file=content`, `symlink -> target` or `link => target`.
pub(crate) fn archive(entries: &[&str]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    for entry in entries {
        let (kind, name, link, content) = match (entry.split_once(" -> "), entry.split_once(" => ")) {
            (Some((name, target)), _) => (EntryType::Symlink, name, target, ""),
            (_, Some((name, target))) => (EntryType::Link, name, target, ""),
            _ if entry.ends_with('/') => (EntryType::Directory, *entry, "", ""),
            _ => {
                let (name, content) = entry.split_once('=').unwrap_or((entry, ""));
                (EntryType::Regular, name, "", content)
            }
        };
        archive.append(&header(kind, name, link, content.len()), content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

pub(crate) fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// A folder's content in the notation of [`archive`], with a whiteout as `!name`.
pub(crate) fn listing(root: &Path) -> Vec<String> {
    let (mut lines, mut folders) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().unwrap().map(Result::unwrap) {
            let (path, kind) = (entry.path(), entry.file_type().unwrap());
            let name = path.strip_prefix(root).unwrap().display().to_string();
            lines.push(match kind {
                _ if kind.is_dir() => format!("{name}/"),
                _ if kind.is_symlink() => format!("{name} -> {}", path.read_link().unwrap().display()),
                _ if kind.is_char_device() => format!("!{name}"),
                _ => format!("{name}={}", fs::read_to_string(&path).unwrap()).trim_end_matches('=').to_owned(),
            });
            folders.extend(kind.is_dir().then_some(path));
        }
    }
    lines.sort();
    lines
}

/// Blobs by digest.
#[derive(Clone, Default)]
pub(crate) struct Blobs(pub(crate) BTreeMap<String, Vec<u8>>);

impl Blobs {
    /// Returns the blob's descriptor.
    pub(crate) fn add(&mut self, media_type: &str, content: Vec<u8>) -> Value {
        let (digest, size) = (Digest::of(&content).to_string(), content.len());
        self.0.insert(digest.clone(), content);
        json!({"mediaType": format!("application/vnd.{media_type}"), "digest": digest, "size": size})
    }

    /// Adds an image of one-entry layers, bottom first, and returns its manifest's descriptor.
    pub(crate) fn image(&mut self, layers: &[&str]) -> Value {
        self.image_packed_by(gzip, layers)
    }

    pub(crate) fn image_packed_by(&mut self, pack: fn(&[u8]) -> Vec<u8>, layers: &[&str]) -> Value {
        let layers: Vec<_> = layers.iter().map(|entry| archive(&[entry])).collect();
        let config = self.add("oci.image.config.v1+json", config(&layers));
        let layers: Vec<_> = layers.iter().map(|layer| self.add("oci.image.layer.v1.tar+gzip", pack(layer))).collect();
        self.add("oci.image.manifest.v1+json", json!({"config": config, "layers": layers}).to_string().into())
    }

    /// Adds an index in which `image` is the one for this machine.
    pub(crate) fn index(&mut self, image: &Value) -> Value {
        self.index_for(image, architecture())
    }

    pub(crate) fn index_for(&mut self, image: &Value, ours: &str) -> Value {
        let platforms = [("windows", ours, ""), ("linux", "mips", ""), ("linux", ours, "v99"), ("linux", ours, "")];
        let mut manifests = platforms.map(|(os, architecture, variant)| {
            let platform = json!({"os": os, "architecture": architecture, "variant": variant});
            json!({"digest": Digest::of("absent"), "size": 1, "platform": platform})
        });
        manifests[3]["digest"] = image["digest"].clone();
        self.add("oci.image.index.v1+json", json!({"manifests": manifests}).to_string().into())
    }

    /// Writes an OCI layout that gives `image` this name, if it is not empty.
    pub(crate) fn write_layout(&self, folder: &Path, mut image: Value, name: &str) {
        fs::create_dir_all(folder.join("blobs/sha256")).unwrap();
        for (digest, content) in &self.0 {
            fs::write(folder.join("blobs").join(digest.replace(':', "/")), content).unwrap();
        }
        if !name.is_empty() {
            image["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        }
        fs::write(folder.join("index.json"), json!({"manifests": [image]}).to_string()).unwrap();
    }
}

pub(crate) fn config(layers: &[Vec<u8>]) -> Vec<u8> {
    let diff_ids: Vec<_> = layers.iter().map(Digest::of).collect();
    let process = json!({"Entrypoint": null, "Cmd": ["sh"], "Env": ["A=b=c"], "User": "7", "StopSignal": "SIGQUIT"});
    json!({"config": process, "rootfs": {"diff_ids": diff_ids}}).to_string().into()
}

pub(crate) fn pod() -> PodUid {
    PodUid::new("pod").unwrap()
}

pub(crate) fn request(name: &str) -> ImageRequest {
    ImageRequest::new(pod(), name)
}

/// A store in a temporary folder.
pub(crate) struct Scratch {
    pub(crate) store: Store,
    folder: tempfile::TempDir,
}

impl Scratch {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            store: Store::open(folder.path(), Settings::default(), crate::Owners::for_this_process()).unwrap(),
            folder,
        }
    }

    /// The same folder under other settings.
    pub(crate) fn reopen(&self, settings: Value) -> outrigger_contract::Result<Store> {
        Store::open(self.folder.path(), serde_json::from_value(settings).unwrap(), crate::Owners::for_this_process())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The number of entries in one of the store's folders.
    pub(crate) fn count(&self, folder: &str) -> usize {
        self.path("v1").join(folder).read_dir().unwrap().count()
    }

    /// Checks the image out, and lists its layers, top first.
    pub(crate) async fn content(&self, name: &str) -> Vec<String> {
        let image = self.store.find(&request(name)).await.unwrap().expect(name);
        self.store.checkout(&image.id, &pod()).unwrap().layers.iter().map(|layer| listing(layer).join(" ")).collect()
    }
}
