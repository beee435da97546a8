//! The settings file of `slurm`, and its defaults.

mod validate;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use crate::protocol::images::Downloader;
use crate::protocol::job_settings::{ContainerRuntime, Gres, SiteFolder};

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
    /// By the handler of a RuntimeClass, what runs the containers of pods that name it.
    pub(crate) runtime_handlers: BTreeMap<String, ContainerRuntime>,
    /// The folder on the compute nodes with the seccomp profiles of type `Localhost`.
    pub(crate) seccomp_profile_dir: Option<PathBuf>,
    /// Shell commands that each job runs first, such as `module load apptainer`.
    pub(crate) job_setup: String,
    /// Whether jobs read the account's login profile first. By default they do if `jobSetup` has commands.
    pub(crate) login_shell: Option<bool>,
    /// A folder on each compute node's own disk, if not the job's `TMPDIR` or `/tmp`.
    pub(crate) scratch_dir: Option<PathBuf>,
    /// By its long name, each option of `sbatch` for every job.
    pub(crate) sbatch: BTreeMap<String, String>,
    /// The options that a pod may set with an annotation.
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
    /// The network that pods get, if not the node's default: `host`, `cluster` or `none`.
    pub network: Option<outrigger_local::Network>,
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
    /// The machine that downloads images.
    pub(crate) pull_images_on: Downloader,
    /// The size, as a quantity, above which unused images leave `workDir`.
    pub(crate) image_store_size: String,
    /// The same for the unpacked images on each compute node.
    pub(crate) image_cache_size: String,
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
            runtime_handlers: BTreeMap::new(),
            seccomp_profile_dir: None,
            job_setup: String::new(),
            login_shell: None,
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
            pull_images_on: Downloader::default(),
            image_store_size: "100Gi".into(),
            image_cache_size: "50Gi".into(),
        }
    }
}

#[cfg(test)]
impl Settings {
    /// The settings in `given`, with a `workDir` if it has none.
    pub(super) fn for_test(mut given: serde_json::Value) -> Self {
        given.as_object_mut().unwrap().entry("workDir").or_insert("/shared/work".into());
        serde_json::from_value(given).unwrap()
    }
}
