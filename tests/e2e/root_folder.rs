//! A root folder that an earlier release wrote is still understood.
//!
//! It is recorded as `release.rs` describes.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::harness::*;
use crate::release::{Placeholders, for_each_release, start_bound, to_record};

const FIXTURE: &str = "root-folder";

/// Each pod's name, restart policy and script.
const PODS: [(&str, &str, &str); 3] = [
    ("failed", "Never", "echo out; echo -n why > /dev/termination-log; exit 42"),
    ("retried", "OnFailure", "[ -e /v/ran ] && echo second && exit; touch /v/ran; echo first; exit 7"),
    ("running", "Never", "echo up; sleep 3600"),
];

pub(crate) fn tests() -> Vec<Test> {
    vec![test!(every_kept_root_folder_opens)]
}

async fn every_kept_root_folder_opens() -> Result<()> {
    if let Some(fixture) = to_record(FIXTURE)? {
        record(&fixture).await?;
    }
    for_each_release(FIXTURE, open).await
}

async fn own_node() -> Result<Node> {
    shared().await?.node(Backend::Local).setting("network", json!("none")).start().await
}

/// Keeps a folder as a power cut would leave it, without images and containers' files.
async fn record(fixture: &Path) -> Result<()> {
    let node = own_node().await?;
    node.exclusive_case(async |c, _| {
        let mut pods = Vec::new();
        for (name, policy, script) in PODS {
            pods.push(c.start(name, c.spec([c.sh(script).mounting()]).scratch().restarting(policy)).await?);
        }
        tokio::try_join!(c.ended("failed"), c.ended("retried"), c.logged("running", "main", "up"))?;
        node.program.kill().await;
        let is_record = |path: &Path| !path.iter().any(|part| part == "images" || part == "layer");
        let mut placeholders = Placeholders::new(&node, &pods)?;
        // Pods' cgroups are below the node's, which is this machine's own.
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let paths = own.lines().filter_map(|line| line.splitn(3, ':').nth(2)).filter(|path| *path != "/");
        placeholders.0.extend(paths.map(|path| (format!("{path}/outrigger-"), "/outrigger-".to_owned())));
        placeholders.record(&node.root, fixture, is_record)
    })
    .await
}

async fn open(fixture: &Path) -> Result<()> {
    let node = own_node().await?;
    node.exclusive_case(async |c, _| {
        node.program.kill().await;
        let mut pods = Vec::new();
        for (name, policy, _) in PODS {
            // All that is checked below must come from the folder.
            let spec = c.spec([c.sh("echo ran again").mounting()]).scratch().restarting(policy);
            pods.push(start_bound(c, name, spec).await?);
        }
        let placeholders = Placeholders::new(&node, &pods)?;
        fs::remove_dir_all(&node.root)?;
        placeholders.restore(fixture, &node.root)?;
        node.program.start().await?;

        let failed = c.ended("failed").await?;
        assert_eq!((&failed.end("main")["exitCode"], &failed.end("main")["message"]), (&json!(42), &json!("why")));
        assert_eq!(c.log("failed", "main").await?, "out\n");
        let retried = c.ended("retried").await?;
        assert_eq!((retried.phase(), retried.restarts("main")), ("Succeeded", 1));
        assert_eq!(retried.container("main")["lastState"]["terminated"]["exitCode"], 7);
        assert_eq!(
            [c.logs("retried", &["--previous"]).await?, c.log("retried", "main").await?],
            ["first\n", "second\n"]
        );
        assert_eq!(c.ended("running").await?.end("main")["reason"], "ContainerStatusUnknown");
        assert_eq!(c.log("running", "main").await?, "up\n");
        Ok(())
    })
    .await
}
