//! What values render, and which are refused. No cluster is needed.

use anyhow::Result;
use serde_json::{Value, json};

use super::helm;
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(options_add_only_their_own_objects),
        test!(options_reach_the_pods),
        test!(wrong_values_are_refused_by_name),
    ]
}

async fn render(values: Value) -> Result<Vec<Value>> {
    helm(&["lint", "--strict"], &values).await?;
    // A name that YAML would read as a number.
    Ok(serde_saphyr::from_multiple(&helm(&["template", "1.5"], &values).await?)?)
}

fn named<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name).expect(kind)
}

async fn options_add_only_their_own_objects() -> Result<()> {
    let plain = render(json!({})).await?;
    let kinds = |objects: Vec<&Value>| {
        objects.iter().map(|object| object["kind"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        kinds(plain.iter().collect()),
        "ServiceAccount ClusterRole ClusterRoleBinding Role RoleBinding Deployment"
    );
    let node = named(&plain, "Deployment", "1.5");
    assert_eq!(node["spec"]["strategy"]["type"], "Recreate");
    let container = &node["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["image"], concat!("outrigger:", env!("CARGO_PKG_VERSION")));
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);

    let monitored = render(json!({"serviceMonitor": {"enabled": true, "labels": {"release": "metrics"}}})).await?;
    let failover = render(json!({"failover": {"enabled": true}})).await?;
    let added = |objects: &[Value]| kinds(objects.iter().filter(|object| !plain.contains(object)).collect());
    assert_eq!(added(&monitored), "Service ServiceMonitor");
    assert_eq!(added(&failover), "ServiceAccount ClusterRole ClusterRoleBinding Deployment");

    let gateway =
        render(json!({"gateway": {"enabled": true, "serviceType": "NodePort"}, "node": {"enabled": false}})).await?;
    assert_eq!(
        kinds(gateway.iter().collect()),
        "ServiceAccount ClusterRole ClusterRoleBinding Role Role RoleBinding RoleBinding Service StatefulSet"
    );

    let [service, monitor] = ["Service", "ServiceMonitor"].map(|kind| named(&monitored, kind, "metrics-1-5"));
    assert_eq!(monitor["metadata"]["labels"]["release"], "metrics");
    assert_eq!(monitor["spec"]["selector"]["matchLabels"], service["metadata"]["labels"]);
    assert_eq!(monitor["spec"]["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
    assert_eq!(service["spec"]["selector"], node["spec"]["template"]["metadata"]["labels"]);
    assert_eq!(service["spec"]["ports"][0]["targetPort"], container["ports"][1]["name"]);
    Ok(())
}

async fn options_reach_the_pods() -> Result<()> {
    let (volume, mount) = (json!({"name": "x", "emptyDir": {}}), json!({"name": "x", "mountPath": "/x"}));
    let objects = render(json!({
        "otlp": {"endpoint": "http://collector:4317", "protocol": "grpc", "headersSecret": "keys"},
        "env": [{"name": "A", "value": "1"}], "imagePullSecrets": [{"name": "pull"}], "priorityClassName": "high",
        "hostNetwork": true, "ports": {"kubelet": 10260}, "disableTaint": true, "extraArgs": ["--a=b: #c"],
        "stateClaim": "kept", "extraVolumes": [volume], "extraVolumeMounts": [mount], "podAnnotations": {"a": "true"},
        "failover": {"enabled": true},
    }))
    .await?;
    let has = |list: &Value, item: Value| assert!(list.as_array().unwrap().contains(&item), "{item} is not in {list}");
    let pods = ["1.5", "1.5-failover"].map(|name| &named(&objects, "Deployment", name)["spec"]["template"]);
    for spec in pods.map(|pod| &pod["spec"]) {
        let env = &spec["containers"][0]["env"];
        has(env, json!({"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://collector:4317"}));
        has(env, json!({"name": "OTEL_EXPORTER_OTLP_PROTOCOL", "value": "grpc"}));
        let headers = json!({"secretKeyRef": {"name": "keys", "key": "headers"}});
        has(env, json!({"name": "OTEL_EXPORTER_OTLP_HEADERS", "valueFrom": headers}));
        has(env, json!({"name": "A", "value": "1"}));
        has(&spec["imagePullSecrets"], json!({"name": "pull"}));
        assert_eq!(spec["priorityClassName"], "high");
    }
    let (spec, container) = (&pods[0]["spec"], &pods[0]["spec"]["containers"][0]);
    for flag in ["--port=10260", "--disable-taint", "--a=b: #c"] {
        has(&container["args"], json!(flag));
    }
    has(&spec["volumes"], json!({"name": "state", "persistentVolumeClaim": {"claimName": "kept"}}));
    has(&spec["volumes"], volume);
    has(&container["volumeMounts"], mount);
    assert_eq!(spec["hostNetwork"], true);
    assert_eq!(pods[0]["metadata"]["annotations"]["a"], "true");
    Ok(())
}

async fn wrong_values_are_refused_by_name() -> Result<()> {
    for (values, named) in [
        (json!({"nodename": "a"}), "nodename"),
        (json!({"nodeName": "Not_A_Name"}), "nodeName"),
        (json!({"provider": "docker"}), "provider"),
        (json!({"nodes": -1}), "nodes"),
        (json!({"nodeLabels": {"a": "b,c=d"}}), "nodeLabels"),
        (json!({"ports": {"kubelet": 70000}}), "kubelet"),
        (json!({"otlp": {"endpoint": "collector:4317"}}), "endpoint"),
        (json!({"failover": {"enable": true}}), "enable"),
        (json!({"provider": "local", "nodes": 2}), "only the provider mock"),
        (json!({"provider": "slurm", "sshSecret": "s"}), "providerConfig.ssh.destination"),
        (json!({"tlsSecret": "s", "rotateServerCertificates": true}), "not both"),
        (json!({"storageClass": {"name": "s"}}), "also set provisionVolumes"),
        (json!({"provider": "local", "provisionVolumes": true}), "also set stateClaim"),
        (json!({"hostNetwork": true}), "choose another ports.kubelet"),
    ] {
        let refusal = helm(&["template", "r"], &values).await.expect_err(named).to_string();
        assert!(refusal.split_once("Error:").is_some_and(|(_, cause)| cause.contains(named)), "{values}: {refusal}");
    }
    Ok(())
}
