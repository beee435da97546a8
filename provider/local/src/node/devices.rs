//! Assigns the machine's devices to pods, each to one pod at a time. Everything here blocks.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use outrigger_contract::k8s::{Container, PodSpec};
use outrigger_contract::resources::{is_sidecar, peak};
use outrigger_contract::{Error, PodUid, Result, quantity};
use outrigger_fs::{Context, Durability, WriteOptions, write_atomic};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::node::cdi::{self, Catalog};
use crate::node::container_config::config_error;
use crate::protocol::{ContainerConfig, records};

const VERSION: u32 = 1;

/// By resource, the ids of a pod's devices.
type Assignment = BTreeMap<String, Vec<String>>;

/// One file outside the pods' folders, which someone may delete while the pods run.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    pods: BTreeMap<PodUid, Assignment>,
}

pub(crate) struct Devices {
    path: PathBuf,
    folders: Vec<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    files: cdi::Files,
    catalog: Catalog,
    pods: BTreeMap<PodUid, Assignment>,
}

fn count(container: &Container, resource: &str) -> usize {
    let limit = container.resources.as_ref().and_then(|resources| resources.limits.as_ref()?.get(resource));
    limit.and_then(|limit| quantity::units(&limit.0).ok()?.try_into().ok()).unwrap_or_default()
}

/// Whether the container asks for anything that a device could be.
pub(crate) fn has_extended_resources(container: &Container) -> bool {
    container
        .resources
        .iter()
        .flat_map(|resources| resources.limits.iter().flatten())
        .any(|(name, _)| name.contains('/'))
}

/// How many of the pod's devices are held by the containers that run beside `name` and come before it.
fn offset(pod: &PodSpec, name: &str, resource: &str) -> usize {
    let init = pod.init_containers.iter().flatten().map(|container| (container, is_sidecar(container)));
    let before =
        init.chain(pod.containers.iter().map(|container| (container, true))).take_while(|(it, _)| it.name != name);
    before.filter(|(_, stays)| *stays).map(|(container, _)| count(container, resource)).sum()
}

impl Devices {
    /// Reads what the pods hold that are still running.
    pub(crate) fn open(root: &Path, folders: Vec<PathBuf>, is_running: impl Fn(&PodUid) -> bool) -> io::Result<Self> {
        let path = root.join("devices.json");
        let Record { version, mut pods } =
            records::read(&path)?.unwrap_or(Record { version: VERSION, pods: BTreeMap::new() });
        if version != VERSION {
            return Err(io::Error::other(format!("{} has format {version}: upgrade this program", path.display())));
        }
        pods.retain(|uid, _| is_running(uid));
        Ok(Self { path, folders, state: Mutex::new(State { pods, ..State::default() }) })
    }

    /// The state, with the CDI files as they are now.
    fn current(&self) -> parking_lot::MutexGuard<'_, State> {
        let (files, mut state) = (cdi::files(&self.folders), self.state.lock());
        if files != state.files {
            (state.catalog, state.files) = (Catalog::read(&files), files);
            let problems = state.catalog.problems.iter().cloned().chain(state.catalog.missing_files());
            problems.for_each(|problem| tracing::warn!("{problem}"));
        }
        state
    }

    /// Each resource, and how many devices of it the machine has.
    pub(crate) fn capacity(&self) -> Vec<(String, usize)> {
        self.current().catalog.counts().collect()
    }

    /// Gives the pod the most that its containers need at one time, unless it has its devices.
    pub(crate) fn assign(&self, uid: &PodUid, pod: &PodSpec) -> Result<()> {
        let mut state = self.current();
        let mut assignment = Assignment::new();
        for (resource, devices) in state.catalog.resources.iter().filter(|_| !state.pods.contains_key(uid)) {
            let needed = usize::try_from(peak(pod, |it| count(it, resource) as u128)).unwrap_or(usize::MAX);
            let is_held =
                |id: &String| state.pods.values().filter_map(|held| held.get(resource)).any(|ids| ids.contains(id));
            let free = devices.iter().filter(|device| device.is_present() && !is_held(&device.id));
            let ids: Vec<_> = free.take(needed).map(|device| device.id.clone()).collect();
            if ids.len() < needed {
                let free = ids.len();
                return Err(Error::retry(format!(
                    "the pod needs {needed} of {resource}, and waits while only {free} are free"
                )));
            }
            assignment.extend((needed > 0).then(|| (resource.clone(), ids)));
        }
        if assignment.is_empty() {
            return Ok(());
        }
        let mut pods = state.pods.clone();
        pods.insert(uid.clone(), assignment);
        state.pods = self.save(pods)?;
        Ok(())
    }

    /// Call it once nothing of the pod runs.
    pub(crate) fn release(&self, uid: &PodUid) {
        let mut state = self.state.lock();
        // The next assignment writes the file too, so a failure shares no device.
        if state.pods.remove(uid).is_some()
            && let Err(error) = self.save(state.pods.clone())
        {
            tracing::warn!(%error, "a pod's devices are free, but still recorded as its own");
        }
    }

    fn save(&self, pods: BTreeMap<PodUid, Assignment>) -> io::Result<BTreeMap<PodUid, Assignment>> {
        let record = Record { version: VERSION, pods };
        write_atomic(&self.path, &serde_json::to_vec(&record)?, WriteOptions::private(Durability::Full))
            .context(self.path.display())?;
        Ok(record.pods)
    }

    /// Adds the container's share of its pod's devices to `config`.
    pub(crate) fn apply(
        &self,
        uid: &PodUid,
        pod: &PodSpec,
        container: &Container,
        config: &mut ContainerConfig,
        rootless: bool,
    ) -> Result<()> {
        let state = self.current();
        for (resource, ids) in state.pods.get(uid).into_iter().flatten() {
            for id in ids.iter().skip(offset(pod, &container.name, resource)).take(count(container, resource)) {
                let mut all = state.catalog.resources.get(resource).into_iter().flatten();
                let gone = || config_error(format!("the {resource} {id} is no longer there: see `outrigger doctor`"));
                all.find(|device| device.id == *id && device.is_present()).ok_or_else(gone)?.apply(config, rootless);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "a test")]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn container(name: &str, gpus: u32) -> Value {
        json!({"name": name, "resources": {"limits": {"example.com/gpu": gpus.to_string()}}})
    }

    #[test]
    fn containers_that_run_together_share_no_device_and_neither_do_pods_across_a_restart() {
        let top = tempfile::tempdir().unwrap();
        let device = |name| json!({"name": name, "containerEdits": {"env": [format!("{name}=1")]}});
        let spec = json!({"kind": "example.com/gpu", "devices": (["a", "b", "c", "d"].map(device))});
        std::fs::write(top.path().join("gpu.json"), spec.to_string()).unwrap();
        let [first, second] = ["first", "second"].map(|uid| PodUid::new(uid).unwrap());
        let open = |present: &[PodUid]| {
            Devices::open(top.path(), vec![top.path().into()], |uid| present.contains(uid)).unwrap()
        };
        let mut sidecar = container("sidecar", 1);
        sidecar["restartPolicy"] = "Always".into();
        let (init, main) =
            ([sidecar, container("init", 2)], [container("x", 1), container("none", 0), container("y", 1)]);
        let pod: PodSpec = serde_json::from_value(json!({"initContainers": init, "containers": main})).unwrap();
        open(&[]).assign(&first, &pod).unwrap();

        let devices = open(std::slice::from_ref(&first));
        let names = |container| {
            let mut config = ContainerConfig::default();
            devices.apply(&first, &pod, container, &mut config, false).unwrap();
            config.program.env.into_iter().map(|(name, _)| name).collect::<String>()
        };
        let all = pod.init_containers.iter().flatten().chain(&pod.containers);
        assert_eq!(Vec::from_iter(all.map(names)), ["a", "bc", "b", "", "c"]);
        assert!(devices.assign(&second, &pod).unwrap_err().to_string().contains("only 1 are free"));
        devices.release(&first);
        devices.assign(&second, &pod).unwrap();
    }
}
