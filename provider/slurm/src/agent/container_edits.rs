//! What a container gets of the job and the compute node: variables, devices, drivers and site folders.

use std::collections::BTreeMap;
use std::path::PathBuf;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{ContainerSpec, Image};

use super::gpus::{BindMount, DRIVER_LIBRARIES, DRIVER_PROGRAMS, GresDevices, job_variables};
use crate::protocol::job;
use crate::protocol::job_settings::JobSettings;

const JOB_VARIABLES: [&str; 6] = [
    "SLURM_JOB_ID",
    "SLURM_JOB_PARTITION",
    "SLURM_CLUSTER_NAME",
    "SLURM_CPUS_PER_TASK",
    "SLURM_MEM_PER_NODE",
    "SLURMD_NODENAME",
];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) struct ContainerEdits {
    /// By resource, for those that the pod asks for.
    gres: BTreeMap<String, GresDevices>,
    site_folders: Vec<BindMount>,
}

fn asks_for(container: &outrigger_contract::k8s::Container, resource: &str) -> bool {
    job::amount(container.resources.as_ref(), resource).is_some_and(|amount| amount > 0)
}

impl ContainerEdits {
    #[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
    pub(super) fn discover(settings: &JobSettings, pod: &Pod) -> Self {
        let containers =
            || pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
        let asked = settings.gres.iter().filter(|(resource, _)| containers().any(|one| asks_for(one, resource)));
        let present = settings.site_folders.iter().filter(|folder| folder.path.is_dir());
        Self {
            gres: asked.map(|(resource, gres)| (resource.clone(), GresDevices::discover(gres))).collect(),
            site_folders: present
                .map(|folder| BindMount {
                    source: folder.path.clone(),
                    target: folder.path.clone(),
                    read_only: folder.read_only,
                })
                .collect(),
        }
    }

    pub(super) fn devices(&self) -> Vec<PathBuf> {
        self.gres.values().flat_map(|devices| devices.devices.clone()).collect()
    }

    /// Adds the container's variables, and returns what must be mounted for it.
    pub(super) fn apply(&self, spec: &mut ContainerSpec) -> Vec<BindMount> {
        let mut env: BTreeMap<_, _> = job_variables(JOB_VARIABLES).into_iter().chain(spec.env.drain(..)).collect();
        let mut binds = if &*spec.image.id == Image::HOST { self.site_folders.clone() } else { Vec::new() };
        for (_, devices) in self.gres.iter().filter(|(resource, _)| asks_for(&spec.container, resource)) {
            // These win over the pod's own: where Slurm confines no devices, they alone keep jobs apart.
            env.extend(devices.variables.iter().cloned());
            let device = |path: &PathBuf| BindMount { source: path.clone(), target: path.clone(), read_only: false };
            binds.extend(devices.devices.iter().map(device).chain(devices.drivers.iter().cloned()));
        }
        env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        for (name, folder) in [("LD_LIBRARY_PATH", DRIVER_LIBRARIES), ("PATH", DRIVER_PROGRAMS)] {
            if binds.iter().any(|bind| bind.target.starts_with(folder)) {
                env.entry(name.into()).and_modify(|list| *list = format!("{list}:{folder}")).or_insert(folder.into());
            }
        }
        spec.env = env.into_iter().collect();
        binds
    }
}
