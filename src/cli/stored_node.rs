//! Finds the node of this machine that a command is about.

#![expect(clippy::disallowed_methods, reason = "runs before threads start")]

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use clap::ValueEnum;
use outrigger_contract::NodeIdentity;

use super::backends::BackendName;
use super::commands::node::dns_name;
use crate::config::Setup;
use crate::node::{NodeRecord, RootDir};

pub(crate) const DEFAULT_NAME: &str = "virtual-kubelet";

#[derive(clap::Args)]
pub(crate) struct NodeSelection {
    /// The node's name, which gives its default root folder [default: this account's only node, else virtual-kubelet]
    #[arg(long, value_name = "NAME", env = "DEFAULT_NODE_NAME", value_parser = dns_name)]
    nodename: Option<String>,
    /// The node's root folder.
    #[arg(long, value_name = "DIR")]
    root_dir: Option<PathBuf>,
    /// The node's backend [default: the one that it last ran with, else local]
    #[arg(long, value_enum)]
    provider: Option<BackendName>,
    /// The backend's settings [default: those that it last ran with]
    #[arg(long, value_name = "FILE")]
    provider_config: Option<PathBuf>,
}

/// A root folder, and what is known of its node.
pub(crate) struct StoredNode {
    pub(crate) backend: BackendName,
    pub(crate) setup: Setup,
    /// Known once the node has reached its cluster.
    pub(crate) identity: Option<NodeIdentity>,
    pub(crate) record: Option<NodeRecord>,
}

impl StoredNode {
    /// Blocks.
    #[cfg(feature = "local")]
    pub(crate) fn has_images(&self) -> bool {
        self.setup.settings_file.is_some() || self.setup.root_dir.join("local").exists()
    }
}

impl NodeSelection {
    /// Blocks.
    pub(crate) fn find(&self) -> Result<StoredNode> {
        let root = match (&self.root_dir, &self.nodename) {
            (Some(root), _) => std::path::absolute(root)?,
            (None, Some(name)) => RootDir::default_path(name),
            (None, None) => RootDir::default_path(only_node().as_deref().unwrap_or(DEFAULT_NAME)),
        };
        let (identity, record) = (RootDir::owner(&root), NodeRecord::read(&root)?);
        let recorded = record.as_ref().map(|it| &it.node).or(identity.as_ref().map(|it| &it.node));
        let name = recorded.or(self.nodename.as_ref()).map_or(DEFAULT_NAME, String::as_str).to_owned();
        let backend = match (self.provider, &record) {
            (Some(backend), _) => backend,
            (None, Some(NodeRecord { provider, .. })) => BackendName::from_str(provider, false)
                .map_err(|_| anyhow!("node {name} has the backend {provider}, which this program lacks"))?,
            (None, None) => BackendName::Local,
        };
        let settings = self.provider_config.clone().or_else(|| record.as_ref()?.provider_config.clone());
        Ok(StoredNode { backend, setup: Setup::new(name, root, settings), identity, record })
    }

    /// The same for a node that has run. Blocks.
    pub(crate) fn find_existing(&self) -> Result<StoredNode> {
        let node = self.find()?;
        let root = node.setup.root_dir.display();
        if node.identity.is_none() && node.record.is_none() {
            let names = default_nodes();
            ensure!(names.is_empty(), "no node has run in {root}: pass --nodename with one of {}", names.join(", "));
            bail!("no node has run in {root}: pass --root-dir, or run this as the node's user");
        }
        // Release 0.1 did not record it, and the wrong backend would find no pods.
        let is_known = node.record.is_some() || self.provider.is_some() || node.setup.root_dir.join("local").exists();
        ensure!(is_known, "{root} does not say what its backend is: pass --provider and --provider-config");
        Ok(node)
    }
}

/// The nodes that have their root folder in the default place.
pub(crate) fn default_nodes() -> Vec<String> {
    let folders = RootDir::default_parent().read_dir().into_iter().flatten().flatten();
    let has_run = |root: &PathBuf| root.join(NodeRecord::FILE).exists() || RootDir::owner(root).is_some();
    let mut names: Vec<_> =
        folders.filter(|it| has_run(&it.path())).flat_map(|it| it.file_name().into_string()).collect();
    names.sort();
    names
}

fn only_node() -> Option<String> {
    <[String; 1]>::try_from(default_nodes()).ok().map(|[name]| name)
}
