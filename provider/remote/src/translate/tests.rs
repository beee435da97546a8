use serde_json::{Value, json};

use super::*;

fn pod(name: &str, spec: Value) -> Pod {
    let metadata = json!({"name": name, "namespace": "ns", "labels": {"a": "$(B)"}});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn translated(pod: &Pod, settings: Value) -> Translation {
    translate(&PodUid::new("u").unwrap(), pod, &NodeFacts::default(), &serde_json::from_value(settings).unwrap())
        .unwrap()
}

#[test]
fn every_reference_names_a_copy_and_only_what_is_used_is_listed() {
    let items = json!([{"key": "k", "path": "k"}]);
    let sources = json!([
        {"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": ROOT_CA, "items": items}},
        {"secret": {"name": "s", "items": items}}, {"configMap": {"name": "whole"}},
        {"downwardAPI": {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}},
    ]);
    let main = json!({
        "name": "main", "volumeMounts": [{"name": "v", "mountPath": "/v"}],
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "a"}}}],
    });
    let spec = json!({
        "containers": [main], "imagePullSecrets": [{"name": "pull"}], "serviceAccountName": "home",
        "ephemeralContainers": [{"name": "debug", "envFrom": [{"secretRef": {"name": "debug"}}]}],
        "volumes": [{"name": "v", "projected": {"sources": sources}}, {"name": "unused", "secret": {"secretName": "x"}}],
    });
    let Translation { spec, sources, ephemeral_containers } = translated(&pod("p", spec), json!({}));
    let describe = |((kind, name), used): (&(Kind, String), &Use)| {
        format!("{kind:?} {name} {} {:?} {}", used.is_whole, used.keys, used.is_for_pulls)
    };
    let expected = [
        "ConfigMap whole true {} false",
        "Secret debug true {} false",
        "Secret pull false {} true",
        r#"Secret s false {"a", "k"} false"#,
    ];
    assert_eq!(Vec::from_iter(sources.objects.iter().map(describe)), expected);
    assert_eq!(sources.own.len(), 3);
    let text = json!([spec, ephemeral_containers]).to_string();
    for name in ["s", "whole", "pull", "x", ROOT_CA, "home", "serviceAccountToken", "fieldRef"] {
        assert!(!text.contains(&format!("{name:?}")), "{name} in {text}");
    }
}

#[test]
fn fields_are_those_of_home_and_stay_text() {
    let env = ["metadata.name", "metadata.labels['a']", "status.podIP"]
        .map(|path| json!({"name": "A", "valueFrom": {"fieldRef": {"fieldPath": path}}}));
    let name = format!("a.{}-c", "b".repeat(60));
    let spec = translated(&pod(&name, json!({"containers": [{"name": "main", "env": env}]})), json!({})).spec;
    let values = Vec::from_iter(spec.containers[0].env.iter().flatten().map(|it| it.value.as_deref()));
    assert_eq!(values, [Some(&*name), Some("$$(B)"), None]);
    assert_eq!(spec.hostname, Some(format!("a-{}", "b".repeat(60))));
}

#[test]
fn a_claim_or_a_runtime_class_needs_its_setting() {
    let settings = json!({"claims": {"ns/data": "far-data", "other/logs": "far-logs"}, "runtimeClassName": "gvisor"});
    let refusal = |mut spec: Value| {
        spec["containers"] = json!([]);
        admit(&pod("p", spec), &serde_json::from_value(settings.clone()).unwrap()).err().map(|error| error.to_string())
    };
    let claiming =
        |name| json!({"containers": [], "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": name}}]});
    assert_eq!(refusal(claiming("data")), None);
    assert!(refusal(claiming("logs")).unwrap().starts_with("spec.volumes[v].persistentVolumeClaim: add ns/logs"));
    assert!(refusal(json!({"volumes": [{"name": "v", "ephemeral": {}}]})).unwrap().contains("ephemeral"));
    assert!(refusal(json!({"runtimeClassName": "kata"})).unwrap().starts_with("spec.runtimeClassName"));
    let spec = json!(translated(&pod("p", claiming("data")), settings.clone()).spec);
    let claim = &spec["volumes"][0]["persistentVolumeClaim"]["claimName"];
    assert_eq!([claim, &spec["runtimeClassName"]], ["far-data", "gvisor"]);
}
