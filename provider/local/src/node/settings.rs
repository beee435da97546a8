//! The settings of `local`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use outrigger_contract::{Cause, Error, Result, quantity};
use serde::{Deserialize, Serialize};

use crate::protocol::log_files::Rotation;

/// The network that pods get, unless they ask for `hostNetwork`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Network {
    /// The machine's own. Ports can collide, and pods reach the machine's loopback.
    #[default]
    Host,
    /// One of their own, with loopback only.
    None,
    /// One of their own, set up by CNI plugins. Needs root.
    Cni,
    /// One of their own, with an address in the cluster. It reaches Services, and needs no root.
    Cluster,
}

/// What the handler of a RuntimeClass can stand for.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum HandlerRuntime {
    Local,
}

/// The runtime that `handlers` gives for the handler of a RuntimeClass. `runc` is `default` unless it is listed.
pub fn runtime_of_handler<T: Copy>(handlers: &BTreeMap<String, T>, handler: &str, default: T) -> Result<T> {
    handlers.get(handler).copied().or((handler == "runc").then_some(default)).ok_or_else(|| {
        let remedy = "add it to runtimeHandlers in the node's provider settings";
        Error::retry(format!("no runtime for {handler:?} is configured: {remedy}")).with_reason(Cause::FAILED_SANDBOX)
    })
}

/// The provider's settings file.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The network that pods get, if not the node's default.
    pub network: Option<Network>,
    /// The folder whose first CNI configuration is used.
    pub cni_conf_dir: PathBuf,
    /// The folder of the CNI plugins.
    pub(crate) cni_bin_dir: PathBuf,
    /// Whether pods may mount any path of the machine.
    pub(crate) allow_host_path: bool,
    /// Whether pods may use the machine's network where they would have their own.
    pub(crate) allow_host_network: bool,
    /// Whether containers may be privileged, which gives them the machine.
    pub(crate) allow_privileged: bool,
    /// Whether pods may see and signal the machine's processes.
    #[serde(rename = "allowHostPID")]
    pub(crate) allow_host_pid: bool,
    /// Whether pods may use the machine's shared memory and message queues.
    #[serde(rename = "allowHostIPC")]
    pub(crate) allow_host_ipc: bool,
    /// Whether pods may run the machine's own programs, as `image: host`.
    pub allow_host_image: bool,
    /// The node's capacity in pods.
    pub(crate) max_pods: u32,
    /// Where images are kept, if not in the root folder. Several nodes of one user may share it.
    pub image_dir: Option<PathBuf>,
    /// The size at which a container's log goes on in a new file, as a quantity.
    pub container_log_max_size: String,
    /// How many files of a container's log are kept.
    pub container_log_max_files: u32,
    /// Registries and the collection of unused images.
    pub images: outrigger_image::Settings,
    /// Without root, whether containers' users are the account's subordinate ids, if it has any.
    pub subordinate_ids: bool,
    /// The folders of the CDI files whose devices the node offers. A later folder wins.
    pub cdi_spec_dirs: Vec<PathBuf>,
    /// The handlers of RuntimeClasses that the node runs, beside `runc`.
    pub(crate) runtime_handlers: BTreeMap<String, HandlerRuntime>,
    /// The folder of the seccomp profiles of type `Localhost`.
    pub seccomp_profile_dir: PathBuf,
    /// Without root, whether pods get cgroups where the node's own is writable. Not a key of the file.
    #[serde(skip)]
    pub delegated_cgroup: bool,
    /// Device files that work where a `hostPath` mounts them, given no device cgroup. Not a key of the file.
    #[serde(skip)]
    pub devices: Vec<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            network: None,
            cni_conf_dir: "/etc/cni/net.d".into(),
            cni_bin_dir: "/opt/cni/bin".into(),
            allow_host_path: false,
            allow_host_network: false,
            allow_privileged: false,
            allow_host_pid: false,
            allow_host_ipc: false,
            allow_host_image: false,
            max_pods: 110,
            image_dir: None,
            container_log_max_size: "10Mi".into(),
            container_log_max_files: 5,
            images: outrigger_image::Settings::default(),
            subordinate_ids: true,
            cdi_spec_dirs: vec!["/etc/cdi".into(), "/var/run/cdi".into()],
            runtime_handlers: BTreeMap::new(),
            seccomp_profile_dir: "/var/lib/kubelet/seccomp".into(),
            delegated_cgroup: true,
            devices: Vec::new(),
        }
    }
}

impl Settings {
    /// The network that pods get.
    pub fn network(&self) -> Network {
        self.network.unwrap_or_default()
    }

    pub(crate) fn rotation(&self) -> Result<Rotation> {
        let max_bytes = quantity::units(&self.container_log_max_size)
            .map_err(|error| Error::rejected(format!("containerLogMaxSize: {error}")))?;
        if max_bytes == 0 || self.container_log_max_files < 2 {
            return Err(Error::rejected("containerLogMaxSize must be above 0, and containerLogMaxFiles at least 2"));
        }
        Ok(Rotation { max_bytes, max_files: self.container_log_max_files })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> serde_json::Result<Settings> {
        serde_json::from_str(text)
    }

    #[test]
    fn keys_are_spelled_as_in_a_pod() {
        let settings = read(r#"{"allowHostPID": true, "allowHostIPC": true, "network": "none"}"#).unwrap();
        assert!(settings.allow_host_pid && settings.allow_host_ipc && settings.network() == Network::None);
        assert!(read(r#"{"allowHostPid": true}"#).unwrap_err().to_string().contains("allowHostPid"));
    }

    #[test]
    fn a_log_limit_that_keeps_nothing_is_refused() {
        assert_eq!(Settings::default().rotation(), Ok(Rotation { max_bytes: 10 << 20, max_files: 5 }));
        for bad in
            [r#"{"containerLogMaxSize": "0"}"#, r#"{"containerLogMaxSize": "1MB"}"#, r#"{"containerLogMaxFiles": 1}"#]
        {
            assert!(read(bad).unwrap().rotation().is_err(), "{bad}");
        }
    }
}
