//! How a pod's images get from a registry to its job.
//!
//! The node has them put into the shared store before it submits the job, and leaves an [`ImageAnswer`] for each in the
//! pod's folder. An agent that needs another later, or finds one damaged, adds an [`ImageQuery`] to its status.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{Error, Image, Result, Sensitive};
use outrigger_image::blobs::{Blob, PackedImage};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::job_settings::{ContainerRuntime, JobSettings};
use super::pod_folder::PodFolder;

/// How the name of each [`answer_file`] begins.
pub(crate) const ANSWER_PREFIX: &str = "image-";
pub(crate) const PENDING_PERIOD: Duration = Duration::from_secs(15);

/// The machine that downloads images.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Downloader {
    /// The first that reaches the registry, of the login host, the node and the compute node.
    #[default]
    Auto,
    LoginHost,
    Node,
    /// Inside a job.
    ComputeNode,
}

/// In the order of how much they ask of a registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PullPolicy {
    Never,
    IfNotPresent,
    Always,
}

impl PullPolicy {
    fn of(policy: Option<&str>, image: &str) -> Self {
        let last_part = image.rsplit('/').next().unwrap_or_default();
        match policy {
            Some("Never") => Self::Never,
            Some("Always") => Self::Always,
            // The API server's default, for a manifest that did not come through one.
            None if last_part.ends_with(":latest") || !last_part.contains(':') => Self::Always,
            _ => Self::IfNotPresent,
        }
    }
}

/// By image, the containers that run or mount it, and their policies. Ephemeral containers and `host` are left out.
pub(crate) type PodImages = BTreeMap<String, Vec<(String, PullPolicy)>>;

pub(crate) fn of_pod(pod: &Pod) -> PodImages {
    let mut images = PodImages::new();
    let Some(spec) = &pod.spec else { return images };
    for one in spec.init_containers.iter().flatten().chain(&spec.containers) {
        let is_mounted = |name: &str| one.volume_mounts.iter().flatten().any(|mount| mount.name == name);
        let volumes =
            spec.volumes.iter().flatten().filter(|it| is_mounted(&it.name)).filter_map(|it| it.image.as_ref());
        let all = volumes.map(|it| (&it.reference, &it.pull_policy)).chain([(&one.image, &one.image_pull_policy)]);
        for (image, policy) in all {
            if let Some(image) = image.as_ref().filter(|image| *image != Image::HOST) {
                let policy = PullPolicy::of(policy.as_deref(), image);
                images.entry(image.clone()).or_default().push((one.name.clone(), policy));
            }
        }
    }
    images
}

/// The policy that asks most, among all that use `image`.
pub(crate) fn policy(pod: &Pod, image: &str) -> Option<PullPolicy> {
    let ephemeral = pod.spec.iter().flat_map(|spec| spec.ephemeral_containers.iter().flatten());
    let ephemeral = ephemeral.filter(|one| one.image.as_deref() == Some(image));
    let others = of_pod(pod).remove(image).into_iter().flatten().map(|(_, policy)| policy);
    ephemeral.map(|one| PullPolicy::of(one.image_pull_policy.as_deref(), image)).chain(others).max()
}

/// What an agent waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ImageQuery {
    /// Counts the agent's requests from 1.
    pub(crate) serial: u64,
    /// Whether to ask the registry, and not only the store.
    pub(crate) pull: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ImageAnswer {
    /// That of the request, or 0 before the job.
    pub(crate) serial: u64,
    pub(crate) outcome: ImageOutcome,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ImageOutcome {
    /// The node works on the request, and writes this again every [`PENDING_PERIOD`].
    Pending,
    Stored(Box<PackedImage>),
    Absent,
    Failed(Error),
    /// The registry has answered neither the login host nor the node, so the job tries.
    Unreachable(Error),
}

/// The file in a pod's folder. While it names an image, that is not collected.
///
/// The answer from before the job has its own: an edit of a queued pod can write it just as the job starts.
pub(crate) fn answer_file(image: &str, serial: u64) -> String {
    let end = if serial == 0 { "" } else { "-requested" };
    format!("{ANSWER_PREFIX}{}{end}.json", hex::encode(&Sha256::digest(image)[..16]))
}

/// What the node asks of the relay's store. Each comment begins with the type of the response, which is sent as a
/// `Result` inside the usual one.
#[derive(Serialize, Deserialize)]
pub(crate) enum ImageCall {
    /// `Option<PackedImage>`, which may be one that release 0.1 has imported.
    Find(String),
    /// `Option<PackedImage>`, which may also be one that it has pulled.
    FindLastResort(String),
    /// `Option<PackedImage>`, which is neither.
    FindPacked(String),
    /// `PackedImage`: downloads it on the login host, with these pull secrets.
    Pull(String, Vec<Sensitive<Bytes>>),
    /// `()`: writes the [`answer_file`] of an image.
    Answer(PodFolder, String, ImageAnswer),
    /// `bool`: whether it is certain that a site folder has no such path.
    IsMissing(PathBuf),
    /// `String`: the login host's, as images name it.
    Architecture,
    /// `bool`.
    HasBlob(Blob),
    /// `()`, after the blob has followed in `STDIN` frames.
    PutBlob(Blob),
    /// `()`.
    Publish(String, Box<PackedImage>),
    /// `Vec<StoredImage>`.
    List,
    /// `()`.
    Remove(String),
}

/// The path of a SIF file or an unpacked image, if that is what `image` names.
pub(crate) fn site_path(image: &str) -> Option<&Path> {
    image.starts_with('/').then(|| Path::new(image))
}

impl JobSettings {
    /// Refuses a SIF file or an unpacked image that jobs cannot run.
    pub(crate) fn admit_apptainer_image(&self) -> Result<()> {
        let refusal = "a SIF file or an unpacked image needs runtime: apptainer in the node's provider settings";
        if self.may_use(ContainerRuntime::Apptainer) { Ok(()) } else { Err(Error::rejected(refusal)) }
    }

    /// Refuses an image of the store that jobs cannot run.
    pub(crate) fn admit_pulled(&self, image: PackedImage) -> Result<PackedImage> {
        if image.is_sif() {
            self.admit_apptainer_image().map_err(|error| Error::retry(error.to_string()))?;
        }
        Ok(image)
    }

    /// The same for one that has not been pulled for this pod, which counts as absent if it has to be.
    pub(crate) fn admit_stored(&self, image: Option<PackedImage>) -> Result<Option<PackedImage>> {
        match image {
            Some(image) if !image.needs_verification(&self.images)? => self.admit_pulled(image).map(Some),
            _ => Ok(None),
        }
    }

    /// Refuses a SIF file or an unpacked image at `path` that pods may not use.
    /// `resolve` is as for [`Self::admit_path`].
    pub(crate) fn admit_site_image(&self, path: &Path, resolve: impl Fn(&Path) -> PathBuf) -> Result<()> {
        self.admit_apptainer_image()?;
        let refusal = |_| Error::rejected(format!("{} is not within the node's siteFolders", path.display()));
        self.admit_path(path, resolve).map(drop).map_err(refusal)
    }
}
