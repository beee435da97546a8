//! The root folder belongs to one process at a time, and to one node of one cluster for good.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail, ensure};
use outrigger_contract::NodeIdentity;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const OWNER_FILE: &str = "owner.json";

#[derive(Serialize, Deserialize)]
struct Owner {
    version: u32,
    #[serde(default)]
    cluster: String,
    #[serde(default)]
    node: String,
}

impl Owner {
    /// Fails unless the folder is new or `node`'s.
    fn read(folder: &Path, node: &str) -> anyhow::Result<Option<Self>> {
        let owner: Self = match std::fs::read(folder.join(OWNER_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => serde_json::from_slice(&text?)
                .with_context(|| format!("{OWNER_FILE} is damaged; delete it if the folder is this node's"))?,
        };
        ensure!(owner.version == FORMAT, "it has format {}, from a newer release; run that release", owner.version);
        ensure!(owner.node == node, "it belongs to node {}, not {node}; choose another --root-dir", owner.node);
        Ok(Some(owner))
    }

    fn require_cluster(&self, cluster: &str) -> anyhow::Result<()> {
        ensure!(
            self.cluster == cluster,
            "it belongs to another cluster; choose another --root-dir, or delete {OWNER_FILE} to give up its pods"
        );
        Ok(())
    }
}

pub(crate) struct Root {
    path: PathBuf,
    owner: Option<Owner>,
    _lock: File,
}

pub(crate) fn default_path(node: &str) -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let own = || variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    let base = if rustix::process::geteuid().is_root() { None } else { own() };
    base.unwrap_or_else(|| "/var/lib".into()).join("outrigger").join(node)
}

impl Root {
    pub(crate) fn lock(path: &Path, node: &str) -> anyhow::Result<Self> {
        let lock = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path)
                .context("cannot create it; choose another --root-dir")?;
            let lock = File::create(path.join("lock")).context("cannot write to it; choose another --root-dir")?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    bail!("another process is using it; stop that one, or choose another --root-dir")
                }
                other => other.context("cannot lock it")?,
            }
            let owner = Owner::read(path, node)?;
            Ok(Self { path: path.to_owned(), owner, _lock: lock })
        };
        lock().with_context(|| format!("root folder {}", path.display()))
    }

    /// Finds whether the folder is another's, with no lock and no write: its node may be running.
    pub(crate) fn inspect(path: &Path, node: &str, cluster: Option<&str>) -> anyhow::Result<()> {
        Owner::read(path, node)?.zip(cluster).map_or(Ok(()), |(owner, cluster)| owner.require_cluster(cluster))
    }

    pub(super) fn is_claimed(&self) -> bool {
        self.owner.is_some()
    }

    /// With another cluster's list of pods, everything here would be taken for an orphan and removed.
    pub(crate) fn claim(&self, identity: &NodeIdentity) -> anyhow::Result<()> {
        let claim = || match &self.owner {
            Some(owner) => owner.require_cluster(&identity.cluster),
            None => {
                let owner = Owner { version: FORMAT, cluster: identity.cluster.clone(), node: identity.node.clone() };
                Ok(crate::durable::replace(&self.path.join(OWNER_FILE), &serde_json::to_vec(&owner)?)?)
            }
        };
        claim().with_context(|| format!("root folder {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_folder_refuses_a_second_process_another_node_and_another_cluster() {
        let folder = tempfile::tempdir().unwrap();
        let open = |cluster: &str, node: &str| {
            let root = Root::lock(folder.path(), node)?;
            root.claim(&NodeIdentity::new(cluster, node)).map(|()| root)
        };
        let refusal = |cluster, node| format!("{:#}", open(cluster, node).err().unwrap());
        let first = open("c", "n").unwrap();
        assert!(refusal("c", "n").contains("another process"));
        drop(first);
        assert!(refusal("c", "m").contains("belongs to node n"));
        assert!(refusal("d", "n").contains("another cluster"));
        assert!(open("c", "n").unwrap().is_claimed());
    }
}
