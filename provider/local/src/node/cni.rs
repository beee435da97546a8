//! Gives a pod's network namespace its interface and addresses by running a chain of CNI plugins.

mod network;
mod plugin;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use outrigger_contract::k8s::ContainerPort;
use outrigger_contract::{Error, PodRef, Result};
use outrigger_fs::{blocking, unless_missing};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::network::Network;

const INTERFACE: &str = "eth0";
const RECORD_VERSION: u32 = 1;

/// The node's pod network.
#[derive(Clone, Debug)]
pub(crate) struct Cni {
    network: Network,
    bin_dir: PathBuf,
}

/// All that undoing an attachment takes, even after the node's configuration has changed.
///
/// It is the first line of a record file. The second is the chain's result, once it has one.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attachment {
    version: u32,
    pod: PodRef,
    network: Network,
    bin_dir: PathBuf,
    port_mappings: Vec<Value>,
}

impl Cni {
    /// Takes the first configuration in `conf_dir` by name, and checks that its plugins are in `bin_dir`.
    #[expect(clippy::disallowed_methods, reason = "called through `blocking`, or once as the node starts")]
    pub(crate) fn load(conf_dir: &Path, bin_dir: &Path) -> Result<Self> {
        let network = Network::first_in(conf_dir)?;
        if let Some(missing) = network.plugins.iter().find(|plugin| !bin_dir.join(&plugin.program).is_file()) {
            return Err(Error::retry(format!(
                "CNI plugin {:?} is not in {}: install it, or set cniBinDir",
                missing.program,
                bin_dir.display()
            )));
        }
        Ok(Self { network, bin_dir: bin_dir.to_owned() })
    }

    /// Whether a plugin of the chain forwards a `hostPort`.
    pub(crate) fn supports_port_mappings(&self) -> bool {
        self.network.plugins.iter().any(network::Plugin::maps_ports)
    }

    /// Attaches `netns`, and returns its addresses. What an earlier or a failed call left behind is undone.
    ///
    /// If this is dropped, [`del`](Self::del) undoes what it has done.
    pub(crate) async fn add(
        &self,
        pod: &PodRef,
        netns: &Path,
        ports: &[ContainerPort],
        record: &Path,
    ) -> Result<Vec<IpAddr>> {
        self.del(pod, record, Some(netns)).await?;
        let attachment = self.attachment(pod, ports);
        append_line(record, json!(attachment), true).await?;
        let added = attachment.add(netns, record).await;
        if added.is_err()
            && let Err(error) = self.del(pod, record, Some(netns)).await
        {
            tracing::warn!(pod = %pod.uid, %error, "a failed network attachment will be undone later");
        }
        added
    }

    fn attachment(&self, pod: &PodRef, ports: &[ContainerPort]) -> Attachment {
        Attachment {
            version: RECORD_VERSION,
            pod: pod.clone(),
            network: self.network.clone(),
            bin_dir: self.bin_dir.clone(),
            port_mappings: ports.iter().filter_map(port_mapping).collect(),
        }
    }

    /// Undoes what `record` tells of, then deletes it. Pass `netns` while the namespace still exists.
    pub(crate) async fn del(&self, pod: &PodRef, record: &Path, netns: Option<&Path>) -> Result<()> {
        let unusable = |error| record_error(record, error);
        let Some(text) = unless_missing(tokio::fs::read(record).await).map_err(unusable)? else { return Ok(()) };
        let mut lines = text.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
        let first: Value = lines.next().and_then(|line| serde_json::from_slice(line).ok()).unwrap_or_default();
        if first["version"].as_u64() > Some(RECORD_VERSION.into()) {
            return Err(record_error(record, "a newer version of Outrigger wrote it"));
        }
        // A torn or garbled record may stand for an address, and plugins accept a DEL of what they never added.
        let attachment = serde_json::from_value(first).unwrap_or_else(|_| self.attachment(pod, &[]));
        attachment.del(netns, lines.next().and_then(|line| serde_json::from_slice(line).ok())).await?;
        unless_missing(tokio::fs::remove_file(record).await).map(drop).map_err(unusable)
    }
}

impl Attachment {
    async fn add(&self, netns: &Path, record: &Path) -> Result<Vec<IpAddr>> {
        let mut result = None;
        for plugin in &self.network.plugins {
            let output = plugin::run(self, plugin, "ADD", Some(netns), result.as_ref()).await?;
            result = Some(serde_json::from_slice(&output).map_err(|error| {
                Error::retry(format!("CNI plugin {:?} gave a result that is not JSON: {error}", plugin.program))
            })?);
        }
        let result = result.unwrap_or_default();
        let addresses = addresses(&result);
        append_line(record, result, false).await?;
        if addresses.is_empty() {
            let name = &self.network.name;
            return Err(Error::retry(format!("CNI network {name:?} gave {INTERFACE} no address: check its ipam")));
        }
        Ok(addresses)
    }

    /// Runs every plugin even if one fails, so that a broken one does not hold on to the address.
    async fn del(&self, netns: Option<&Path>, result: Option<Value>) -> Result<()> {
        let mut outcome = Ok(());
        for plugin in self.network.plugins.iter().rev() {
            outcome = outcome.and(plugin::run(self, plugin, "DEL", netns, result.as_ref()).await.map(drop));
        }
        outcome
    }
}

fn port_mapping(port: &ContainerPort) -> Option<Value> {
    Some(json!({
        "hostPort": port.host_port.filter(|port| *port > 0)?,
        "containerPort": port.container_port,
        "protocol": port.protocol.as_deref().unwrap_or("TCP").to_ascii_lowercase(),
        "hostIP": port.host_ip.as_deref().unwrap_or_default(),
    }))
}

/// The first address of each family on the pod's interface, IPv4 first. A pod's status takes no more.
fn addresses(result: &Value) -> Vec<IpAddr> {
    let on_interface = |ip: &&Value| {
        ip["interface"].as_u64().is_none_or(|index| result["interfaces"][index as usize]["name"] == INTERFACE)
    };
    let listed = result["ips"].as_array().into_iter().flatten().filter(on_interface).map(|ip| &ip["address"]);
    // Results before version 0.3 have no list.
    let cidrs = listed.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]);
    let mut addresses: Vec<IpAddr> = cidrs.filter_map(|cidr| cidr.as_str()?.split('/').next()?.parse().ok()).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses.dedup_by_key(|address| address.is_ipv6());
    addresses
}

/// Only the first line makes the file, and is synced.
#[expect(clippy::disallowed_methods, reason = "inside `blocking`")]
async fn append_line(record: &Path, value: Value, is_first: bool) -> Result<()> {
    let path = record.to_owned();
    let written = blocking(move || {
        let mut file = std::fs::File::options().append(true).create(is_first).open(path)?;
        file.write_all(format!("{value}\n").as_bytes())?;
        if is_first { file.sync_all() } else { Ok(()) }
    });
    written.await.map_err(|error| record_error(record, error))
}

fn record_error(record: &Path, cause: impl std::fmt::Display) -> Error {
    Error::retry(format!("cannot use the network record {}: {cause}", record.display()))
}
