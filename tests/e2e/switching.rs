//! The command line, variables and settings file of the Go virtual-kubelet.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;
use crate::tracing::collector::{Collector, Protocol};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(the_usual_command_line_starts_a_working_node),
        test!(a_nodes_own_identity_sets_the_labels_that_it_may),
        test!(a_kubeconfig_that_does_not_exist_means_the_pods_account),
        test!(providers_lists_the_backends),
    ]
}

const ROLE: &str = "kubernetes.io/role";
const OLD_BALANCER: &str = "alpha.service-controller.kubernetes.io/exclude-balancer";
const BALANCER: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

async fn the_usual_command_line_starts_a_working_node() -> Result<()> {
    let (cluster, folder, name) = (shared().await?, scratch("go"), "vkubelet-mock-0");
    let (collector, port, metrics_port) = (Collector::start(Protocol::Http).await?, free_port(), free_port());
    let settings =
        json!({name: {"cpu": "2", "memory": "32Gi", "others": {"a.example/gpu": "2"}, "providerID": "mock://0"}});
    fs::write(folder.join("mock.json"), settings.to_string())?;
    let (certificate, key) = cluster.serving_certificate(name)?;
    let words = format!(
        "--nodename {name} --provider mock --os linux --startup-timeout 1m0s --klog.v 2 --klog.logtostderr \
        --log-level debug --trace-exporter jaeger --trace-sample-rate=always --trace-service-name vk --trace-tag team=a \
        --metrics-addr :{metrics_port} --full-resync-period 1m --enable-node-lease=true --disable-taint=0 --namespace= \
        --pod-sync-workers 50 --stream-idle-timeout 0.5m30s --stream-creation-timeout 30s --cluster-domain cluster.local"
    );
    let launch = Launch::new(*BINARY, log_file(name)).args(words.split(' '));
    let mut launch = launch.flag("provider-config", folder.join("mock.json"));
    launch.env = vec![
        ("KUBECONFIG".into(), cluster.kubeconfig.clone().into()),
        ("KUBELET_PORT".into(), port.to_string().into()),
        ("VKUBELET_POD_IP".into(), HOST.to_string().into()),
        ("APISERVER_CERT_LOCATION".into(), certificate.into()),
        ("APISERVER_KEY_LOCATION".into(), key.into()),
        ("APISERVER_CA_CERT_LOCATION".into(), "".into()),
        ("JAEGER_AGENT_ENDPOINT".into(), "localhost:6831".into()),
    ];
    launch.env.extend(collector.environment().map(|(name, value)| (name.into(), value.into())));
    let (client, kubeconfig) = (cluster.client.clone(), cluster.kubeconfig.clone());
    let node = Node {
        addresses: Default::default(),
        name: name.into(),
        port,
        root: folder,
        program: launch.start().await?,
        client,
        kubeconfig,
    };
    node.ready().await?;

    node.case(async |c| {
        let object = c.get(&c.node_path()).await?;
        let labels = ["type", "kubernetes.io/hostname", ROLE, OLD_BALANCER, BALANCER]
            .map(|key| &object["metadata"]["labels"][key]);
        assert_eq!(labels, ["virtual-kubelet", name, "agent", "true", "true"]);
        let taint = json!({"key": "virtual-kubelet.io/provider", "value": "mock", "effect": "NoSchedule"});
        assert_eq!((&object["spec"]["taints"], &object["spec"]["providerID"]), (&json!([taint]), &json!("mock://0")));
        assert_eq!(
            object["status"]["allocatable"],
            json!({"cpu": "2", "memory": "32Gi", "pods": "20", "a.example/gpu": "2"})
        );
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        assert!(c.exec("p", "date").await?.starts_with("mock: ran"));
        Ok(())
    })
    .await?;
    assert_eq!(node.caller().trusting(&cluster.ca_file)?.status("/pods").await?, 401);
    Caller::of(&format!("http://{HOST}:{metrics_port}")).until_status("/metrics", 200).await?;

    let find =
        async || Ok(collector.spans().into_iter().find(|span| span.name == "pod.create").map(|it| it.attributes));
    let attributes = until("the pod's span", find, Option::is_some).await?.unwrap();
    assert!(node.program.terminate().await.success());
    let log = node.program.log();
    for notice in
        ["--klog.v has no effect: use --log-level", "JAEGER_* have no effect: set OTEL_EXPORTER_OTLP_ENDPOINT"]
    {
        assert!(log.contains(notice), "{log}");
    }

    let tags = ["service.name", "team", "nodeName", "provider", "operatingSystem"].map(|key| &attributes[key]);
    assert_eq!(tags, ["vk", "a", name, "mock", "linux"]);
    Ok(())
}

async fn a_nodes_own_identity_sets_the_labels_that_it_may() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).flag("--os=windows").flag("--taint=flag.example/key");
    let node = node.env("VKUBELET_TAINT_VALUE", "v").env("VKUBELET_TAINT_EFFECT", "PreferNoSchedule");
    let node = node.without("--node-ip").env("VKUBELET_POD_IP", "").env("VKUBELET_TAINT_KEY", "").start().await?;
    let object = node.case(async |c| c.get(&c.node_path()).await).await?;
    let labels = [ROLE, OLD_BALANCER, BALANCER, "kubernetes.io/os"].map(|key| &object["metadata"]["labels"][key]);
    assert_eq!(labels, [&Value::Null, &Value::Null, &json!("true"), &json!("windows")]);
    assert_eq!(object["status"]["nodeInfo"]["operatingSystem"], "windows");
    assert_eq!(
        object["spec"]["taints"],
        json!([{"key": "flag.example/key", "value": "v", "effect": "PreferNoSchedule"}])
    );
    Ok(())
}

async fn a_kubeconfig_that_does_not_exist_means_the_pods_account() -> Result<()> {
    const AS_A_POD: &str = r#"set -e
        mount -t tmpfs none /var/run
        account=/var/run/secrets/kubernetes.io/serviceaccount
        mkdir -p $account
        cp "$CA" $account/ca.crt; printf %s "$TOKEN" >$account/token; printf default >$account/namespace
        exec "$0" "$@""#;
    let cluster = shared().await?;
    mock()
        .await?
        .case(async |c| {
            let account = format!("--serviceaccount={}:default", c.namespace);
            cluster
                .kubectl(&["create", "clusterrolebinding", &c.namespace, "--clusterrole=cluster-admin", &account])
                .await?;
            let token = c.kubectl(&["create", "token", "default"]).await?.success()?;
            let node = cluster
                .node(Backend::Mock)
                .program("unshare".as_ref())
                .leading(&["-Urm", "sh", "-c", AS_A_POD, *BINARY]);
            let node = node.flag("--kubeconfig=/no/such/file").env("CA", &cluster.ca_file).env("TOKEN", token.trim());
            let node = node.env("KUBERNETES_SERVICE_HOST", HOST.to_string());
            let node = node.env("KUBERNETES_SERVICE_PORT", cluster.port.to_string()).start().await?;
            assert!(node.program.log().contains("/no/such/file does not exist, so the pod's service account is used"));
            Ok(())
        })
        .await
}

async fn providers_lists_the_backends() -> Result<()> {
    assert_eq!(output(*BINARY, &["providers"]).await?, "local\nmock\nremote\nslurm\n");
    assert_eq!(output(*BINARY, &["providers", "mock"]).await?, "mock\n");
    assert!(output(*BINARY, &["providers", "azure"]).await.unwrap_err().to_string().contains("no such provider azure"));
    Ok(())
}
