//! The Node object, and the kubelet API as monitoring and strangers meet it.

use anyhow::Context;
use http::Method;

use super::*;

cases!(object_and_lease, callers_need_rights, pods_and_health, running_pods, usage);

async fn object_and_lease(c: &Case) -> Result<Value> {
    let node = c.get(&c.node_path()).await?;
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", c.target.node);
    let lease = until("the Lease", async || c.get(&path).await, |_| true).await?;
    until("a renewal", async || c.get(&path).await, |later| later["spec"]["renewTime"] != lease["spec"]["renewTime"])
        .await?;
    let conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    let conditions = conditions.filter(|condition| condition["type"] != "NetworkUnavailable");
    let labels = &node["metadata"]["labels"];
    Ok(json!([
        conditions.map(|condition| (text(&condition["type"]), condition["status"].clone())).collect::<Value>(),
        [labels["kubernetes.io/os"], labels["kubernetes.io/arch"] == node["status"]["nodeInfo"]["architecture"]],
        (["cpu", "memory", "pods"].map(|resource| node["status"]["allocatable"][resource].is_string())),
        lease["spec"]["leaseDurationSeconds"],
        lease["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"],
    ]))
}

async fn callers_need_rights(c: &Case) -> Result<Value> {
    let status = c.get(&c.node_path()).await?["status"].take();
    let mut addresses = status["addresses"].as_array().into_iter().flatten();
    let address = addresses.find(|address| address["type"] == "InternalIP").context("the node has no InternalIP")?;
    let url = format!("https://{}:{}", text(&address["address"]), status["daemonEndpoints"]["kubeletEndpoint"]["Port"]);
    let mut config = kube::Config::new(url.parse()?);
    config.accept_invalid_certs = true;
    let stranger = kube::Client::try_from(config)?;
    let account = c.post("serviceaccounts/default/token", json!({"spec": {}})).await?;
    let mut seen = json!({});
    for path in ["/pods", "/stats/summary", &format!("/containerLogs/{}/p/main", c.namespace)] {
        let mut codes = Vec::new();
        for token in [None, Some("not-a-token"), Some(text(&account["status"]["token"]))] {
            let request =
                token.iter().fold(http::Request::get(path), |r, t| r.header("authorization", format!("Bearer {t}")));
            codes.push(stranger.send(request.body(kube::client::Body::empty())?).await?.status().as_u16());
        }
        seen[path] = json!(codes);
    }
    Ok(seen)
}

async fn proxied(c: &Case, path: &str) -> Result<String> {
    c.request(Method::GET, &format!("{}/proxy{path}", c.node_path()), None).await
}

/// The kind of the list at a path of the kubelet API, and those of its pods that are in the namespace.
async fn listed(c: &Case, path: &str) -> Result<(Value, Vec<Value>)> {
    let mut list: Value = serde_json::from_str(&proxied(c, path).await?)?;
    let mut pods: Vec<Value> = serde_json::from_value(list["items"].take())?;
    pods.retain(|pod| pod["metadata"]["namespace"] == c.namespace);
    Ok((list["kind"].take(), pods))
}

async fn pods_and_health(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
    let (kind, pods) = listed(c, "/pods").await?;
    let names: Vec<_> = pods.iter().map(|pod| &pod["metadata"]["name"]).collect();
    Ok(json!([kind, names, proxied(c, "/healthz").await?]))
}

async fn running_pods(c: &Case) -> Result<Value> {
    let pod = c.start_ready("p", c.spec([c.sh(IDLE)]).after([c.sh("true").named("over")])).await?;
    let (kind, pods) =
        until("the pod", async || listed(c, "/runningpods/").await, |(_, pods)| !pods.is_empty()).await?;
    let containers: Vec<_> =
        pods[0]["spec"]["containers"].as_array().into_iter().flatten().map(|c| &c["name"]).collect();
    Ok(json!([kind, pods[0]["metadata"]["uid"] == pod.uid(), containers]))
}

async fn usage(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
    let container = async || {
        let summary: Value = serde_json::from_str(&proxied(c, "/stats/summary?only_cpu_and_memory=true").await?)?;
        let mut pods = summary["pods"].as_array().into_iter().flatten();
        Ok(pods.find(|pod| pod["podRef"]["namespace"] == c.namespace).context("no pod")?["containers"][0].clone())
    };
    let container = until("usage", container, |seen| seen["memory"]["workingSetBytes"].as_u64() > Some(0)).await?;
    let page = async || proxied(c, "/metrics/resource").await;
    let metrics = until("the pod's series", page, |page| page.contains(&c.namespace)).await?;
    let is_stamped = |series: &str| {
        let mut lines = metrics.lines().filter(|line| line.contains(&c.namespace) || line.starts_with("node_"));
        lines.any(|line| line.starts_with(series) && line.split(' ').count() == 3)
    };
    let series = [
        "container_cpu_usage_seconds_total",
        "container_memory_working_set_bytes",
        "node_cpu_usage_seconds_total",
        "node_memory_working_set_bytes",
    ];
    let stamped: Value = series.into_iter().map(|series| (series, is_stamped(series))).collect();
    Ok(json!([container["name"], container["cpu"]["usageCoreNanoSeconds"].is_number(), stamped]))
}
