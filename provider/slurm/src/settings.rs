//! The settings of `slurm`.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use outrigger_contract::{Error, Feature, Result, Support, quantity};
use serde::{Deserialize, Serialize};

use crate::job;

/// The provider's settings file.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// A folder that the login host and all compute nodes see at this absolute path. Required.
    pub(crate) work_dir: PathBuf,
    /// How to reach the login host, unless the node runs on it.
    pub(crate) ssh: Option<Ssh>,
    /// A build of this program for the cluster's machines, if the node's own does not run there.
    pub(crate) agent_binary: Option<PathBuf>,
    /// What runs the containers.
    pub(crate) runtime: ContainerRuntime,
    /// Shell commands that each job runs first, such as `module load apptainer`.
    pub(crate) job_setup: String,
    /// A folder on each compute node's own disk, if not the job's `TMPDIR` or `/tmp`.
    pub(crate) scratch_dir: Option<PathBuf>,
    /// By name, the value of `partition`, `account`, `qos`, `constraint`, `reservation` and `time` for every job.
    pub(crate) sbatch: BTreeMap<String, String>,
    /// Those of the same names that a pod may set with an annotation.
    pub(crate) allowed_annotations: Vec<String>,
    /// By the name of a Kubernetes resource, the GRES that it stands for.
    pub(crate) gres: BTreeMap<String, Gres>,
    /// The folders that pods may mount with `hostPath`, and that the image `host` sees.
    pub(crate) site_folders: Vec<SiteFolder>,
    /// Whether pods may mount any path of the compute node.
    pub(crate) allow_host_path: bool,
    /// Whether pods may use the compute node's network where they would have their own.
    pub(crate) allow_host_network: bool,
    /// Whether pods may run the site's own programs, as `image: host`.
    pub(crate) allow_host_image: bool,
    /// The network that pods get: `host` or `none`.
    pub(crate) network: outrigger_local::Network,
    /// The node's capacity as a multiple of the cluster's. What is above 1 can wait in Slurm's queue.
    pub(crate) queue_factor: f64,
    /// The most pods, queued and running together.
    pub(crate) max_pods: u32,
    /// The most calls of `sbatch` in a second.
    pub(crate) submissions_per_second: f64,
    /// The pause between two calls of `squeue`.
    pub(crate) poll_seconds: f64,
    /// The size at which a container's log goes on in a new file, as a quantity.
    pub(crate) container_log_max_size: String,
    /// How many files of a container's log are kept.
    pub(crate) container_log_max_files: u32,
    /// Registries and the collection of unused images. Paths are the cluster's.
    pub(crate) images: outrigger_image::Settings,
}

/// The way to the login host.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Ssh {
    /// `host`, `user@host` or a name from ssh's configuration.
    pub(crate) destination: String,
    /// More arguments for `ssh`.
    #[serde(default)]
    pub(crate) args: Vec<String>,
}

/// What runs the containers inside a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum ContainerRuntime {
    /// That of the backend `local`. Needs user namespaces, and `runc` or `crun`.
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

impl Default for Settings {
    fn default() -> Self {
        let words = |text: &str| text.split(' ').map(String::from).collect();
        let nvidia = Gres {
            name: "gpu".into(),
            variables: words("CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL SLURM_JOB_GPUS SLURM_GPUS_ON_NODE"),
            devices: vec!["/dev/nvidia*".into(), "/dev/nvidia-caps/*".into()],
            libraries: words("libcuda.so libcudadebugger.so libnvcuvid.so libnvidia- libnvoptix.so"),
            programs: words("nvidia-smi"),
        };
        let local = outrigger_local::Settings::default();
        Self {
            work_dir: PathBuf::new(),
            ssh: None,
            agent_binary: None,
            runtime: ContainerRuntime::default(),
            job_setup: String::new(),
            scratch_dir: None,
            sbatch: BTreeMap::new(),
            allowed_annotations: Vec::new(),
            gres: [("nvidia.com/gpu".into(), nvidia)].into(),
            site_folders: Vec::new(),
            allow_host_path: false,
            allow_host_network: false,
            allow_host_image: false,
            network: local.network,
            queue_factor: 2.0,
            max_pods: 1000,
            submissions_per_second: 10.0,
            poll_seconds: 5.0,
            container_log_max_size: local.container_log_max_size,
            container_log_max_files: local.container_log_max_files,
            images: local.images,
        }
    }
}

/// Bounded by the streams of the connection to the relay, of which each pod holds one.
pub(crate) const MOST_PODS: u32 = 10_000;

/// What a job is told of the settings. It keeps them for life.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct JobSettings {
    pub(crate) runtime: ContainerRuntime,
    pub(crate) scratch_dir: Option<PathBuf>,
    pub(crate) image_dir: PathBuf,
    pub(crate) images: outrigger_image::Settings,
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

fn is_plain(path: &Path) -> bool {
    path.is_absolute() && path.components().all(|part| part != Component::ParentDir)
}

impl Settings {
    /// Checks the settings, and picks out those that jobs need.
    pub(crate) fn for_jobs(&self) -> Result<JobSettings> {
        let need = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(Error::rejected(rule)) };
        need(is_plain(&self.work_dir), "workDir must be the absolute path of a folder that all compute nodes share")?;
        // sbatch reads the first two as patterns in the path of the job's output.
        let special = |c: char| matches!(c, '%' | '\\') || c.is_control();
        need(!self.work_dir.to_string_lossy().contains(special), "workDir must hold no %, \\ or control character")?;
        need(self.scratch_dir.as_deref().is_none_or(is_plain), "scratchDir must be an absolute path")?;
        let named = |ssh: &Ssh| !ssh.destination.is_empty() && !ssh.destination.starts_with('-');
        need(self.ssh.as_ref().is_none_or(named), "ssh.destination must be a host or user@host")?;
        for SiteFolder { path, read_only } in &self.site_folders {
            let exposed =
                *read_only && self.site_folders.iter().any(|outer| !outer.read_only && path.starts_with(&outer.path));
            need(!exposed, &format!("siteFolders: {} cannot be read-only within a writable one", path.display()))?;
            let apart = is_plain(path) && !path.starts_with(&self.work_dir) && !self.work_dir.starts_with(path);
            let rule = "must be absolute and apart from workDir, which holds the secrets of all pods";
            need(apart, &format!("siteFolders: {} {rule}", path.display()))?;
        }
        for name in self.sbatch.keys().chain(&self.allowed_annotations) {
            let rule = format!("{name:?} is not an option that can be set: use {}", job::OPTIONS.join(", "));
            need(job::OPTIONS.contains(&name.as_str()), &rule)?;
        }
        self.sbatch.iter().try_for_each(|(name, value)| job::check_value(&format!("sbatch.{name}"), value))?;
        for (resource, gres) in &self.gres {
            job::check_value(&format!("gres[{resource}].name"), &gres.name)?;
            need(resource.contains('/'), &format!("gres: {resource:?} needs a domain, as in example.com/{resource}"))?;
        }
        let shared = self.network == outrigger_local::Network::Host;
        let own = self.network == outrigger_local::Network::None && self.runtime == ContainerRuntime::Local;
        need(shared || own, "network must be host, or none with runtime: local")?;
        need((0.001..=1000.0).contains(&self.queue_factor), "queueFactor must be from 0.001 to 1000")?;
        need((0.1..=120.0).contains(&self.poll_seconds), "pollSeconds must be from 0.1 to 120")?;
        need((0.01..=1000.0).contains(&self.submissions_per_second), "submissionsPerSecond must be from 0.01 to 1000")?;
        need((1..=MOST_PODS).contains(&self.max_pods), &format!("maxPods must be from 1 to {MOST_PODS}"))?;
        let log_file_bytes = quantity::units(&self.container_log_max_size)
            .map_err(|error| Error::rejected(format!("containerLogMaxSize: {error}")))?;
        let keeps_logs = log_file_bytes > 0 && self.container_log_max_files >= 2;
        need(keeps_logs, "containerLogMaxSize must be above 0, and containerLogMaxFiles at least 2")?;
        Ok(JobSettings {
            runtime: self.runtime,
            scratch_dir: self.scratch_dir.clone(),
            image_dir: self.work_dir.join("images"),
            images: self.images.clone(),
            gres: self.gres.clone(),
            site_folders: self.site_folders.clone(),
            allow_host_path: self.allow_host_path,
            allow_host_network: self.allow_host_network,
            allow_host_image: self.allow_host_image,
            network: self.network,
            log_file_bytes,
            log_files: self.container_log_max_files,
            node_is_remote: self.ssh.is_some(),
        })
    }
}

impl JobSettings {
    pub(crate) fn shares_network(&self) -> bool {
        self.network == outrigger_local::Network::Host
    }

    pub(crate) fn support(&self) -> Support {
        let mounts = self.allow_host_path || !self.site_folders.is_empty();
        let set = |setting| format!("set {setting} in the node's provider settings");
        let support = Support::none()
            .allow(Feature::Lifecycle)
            .allow(Feature::Claims)
            .allow(Feature::NetworkAdmin)
            .allow_if(mounts, Feature::HostPath, &set("siteFolders or allowHostPath"))
            .allow_if(self.allow_host_image, Feature::HostImage, &set("allowHostImage: true"))
            .allow_if(self.shares_network(), Feature::HostPort, &set("network: host"))
            .allow_if(self.shares_network() || self.allow_host_network, Feature::HostNetwork, &set("allowHostNetwork"));
        let local = self.runtime == ContainerRuntime::Local;
        let local_only = [Feature::SharedProcesses, Feature::Sysctls, Feature::Seccomp].into_iter();
        local_only.fold(support, |support, feature| support.allow_if(local, feature, &set("runtime: local")))
    }

    /// Whether a `hostPath` must be read-only. `resolve` gives the path that a site folder really has.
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

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub(crate) fn settings(mut given: Value) -> Settings {
        given.as_object_mut().unwrap().entry("workDir").or_insert("/shared/work".into());
        serde_json::from_value(given).unwrap()
    }

    #[test]
    fn a_bad_setting_is_named() {
        assert!(settings(json!({})).for_jobs().is_ok());
        let cases = [
            (json!({"workDir": "work"}), "workDir"),
            (json!({"workDir": "/a/%j"}), "workDir"),
            (json!({"ssh": {"destination": "-oX=y"}}), "ssh.destination"),
            (json!({"siteFolders": [{"path": "/shared"}]}), "siteFolders"),
            (json!({"siteFolders": [{"path": "/a"}, {"path": "/a/b", "readOnly": true}]}), "read-only"),
            (json!({"sbatch": {"wrap": "id"}}), "wrap"),
            (json!({"sbatch": {"qos": "a\nb"}}), "sbatch.qos"),
            (json!({"allowedAnnotations": ["uid"]}), "uid"),
            (json!({"gres": {"widget": {"name": "widget"}}}), "domain"),
            (json!({"network": "none", "runtime": "apptainer"}), "network"),
            (json!({"pollSeconds": 0}), "pollSeconds"),
            (json!({"submissionsPerSecond": -1}), "submissionsPerSecond"),
        ];
        for (given, named) in cases {
            assert!(settings(given).for_jobs().unwrap_err().to_string().contains(named), "{named}");
        }
    }

    #[test]
    fn a_host_path_follows_the_innermost_site_folder() {
        let folders = json!({"siteFolders": [{"path": "/data/out"}, {"path": "/data", "readOnly": true}]});
        let settings = settings(folders).for_jobs().unwrap();
        let admit = |path: &str| settings.admit_path(Path::new(path), Path::to_owned).ok();
        let paths = ["/data/set", "/data/out/1", "/database", "/data/../etc"];
        assert_eq!(paths.map(admit), [Some(true), Some(false), None, None]);
    }
}
