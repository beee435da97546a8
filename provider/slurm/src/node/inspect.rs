//! What commands find out about a node's pods and volumes, whether or not the node is running.

use std::path::{Path, PathBuf};

use futures::{StreamExt, TryStreamExt};
use outrigger_contract::{Cause, ContainerReport, ContainerState, NodeIdentity, PodRef, Result};
use outrigger_fs::blocking;

use super::{Settings, Slurm};
use crate::paths::AtPath;
use crate::protocol::pod_folder::{PODS, PodFolder, make_private};
use crate::protocol::records::PodRecords;
use crate::protocol::requests::Request;

/// In `workDir` it holds all nodes' volumes. In a node's root folder it has an empty file for each that the node made.
pub(super) const VOLUMES: &str = "volumes";
const READS_AT_ONCE: usize = 16;

/// Names the node's folder of pods in `workDir`.
pub(super) fn folder_name(node: &NodeIdentity) -> String {
    let plain = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c), "_");
    format!("{}@{}", plain(&node.node), plain(&node.cluster))
}

impl Slurm {
    /// The pods that `node` has in `workDir`, each with its containers as its job last reported them.
    pub async fn list_pods(&self, node: &NodeIdentity) -> Result<Vec<(PodRef, Vec<ContainerReport>)>> {
        let (relay, pods_dir) =
            (&self.cluster.relay, &self.cluster.settings.work_dir.join(PODS).join(folder_name(node)));
        let read = async |pod: PodRef| {
            let records: PodRecords = relay.call(Request::Watch(PodFolder(pods_dir.join(pod.uid.as_str())))).await?;
            let queued = || ContainerReport::new("", ContainerState::Waiting(Some(Cause::new("Queued", ""))));
            let before_start = Vec::from_iter(records.submitted_job().map(|_| queued()));
            Ok((pod, records.status.map_or(before_start, |status| status.report.containers)))
        };
        let pods: Vec<PodRef> = relay.call(Request::ListPods(pods_dir.clone())).await?;
        futures::stream::iter(pods).map(read).buffered(READS_AT_ONCE).try_collect().await
    }
}

/// The folders in `workDir` of the volumes that the node with the backend's folder `root` has made.
#[expect(clippy::disallowed_methods, reason = "inside `blocking`")]
pub async fn list_volumes(root: &Path, settings: &Settings) -> Result<Vec<PathBuf>> {
    let (records, volumes) = (root.join(VOLUMES), settings.work_dir.join(VOLUMES));
    blocking(move || {
        let entries = records.read_dir().if_present(&records)?.into_iter().flatten();
        entries.map(|entry| Ok(volumes.join(entry.at(&records)?.file_name()))).collect()
    })
    .await
}

/// Records whether the node has the volume `name`.
#[expect(clippy::disallowed_methods, reason = "inside `blocking`")]
pub(super) async fn record_volume(root: &Path, name: &str, exists: bool) -> Result<()> {
    let (folder, file) = (root.join(VOLUMES), root.join(VOLUMES).join(name));
    blocking(move || match exists {
        true => make_private(&folder).and_then(|()| std::fs::write(&file, "").at(&file)),
        false => std::fs::remove_file(&file).if_present(&file).map(drop),
    })
    .await
}
