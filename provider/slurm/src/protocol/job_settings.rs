//! The part of the node's settings that a job needs. It is stored in the pod's folder.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use outrigger_contract::{Error, Feature, Result, Support};
use serde::{Deserialize, Serialize};

use super::images::Downloader;

/// A job keeps the settings that it was submitted with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct JobSettings {
    pub(crate) runtime: ContainerRuntime,
    #[serde(default)]
    pub(crate) runtime_handlers: BTreeMap<String, ContainerRuntime>,
    #[serde(default)]
    pub(crate) seccomp_profile_dir: Option<PathBuf>,
    pub(crate) scratch_dir: Option<PathBuf>,
    pub(crate) image_dir: PathBuf,
    pub(crate) images: outrigger_image::Settings,
    #[serde(default)]
    pub(crate) downloader: Downloader,
    #[serde(default)]
    pub(crate) image_store_bytes: u64,
    #[serde(default)]
    pub(crate) image_cache_bytes: u64,
    pub(crate) gres: BTreeMap<String, Gres>,
    pub(crate) site_folders: Vec<SiteFolder>,
    pub(crate) allow_host_path: bool,
    pub(crate) allow_host_network: bool,
    pub(crate) allow_host_image: bool,
    pub(crate) network: outrigger_local::Network,
    pub(crate) log_file_bytes: u64,
    pub(crate) log_files: u32,
    /// The node runs outside the cluster, so its name servers are not the compute node's.
    pub(crate) node_is_remote: bool,
}

/// Whether `path` is absolute and has no `..`.
pub(crate) fn is_plain(path: &Path) -> bool {
    path.is_absolute() && path.components().all(|part| part != Component::ParentDir)
}

/// What runs the containers inside a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum ContainerRuntime {
    /// That of the backend `local`. Needs user namespaces.
    #[default]
    Local,
    /// The site's `apptainer`.
    Apptainer,
}

/// A generic resource of Slurm, and what a container that asks for it gets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Gres {
    /// Slurm's name for it, with or without a type: `gpu`, `gpu:a100`.
    pub(crate) name: String,
    /// The job's variables to pass on.
    pub(crate) variables: Vec<String>,
    /// Device files, each a path that may end in `*`.
    pub(crate) devices: Vec<PathBuf>,
    /// How the names of the driver's libraries begin.
    pub(crate) libraries: Vec<String>,
    /// The driver's programs on the job's `PATH`.
    pub(crate) programs: Vec<String>,
}

/// A folder of the cluster that pods may use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct SiteFolder {
    /// Its absolute path.
    pub(crate) path: PathBuf,
    /// Whether every mount of it is read-only.
    #[serde(default)]
    pub(crate) read_only: bool,
}

impl JobSettings {
    pub(crate) fn shares_network(&self) -> bool {
        self.network == outrigger_local::Network::Host
    }

    pub(crate) fn joins_cluster(&self) -> bool {
        self.network == outrigger_local::Network::Cluster
    }

    pub(crate) fn support(&self) -> Support {
        let mounts = self.allow_host_path || !self.site_folders.is_empty();
        let set = |setting| format!("set {setting} in the node's provider settings");
        let support = Support::none()
            .allow(Feature::Lifecycle)
            .allow(Feature::RestartRules)
            .allow(Feature::VariableFiles)
            .allow(Feature::RuntimeClass)
            .allow(Feature::Claims)
            .allow(Feature::ImageVolumes)
            .allow(Feature::NetworkAdmin)
            // Only the agent can tell whether its compute node has these.
            .allow(Feature::SeLinux)
            .allow(Feature::AppArmor)
            .allow_if(mounts, Feature::HostPath, &set("siteFolders or allowHostPath"))
            .allow_if(self.allow_host_image, Feature::HostImage, &set("allowHostImage: true"))
            .allow_if(self.shares_network(), Feature::HostPort, &set("network: host"))
            .allow_if(self.shares_network() || self.allow_host_network, Feature::HostNetwork, &set("allowHostNetwork"));
        let local = self.runtime == ContainerRuntime::Local;
        let local_only =
            [Feature::SharedProcesses, Feature::Sysctls, Feature::Seccomp, Feature::UserNamespace].into_iter();
        let has_profiles = local && self.seccomp_profile_dir.is_some();
        let support =
            support.allow_if(has_profiles, Feature::SecurityProfiles, &set("runtime: local and seccompProfileDir"));
        local_only.fold(support, |support, feature| support.allow_if(local, feature, &set("runtime: local")))
    }

    /// The settings of a pod whose RuntimeClass, if it has one, has this handler.
    pub(crate) fn for_handler(&self, handler: Option<&Result<String>>) -> Result<Self> {
        let runtime = match handler.cloned().transpose()? {
            Some(handler) => outrigger_local::runtime_of_handler(&self.runtime_handlers, &handler, self.runtime)?,
            None => self.runtime,
        };
        Ok(Self { runtime, runtime_handlers: BTreeMap::new(), ..self.clone() })
    }

    /// Whether any job with these settings may have `runtime`.
    pub(crate) fn may_use(&self, runtime: ContainerRuntime) -> bool {
        self.runtime == runtime || self.runtime_handlers.values().any(|other| *other == runtime)
    }

    /// Refuses a `hostPath` that is not allowed, or returns whether it must be read-only. `resolve` follows the links in
    /// the path of a site folder.
    pub(crate) fn admit_path(&self, path: &Path, resolve: impl Fn(&Path) -> PathBuf) -> Result<bool> {
        let around =
            self.site_folders.iter().filter(|folder| is_plain(path) && path.starts_with(resolve(&folder.path)));
        match around.max_by_key(|folder| folder.path.components().count()) {
            Some(folder) => Ok(folder.read_only),
            None if self.allow_host_path => Ok(false),
            None => Err(Error::rejected(format!(
                "hostPath {} is not allowed on this node: use a path within its siteFolders",
                path.display()
            ))
            .with_reason("Unsupported")),
        }
    }
}
