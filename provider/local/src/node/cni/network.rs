//! A network's configuration file.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`, or once as the node starts")]

use std::path::Path;

use outrigger_contract::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// A `.conflist`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    pub(super) name: String,
    pub(super) cni_version: String,
    pub(super) plugins: Vec<Plugin>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Plugin {
    #[serde(rename = "type")]
    pub(super) program: String,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

impl Plugin {
    pub(super) fn maps_ports(&self) -> bool {
        self.settings.get("capabilities").is_some_and(|capabilities| capabilities["portMappings"] == true)
    }
}

impl Network {
    /// A broken first file is an error: going on to the next would put pods on another network than was meant.
    pub(super) fn first_in(folder: &Path) -> Result<Self> {
        let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_configuration = |end: &std::ffi::OsStr| end == "conflist" || end == "conf" || end == "json";
        let path = files.filter(|path| path.extension().is_some_and(is_configuration)).min().ok_or_else(|| {
            let folder = folder.display();
            Error::retry(format!("no CNI configuration can be read in {folder}: add a .conflist, or set cniConfDir"))
        })?;
        Self::read(&path).map_err(|cause| Error::retry(format!("CNI configuration {}: {cause}", path.display())))
    }

    fn read(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let mut file: Value = serde_json::from_slice(&std::fs::read(path)?)?;
        if file.get("plugins").is_none() {
            file = json!({"name": file["name"], "cniVersion": file["cniVersion"], "plugins": [file]});
        }
        if file["cniVersion"].is_null() {
            file["cniVersion"] = "0.1.0".into();
        }
        let network: Self = serde_json::from_value(file)?;
        if network.plugins.is_empty() || network.plugins.iter().any(|plugin| plugin.program.contains('/')) {
            return Err("it needs at least one plugin, and each type must be a plain file name".into());
        }
        Ok(network)
    }
}
