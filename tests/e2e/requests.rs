//! What a node asks of the API server, by the server's own audit log.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_node_reads_only_its_pods_objects_and_when_idle_only_renews_its_lease),
        test!(one_watch_serves_all_remote_pods),
    ]
}

/// Such as `patch leases NAME`, for each request in the log so far.
fn requests(log: &Path) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(log)?;
    let entries = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let line = |entry: Value| {
        let parts = [&entry["verb"], &entry["objectRef"]["resource"], &entry["objectRef"]["name"]];
        parts.iter().filter_map(|part| part.as_str()).collect::<Vec<_>>().join(" ")
    };
    Ok(entries.filter(|entry| entry["stage"] == "RequestReceived").map(line).collect())
}

/// A cluster, and its log of the requests of one group of users.
async fn audited(group: &str) -> Result<(Cluster, PathBuf)> {
    let folder = scratch("audit");
    let (policy, log) = (folder.join("policy.json"), folder.join("log"));
    let rules = json!([{"level": "Metadata", "userGroups": [group]}]);
    std::fs::write(&policy, json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}).to_string())?;
    let flags = [format!("--audit-policy-file={}", policy.display()), format!("--audit-log-path={}", log.display())];
    Ok((Cluster::private(&[&flags[0], &flags[1]]).await?, log))
}

async fn one_watch_serves_all_remote_pods() -> Result<()> {
    const PODS: usize = 8;
    let (far, log) = audited("tenants").await?;
    let worker = far.node(Backend::Mock).start().await?;
    let tenant = Tenant::open(&far, &worker).await?;
    let node = tenant.node(shared().await?).start().await?;
    node.case(async |c| {
        for number in 0..PODS {
            c.start_ready(&format!("p{number}"), c.spec([c.sh(IDLE)])).await?;
        }
        let all = requests(&log)?;
        let count = |start: &str| all.iter().filter(|request| request.starts_with(start)).count();
        // A watch is renewed after some minutes, and a pod that it is slow to show is read.
        assert!(
            count("create pods") >= PODS && (1..4).contains(&count("watch pods")) && count("get pods") < PODS,
            "{all:?}"
        );
        Ok(())
    })
    .await?;
    tenant.emptied().await
}

async fn a_node_reads_only_its_pods_objects_and_when_idle_only_renews_its_lease() -> Result<()> {
    let (cluster, log) = audited("system:nodes").await?;
    let node = cluster.node(Backend::Local).start().await?;
    let renewal = format!("patch leases {}", node.name);
    let test = async |c: &Case| {
        for name in ["used", "unused"] {
            c.create("secrets", name, json!({"stringData": {"k": "v"}})).await?;
        }
        let spec = c.spec([c.sh(IDLE).mounting()]).volume(json!({"secret": {"secretName": "used"}}));
        c.start_ready("p", spec).await?;
        c.event("p", "Started").await?;

        let busy = requests(&log)?.len();
        let renewals = |all: &Vec<String>| all[busy..].iter().filter(|request| **request == renewal).count();
        let all = until("two renewals", async || requests(&log), |all| renewals(all) >= 2).await?;
        let others: Vec<_> = all[busy..].iter().filter(|it| **it != renewal && !it.starts_with("watch ")).collect();
        assert_eq!(others, [""; 0]);
        let of_secrets: BTreeSet<_> = all.iter().map(String::as_str).filter(|it| it.contains(" secrets")).collect();
        assert_eq!(of_secrets, ["list secrets used", "watch secrets used"].into());
        Ok(())
    };
    node.case(test).await
}
