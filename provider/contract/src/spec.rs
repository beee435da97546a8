//! What the engine hands a runtime, with every reference to the cluster resolved.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use k8s_openapi::api::core::v1::Container;

use crate::{AttemptId, Manifest, PodReport, PodUid, Reporter, Sensitive};

/// A pod's sandbox.
#[derive(Clone)]
#[non_exhaustive]
pub struct SandboxSpec {
    /// The pod, for what applies to all its containers: namespaces, sysctls, ports, groups and annotations.
    pub manifest: Manifest,
    /// The host name that its containers see.
    pub hostname: String,
    /// The pod's last status in the cluster, if it is being adopted.
    pub prior: Option<Arc<PodReport>>,
    /// For the runtime's own events, such as a limit that it cannot enforce. Reports are the engine's to send.
    pub reporter: Arc<dyn Reporter>,
    /// The most processes and threads that the pod may have. `u64::MAX` is no limit, and `None` the runtime's default.
    pub max_pids: Option<u64>,
    /// The handler of the pod's RuntimeClass, unless the sandbox exists already. For one that the runtime does not
    /// know, it returns a temporary error with the reason [`FAILED_SANDBOX`](crate::Cause::FAILED_SANDBOX).
    pub runtime_handler: Option<String>,
}

impl SandboxSpec {
    /// A new pod's sandbox.
    pub fn new(manifest: Manifest, hostname: String, reporter: Arc<dyn Reporter>) -> Self {
        Self { manifest, hostname, prior: None, reporter, max_pids: None, runtime_handler: None }
    }
}

/// An image that a pod wants.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImageRequest {
    /// The pod.
    pub pod: PodUid,
    /// The image as the spec names it.
    pub name: String,
    /// The content of each of the pod's `imagePullSecrets`: a `.dockerconfigjson` or a `.dockercfg`.
    pub credentials: Vec<Sensitive<Bytes>>,
}

impl ImageRequest {
    /// A request with no credentials.
    pub fn new(pod: PodUid, name: impl Into<String>) -> Self {
        Self { pod, name: name.into(), credentials: Vec::new() }
    }
}

/// An image that is ready to run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Image {
    /// Names exactly this content, as `repository@sha256:…` where it came from a registry.
    pub id: Arc<str>,
    /// The image's `Entrypoint`.
    pub entrypoint: Vec<String>,
    /// The image's `Cmd`.
    pub cmd: Vec<String>,
    /// The image's `Env`, as names and values.
    pub env: Vec<(String, String)>,
    /// The image's `WorkingDir`. May be empty.
    pub working_dir: String,
    /// The image's `User`: `user` or `user:group`, by name or number. Empty means root.
    pub user: String,
    /// The bytes that a pull of it transfers.
    pub size: u64,
}

impl Image {
    /// The image name for running the machine's own programs.
    pub const HOST: &str = "host";

    /// An image with an empty configuration.
    pub fn new(id: impl Into<Arc<str>>) -> Self {
        Self { id: id.into(), ..Self::default() }
    }
}

/// One attempt of one container.
#[derive(Clone)]
#[non_exhaustive]
pub struct ContainerSpec {
    /// Which attempt.
    pub attempt: AttemptId,
    /// The container from the pod's spec, for its limits, terminal and the like. The pod's security context has been
    /// merged into its own.
    pub container: Box<Container>,
    /// The container whose processes an ephemeral container shares.
    pub target: Option<AttemptId>,
    /// What to run it from.
    pub image: Image,
    /// The program and its arguments, from the spec and the image, with `$(VAR)` expanded.
    pub argv: Vec<String>,
    /// Every variable, the image's included, each name once. The runtime adds `HOME` and `PATH` if they are missing.
    pub env: Vec<(String, String)>,
    /// From the spec or the image, else `/`.
    pub working_dir: String,
    /// Outer paths come before those nested in them.
    pub mounts: Vec<Mount>,
    /// The text of `/etc/hosts`.
    pub hosts: String,
    /// The text of `/etc/resolv.conf`.
    pub resolv_conf: String,
}

impl ContainerSpec {
    /// An attempt with no command, variables or mounts yet.
    pub fn new(attempt: AttemptId, container: Box<Container>, image: Image) -> Self {
        Self {
            attempt,
            container,
            target: None,
            image,
            argv: Vec::new(),
            env: Vec::new(),
            working_dir: "/".into(),
            mounts: Vec::new(),
            hosts: String::new(),
            resolv_conf: String::new(),
        }
    }
}

/// Shows the attempt alone: arguments and variables hold secrets.
impl fmt::Debug for ContainerSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContainerSpec").field("attempt", &self.attempt).finish_non_exhaustive()
    }
}

/// Where a container sees a volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mount {
    /// The name of a volume that the sandbox has been [given](crate::Sandbox::provide), unless it is an image.
    pub volume: String,
    /// The part of it to mount, relative and free of `..`; empty for the whole. Created as a folder if it is missing.
    /// The pod controls the links in a volume, so resolve this beneath the volume's root.
    pub sub_path: PathBuf,
    /// The absolute path in the container.
    pub path: PathBuf,
    /// Whether writes are refused.
    pub read_only: bool,
    /// For an `image` volume, the [id](Image::id) of the image whose files it shows, which the runtime has just found or
    /// pulled. Such a mount is read-only, and its `sub_path` must exist.
    pub image: Option<Arc<str>>,
}

/// A volume of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Volume {
    /// Its name in the pod, a DNS label.
    pub name: String,
    /// What it holds.
    pub source: VolumeSource,
    /// The group that must own its content: the pod's `fsGroup`.
    pub group: Option<u32>,
    /// Whether the top folder of [files](VolumeSource::Files) has the sticky bit. A kubelet sets it for all but
    /// ConfigMaps.
    pub sticky: bool,
}

impl Volume {
    /// A volume with no group.
    pub fn new(name: impl Into<String>, source: VolumeSource) -> Self {
        Self { name: name.into(), source, group: None, sticky: false }
    }
}

/// What a volume holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum VolumeSource {
    /// Files from the cluster. Keep them in memory: they may be secret.
    Files(Vec<VolumeFile>),
    /// An empty folder that lasts as long as the pod.
    Scratch {
        /// Whether it is kept in memory.
        memory: bool,
        /// The most that it may hold.
        limit_bytes: Option<u64>,
    },
    /// A path of the machine, from the pod's spec or from a persistent volume.
    HostPath {
        /// The absolute path.
        path: PathBuf,
        /// The `hostPath.type`, such as `DirectoryOrCreate`. Empty for no check.
        kind: String,
    },
    /// The folder of a `local` persistent volume.
    Claim(PathBuf),
}

/// A file of a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VolumeFile {
    /// Relative, and free of `..`.
    pub path: PathBuf,
    /// The permission bits.
    pub mode: u32,
    /// The user that must own it, where it is for that user alone.
    pub owner: Option<u32>,
    /// The content.
    pub content: Sensitive<Bytes>,
}

impl VolumeFile {
    /// A file with no special owner.
    pub fn new(path: impl Into<PathBuf>, mode: u32, content: impl Into<Bytes>) -> Self {
        Self { path: path.into(), mode, owner: None, content: Sensitive(content.into()) }
    }
}
