//! Many mock nodes in one process: a burst of pods on them, and the adoption of Nodes beside the API server alone.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::Options;
use crate::api::{self, Api, Event};
use crate::api_server_limit::{TIME, WRITERS};
use crate::cluster::{self, Cluster, NodeKind};
use crate::figures::{Figure, Run};
use crate::heartbeats::{self, LEASES, Status};
use crate::measure::Target;
use crate::suites::medians;
use crate::table::{Column, Table};

/// Each size has a cluster of its own, which is thrown away with the pods in it.
pub(crate) async fn bursts(options: &Options, stop: &CancellationToken) -> Result<Table> {
    let (mut columns, mut versions) = (Vec::new(), String::new());
    for pods in [options.mock_pods, options.fleet_pods] {
        let mut column = Column::new(format!("{pods} pods"));
        let run = async |cluster: &mut Cluster<'_>| {
            cluster.start_node(NodeKind::Fleet).await?;
            let (target, kubelet) = (cluster.target()?, cluster.kubelet_api().await?);
            column.add(
                heartbeats::during(&cluster.namespace.api, target.nodes.len(), burst(&target, &kubelet, pods)).await?,
            );
            cluster.versions().await
        };
        versions = cluster::with(options, stop, run).await?;
        columns.insert(0, column);
    }
    let Options { fleet_nodes, lease_seconds, .. } = options;
    let sizes = format!("{fleet_nodes} mock nodes in one process, with leases of {lease_seconds} s. One run.");
    Ok(Table { title: "fleet".into(), sizes, versions, columns })
}

async fn burst(target: &Target<'_>, kubelet: &Api, pods: u32) -> Result<Run> {
    let mut burst = target.burst(pods).await?;
    target.hold(&mut burst).await?;
    let Some(processes) = &target.processes else { return Ok(burst.run) };
    let usage = processes.usage()?;
    burst.run.extend([(Figure::Memory, usage.memory_kib / 1024.0), (Figure::PeakMemory, usage.peak_kib / 1024.0)]);

    let count = async |path: String, marker: &str| {
        let text = kubelet.get(&path).await?;
        anyhow::Ok(String::from_utf8_lossy(&text).matches(marker).count())
    };
    let scrape = |node| count(format!("/metrics/nodes/{node}/metrics/resource"), "\npod_cpu_usage_seconds_total");
    let scrapes = stream::iter(&target.nodes).map(scrape).buffer_unordered(WRITERS);
    let scraped = scrapes.try_fold(0, async |sum, pods| Ok(sum + pods)).await?;
    burst.run.insert(Figure::ScrapeCpu, processes.usage()?.cpu_seconds - usage.cpu_seconds);
    let listed = count("/pods".into(), r#""kind":"Pod","#).await?;
    let summarized = count("/stats/summary".into(), r#""podRef""#).await?;
    ensure!(
        [scraped, listed, summarized] == [pods as usize; 3],
        "the routes show {scraped}, {listed} and {summarized} pods"
    );
    burst.run.insert(Figure::PeakMemoryWithReads, processes.usage()?.peak_kib / 1024.0);
    Ok(burst.run)
}

/// Each run of each has a new cluster, whose Nodes exist before the clock starts.
pub(crate) async fn adoption(options: &Options, stop: &CancellationToken) -> Result<Table> {
    let (mut columns, mut versions) = (["mock", "API server alone"].map(Column::new), String::new());
    for _ in 0..options.runs {
        for (column, has_node) in columns.iter_mut().zip([true, false]) {
            let run = async |cluster: &mut Cluster<'_>| {
                column.add([(Figure::AllAdopted, time_adoption(cluster, options, has_node).await?)].into());
                cluster.versions().await
            };
            versions = cluster::with(options, stop, run).await?;
        }
    }
    let sizes =
        format!("{} Nodes, with leases of {} s. {}", options.adopted_nodes, options.lease_seconds, medians(options));
    Ok(Table { title: "adoption".into(), sizes, versions, columns: columns.into() })
}

async fn time_adoption(cluster: &mut Cluster<'_>, options: &Options, has_node: bool) -> Result<f64> {
    let (api, count) = (cluster.namespace.api.clone(), options.adopted_nodes as usize);
    let names = (0..count).map(|number| format!("adopted-{number}"));
    let uids: Vec<_> = stream::iter(names).map(|name| create_node(&api, name)).buffered(WRITERS).try_collect().await?;
    sleep(options.settle).await;

    let ready = watch::Sender::new((HashSet::new(), Instant::now()));
    let watching = api.watch("/api/v1/nodes", |event: Event<Status>| {
        if event.object.status.is_some_and(|status| api::is_ready(&status.conditions)) {
            ready.send_modify(|(names, at)| _ = names.insert(event.object.metadata.name).then(|| *at = Instant::now()));
        }
    });
    let (watching, began) = (watching.await?, Instant::now());
    let adopt = async {
        if has_node {
            cluster.start_node(NodeKind::Adopter).await?;
        } else {
            let writes = stream::iter(&uids).map(|(name, uid)| write_as_adopted(&api, name, uid));
            writes.buffer_unordered(WRITERS).try_collect::<()>().await?;
        }
        api.poll("not all Nodes are Ready", async || Ok(ready.borrow().0.len() == count)).await
    };
    tokio::select! {
        adopted = adopt => adopted.map(|()| (ready.borrow().1 - began).as_secs_f64()),
        failure = watching => Err(failure),
    }
}

/// As Karpenter's kwok provider does. Returns its name and UID.
async fn create_node(api: &Api, name: String) -> Result<(String, String)> {
    let size = json!({"cpu": "4", "memory": "16Gi", "pods": "110"});
    let node = json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}, "annotations": {"kwok.x-k8s.io/node": "fake"}},
        "spec": {"providerID": format!("kwok://{name}")},
        "status": {"capacity": size, "allocatable": size, "phase": "Pending"},
    });
    Ok((name, api.create_object("/api/v1/nodes", &node).await?.uid))
}

/// The two writes that the mock makes.
async fn write_as_adopted(api: &Api, name: &str, uid: &str) -> Result<()> {
    let renewed = "2026-01-01T00:00:00.000000Z";
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid});
    let lease = json!({
        "metadata": {"name": name, "ownerReferences": [owner], "annotations": {"outrigger/renewed.v1": renewed}},
        "spec": {"holderIdentity": "nobody", "leaseDurationSeconds": 40, "renewTime": renewed},
    });
    api.create(LEASES, &lease).await?;
    let condition = |kind: &str| {
        json!({
            "type": kind, "status": if kind == "Ready" { "True" } else { "False" }, "reason": "KubeletHasNoDiskPressure",
            "message": "kubelet has no disk pressure", "lastHeartbeatTime": TIME, "lastTransitionTime": TIME,
        })
    };
    let info =
        ["architecture", "operatingSystem", "osImage", "kernelVersion", "kubeletVersion", "containerRuntimeVersion"];
    let patch = json!({
        "metadata": {"uid": uid, "annotations": {"metrics.k8s.io/resource-metrics-path": format!("/metrics/nodes/{name}")}},
        "status": {
            "conditions": (["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"].map(condition)), "phase": "Running",
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}], "daemonEndpoints": {"kubeletEndpoint": {"Port": 1}},
            "nodeInfo": Value::from_iter(info.map(|key| (key, "none"))),
        },
    });
    api.patch(&format!("/api/v1/nodes/{name}/status"), &patch).await
}
