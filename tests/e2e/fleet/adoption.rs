//! The mock in kwok's place: it serves Nodes that others create.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};

use super::{lease_path, node_path, on, ready_condition, until_ready};
use crate::harness::*;

const FINALIZER: &str = "karpenter.sh/termination";

pub(super) fn tests() -> Vec<Test> {
    vec![test!(an_autoscaler_scales_up_and_down), test!(a_node_is_served_only_while_nobody_else_renews_its_lease)]
}

async fn adopter(cluster: &Cluster, flag: &str) -> Result<Node> {
    let node = cluster.node(Backend::Mock).flag(format!("--kubeconfig={}", cluster.kubeconfig.display()));
    // The harness's own `--port` is replaced.
    let port = free_port();
    let node = node.flag(flag).flag(format!("--node-port={port}")).flag("--node-lease-duration-seconds=20");
    let mut node = node.flag("--cidr=10.200.0.1/24").flag("--node-name=ignored").spawn().await?;
    node.port = port;
    Ok(node)
}

/// As Karpenter's kwok provider creates it, with the finalizer that Karpenter then adds.
fn of_karpenter(name: &str) -> Value {
    let labels = json!({
        "kubernetes.io/hostname": "claim-1", "topology.kubernetes.io/zone": "a", "kwok.x-k8s.io/node": "fake",
        "kubernetes.io/arch": "arm64",
    });
    json!({
        "metadata": {"name": name, "labels": labels, "annotations": {"kwok.x-k8s.io/node": "fake"}, "finalizers": [FINALIZER]},
        "spec": {"providerID": format!("kwok://{name}"), "taints": [{"key": "karpenter.sh/unregistered", "effect": "NoExecute"}]},
        "status": {
            "capacity": {"cpu": "2", "memory": "8Gi", "pods": "32"}, "phase": "Pending",
            "allocatable": {"cpu": "1900m", "memory": "7Gi", "pods": "32"},
        },
    })
}

/// cluster-autoscaler's provider copies a real Node, with its status.
fn of_cluster_autoscaler(name: &str) -> Value {
    let annotations = json!({"kwok.x-k8s.io/node": "fake", "metrics.k8s.io/resource-metrics-path": "/of/the/template"});
    let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": "2023-05-31T04:40:17Z"});
    json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": "template"}, "annotations": annotations},
        "spec": {"providerID": format!("kwok:{name}"), "taints": [{"key": "kwok-provider", "value": "true", "effect": "NoSchedule"}]},
        "status": {
            "capacity": {"cpu": "2", "memory": "4Gi", "pods": "110"}, "conditions": [ready],
            "addresses": [{"type": "InternalIP", "address": "127.9.9.9"}, {"type": "Hostname", "address": "template"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 1}}, "nodeInfo": {"kubeletVersion": "fake"},
        },
    })
}

async fn an_autoscaler_scales_up_and_down() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    let mock = adopter(&cluster, "--manage-nodes-with-annotation-selector=kwok.x-k8s.io/node=fake").await?;
    let c = Case::open(mock.target()).await?;
    let web = async || Ok(Vec::from_iter(c.list("pods?labelSelector=app=web").await?.into_iter().map(Pod)));
    let main = json!({"name": "main", "image": "any", "resources": {"requests": {"cpu": "900m"}}});
    let spec = json!({"containers": [main], "tolerations": [{"key": "kwok-provider", "operator": "Exists"}]});
    let annotations = json!({"kwok.x-k8s.io/usage-memory": "3Mi", "pod-delete.stage.kwok.x-k8s.io/delay": "1s"});
    let template = json!({"metadata": {"labels": {"app": "web"}, "annotations": annotations}, "spec": spec});
    let deployment = json!({"replicas": 4, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    c.create("deployments", "web", json!({"spec": deployment})).await?;
    let are = |accept: fn(&Pod) -> bool| move |pods: &Vec<Pod>| pods.len() == 4 && pods.iter().all(accept);
    until("pods with no room", web, are(|pod| pod.condition("PodScheduled") == "False Unschedulable")).await?;

    c.post("/api/v1/nodes", json!({"metadata": {"name": "foreign"}})).await?;
    for wanted in [of_karpenter("karpenter"), of_cluster_autoscaler("autoscaler")] {
        let created = c.post("/api/v1/nodes", wanted.clone()).await?;
        let name = Pod(created.clone()).name().to_owned();
        let is_adopted = |node: &Value| node["status"]["phase"] == "Running" && node["spec"] == wanted["spec"];
        let node = until("its own taints alone", async || c.get(&node_path(&name)).await, is_adopted).await?;
        assert_eq!(ready_condition(&node)["status"], "True");
        for kept in ["/status/capacity", "/status/allocatable", "/metadata/labels/kubernetes.io~1hostname"] {
            assert_eq!(node.pointer(kept), created.pointer(kept), "{kept}");
        }
    }
    c.patch(&node_path("karpenter"), json!({"spec": {"taints": null}})).await?;
    let pods = until("running pods", web, are(Pod::is_ready)).await?;
    for pod in &pods {
        assert_eq!(c.log(pod.name(), "main").await?, "mock: main started\n");
        assert!(c.exec(pod.name(), "true").await?.starts_with("mock: ran"));
        assert!(pod["status"]["podIP"].as_str().is_some_and(|ip| ip.starts_with("10.200.0.")), "{pod:?}");
    }
    let pod = pods.iter().find(|pod| pod["spec"]["nodeName"] == "autoscaler").expect("two are on each").name();
    metrics_follow_the_pod(&c, pod).await?;
    let resize = json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "1"}}}]}});
    c.patch(&format!("pods/{pod}/resize"), resize).await?;
    c.wait(pod, |pod| pod.container("main")["resources"]["requests"]["cpu"] == "1").await?;
    let job = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "any"}]});
    c.create("jobs", "job", json!({"spec": {"template": {"spec": job}}})).await?;
    until("the Job to end unasked", async || c.get("jobs/job").await, |job| job["status"]["succeeded"] == 1).await?;

    let holder = async || Ok(c.get(&lease_path("karpenter")).await?["spec"]["holderIdentity"].take());
    let first = holder().await?;
    mock.program.kill().await;
    mock.program.start().await?;
    until("the new process to hold the lease", holder, |holder| *holder != first).await?;

    // Karpenter drains a Node after its deletion, and cluster-autoscaler before.
    c.delete(&node_path("karpenter")).await?;
    for name in ["karpenter", "autoscaler"] {
        c.kubectl(&["drain", name]).await?.success()?;
    }
    c.patch(&node_path("karpenter"), json!({"metadata": {"finalizers": null}})).await?;
    c.delete(&node_path("autoscaler")).await?;
    for name in ["karpenter", "autoscaler"] {
        until("the lease to go", async || c.find(&lease_path(name)).await, Option::is_none).await?;
    }

    // By two renewals of a later Node's lease, the others' would have been due too.
    c.post("/api/v1/nodes", of_cluster_autoscaler("later")).await?;
    renewals(&c, "later", 2).await?;
    let names = cluster.kubectl(&["get", "nodes,leases", "--namespace=kube-node-lease", "--output=name"]).await?;
    assert_eq!(names, "node/foreign\nnode/later\nlease.coordination.k8s.io/later\n");
    assert_ne!(ready_condition(&c.get(&node_path("foreign")).await?)["status"], "True");
    Ok(())
}

/// Scrapes the pod's node as metrics-server does.
async fn metrics_follow_the_pod(c: &Case, pod: &str) -> Result<()> {
    let node = c.get(&node_path("autoscaler")).await?;
    let path = node["metadata"]["annotations"]["metrics.k8s.io/resource-metrics-path"].as_str().unwrap_or_default();
    let path = format!("{}/proxy{path}", node_path("autoscaler"));
    let scrape = async || c.request(http::Method::GET, &path, None).await;
    let series =
        format!(r#"container_memory_working_set_bytes{{container="main",namespace="{}",pod="{pod}"}}"#, c.namespace);
    let text = scrape().await?;
    assert_eq!(text.matches("\ncontainer_cpu_usage_seconds_total{").count(), 2, "only its own pods: {text}");
    assert!(text.contains(&format!("{series} {} ", 3 << 20)), "{text}");
    assert!(text.contains(&format!("\nnode_memory_working_set_bytes {} ", 86 << 20)), "{text}");
    c.patch(&format!("pods/{pod}"), json!({"metadata": {"annotations": {"kwok.x-k8s.io/usage-memory": "1Gi"}}}))
        .await?;
    until("the new usage", scrape, |text| text.contains(&format!("{series} {} ", 1 << 30))).await?;

    let whole = async |path: &str| c.get(&format!("{}/proxy/{path}", node_path("autoscaler"))).await;
    assert_eq!(whole("pods").await?["items"].as_array().map(Vec::len), Some(4));
    assert_eq!(whole("stats/summary").await?["pods"].as_array().map(Vec::len), Some(4));
    Ok(())
}

/// Waits until the node's lease exists, and has been renewed `count` times.
async fn renewals(c: &Case, node: &str, count: usize) -> Result<()> {
    let mut last = Value::Null;
    for _ in 0..=count {
        let time = async || Ok(c.get(&lease_path(node)).await?["spec"]["renewTime"].take());
        last = until("a renewal", time, |time| *time != last).await?;
    }
    Ok(())
}

async fn a_node_is_served_only_while_nobody_else_renews_its_lease() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    // It registers, and renews its lease, as a kubelet does.
    let live = cluster.node(Backend::Mock).name("live").start().await?;
    let c = Case::open(live.target()).await?;
    let spec =
        json!({"holderIdentity": "kwok_1", "leaseDurationSeconds": 40, "renewTime": MicroTime(Timestamp::UNIX_EPOCH)});
    c.post(&lease_path(""), json!({"metadata": {"name": "dead"}, "spec": spec})).await?;
    c.post("/api/v1/nodes", json!({"metadata": {"name": "dead"}})).await?;
    let mock = adopter(&cluster, "--manage-all-nodes").await?;
    assert_eq!(until_ready(&c, "dead", "True").await?["status"]["allocatable"]["pods"], "1M");

    let bound = |node| on(&c, node).with(json!({"nodeSelector": null}));
    c.start("early", bound("late")).await?;
    c.start_ready("after-it", bound("dead")).await?;
    c.post("/api/v1/nodes", json!({"metadata": {"name": "late"}})).await?;
    c.ready("early").await?;

    // A kubelet that comes back renews the lease as it finds it.
    let renew = async || {
        c.patch(&lease_path("dead"), json!({"spec": {"renewTime": MicroTime(Timestamp::now())}})).await?;
        Ok(mock.program.log().contains("node dead is given up"))
    };
    until("the Node to be given up", renew, |is_given_up| *is_given_up).await?;
    let path = "/metrics/nodes/dead/metrics/resource";
    let caller = mock.caller().with_certificate(&cluster.user("admin", "system:masters")?);
    until("its metrics to go", async || renew().await.and(caller.status(path).await), |status| *status == 404).await?;

    live.program.kill().await;
    // Both are silent now, and only the one that no kubelet has held is taken.
    caller.until_status(path, 200).await?;
    assert_eq!(c.get(&lease_path("live")).await?["spec"]["holderIdentity"], "live");
    assert_eq!(c.get(&node_path("live")).await?["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"], live.port);
    assert!(mock.program.log().contains("node live is not adopted"), "{}", mock.program.log());
    Ok(())
}
