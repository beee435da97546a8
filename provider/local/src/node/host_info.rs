//! How containers would be made on this machine, for `outrigger doctor`.

use outrigger_contract::Result;

use crate::node::cdi;
use crate::node::host::Host;
use crate::node::process;
use crate::node::settings::Settings;

/// What this machine offers this process for running containers.
#[derive(Debug)]
#[non_exhaustive]
pub struct HostInfo {
    /// Whether pods need a user namespace.
    pub rootless: bool,
    /// How many users containers can have.
    pub users: u32,
    /// Why there are no subordinate ids, and the remedy.
    pub subordinate_ids_refusal: Option<&'static str>,
    /// The version of cgroups, if pods can get their own.
    pub cgroup_version: Option<u8>,
    /// Whether those cgroups lack the CPU controller.
    pub lacks_cpu_controller: bool,
    /// Each resource that CDI files describe, and how many devices of it there are.
    pub devices: Vec<(String, usize)>,
    /// What is wrong with CDI files or their devices.
    pub device_problems: Vec<String>,
}

/// Looks at the machine as a node does at its start. Blocks.
pub fn probe_host(settings: &Settings) -> Result<HostInfo> {
    let Host { rootless, ids, cgroup, .. } = Host::probe(settings)?;
    let catalog = cdi::Catalog::read(&cdi::files(&settings.cdi_spec_dirs));
    let (missing, mut device_problems) = (catalog.missing_files(), catalog.problems.clone());
    device_problems.extend(missing);
    Ok(HostInfo {
        rootless,
        users: ids.users,
        subordinate_ids_refusal: process::refusal(),
        cgroup_version: cgroup.as_ref().map(|cgroup| if cgroup.unified() { 2 } else { 1 }),
        lacks_cpu_controller: cgroup.is_some_and(|cgroup| cgroup.lacks_cpu()),
        devices: catalog.counts().collect(),
        device_problems,
    })
}
