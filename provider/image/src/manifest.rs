//! Indexes, manifests and configurations, in the OCI and the Docker form alike.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use outrigger_contract::Image;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::json;

/// Of an index, a manifest or a configuration.
pub(crate) const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
/// Docker builds 127 at most, and a mount's options have room for little more than this.
const MAX_LAYERS: usize = 200;
const MAX_INDEX_DEPTH: usize = 4;
const MAX_VOLUMES: usize = 256;

pub(crate) const ACCEPTED_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    platform: Option<Platform>,
    pub(crate) annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

/// An index or a manifest. Its fields tell which: `mediaType` is optional.
#[derive(Deserialize)]
pub(crate) struct Document {
    pub(crate) manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// Where an image's documents come from. The caller verifies what comes back.
pub(crate) trait Source {
    async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>>;
    async fn config(&self, digest: &Digest) -> Result<Vec<u8>>;
}

/// An image whose documents are verified, and whose layers are yet to be unpacked.
pub(crate) struct ResolvedImage {
    pub(crate) config: Config,
    /// Bottom first.
    pub(crate) layers: Vec<Descriptor>,
    pub(crate) size: u64,
}

impl ResolvedImage {
    /// Follows `document` through any indexes to the image for `architecture`.
    pub(crate) async fn resolve(source: &impl Source, mut document: Vec<u8>, architecture: &str) -> Result<Self> {
        let mut size = 0;
        for _ in 0..=MAX_INDEX_DEPTH {
            size += document.len() as u64;
            let Document { manifests, config, layers } =
                json::from_slice(&document).context("the manifest is malformed")?;
            match (manifests, config, layers) {
                (Some(manifests), None, None) => {
                    let digest = &for_architecture(&manifests, architecture)?.digest;
                    document = source.manifest(digest).await?;
                    digest.verify(&Digest::of(&document))?;
                }
                (None, Some(config), Some(layers)) => {
                    if let Some(odd) = layers.iter().find(|layer| !is_layer_type(&layer.media_type)) {
                        bail!("it is no container image: it holds a layer of type {:?}", odd.media_type);
                    }
                    let text = source.config(&config.digest).await?;
                    config.digest.verify(&Digest::of(&text))?;
                    let size =
                        layers.iter().map(|layer| layer.size).fold(size + text.len() as u64, u64::saturating_add);
                    return Ok(Self { config: Config::parse(&text, layers.len())?, layers, size });
                }
                _ => bail!("the manifest is neither OCI nor Docker schema 2: push the image again with a current tool"),
            }
        }
        bail!("indexes are nested more than {MAX_INDEX_DEPTH} deep")
    }
}

/// The compression that a type names is not believed: the content tells.
fn is_layer_type(media_type: &str) -> bool {
    ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."]
        .iter()
        .any(|t| media_type.starts_with(t))
        && !media_type.ends_with("+encrypted")
}

/// This machine's architecture, as images name it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

/// Takes the variant that all machines of that architecture can run.
pub(crate) fn for_architecture<'a>(manifests: &'a [Descriptor], architecture: &str) -> Result<&'a Descriptor> {
    let baseline = match architecture {
        "amd64" => "1",
        "arm64" => "8",
        _ => "",
    };
    let runs = |p: &Platform| {
        // Some builders write the kernel's name for the architecture, and a variant without its `v`.
        let named = p.architecture.to_ascii_lowercase();
        let named = match named.as_str() {
            "x86_64" | "x86-64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        p.os.eq_ignore_ascii_case("linux")
            && named == architecture
            && ["", baseline].contains(&p.variant.trim_start_matches(['v', 'V']))
    };
    let named = manifests.iter().find(|manifest| manifest.platform.as_ref().is_some_and(runs));
    named
        .or_else(|| manifests.iter().find(|manifest| manifest.platform.is_none()))
        .with_context(|| format!("the index has no image for linux/{architecture}"))
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(rename = "config")]
    pub(crate) process: Option<Process>,
    pub(crate) rootfs: RootFs,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    /// The digests of the layers once they are decompressed.
    pub(crate) diff_ids: Vec<Digest>,
}

impl Config {
    pub(crate) fn parse(text: &[u8], layers: usize) -> Result<Self> {
        ensure!((1..=MAX_LAYERS).contains(&layers), "it has {layers} layers, and must have 1 to {MAX_LAYERS}");
        let config: Self = json::from_slice(text).context("the configuration is malformed")?;
        let listed = config.rootfs.diff_ids.len();
        ensure!(listed == layers, "the manifest lists {layers} layers but the configuration {listed}");
        let volumes = config.process.as_ref().and_then(|process| process.volumes.as_ref()).map_or(0, BTreeMap::len);
        ensure!(volumes <= MAX_VOLUMES, "it declares {volumes} volumes, and may have {MAX_VOLUMES}");
        Ok(config)
    }
}

/// How an image wants to be run. Builders write `null` for whatever is not set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    pub(crate) stop_signal: Option<String>,
    /// A set, written as an object.
    pub(crate) volumes: Option<BTreeMap<PathBuf, serde_json::Value>>,
}

impl Process {
    pub(crate) fn into_image(self, id: &str, size: u64) -> Image {
        let variables = self.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        let mut image = Image::new(id);
        image.env = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        image.entrypoint = self.entrypoint.unwrap_or_default();
        image.cmd = self.cmd.unwrap_or_default();
        image.working_dir = self.working_dir.unwrap_or_default();
        image.user = self.user.unwrap_or_default();
        image.size = size;
        image
    }
}
