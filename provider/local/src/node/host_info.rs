//! How containers would be made on this machine, for `outrigger doctor`.

use std::path::PathBuf;

use outrigger_contract::Result;

use crate::node::host::Host;

/// What this machine offers this process for running containers.
#[derive(Debug)]
#[non_exhaustive]
pub struct HostInfo {
    /// Whether pods need a user namespace.
    pub rootless: bool,
    /// The version of cgroups, if pods can get their own.
    pub cgroup_version: Option<u8>,
    /// `runc` or `crun`, where the built-in runtime cannot be used.
    pub runtime: Option<PathBuf>,
}

/// Looks at the machine as a node does at its start. Fails if there is no runtime.
pub fn probe_host() -> Result<HostInfo> {
    let Host { rootless, cgroup, runtime, .. } = Host::probe()?;
    Ok(HostInfo { rootless, cgroup_version: cgroup.map(|cgroup| if cgroup.unified() { 2 } else { 1 }), runtime })
}
