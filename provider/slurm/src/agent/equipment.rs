//! What a container gets of the job and the compute node: variables, devices, drivers and site folders.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use outrigger_contract::k8s::Pod;
use outrigger_contract::{ContainerSpec, Image};

use crate::job;
use crate::settings::{Gres, JobSettings};

const JOB_VARIABLES: [&str; 6] = [
    "SLURM_JOB_ID",
    "SLURM_JOB_PARTITION",
    "SLURM_CLUSTER_NAME",
    "SLURM_CPUS_PER_TASK",
    "SLURM_MEM_PER_NODE",
    "SLURMD_NODENAME",
];
const DRIVER_LIBRARIES: &str = "/run/outrigger/lib";
const DRIVER_PROGRAMS: &str = "/run/outrigger/bin";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A path of the compute node, and where a container sees it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Loan {
    pub(super) source: PathBuf,
    pub(super) target: PathBuf,
    pub(super) read_only: bool,
}

#[derive(Default)]
struct Kit {
    variables: Vec<(String, String)>,
    devices: Vec<PathBuf>,
    drivers: Vec<Loan>,
}

pub(super) struct Equipment {
    /// By resource, for those that the pod asks for.
    kits: BTreeMap<String, Kit>,
    site_folders: Vec<Loan>,
}

fn of_job<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<(String, String)> {
    names.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?))).collect()
}

/// The files that a path stands for, which may end in `*`.
fn expand(pattern: &Path) -> Vec<PathBuf> {
    let Some(prefix) = pattern.to_str().and_then(|pattern| pattern.strip_suffix('*')) else {
        return Vec::from_iter(pattern.exists().then(|| pattern.into()));
    };
    let entries = pattern.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.to_string_lossy().starts_with(prefix) && !path.is_dir())
        .collect()
}

/// From the lines of `ldconfig -p`, such as `libcuda.so.1 (libc6,x86-64) => /lib64/libcuda.so.1`.
fn libraries(cache: &str, prefixes: &[String]) -> BTreeMap<String, PathBuf> {
    let mut found = BTreeMap::new();
    for (name, rest) in cache.lines().filter_map(|line| line.trim().split_once(" (")) {
        if let Some((_, path)) = rest.split_once(" => ").filter(|(kind, _)| kind.contains("64"))
            && prefixes.iter().any(|prefix| name.starts_with(prefix))
        {
            found.entry(name.into()).or_insert(path.into());
        }
    }
    found
}

impl Kit {
    fn gather(gres: &Gres) -> Self {
        let ldconfig = |program| std::process::Command::new(program).arg("-p").output().ok();
        let cache =
            ["/sbin/ldconfig", "ldconfig"].into_iter().find_map(ldconfig).map(|ran| ran.stdout).unwrap_or_default();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let programs = gres.programs.iter().filter_map(|name| {
            let source = std::env::split_paths(&path).map(|folder| folder.join(name)).find(|it| it.is_file())?;
            Some((Path::new(DRIVER_PROGRAMS).join(name), source))
        });
        let libraries = libraries(&String::from_utf8_lossy(&cache), &gres.libraries).into_iter();
        let drivers = libraries.map(|(name, source)| (Path::new(DRIVER_LIBRARIES).join(name), source)).chain(programs);
        let loan = |(target, source)| Some(Loan { source: fs::canonicalize(source).ok()?, target, read_only: true });
        Self {
            variables: of_job(gres.variables.iter().map(String::as_str)),
            devices: gres.devices.iter().flat_map(|pattern| expand(pattern)).collect(),
            drivers: drivers.filter_map(loan).collect(),
        }
    }
}

fn asks_for(container: &outrigger_contract::k8s::Container, resource: &str) -> bool {
    job::amount(container.resources.as_ref(), resource).is_some_and(|amount| amount > 0)
}

impl Equipment {
    /// Blocks.
    pub(super) fn gather(settings: &JobSettings, pod: &Pod) -> Self {
        let containers =
            || pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
        let asked = settings.gres.iter().filter(|(resource, _)| containers().any(|one| asks_for(one, resource)));
        let present = settings.site_folders.iter().filter(|folder| folder.path.is_dir());
        Self {
            kits: asked.map(|(resource, gres)| (resource.clone(), Kit::gather(gres))).collect(),
            site_folders: present
                .map(|folder| Loan {
                    source: folder.path.clone(),
                    target: folder.path.clone(),
                    read_only: folder.read_only,
                })
                .collect(),
        }
    }

    pub(super) fn devices(&self) -> Vec<PathBuf> {
        self.kits.values().flat_map(|kit| kit.devices.clone()).collect()
    }

    /// Adds the container's variables, and returns what must be mounted for it.
    pub(super) fn equip(&self, spec: &mut ContainerSpec) -> Vec<Loan> {
        let mut env: BTreeMap<_, _> = of_job(JOB_VARIABLES).into_iter().chain(spec.env.drain(..)).collect();
        let mut loans = if &*spec.image.id == Image::HOST { self.site_folders.clone() } else { Vec::new() };
        for (_, kit) in self.kits.iter().filter(|(resource, _)| asks_for(&spec.container, resource)) {
            // These win over the pod's own: where Slurm confines no devices, they alone keep jobs apart.
            env.extend(kit.variables.iter().cloned());
            let device = |path: &PathBuf| Loan { source: path.clone(), target: path.clone(), read_only: false };
            loans.extend(kit.devices.iter().map(device).chain(kit.drivers.iter().cloned()));
        }
        env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        for (name, folder) in [("LD_LIBRARY_PATH", DRIVER_LIBRARIES), ("PATH", DRIVER_PROGRAMS)] {
            if loans.iter().any(|loan| loan.target.starts_with(folder)) {
                env.entry(name.into()).and_modify(|list| *list = format!("{list}:{folder}")).or_insert(folder.into());
            }
        }
        spec.env = env.into_iter().collect();
        loans
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_library_is_the_first_of_its_name_that_has_64_bits() {
        let cache = "4 libs found in cache `/etc/ld.so.cache'\n\tlibcuda.so.1 (libc6) => /lib32/libcuda.so.1\n\
            \tlibcuda.so.1 (libc6,x86-64) => /lib/libcuda.so.1\n\tlibcuda.so.1 (libc6,x86-64) => /old/libcuda.so.1\n\
            \tlibcudart.so.12 (libc6,x86-64) => /lib/libcudart.so.12\n";
        assert_eq!(
            libraries(cache, &["libcuda.so".into()]),
            [("libcuda.so.1".into(), "/lib/libcuda.so.1".into())].into()
        );
    }
}
