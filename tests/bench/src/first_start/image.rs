//! An image shaped like one for machine learning: a few huge libraries among many small files, which gzip packs to 45 %.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fastrand::Rng;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

pub(super) const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// Each layer's share of the bytes and of the files, in percent.
const LAYERS: [(u64, u64); 5] = [(5, 8), (15, 22), (50, 25), (28, 40), (2, 5)];
/// 43,000 files in 1.6 GB.
const MEAN_FILE_BYTES: u64 = 37_200;
const FILES_PER_FOLDER: u64 = 10;
/// Files are cut from this much content. gzip looks back only 32 KiB, so it gains nothing from the repetition.
const POOL_BYTES: usize = 2 << 20;
const WINDOW_BITS: u32 = 15;

pub(super) struct Image {
    layers: Vec<Layer>,
}

/// All of a layer but the end of its archive.
struct Layer {
    packed: Bytes,
    packed_hash: Sha256,
    plain_hash: Sha256,
    plain_bytes: u64,
    files: u64,
}

/// The image with a last file in each layer that no other variant has, so that no node holds any part of it.
pub(super) struct Variant {
    pub(super) digest: String,
    /// The parts of each, by its digest.
    pub(super) blobs: HashMap<String, Vec<Bytes>>,
}

impl Image {
    /// The same for the same size, but for the machine's `sh` and `sleep`. Blocks.
    pub(super) fn generate(bytes: u64) -> Result<Self> {
        let (mut random, mut layers) = (Rng::with_seed(1), Vec::new());
        let pool = machine_code_like(&mut random);
        for (index, (byte_share, file_share)) in LAYERS.into_iter().enumerate() {
            let packer =
                Packer { gzip: GzEncoder::new(Vec::new(), Compression::default()), hash: Sha256::new(), bytes: 0 };
            let (mut archive, files) = (Builder::new(packer), (bytes / MEAN_FILE_BYTES * file_share / 100).max(1));
            if index == 0 {
                add_programs(&mut archive)?;
            }
            for (number, size) in (0..).zip(file_sizes(&mut random, files, bytes * byte_share / 100)) {
                let folder = number / FILES_PER_FOLDER;
                let folder = format!("opt/layer{index}/package{}/module{folder}", folder / FILES_PER_FOLDER);
                if number % FILES_PER_FOLDER == 0 {
                    archive.append_data(&mut header(EntryType::Directory, 0), &folder, io::empty())?;
                }
                let content = io::Read::take(Repeated { pool: &pool, at: random.usize(..pool.len()) }, size);
                archive.append_data(
                    &mut header(EntryType::Regular, size),
                    format!("{folder}/file{number}"),
                    content,
                )?;
            }
            // Taken before the builder ends the archive.
            let Packer { gzip, hash, bytes } = archive.get_mut();
            let packed =
                Bytes::from(std::mem::replace(gzip, GzEncoder::new(Vec::new(), Compression::none())).finish()?);
            let (packed_hash, plain_hash) = (Sha256::new_with_prefix(&packed), hash.clone());
            layers.push(Layer { packed, packed_hash, plain_hash, plain_bytes: *bytes, files });
        }
        Ok(Self { layers })
    }

    /// Plain and packed.
    pub(super) fn bytes(&self) -> [u64; 2] {
        let add = |[plain, packed]: [u64; 2], it: &Layer| [plain + it.plain_bytes, packed + it.packed.len() as u64];
        self.layers.iter().fold([0, 0], add)
    }

    pub(super) fn files(&self) -> u64 {
        self.layers.iter().map(|layer| layer.files).sum()
    }

    pub(super) fn layers(&self) -> usize {
        self.layers.len()
    }

    /// Each layer ends in a gzip member of its own, so the rest need not be packed or hashed again.
    pub(super) fn variant(&self) -> Result<Variant> {
        let (mut blobs, mut layers, mut diff_ids) = (HashMap::new(), Vec::new(), Vec::new());
        let mut add = |kind: &str, hash: Sha256, parts: Vec<Bytes>| {
            let (digest, size) = (digest(hash), parts.iter().map(Bytes::len).sum::<usize>());
            blobs.insert(digest.clone(), parts);
            json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": size})
        };
        for layer in &self.layers {
            let mut end = Builder::new(Vec::new());
            end.append_data(&mut header(EntryType::Regular, 0), format!("run-{:x}", fastrand::u128(..)), io::empty())?;
            let (end, mut gzip) = (end.into_inner()?, GzEncoder::new(Vec::new(), Compression::default()));
            gzip.write_all(&end)?;
            let packed_end = Bytes::from(gzip.finish()?);
            let hash = layer.packed_hash.clone().chain_update(&packed_end);
            layers.push(add("layer.v1.tar+gzip", hash, vec![layer.packed.clone(), packed_end]));
            diff_ids.push(digest(layer.plain_hash.clone().chain_update(&end)));
        }
        let mut add_document = |kind, document: Value| {
            let text = document.to_string();
            add(kind, Sha256::new_with_prefix(&text), vec![text.into()])
        };
        let config = json!({
            "os": "linux", "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "config": {"Env": ["PATH=/usr/bin:/bin"]}, "rootfs": {"type": "layers", "diff_ids": diff_ids},
        });
        let config = add_document("config.v1+json", config);
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": layers});
        let digest = add_document("manifest.v1+json", manifest)["digest"].as_str().unwrap_or_default().to_owned();
        Ok(Variant { digest, blobs })
    }
}

fn digest(hash: Sha256) -> String {
    format!("sha256:{}", hex::encode(hash.finalize()))
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// The machine's `sh` and `sleep`, and the libraries that they load.
fn add_programs(archive: &mut Builder<Packer>) -> Result<()> {
    const PROGRAMS: [&str; 2] = ["/bin/sh", "/bin/sleep"];
    let listed = Command::new("ldd").args(PROGRAMS).output().context("cannot run ldd")?.stdout;
    let listed = String::from_utf8_lossy(&listed);
    let libraries = listed.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
    for path in libraries.chain(PROGRAMS).collect::<BTreeSet<_>>() {
        let content = std::fs::read(path).with_context(|| format!("cannot read {path}"))?;
        ensure!(!content.is_empty(), "{path} is empty");
        archive.append_data(&mut header(EntryType::Regular, content.len() as u64), &path[1..], &content[..])?;
    }
    Ok(())
}

/// Log-normal, so that most have a few kilobytes and a hundredth of them hold half of the bytes.
fn file_sizes(random: &mut Rng, files: u64, bytes: u64) -> Vec<u64> {
    let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
    let weights: Vec<_> = (0..files).map(|_| (2.4 * normal()).exp()).collect();
    let scale = bytes as f64 / weights.iter().sum::<f64>();
    weights.iter().map(|weight| (weight * scale) as u64).collect()
}

/// A few new bytes and a short repeat in turns, which is also as slow to unpack as programs are.
fn machine_code_like(random: &mut Rng) -> Vec<u8> {
    let mut pool = vec![0];
    while pool.len() < POOL_BYTES {
        for _ in 0..random.usize(..6) {
            pool.push(random.u8(..) >> random.u32(..4));
        }
        let reach = 1 << random.u32(5..=WINDOW_BITS);
        let distance = random.usize(1..=pool.len().min(reach));
        for _ in 0..random.usize(4..13) {
            pool.push(pool[pool.len() - distance]);
        }
    }
    pool
}

struct Repeated<'a> {
    pool: &'a [u8],
    at: usize,
}

impl io::Read for Repeated<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = io::Read::read(&mut &self.pool[self.at..], buffer)?;
        self.at = (self.at + count) % self.pool.len();
        Ok(count)
    }
}

/// Hashes, counts and packs what is written to it.
struct Packer {
    gzip: GzEncoder<Vec<u8>>,
    hash: Sha256,
    bytes: u64,
}

impl Write for Packer {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.gzip.write_all(buffer)?;
        self.hash.update(buffer);
        self.bytes += buffer.len() as u64;
        Ok(buffer.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_packs_like_a_real_one_and_its_variants_share_nothing() {
        let image = Image::generate(20_000_000).unwrap();
        let [plain, packed] = image.bytes();
        assert!((42..=47).contains(&(packed * 100 / plain)), "{packed} of {plain}");
        let (first, second) = (image.variant().unwrap(), image.variant().unwrap());
        assert_eq!(first.blobs.len(), LAYERS.len() + 2);
        assert!(first.blobs.keys().all(|digest| !second.blobs.contains_key(digest)));
    }
}
