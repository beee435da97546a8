//! The chart's rights are enough for each feature, and go no further.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{NO_RIGHT, case_on, install, kubeconfig_of};
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(a_node_works_with_the_charts_service_account),
        test!(a_node_of_one_namespace_makes_volumes_and_gets_a_certificate),
        test!(a_remote_node_with_a_standby_works_with_the_charts_service_account),
        test!(a_mock_node_gets_no_secrets),
    ]
}

/// A node outside a pod, with the release's service account and those of its flags that name no file or address.
async fn node_of(cluster: &Cluster, release: &str, backend: Backend, values: Value) -> Result<Node> {
    node_as(cluster.node(backend), cluster, release, values).await
}

async fn node_as(node: NodeBuilder<'_>, cluster: &Cluster, release: &str, values: Value) -> Result<Node> {
    let pod_namespace = values["podNamespace"].as_str().unwrap_or("default").to_owned();
    install(cluster, release, values).await?;
    let query = "-o=jsonpath={.spec.template.spec.containers[0].args}";
    let flags: Vec<String> =
        serde_json::from_str(&cluster.kubectl(&["get", "deployment", release, "-n", release, query]).await?)?;
    let of_the_pod = ["--node-ip=", "--port=", "--metrics-addr=", "--root-dir=", "--provider-config="];
    let flags = flags.iter().filter(|flag| !of_the_pod.iter().any(|name| flag.starts_with(name)));
    let kubeconfig = kubeconfig_of(cluster, release, release).await?;
    cluster.granted(release, release, &["create", "leases", "-n", "kube-node-lease"]).await?;
    cluster.granted(release, release, &["list", "pods", "-n", &pod_namespace]).await?;
    let node = flags.fold(node.name(release), |node, flag| node.flag(flag));
    node.flag(format!("--kubeconfig={}", kubeconfig.display())).without("--client-ca-file").start().await
}

async fn reads_a_secret_and_a_token(c: &Case) -> Result<()> {
    c.create("secrets", "s", json!({"stringData": {"WORD": "hush"}})).await?;
    let script = "echo $WORD; test -s /var/run/secrets/kubernetes.io/serviceaccount/token && echo token";
    let container = c.sh(script).with(json!({"envFrom": [{"secretRef": {"name": "s"}}]}));
    assert_eq!(c.output("p", c.spec([container])).await?, ["hush", "token"]);
    c.event("p", "Started").await?;
    c.start_ready("q", c.spec([c.sh(IDLE)])).await?;
    c.delete("pods/q").await?;
    c.gone("q").await
}

async fn a_node_works_with_the_charts_service_account() -> Result<()> {
    let node = node_of(shared().await?, "charted", Backend::Local, json!({"provider": "local"})).await?;
    node.case(async |c| {
        reads_a_secret_and_a_token(c).await?;
        let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/charted";
        let renewed = async || Ok(c.get(lease).await?["spec"]["renewTime"].take());
        let first = until("the Lease", renewed, |_| true).await?;
        until("a renewal", renewed, |time| *time != first).await
    })
    .await?;
    assert!(!node.program.log().contains(NO_RIGHT), "{}", node.program.log());
    Ok(())
}

async fn a_remote_node_with_a_standby_works_with_the_charts_service_account() -> Result<()> {
    let cluster = shared().await?;
    let tenant = Tenant::open(cluster, local().await?).await?;
    let values = json!({"provider": "remote", "remoteKubeconfigSecret": "far", "leaderElect": true});
    let node = node_as(tenant.node(cluster), cluster, "borrowed", values).await?;
    node.case(reads_a_secret_and_a_token).await?;
    let log = node.program.log();
    assert!(log.contains("is now the leader") && !log.contains(NO_RIGHT), "{log}");
    let query = "-o=jsonpath={.items[0].spec.replicas} {.items[1].data}";
    let installed =
        cluster.kubectl(&["get", "-n", "borrowed", "deployment/borrowed", "configmap/borrowed", query]).await?;
    assert!(installed.starts_with("2 ") && installed.contains("/etc/outrigger/remote/kubeconfig"), "{installed}");
    tenant.emptied().await
}

async fn a_node_of_one_namespace_makes_volumes_and_gets_a_certificate() -> Result<()> {
    let cluster = shared().await?;
    let c = case_on(cluster, "narrow").await?;
    let values = json!({
        "provider": "local", "podNamespace": c.namespace, "rotateServerCertificates": true,
        "provisionVolumes": true, "storageClass": {"name": "narrow"}, "stateClaim": "state",
    });
    let node = node_of(cluster, "narrow", Backend::Local, values).await?;
    reads_a_secret_and_a_token(&c).await?;

    let claim = json!({"storageClassName": "narrow", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    c.create("persistentvolumeclaims", "data", json!({"spec": claim})).await?;
    let writer = c.spec([c.sh("echo kept >/v/f; cat /v/f").mounting()]);
    assert_eq!(c.output("w", writer.volume(json!({"persistentVolumeClaim": {"claimName": "data"}}))).await?, ["kept"]);
    let volume = c.get("persistentvolumeclaims/data").await?["spec"]["volumeName"].take();
    let volume = format!("/api/v1/persistentvolumes/{}", volume.as_str().context("an unbound claim")?);
    c.delete("pods/w").await?;
    c.delete("persistentvolumeclaims/data").await?;
    until("the volume to go", async || c.find(&volume).await, Option::is_none).await?;

    let named = async || {
        Ok(node.program.log().split_whitespace().find(|word| word.starts_with("narrow-serving-")).map(String::from))
    };
    let request = until("a signing request", named, Option::is_some).await?.unwrap_or_default();
    cluster.kubectl(&["certificate", "approve", &request]).await?;
    node.caller().trusting(&cluster.ca_file)?.until_status("/healthz", 401).await?;

    assert!(!node.program.log().contains(NO_RIGHT), "{}", node.program.log());
    let client = connect(&kubeconfig_of(cluster, "narrow", "narrow").await?).await?;
    for resource in ["secrets", "configmaps", "pods"] {
        assert!(may_get(&client, &format!("/api/v1/namespaces/{}/{resource}", c.namespace)).await?, "{resource}");
        assert!(!may_get(&client, &format!("/api/v1/namespaces/default/{resource}")).await?, "{resource}");
    }
    c.close().await
}

async fn a_mock_node_gets_no_secrets() -> Result<()> {
    let cluster = shared().await?;
    let node = node_of(cluster, "mocked", Backend::Mock, json!({})).await?;
    node.case(async |c| c.start_ready("p", c.spec([c.sh(IDLE)])).await).await?;
    let client = connect(&kubeconfig_of(cluster, "mocked", "mocked").await?).await?;
    assert!(may_get(&client, "/api/v1/nodes/mocked").await?);
    for resource in ["secrets", "configmaps", "services", "nodes", "persistentvolumes"] {
        assert!(!may_get(&client, &format!("/api/v1/{resource}")).await?, "{resource}");
    }
    assert!(!may_get(&client, "/apis/certificates.k8s.io/v1/certificatesigningrequests").await?);
    Ok(())
}
