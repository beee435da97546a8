//! What the pods of a `local` node take up on the machine: processes, mounts, cgroups, addresses and folders.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Node, until};

/// A variable with the pod's UID, by which its processes are known.
pub(crate) const UID_VARIABLE: &str = "POD_UID";

pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// All that is below a folder.
pub(crate) fn below(folder: &Path) -> Vec<PathBuf> {
    let deeper = |path: PathBuf| [if path.is_symlink() { Vec::new() } else { below(&path) }, vec![path]].concat();
    entries(folder).flat_map(deeper).collect()
}

/// The processes that have `text` in a file of theirs under `/proc`.
pub(crate) fn processes_with(file: &str, text: &str) -> Vec<Pid> {
    let process = |path: PathBuf| {
        let pid = Pid::from_raw(path.file_name()?.to_str()?.parse().ok()?)?;
        String::from_utf8_lossy(&fs::read(path.join(file)).ok()?).contains(text).then_some(pid)
    };
    entries(Path::new("/proc")).filter_map(process).collect()
}

/// The processes of a pod's containers.
pub(crate) fn processes(uid: &str) -> Vec<Pid> {
    processes_with("environ", &format!("{UID_VARIABLE}={uid}"))
}

/// Waits until none of a pod's containers has a process.
pub(crate) async fn stopped(uid: &str) -> Result<()> {
    until("the pod's processes to end", async || Ok(processes(uid)), Vec::is_empty).await.map(drop)
}

impl Node {
    pub(crate) fn pod_folder(&self, uid: &str) -> PathBuf {
        self.root.join("local/pods").join(uid)
    }

    pub(crate) fn backup_folder(&self, uid: &str) -> PathBuf {
        self.root.join("local/backups").join(uid)
    }

    /// The process of a pod's shim.
    pub(crate) fn shim(&self, uid: &str) -> Result<Pid> {
        let record: Value = serde_json::from_slice(&fs::read(self.pod_folder(uid).join("shim.json"))?)?;
        let pid = record["pid"].as_i64().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
        let shims = processes_with("comm", "outrigger-shim");
        pid.filter(|pid| shims.contains(pid)).context("the pod has no shim")
    }

    pub(crate) fn kill_shim(&self, uid: &str) -> Result<()> {
        Ok(kill_process(self.shim(uid)?, Signal::KILL)?)
    }

    /// The node's child process of this name, such as `ssh`, or `outrigger-shim` for the spawner.
    pub(crate) fn child(&self, name: &str) -> Result<Pid> {
        let parent = self.program.pid().context("the node does not run")?;
        let children = processes_with("status", &format!("\nPPid:\t{parent}\n"));
        let mut named = processes_with("comm", name).into_iter();
        named.find(|pid| children.contains(pid)).with_context(|| format!("the node has no child {name}"))
    }

    /// What is left of these pods.
    fn leftovers(&self, uids: &[&str]) -> Vec<String> {
        let is_theirs = |path: &PathBuf| uids.iter().any(|uid| path.to_string_lossy().contains(uid));
        let mut paths: Vec<_> =
            [self.root.as_path(), Path::new("/sys/fs/cgroup")].into_iter().flat_map(below).collect();
        paths.retain(is_theirs);
        let holds_theirs = |path: &PathBuf| fs::read_to_string(path).is_ok_and(|text| is_theirs(&text.into()));
        paths.extend(entries(&self.addresses).filter(holds_theirs));
        // A shim has a mount for its pod, and a container has the mark.
        let files =
            entries(Path::new("/proc")).flat_map(|process| ["mountinfo", "environ"].map(|file| process.join(file)));
        paths.extend(files.filter(holds_theirs));
        paths.iter().map(|path| path.display().to_string()).collect()
    }

    /// Waits until nothing is left of these pods.
    pub(crate) async fn cleared_of(&self, uids: &[&str]) -> Result<()> {
        until("the last traces of pods to go", async || Ok(self.leftovers(uids)), Vec::is_empty).await.map(drop)
    }

    /// Waits until the node holds no pod's folder and no address.
    pub(crate) async fn emptied(&self) -> Result<()> {
        let is_address =
            |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes()[0].is_ascii_digit());
        let addresses = || entries(&self.addresses).filter(is_address);
        let folders = || entries(&self.pod_folder("")).chain(entries(&self.backup_folder("")));
        let held = async || Ok(folders().chain(addresses()).collect::<Vec<_>>());
        until("the node to be empty", held, Vec::is_empty).await.map(drop)
    }
}
