//! Assigns the machine's devices to pods, each to one pod at a time. Everything here blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use outrigger_contract::k8s::{Container, PodSpec};
use outrigger_contract::resources::{is_sidecar, peak};
use outrigger_contract::{Error, PodUid, Result, quantity};
use outrigger_fs::{Context, Durability, WriteOptions, write_atomic};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::node::cdi::{self, Catalog, Device};
use crate::node::container_config::config_error;
use crate::protocol::{ContainerConfig, records};

const VERSION: u32 = 1;

/// By resource, the ids of a pod's devices.
type Assignment = BTreeMap<String, Vec<String>>;

/// One file outside the pods' folders, which someone may delete while the pods run.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    pods: BTreeMap<PodUid, Assignment>,
    /// Every resource that a pod has had. After a boot, its CDI file may come later than its pods.
    #[serde(default)]
    resources: BTreeSet<String>,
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
    resources: BTreeSet<String>,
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
        let Record { version, mut pods, resources } =
            records::read(&path)?.unwrap_or(Record { version: VERSION, ..Record::default() });
        if version != VERSION {
            return Err(io::Error::other(format!("{} has format {version}: upgrade this program", path.display())));
        }
        pods.retain(|uid, _| is_running(uid));
        Ok(Self { path, folders, state: Mutex::new(State { pods, resources, ..State::default() }) })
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
        let known: BTreeSet<_> = state.resources.iter().chain(state.catalog.resources.keys()).collect();
        for resource in known.into_iter().filter(|_| !state.pods.contains_key(uid)) {
            let needed = usize::try_from(peak(pod, |it| count(it, resource) as u128)).unwrap_or(usize::MAX);
            let held = || state.pods.values().flatten().chain(&assignment);
            let is_held =
                |device: &Device| held().any(|(kind, ids)| ids.iter().any(|id| device.is(id, kind == resource)));
            let devices = state.catalog.resources.get(resource).into_iter().flatten();
            let free = devices.filter(|device| device.is_present() && !is_held(device));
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
        state.resources.extend(assignment.keys().cloned());
        state.pods.insert(uid.clone(), assignment);
        Ok(self.save(&state).inspect_err(|_| drop(state.pods.remove(uid)))?)
    }

    /// Call it once nothing of the pod runs.
    pub(crate) fn release(&self, uid: &PodUid) {
        let mut state = self.state.lock();
        // The next assignment writes the file too, so a failure shares no device.
        if state.pods.remove(uid).is_some()
            && let Err(error) = self.save(&state)
        {
            tracing::warn!(%error, "a pod's devices are free, but still recorded as its own");
        }
    }

    fn save(&self, state: &State) -> io::Result<()> {
        let record = Record { version: VERSION, pods: state.pods.clone(), resources: state.resources.clone() };
        write_atomic(&self.path, &serde_json::to_vec(&record)?, WriteOptions::private(Durability::Full))
            .map(drop)
            .context(self.path.display())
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
                all.find(|device| device.is(id, true) && device.is_present()).ok_or_else(gone)?.apply(config, rootless);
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

    #[test]
    fn a_device_stays_held_under_any_name_and_a_pod_waits_for_a_missing_cdi_file() {
        let top = tempfile::tempdir().unwrap();
        let describe = |kind: &str, files: &[&str]| {
            let files = Vec::from_iter(files.iter().map(|path| json!({"path": path})));
            let spec = json!({"kind": kind, "devices": [{"name": "0", "containerEdits": {"deviceNodes": files}}]});
            std::fs::write(top.path().join("gpu.yaml"), spec.to_string()).unwrap();
        };
        let assign = |uid: &str, resource: &str, are_running: bool| {
            let pod = json!({"containers": [{"name": "a", "resources": {"limits": {resource: "1"}}}]});
            let devices = Devices::open(top.path(), vec![top.path().into()], |_| are_running).unwrap();
            devices.assign(&PodUid::new(uid).unwrap(), &serde_json::from_value(pod).unwrap())
        };
        describe("example.com/gpu", &["/dev/null"]);
        assign("first", "example.com/gpu", true).unwrap();
        for kind in ["example.com/gpu", "example.com/other"] {
            describe(kind, &["/dev/null", "/dev/zero"]);
            assert!(assign("second", kind, true).is_err());
        }
        assert!(assign("second", "example.com/gpu", false).is_err());
        assign("second", "example.com/licence", false).unwrap();
    }
}
