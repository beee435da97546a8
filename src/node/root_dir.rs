//! The root folder belongs to one process at a time, and to one node of one cluster for good.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use outrigger_contract::NodeIdentity;
use outrigger_fs::{Durability, WriteOptions, blocking, write_atomic};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const OWNER_FILE: &str = "owner.json";
const LOCK_FILE: &str = "lock";
/// `outrigger status` holds the lock for a moment.
const LOCK_RETRY: Duration = Duration::from_millis(200);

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
    async fn read(folder: &Path, node: &str) -> anyhow::Result<Option<Self>> {
        let owner: Self = match tokio::fs::read(folder.join(OWNER_FILE)).await {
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

fn try_twice(lock: &File) -> Result<(), TryLockError> {
    lock.try_lock().or_else(|_| {
        std::thread::sleep(LOCK_RETRY);
        lock.try_lock()
    })
}

pub(crate) struct RootDir {
    path: PathBuf,
    owner: Option<Owner>,
    _lock: File,
}

impl RootDir {
    pub(crate) fn default_path(node: &str) -> PathBuf {
        Self::default_parent().join(node)
    }

    pub(crate) fn default_parent() -> PathBuf {
        crate::config::account::state_dir().join("outrigger")
    }

    /// The node and cluster that a folder belongs to. Blocks.
    #[expect(clippy::disallowed_methods, reason = "called through `blocking`, or before threads start")]
    pub(crate) fn owner(path: &Path) -> Option<NodeIdentity> {
        let owner: Owner = serde_json::from_slice(&std::fs::read(path.join(OWNER_FILE)).ok()?).ok()?;
        Some(NodeIdentity::new(owner.cluster, owner.node))
    }

    /// Whether a process holds the folder. Blocks.
    #[expect(clippy::disallowed_methods, reason = "called through `blocking`")]
    pub(crate) fn is_in_use(path: &Path) -> bool {
        File::open(path.join(LOCK_FILE))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Deletes the folder's own files, and the folder if nothing else is in it.
    pub(crate) async fn remove(self) -> std::io::Result<()> {
        for name in [OWNER_FILE, LOCK_FILE] {
            outrigger_fs::unless_missing(tokio::fs::remove_file(self.path.join(name)).await)?;
        }
        let _ = tokio::fs::remove_dir(&self.path).await;
        Ok(())
    }

    /// Creates the folder if need be, and locks it until the result is dropped.
    pub(crate) async fn lock(path: &Path, node: &str) -> anyhow::Result<Self> {
        let open = async {
            let mut builder = tokio::fs::DirBuilder::new();
            builder
                .recursive(true)
                .mode(0o700)
                .create(path)
                .await
                .context("cannot create it; choose another --root-dir")?;
            let lock = tokio::fs::File::create(path.join(LOCK_FILE)).await;
            let lock = lock.context("cannot write to it; choose another --root-dir")?.into_std().await;
            let lock = blocking(move || match try_twice(&lock) {
                Err(TryLockError::WouldBlock) => {
                    bail!("another process is using it; stop that one, or choose another --root-dir")
                }
                other => other.map(|()| lock).context("cannot lock it"),
            });
            let (lock, owner) = (lock.await?, Owner::read(path, node).await?);
            anyhow::Ok(Self { path: path.to_owned(), owner, _lock: lock })
        };
        open.await.with_context(|| format!("root folder {}", path.display()))
    }

    /// Fails if the folder is another node's or cluster's. It neither locks nor writes, since that node may be running.
    pub(crate) async fn check_owner(path: &Path, node: &str, cluster: Option<&str>) -> anyhow::Result<()> {
        Owner::read(path, node).await?.zip(cluster).map_or(Ok(()), |(owner, cluster)| owner.require_cluster(cluster))
    }

    pub(crate) fn has_owner(&self) -> bool {
        self.owner.is_some()
    }

    /// Records the owner of a new folder, and refuses one of another cluster: none of its pods would be in this cluster's
    /// list, so all would be removed as orphans.
    pub(crate) async fn set_owner(&self, identity: &NodeIdentity) -> anyhow::Result<()> {
        let outcome = match &self.owner {
            Some(owner) => owner.require_cluster(&identity.cluster),
            None => {
                let owner = Owner { version: FORMAT, cluster: identity.cluster.clone(), node: identity.node.clone() };
                let (path, content) = (self.path.join(OWNER_FILE), serde_json::to_vec(&owner)?);
                let write = move || write_atomic(&path, &content, WriteOptions::private(Durability::Full));
                blocking(write).await.map(drop).map_err(Into::into)
            }
        };
        outcome.with_context(|| format!("root folder {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_root_folder_refuses_a_second_process_another_node_and_another_cluster() {
        let folder = tempfile::tempdir().unwrap();
        let open = async |cluster: &str, node: &str| {
            let root = RootDir::lock(folder.path(), node).await?;
            root.set_owner(&NodeIdentity::new(cluster, node)).await.map(|()| root)
        };
        let refusal = async |cluster, node| format!("{:#}", open(cluster, node).await.err().unwrap());
        let first = open("c", "n").await.unwrap();
        assert!(refusal("c", "n").await.contains("another process"));
        drop(first);
        assert!(refusal("c", "m").await.contains("belongs to node n"));
        assert!(refusal("d", "n").await.contains("another cluster"));
        assert!(open("c", "n").await.unwrap().has_owner());
    }
}
