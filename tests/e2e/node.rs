//! The Node object, its lease, the pods that it takes, and a start that cannot succeed.

use std::time::Duration;

use anyhow::Result;
use http::Method;
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(the_first_write_is_the_whole_node),
        test!(a_deleted_node_and_lease_come_back),
        test!(a_drained_and_deleted_node_takes_no_pods_until_it_is_uncordoned),
        test!(what_others_add_to_the_node_stays_and_counts_at_admission),
        test!(a_node_for_one_namespace_leaves_the_others_alone),
        test!(the_mock_asks_for_no_token_and_posts_warnings_only),
        test!(a_backend_that_refuses_a_pod_fails_it_in_its_own_words),
        test!(a_field_that_is_not_allowed_is_refused_by_name),
        test!(a_new_pod_gets_the_current_resolv_conf),
        test!(a_start_that_cannot_succeed_ends_with_one_line),
    ]
}

async fn the_first_write_is_the_whole_node() -> Result<()> {
    use futures::TryStreamExt;
    use k8s_openapi::api::core::v1::Node;
    use kube::api::{Api, ListParams, WatchEvent, WatchParams};

    let cluster = shared().await?;
    let nodes: Api<Node> = Api::all(cluster.client.clone());
    let before = nodes.list(&ListParams::default()).await?.metadata.resource_version.unwrap();
    let node = cluster.node(Backend::Mock).name("first-write").flag("--node-labels=team=a,zone=b").start().await?;
    let only_it = WatchParams::default().fields("metadata.name=first-write");
    let mut versions = std::pin::pin!(nodes.watch(&only_it, &before).await?);
    let Some(WatchEvent::Added(first)) = versions.try_next().await? else { panic!("the node was not added") };

    let first = json!(first);
    let labels = &first["metadata"]["labels"];
    for (key, value) in [
        ("type", "virtual-kubelet"),
        ("kubernetes.io/hostname", "first-write"),
        ("kubernetes.io/os", "linux"),
        ("team", "a"),
        ("zone", "b"),
    ] {
        assert_eq!(labels[key], value, "{labels}");
    }
    assert!(labels["kubernetes.io/arch"].is_string());
    let taint = json!({"key": "virtual-kubelet.io/provider", "value": "mock", "effect": "NoSchedule"});
    assert!(first["spec"]["taints"].as_array().unwrap().contains(&taint), "{first}");
    assert_eq!(first["status"]["allocatable"], json!({"cpu": "1k", "memory": "10Ti", "pods": "30k"}));
    assert_eq!(first["status"]["addresses"], json!([{"type": "InternalIP", "address": HOST.to_string()}]));
    assert_eq!(first["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"], node.port);
    Ok(())
}

async fn a_deleted_node_and_lease_come_back() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).start().await?;
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", node.name);
    node.case(async |c| {
        let uid = |object: &Value| object["metadata"]["uid"].clone();
        let first = until("the lease", async || c.get(&lease).await, |_| true).await?;
        c.delete(&lease).await?;
        until("a new lease", async || c.get(&lease).await, |lease| uid(lease) != uid(&first)).await?;

        let first = c.get(&c.node_path()).await?;
        c.delete(&c.node_path()).await?;
        let second = until("a new node", async || c.get(&c.node_path()).await, |node| uid(node) != uid(&first)).await?;
        assert_eq!(second["metadata"]["labels"]["type"], "virtual-kubelet");
        assert_eq!(second["spec"]["unschedulable"], Value::Null);
        let is_its = |lease: &Value| lease["metadata"]["ownerReferences"][0]["uid"] == uid(&second);
        until("the new node's lease", async || c.get(&lease).await, is_its).await.map(drop)
    })
    .await
}

async fn a_drained_and_deleted_node_takes_no_pods_until_it_is_uncordoned() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).start().await?;
    node.case(async |c| {
        c.start_ready("evicted", c.spec([c.sh(IDLE)])).await?;
        c.kubectl(&["drain", &node.name, "--force"]).await?.success()?;
        let uid = c.get(&c.node_path()).await?["metadata"]["uid"].take();
        c.delete(&c.node_path()).await?;
        let back =
            until("a new node", async || c.get(&c.node_path()).await, |node| node["metadata"]["uid"] != uid).await?;
        assert_eq!(back["spec"]["unschedulable"], true);
        let remedy = format!("kubectl uncordon {}", node.name);
        until("the remedy", async || Ok(node.program.log()), |log| log.contains(&remedy)).await?;

        node.program.start().await?;
        node.ready().await?;
        // The harness's pods tolerate everything, a cordon too.
        let mut ordinary = c.spec([c.sh(IDLE)]);
        ordinary["tolerations"][0]["key"] = "virtual-kubelet.io/provider".into();
        c.start("replacement", ordinary).await?;
        c.wait("replacement", |pod| pod.condition("PodScheduled") == "False Unschedulable").await?;
        c.kubectl(&["uncordon", &node.name]).await?.success()?;
        c.ready("replacement").await.map(drop)
    })
    .await
}

async fn what_others_add_to_the_node_stays_and_counts_at_admission() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).start().await?;
    node.case(async |c| {
        let conditions = json!([{"type": "KernelDeadlock", "status": "False"}, {"type": "Ready", "status": "Unknown"}]);
        let status = json!({"capacity": {"example.com/dongle": "1"},  "conditions": conditions});
        c.patch(&c.node_path(), json!({"metadata": {"labels": {"added": "later"}}})).await?;
        c.patch(&format!("{}/status", c.node_path()), json!({"status": status})).await?;
        let has = |node: &Value, kind: &str, value: &str| {
            node["status"]["conditions"]
                .as_array()
                .unwrap()
                .iter()
                .any(|one| one["type"] == kind && one["status"] == value)
        };
        let restored =
            until("Ready again", async || c.get(&c.node_path()).await, |node| has(node, "Ready", "True")).await?;
        assert!(has(&restored, "KernelDeadlock", "False"), "{restored}");

        let wants = c.sh(IDLE).with(json!({"resources": {"limits": {"example.com/dongle": "1"}}}));
        let spec = c.spec([wants]).with(json!({"nodeName": node.name, "nodeSelector": {"added": "later"}}));
        c.start_ready("first", spec.clone()).await?;
        c.start("second", spec).await?;
        assert_eq!(c.ended("second").await?["status"]["reason"], "OutOfexample.com/dongle");
        Ok(())
    })
    .await
}

async fn a_node_for_one_namespace_leaves_the_others_alone() -> Result<()> {
    let cluster = shared().await?;
    let target =
        Target { kubeconfig: cluster.kubeconfig.clone(), node: "one-namespace".into(), registry: REGISTRY.into() };
    Case::run(target, async |ours| {
        let only_ours = format!("--namespace={}", ours.namespace);
        let node = cluster.node(Backend::Mock).name("one-namespace").flag(only_ours).start().await?;
        node.case(async |other| {
            other.start("p", other.spec([other.sh(IDLE)]).with(json!({"nodeName": node.name}))).await?;
            ours.start_ready("p", ours.spec([ours.sh(IDLE)])).await?;
            other.stays("p", Duration::from_secs(1), |pod| pod["status"]["startTime"].is_null()).await?;
            other.request(Method::DELETE, "pods/p?gracePeriodSeconds=0", None).await.map(drop)
        })
        .await
    })
    .await
}

async fn the_mock_asks_for_no_token_and_posts_warnings_only() -> Result<()> {
    let cluster = shared().await?;
    let quiet = cluster.node(Backend::Mock).start().await?;
    quiet
        .case(async |c| {
            c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
            let too_large = c.sh(IDLE).with(json!({"resources": {"requests": {"cpu": "900000"}}}));
            c.start("large", c.spec([too_large]).with(json!({"nodeName": quiet.name}))).await?;
            assert_eq!(c.event("large", "OutOfcpu").await?["type"], "Warning");
            assert!(c.events("p").await?.iter().all(|event| event["source"]["component"] != "kubelet"));
            // The Node, its lease, that one event and the review of this caller: a token would be a fifth.
            let created = "outrigger_api_request_duration_seconds_count{code=\"201\",method=\"POST\"} 4\n";
            let metrics = format!("{}/proxy/metrics", c.node_path());
            until(
                "four creations",
                async || c.request(Method::GET, &metrics, None).await,
                |text| text.contains(created),
            )
            .await
        })
        .await?;
    let talkative = cluster.node(Backend::Mock).flag("--events=all").start().await?;
    talkative
        .case(async |c| {
            c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
            assert_eq!(c.event("p", "Started").await?["involvedObject"]["fieldPath"], "spec.containers{main}");
            Ok(())
        })
        .await
}

async fn a_backend_that_refuses_a_pod_fails_it_in_its_own_words() -> Result<()> {
    let node = mock().await?;
    node.case(async |c| {
        c.start_with("p", json!({"annotations": {"mock.outrigger/exit-code": "many"}}), c.spec([c.sh(IDLE)])).await?;
        let pod = c.ended("p").await?;
        assert_eq!((pod.phase(), &pod["status"]["reason"]), ("Failed", &json!("ProviderFailed")));
        let message = pod["status"]["message"].as_str().unwrap();
        assert!(message.contains("mock.outrigger/exit-code"), "{message}");
        assert!(c.event("p", "FailedCreatePodSandBox").await?["message"].as_str().unwrap().contains(message));
        Ok(())
    })
    .await
}

async fn a_field_that_is_not_allowed_is_refused_by_name() -> Result<()> {
    let node = local().await?;
    node.case(async |c| {
        let privileged = c.sh(IDLE).with(json!({"securityContext": {"privileged": true}}));
        c.start("p", c.spec([privileged]).volume(json!({"nfs": {"server": "a", "path": "/"}}))).await?;
        let pod = c.ended("p").await?;
        let message = pod["status"]["message"].as_str().unwrap();
        assert_eq!(pod["status"]["reason"], "Unsupported");
        assert!(message.contains("spec.volumes[v].nfs") && message.contains("securityContext.privileged"), "{message}");
        Ok(())
    })
    .await
}

async fn a_new_pod_gets_the_current_resolv_conf() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    node.case(async |c| {
        let spec = c.spec([c.sh("cat /etc/resolv.conf")]).with(json!({"dnsPolicy": "Default"}));
        assert_eq!(c.output("before", spec.clone()).await?, ["nameserver 127.0.0.53"]);
        std::fs::write(node.root.with_file_name("resolv.conf"), "nameserver 127.0.0.54\n")?;
        assert_eq!(c.output("after", spec).await?, ["nameserver 127.0.0.54"]);
        Ok(())
    })
    .await
}

async fn a_start_that_cannot_succeed_ends_with_one_line() -> Result<()> {
    let (cluster, folder) = (shared().await?, scratch("bad-start"));
    let file = |name: &str, text: &str| {
        std::fs::write(folder.join(name), text).unwrap();
        folder.join(name).display().to_string()
    };
    let silent_server = std::fs::read_to_string(&cluster.kubeconfig)?.replace(&format!(":{}", cluster.port), ":1");
    let taken = std::net::TcpListener::bind((HOST, 0))?;
    let port = taken.local_addr()?.port();
    let cases = [
        ("--no-such-flag".to_owned(), "--no-such-flag".to_owned()),
        ("--pod-sync-workers=0".into(), "--pod-sync-workers".into()),
        ("--nodename=Not_A_Name".into(), "--nodename".into()),
        ("--node-labels=node-role.kubernetes.io/master=".into(), "node-role.kubernetes.io/master".into()),
        (format!("--provider-config={}", file("typo.yaml", "netwrok: none\n")), "netwrok".into()),
        (format!("--provider-config={}", file("torn.json", "{\"network\": ")), "torn.json".into()),
        ("--kubeconfig=/no/such/file".into(), "/no/such/file".into()),
        (format!("--kubeconfig={}", file("garbage", "clusters: [\n")), "garbage".into()),
        (format!("--kubeconfig={}", file("silent", &silent_server)), "Connection refused".into()),
        (format!("--port={port}"), port.to_string()),
    ];
    for (flag, cause) in cases {
        let node = cluster.node(Backend::Local).flag("--startup-timeout=7s").flag(&flag).spawn().await?;
        assert!(!within("the node's end", node.program.ended()).await?.success(), "{flag}");
        let log = node.program.log();
        assert!(log.trim().lines().count() == 1 && log.contains(&cause), "{flag}: {log}");
    }
    Ok(())
}
