//! Pods as jobs of a real Slurm, run by an ordinary account that the node reaches through ssh.

mod faults;
mod files;
mod gangs;
mod images;
mod queue;
mod registry_front;
mod runtimes;
mod site_rules;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::harness::hpc::Site;
use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    let all = faults::tests().into_iter().chain(files::tests()).chain(queue::tests()).chain(runtimes::tests());
    let all = all.chain(gangs::tests()).chain(site_rules::tests());
    let all = all.chain(images::tests()).chain([test!(a_stateful_set_keeps_its_data_in_the_work_folder)]);
    all.map(|test| test.needs_root("slurmd and sshd switch to the account that runs the jobs")).collect()
}

/// Runs `test`, then deletes its pods and checks that the site has nothing left of them.
async fn on(site: &Site, node: &Node, test: impl AsyncFnOnce(&Case) -> Result<()>) -> Result<()> {
    node.case(async |c| {
        // While the agent is still being copied, the node may register with the default capacity.
        let is_surveyed = |node: &Value| node["status"]["capacity"]["nvidia.com/gpu"].is_string();
        until("the site's capacity", async || c.get(&c.node_path()).await, is_surveyed).await?;
        test(c).await
    })
    .await?;
    site.emptied().await
}

async fn a_stateful_set_keeps_its_data_in_the_work_folder() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.flag("--provision-volumes").start().await?;
    on(&site, &node, async |c| {
        crate::stateful::a_replaced_member_finds_its_data(c).await?;
        let volumes = || entries(site.path("home/work/volumes"));
        assert_eq!(volumes()?.len(), 3);
        c.delete("statefulsets/store").await?;
        c.delete("persistentvolumeclaims").await?;
        until("the data to go", async || volumes(), Vec::is_empty).await.map(drop)
    })
    .await
}

fn entries(folder: PathBuf) -> Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn pod_folder(site: &Site, pod: &Pod) -> Result<PathBuf> {
    site.pod_folders().into_iter().find(|folder| folder.ends_with(pod.uid())).context("the pod has no folder")
}

/// A field of `squeue` for each job that the pod has had.
async fn jobs(site: &Site, pod: &Pod, field: &str) -> Result<String> {
    site.slurm("squeue", &["-h", "-t", "all", "-n", &format!("outrigger-{}", pod.uid()), "-o", field]).await
}

fn in_partition(name: &str) -> Value {
    json!({"annotations": {"slurm.outrigger/partition": name}})
}

/// What the container `main` is told while it waits.
fn message(pod: &Pod) -> &str {
    pod.container("main")["state"]["waiting"]["message"].as_str().unwrap_or_default()
}

/// A pod that has the site's folder `data` at `/v`.
fn with_data(site: &Site, c: &Case, script: &str) -> Value {
    c.spec([c.sh(script).mounting()]).volume(json!({"hostPath": {"path": site.path("home/data")}}))
}
