//! What a backend is opened with.

use std::path::{Path, PathBuf};

use outrigger_contract::{Error, Result};
use serde::de::DeserializeOwned;

/// What the command line says to a backend.
#[derive(Debug)]
pub struct Setup {
    pub(crate) node_name: String,
    pub(crate) root_dir: PathBuf,
    pub(crate) settings_file: Option<PathBuf>,
}

impl Setup {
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
