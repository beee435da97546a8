//! What a backend is opened with.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use outrigger_contract::{Error, Result};
use outrigger_tunnel::Cluster;
use serde::de::DeserializeOwned;

/// What the command line says to a backend.
#[derive(Debug)]
pub struct Setup {
    pub(crate) node_name: String,
    pub(crate) root_dir: PathBuf,
    pub(crate) settings_file: Option<PathBuf>,
    pub(crate) network: NetworkOffer,
    /// Another replica, with another root folder, may have served the node until now.
    #[cfg_attr(not(feature = "slurm"), allow(dead_code))]
    pub(crate) has_standby: bool,
}

/// The cluster's network, which a backend may take for its pods.
#[derive(Default)]
pub(crate) struct NetworkOffer {
    /// `None` where no node runs. The wrapper keeps [`Setup`] unwind safe, as it was released.
    pub(crate) cluster: Option<AssertUnwindSafe<Arc<dyn Cluster>>>,
    /// Whether pods join it unless the settings say otherwise.
    pub(crate) is_default: bool,
    pub(crate) is_taken: AtomicBool,
}

impl NetworkOffer {
    #[cfg(any(feature = "local", feature = "remote"))]
    pub(crate) fn take(&self) -> Option<Arc<dyn Cluster>> {
        self.is_taken.store(true, std::sync::atomic::Ordering::Relaxed);
        self.cluster.as_ref().map(|cluster| cluster.0.clone())
    }
}

impl fmt::Debug for NetworkOffer {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.debug_struct("NetworkOffer").finish_non_exhaustive()
    }
}

impl Setup {
    pub(crate) fn new(node_name: String, root_dir: PathBuf, settings_file: Option<PathBuf>) -> Self {
        Self { node_name, root_dir, settings_file, network: NetworkOffer::default(), has_standby: false }
    }

    /// The node's name.
    pub fn node_name(&self) -> &str {
        &self.node_name
    }

    /// The node's folder, which no other process uses. Keep your state in a folder of your own inside it.
    pub fn root_dir(&self) -> &Path {
        &self.root_dir
    }

    /// The file given as `--provider-config`, in JSON or YAML, or the defaults if there is none.
    pub fn settings<T: DeserializeOwned + Default>(&self) -> Result<T> {
        let read = |path| {
            super::settings::read(path).map_err(|error| Error::rejected(format!("{error:#}")).with_source(error))
        };
        self.settings_file.as_deref().map_or_else(|| Ok(T::default()), read)
    }
}
