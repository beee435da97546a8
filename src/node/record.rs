//! What a node leaves in its root folder for the commands that run beside it or after it.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use outrigger_fs::{Durability, WriteOptions, blocking, unless_missing, write_atomic};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeRecord {
    version: u32,
    pub(crate) node: String,
    pub(crate) provider: String,
    pub(crate) provider_config: Option<PathBuf>,
    /// The kubeconfig, if the node writes it.
    pub(crate) own_kubeconfig: Option<PathBuf>,
    /// Where the node last ran. Other machines may share the folder.
    pub(crate) host: String,
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

impl NodeRecord {
    pub(crate) const FILE: &str = "node.json";

    pub(crate) fn new(
        node: &str,
        provider: &str,
        provider_config: Option<&Path>,
        own_kubeconfig: Option<PathBuf>,
    ) -> Self {
        let provider_config = provider_config.and_then(|path| std::path::absolute(path).ok());
        Self {
            version: FORMAT,
            node: node.into(),
            provider: provider.into(),
            provider_config,
            own_kubeconfig,
            host: host_name(),
        }
    }

    /// `None` for a folder of release 0.1. Blocks.
    #[expect(clippy::disallowed_methods, reason = "called through `blocking`, or before threads start")]
    pub(crate) fn read(root: &Path) -> anyhow::Result<Option<Self>> {
        let path = root.join(Self::FILE);
        let read = || {
            let Some(text) = unless_missing(std::fs::read(&path))? else { return Ok(None) };
            let record: Self =
                serde_json::from_slice(&text).context("it is damaged; start the node once to mend it")?;
            ensure!(
                record.version == FORMAT,
                "it has format {}, from a newer release; run that release",
                record.version
            );
            Ok(Some(record))
        };
        read().with_context(|| path.display().to_string())
    }

    /// The node runs without it, as on a full disk.
    pub(crate) async fn write(mut self, root: &Path) {
        let root = root.to_owned();
        let write = move || {
            let earlier = Self::read(&root).ok().flatten();
            // A start without `--rotate-certificates` leaves it the node's own all the same.
            self.own_kubeconfig = self.own_kubeconfig.take().or_else(|| earlier.as_ref()?.own_kubeconfig.clone());
            if earlier.as_ref() != Some(&self) {
                write_atomic(
                    &root.join(Self::FILE),
                    &serde_json::to_vec(&self)?,
                    WriteOptions::private(Durability::Content),
                )?;
            }
            io::Result::Ok(())
        };
        if let Err(error) = blocking(write).await {
            tracing::warn!(%error, "{} is not written, so `outrigger status` and `reset` need the node's flags", Self::FILE);
        }
    }
}
