//! Pods come through outages of the API server and of the backend, a full disk and damaged files.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use http::Method;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(statuses_that_the_node_controller_overwrote_are_restored),
        test!(api_server_down),
        test!(api_server_hung),
        test!(api_server_throttles),
        test!(watch_history_is_lost),
        test!(the_lease_goes_first),
        test!(a_backend_outage_stops_new_pods_and_evicts_nothing),
        test!(a_full_disk_harms_only_new_pods_and_says_so).needs_root("it mounts a small file system"),
        test!(a_torn_state_file_harms_only_its_pod_and_says_so),
    ]
}

/// Checks that pods live their lives between `begin` and `end`, and that their statuses then catch up.
async fn outage(
    c: &Case,
    control: &Control<'_>,
    begin: impl AsyncFnOnce() -> Result<()>,
    end: impl AsyncFnOnce() -> Result<()>,
) -> Result<()> {
    let (steady, ..) = tokio::try_join!(
        control.start_controlled("steady", "Always"),
        control.start_controlled("ends", "Never"),
        control.start_controlled("crashes", "Always"),
        control.start("unhealthy", control.spec(control.probed("liveness")).restarting("Always")),
    )?;
    begin().await?;
    control.set_probe_failing("unhealthy", true)?;
    tokio::try_join!(control.exit("ends", 42), control.exit("crashes", 43))?;
    tokio::try_join!(control.started("crashes", 2), control.started("unhealthy", 2))?;
    control.set_probe_failing("unhealthy", false)?;
    end().await?;

    assert_eq!(c.ended("ends").await?.end("main")["exitCode"], 42);
    let crashed = c.wait("crashes", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?;
    assert_eq!(crashed.container("main")["lastState"]["terminated"]["exitCode"], 43);
    c.wait("unhealthy", |pod| pod.is_ready() && pod.restarts("main") + 1 == control.starts("unhealthy") as u64).await?;
    assert_eq!(c.ready("steady").await?.container("main"), steady.container("main"));
    control.say("steady", "never reaped").await?;
    assert_eq!(["steady", "ends", "crashes"].map(|name| control.starts(name)), [1, 1, 2]);
    // The watch works again.
    assert_eq!(c.output("later", c.spec([c.sh("echo ran")])).await?, ["ran"]);
    Ok(())
}

/// Waits until the node's log says that it has met the outage.
async fn noticed(node: &Node) -> Result<()> {
    let is_failing = |log: &String| log.rfind("cannot renew the lease") > log.rfind("is renewed again");
    until("the node to notice", async || Ok(node.program.log()), is_failing).await.map(drop)
}

async fn api_server_down() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    let node = cluster.node(Backend::Local).start().await?;
    let begin = async || {
        cluster.api_server().kill().await;
        noticed(&node).await
    };
    let end = async || {
        // Not even a new process takes silence for an empty list.
        node.program.start().await?;
        cluster.restart_api_server().await
    };
    node.exclusive_case(async |c, control| outage(c, control, begin, end).await).await
}

async fn api_server_hung() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    let node = cluster.node(Backend::Local).start().await?;
    let begin = async || {
        cluster.api_server().signal(Signal::STOP);
        noticed(&node).await
    };
    let end = async || {
        cluster.api_server().signal(Signal::CONT);
        cluster.ready().await
    };
    node.exclusive_case(async |c, control| outage(c, control, begin, end).await).await
}

const FLOW_CONTROL: &str = "/apis/flowcontrol.apiserver.k8s.io/v1";

/// Gives all of a user's requests a single seat in the API server, and no queue for it.
async fn confine(c: &Case, user: &str) -> Result<()> {
    let metadata = json!({"name": c.namespace});
    let limits =
        json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let level = json!({"metadata": metadata, "spec": {"type": "Limited", "limited": limits}});
    c.post(&format!("{FLOW_CONTROL}/prioritylevelconfigurations"), level).await?;
    let everything =
        json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true});
    let rule = json!({"subjects": [{"kind": "User", "user": {"name": user}}], "resourceRules": [everything]});
    let schema = json!({"matchingPrecedence": 50, "priorityLevelConfiguration": metadata, "rules": [rule]});
    c.post(&format!("{FLOW_CONTROL}/flowschemas"), json!({"metadata": metadata, "spec": schema})).await?;
    // The API server writes this condition once it has applied the schema.
    let schema = async || c.get(&format!("{FLOW_CONTROL}/flowschemas/{}", c.namespace)).await;
    until("the flow schema", schema, |schema| condition(schema, "Dangling")["status"] == "False").await.map(drop)
}

/// Keeps a user's one seat taken, with requests whose body never ends.
async fn occupy(c: &Case, user: &Identity) -> Result<()> {
    let kubeconfig = format!("--kubeconfig={}", user.kubeconfig.display());
    let path = format!("/api/v1/namespaces/{}/events", c.namespace);
    loop {
        let mut request = c.command(&[&kubeconfig, "-v=6", "create", "--raw", &path, "-f", "-"]).spawn()?;
        request.stdin.as_mut().context("no input")?.write_all(b"{").await?;
        // While its input is open kubectl outlives a refusal or a time-out, and only its log tells of one.
        let mut log = FramedRead::new(request.stderr.take().context("no log")?, LinesCodec::new());
        while log.try_next().await?.is_some_and(|line| !line.contains(r#"verb="POST""#)) {}
    }
}

async fn api_server_throttles() -> Result<()> {
    let cluster = shared().await?;
    let node = cluster.node(Backend::Local).start().await?;
    let user = format!("system:node:{}", node.name);
    let identity = cluster.user(&user, "system:nodes")?;
    node.exclusive_case(async |c, control| {
        let (begun, begins) = tokio::sync::oneshot::channel();
        let occupying = async {
            begins.await?;
            occupy(c, &identity).await
        };
        let begin = async || {
            confine(c, &user).await?;
            begun.send(()).ok();
            noticed(&node).await
        };
        let end = async || {
            c.delete(&format!("{FLOW_CONTROL}/flowschemas/{}", c.namespace)).await?;
            let metrics = async || c.request(Method::GET, &format!("{}/proxy/metrics", c.node_path()), None).await;
            until("a 429 that the node has met", metrics, |text| text.contains(r#"code="429""#)).await.map(drop)
        };
        tokio::select! {
            outcome = outage(c, control, begin, end) => outcome,
            failure = occupying => failure,
        }
    })
    .await
}

async fn watch_history_is_lost() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    let (node, proxy) = cluster.proxied_node().await?;
    node.exclusive_case(async |c, control| {
        let doomed = control.start_controlled("doomed", "Always").await?;
        let begin = async || {
            proxy.cut();
            let version = c.get("pods").await?["metadata"]["resourceVersion"].take();
            c.delete("pods/doomed?gracePeriodSeconds=0").await?;
            // A new API server's history begins at its start.
            cluster.restart_api_server().await?;
            let watch =
                format!("pods?watch=true&timeoutSeconds=1&resourceVersion={}", version.as_str().unwrap_or_default());
            let replay = async || c.request(Method::GET, &watch, None).await;
            until("410 Gone", replay, |reply| reply.contains(r#""code":410"#)).await?;
            control.say("doomed", "not known to be deleted").await
        };
        let end = async || {
            proxy.restore();
            Ok(())
        };
        outage(c, control, begin, end).await?;
        // No event ever told of this deletion.
        node.cleared_of(&[doomed.uid()]).await
    })
    .await
}

fn condition<'a>(node: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

async fn statuses_that_the_node_controller_overwrote_are_restored() -> Result<()> {
    let (node, proxy) = shared().await?.proxied_node().await?;
    node.exclusive_case(async |c, control| {
        let before = control.start_controlled("p", "Always").await?;
        proxy.cut();
        c.wait("p", |pod| !pod.is_ready()).await?;
        assert_eq!(condition(&c.get(&c.node_path()).await?, "Ready")["status"], "Unknown");
        proxy.restore();
        assert_eq!(c.ready("p").await?.container("main"), before.container("main"));
        let is_well = |node: &Value| {
            condition(node, "Ready")["status"] == "True" && condition(node, "DiskPressure")["status"] == "False"
        };
        until("the Node's conditions", async || c.get(&c.node_path()).await, is_well).await.map(drop)
    })
    .await
}

/// An object's place in the order of etcd's writes.
fn revision(object: &Value) -> Result<u64> {
    Ok(object["metadata"]["resourceVersion"].as_str().context("no resourceVersion")?.parse()?)
}

async fn the_lease_goes_first() -> Result<()> {
    let (node, proxy) = shared().await?.proxied_node().await?;
    node.exclusive_case(async |c, control| {
        let names = ["a", "b", "c", "d", "e", "f"];
        try_join_all(names.map(|name| control.start_controlled(name, "Never"))).await?;
        proxy.cut();
        noticed(&node).await?;
        try_join_all(names.map(|name| control.exit(name, 0))).await?;

        let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
        let only_it = format!("{leases}?fieldSelector=metadata.name={}", node.name);
        let since = revision(&c.get(&only_it).await?)?;
        let watch = http::Request::get(format!("{only_it}&watch=true&resourceVersion={since}"));
        let mut versions = Box::pin(c.client.request_stream(watch.body(Vec::new())?).await?.lines());

        proxy.restore();
        let renewal = within("a renewal", versions.next()).await?.context("the watch ended")??;
        let renewal = revision(&serde_json::from_str::<Value>(&renewal)?["object"])?;
        for name in names {
            assert!(revision(&c.ended(name).await?.0)? > renewal, "the status of {name} went before the Lease");
        }
        Ok(())
    })
    .await
}

async fn a_backend_outage_stops_new_pods_and_evicts_nothing() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    node.exclusive_case(async |c, control| {
        // As ordinary pods do, these tolerate nothing but the node's own taint.
        let ordinary = json!({"tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}]});
        let old = control.start("old", control.spec(control.controlled()).with(ordinary.clone())).await?;
        // As when the disk that holds them drops out.
        let (pods, away) = (node.pod_folder(""), node.root.join("away"));
        fs::rename(&pods, &away)?;

        let taint = json!({"key": "node.kubernetes.io/network-unavailable", "effect": "NoSchedule"});
        let is_tainted = |node: &Value| {
            let mut taints = node["spec"]["taints"].as_array().into_iter().flatten();
            taints.any(|other| other["key"] == taint["key"] && other["effect"] == taint["effect"])
        };
        let object = until("the taint", async || c.get(&c.node_path()).await, is_tainted).await?;
        assert_eq!(condition(&object, "Ready")["status"], "True");
        assert_eq!(condition(&object, "NetworkUnavailable")["reason"], "BackendUnavailable");
        // A scheduler that knows of this label knows of the taint.
        let later = json!({"example.com/tainted": "true"});
        c.patch(&c.node_path(), json!({"metadata": {"labels": later}})).await?;
        c.start("new", c.spec([c.sh(IDLE)]).with(ordinary).with(json!({"nodeSelector": later}))).await?;
        c.wait("new", |pod| pod.condition("PodScheduled") == "False Unschedulable").await?;
        c.stays("old", Duration::from_secs(3), |pod| pod.is_ready() && pod["metadata"]["deletionTimestamp"].is_null())
            .await?;

        assert!(c.pod("new").await?["spec"]["nodeName"].is_null());

        fs::rename(away, pods)?;
        c.ready("new").await?;
        assert_eq!(c.pod("old").await?.container("main"), old.container("main"));
        control.say("old", "still running").await
    })
    .await
}

async fn a_full_disk_harms_only_new_pods_and_says_so() -> Result<()> {
    let disk = Disk::mount(&scratch("disk"), 32).await?;
    let node =
        shared().await?.node(Backend::Local).flag(format!("--root-dir={}/root", disk.path.display())).start().await?;
    node.exclusive_case(async |c, control| {
        let (steady, _) =
            tokio::try_join!(control.start_controlled("steady", "Always"), control.start_controlled("ends", "Never"))?;
        disk.fill()?;

        c.start("new", control.spec(control.controlled())).await?;
        let says_why =
            |events: &Vec<Value>| events.iter().any(|event| event["message"].to_string().contains("No space left"));
        until("the cause", async || c.events("new").await, says_why).await?;
        control.say("steady", &"a line with no room for it ".repeat(1000)).await?;
        control.exit("ends", 42).await?;
        assert_eq!(c.ended("ends").await?.end("main")["exitCode"], 42);
        let pressure = async || Ok(condition(&c.get(&c.node_path()).await?, "DiskPressure")["status"].clone());
        until("DiskPressure", pressure, |status| status == "True").await?;

        disk.free()?;
        c.ready("new").await?;
        control.say("steady", "room again").await?;
        c.logged("steady", "main", "room again").await?;
        assert_eq!(c.pod("steady").await?.container("main"), steady.container("main"));
        control.started("new", 1).await?;
        assert_eq!(["steady", "ends", "new"].map(|name| control.starts(name)), [1, 1, 1]);
        Ok(())
    })
    .await
}

async fn a_torn_state_file_harms_only_its_pod_and_says_so() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    node.exclusive_case(async |c, control| {
        let start = |name| control.start_controlled(name, "Never");
        let (whole, lost, alive) = tokio::try_join!(start("whole"), start("lost"), start("alive"))?;
        node.program.kill().await;
        // Its shim would remember the end.
        control.exit("lost", 42).await?;
        leftovers::stopped(lost.uid()).await?;
        node.kill_shim(lost.uid())?;
        for file in [&lost, &alive].into_iter().flat_map(|pod| leftovers::below(&node.pod_folder(pod.uid()))) {
            if file.extension().is_some_and(|extension| extension == "json") {
                let text = fs::read(&file)?;
                fs::write(file, &text[..text.len() / 2])?;
            }
        }
        // An intact backup would make up for all that.
        for file in [&lost, &alive].into_iter().flat_map(|pod| leftovers::entries(&node.backup_folder(pod.uid()))) {
            if file.is_file() {
                fs::write(file, "{\"")?;
            }
        }
        node.program.start().await?;

        let ended = c.ended("lost").await?;
        assert_eq!(ended.end("main")["reason"], "ContainerStatusUnknown");
        assert!(node.program.log().contains("a state file is damaged"));
        // Where the shim lives, so does the pod.
        control.exit("alive", 43).await?;
        assert_eq!(c.ended("alive").await?.end("main")["exitCode"], 43);
        control.say("whole", "untouched").await?;
        assert_eq!(c.pod("whole").await?.container("main"), whole.container("main"));
        assert_eq!(["whole", "lost", "alive"].map(|name| control.starts(name)), [1, 1, 1]);
        Ok(())
    })
    .await
}
