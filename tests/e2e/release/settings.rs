//! Every released setting of each backend is still taken.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::for_each_release;
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![test!(a_node_starts_with_every_setting).needs_root("one of the files has `network: cni`")]
}

/// Every file sets the capacity in pods to this.
const PODS: &str = "17";

async fn a_node_starts_with_every_setting() -> Result<()> {
    for_each_release("settings.json", async |file| {
        let by_backend: BTreeMap<String, Vec<Value>> = serde_json::from_slice(&fs::read(file)?)?;
        for (backend, files) in &by_backend {
            for settings in files {
                start(backend, settings).await.with_context(|| format!("the settings of {backend}"))?;
            }
            // Taking a key means something only while an unknown one is refused.
            let refusal = start(backend, &files[0].clone().with(json!({"noSuchKey": true}))).await.err();
            ensure!(refusal.is_some_and(|error| format!("{error:#}").contains("noSuchKey")), "{backend} takes any key");
        }
        Ok(())
    })
    .await
}

/// Waits until a node with these settings has registered. That needs no login host, and `slurm` is given a closed port.
async fn start(backend: &str, settings: &Value) -> Result<()> {
    let (folder, name) = (scratch("settings"), format!("settings-{}", free_port()));
    let text = settings.to_string().replace("NODE", &name).replace("FOLDER", &folder.to_string_lossy());
    fs::write(folder.join("settings.json"), text.replace("PROGRAM", *BINARY))?;
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "loopback"}]});
    fs::create_dir(folder.join("net.d"))?;
    fs::write(folder.join("net.d/10-pods.conflist"), network.to_string())?;
    symlink(Path::new(&hpc::tool("")).with_file_name("cni"), folder.join("cni"))?;
    let cluster = shared().await?;
    let node = cluster.node(Backend::Mock).name(&name).flag(format!("--provider={backend}"));
    let node = node.env("PATH", format!("{}:{}", hpc::tool(""), std::env::var("PATH")?));
    let node = node.flag(format!("--provider-config={}/settings.json", folder.display())).spawn().await?;
    let pods = async || cluster.kubectl(&["get", "node", &name, "-ojsonpath={.status.capacity.pods}"]).await;
    Program::wait_until(&[&node.program], async || pods().await.is_ok_and(|count| !count.is_empty())).await?;
    // `slurm` has a capacity of its own only once it has reached its cluster.
    ensure!(backend == "slurm" || pods().await? == PODS, "the capacity is not {PODS} pods");
    Ok(())
}
