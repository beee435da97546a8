//! Reads a file with one pod and the ConfigMaps and Secrets that it uses.

use std::collections::BTreeMap;
use std::mem::take;

use anyhow::{Context as _, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use outrigger_contract::{Data, NodeFacts, quantity};
use outrigger_engine::kit::MemoryInputs;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{defaults, validation};
use crate::inputs::{config_map_data, secret_data};

/// A pod as an API server would have stored it, and the objects beside it.
#[derive(Debug, Default)]
pub(super) struct Objects {
    pub(super) pod: Pod,
    config_maps: BTreeMap<String, Data>,
    secrets: BTreeMap<String, Data>,
}

impl Objects {
    pub(super) fn of(documents: Vec<Value>, node: &str) -> anyhow::Result<Self> {
        let (mut pods, mut config_maps, mut secrets) =
            (Vec::<Pod>::new(), Vec::<ConfigMap>::new(), Vec::<Secret>::new());
        for (index, object) in documents.into_iter().flat_map(list_items).enumerate() {
            let kind = object["kind"].as_str().unwrap_or_default();
            let name =
                object["metadata"]["name"].as_str().map_or_else(|| format!("number {}", index + 1), String::from);
            match kind {
                "Pod" => read_strictly(&object).map(|pod| pods.push(pod)),
                "ConfigMap" => read_strictly(&object).map(|map| config_maps.push(map)),
                "Secret" => read_strictly(&object).map(|secret| secrets.push(secret)),
                "" => bail!("object {name} has no kind: begin it with `apiVersion: v1` and `kind: Pod`"),
                _ => bail!("object {name} has the kind {kind:?}: with no cluster, only Pod, ConfigMap and Secret work"),
            }
            .with_context(|| format!("{kind} {name}"))?;
        }
        let count = pods.len();
        let Ok([mut pod]) = <[Pod; 1]>::try_from(pods) else { bail!("it holds {count} Pods: give exactly one") };
        defaults::apply(&mut pod, node);
        validation::check(&pod)
            .with_context(|| format!("Pod {}", pod.metadata.name.as_deref().unwrap_or("with no name")))?;

        let mut objects = Self { pod, ..Self::default() };
        let add = |all: &mut BTreeMap<String, Data>, kind, metadata: ObjectMeta, data| {
            let name = metadata.name.with_context(|| format!("a {kind} has no metadata.name"))?;
            let is_visible = metadata.namespace.is_none() || metadata.namespace == objects.pod.metadata.namespace;
            ensure!(is_visible, "{kind} {name} is in another namespace than the pod");
            ensure!(all.insert(name.clone(), data).is_none(), "{kind} {name} is given twice");
            Ok(())
        };
        for mut map in config_maps {
            add(&mut objects.config_maps, "ConfigMap", take(&mut map.metadata), config_map_data(map))?;
        }
        for mut secret in secrets {
            let written = secret.string_data.take().into_iter().flatten();
            secret.data.get_or_insert_default().extend(written.map(|(key, text)| (key, ByteString(text.into()))));
            add(&mut objects.secrets, "Secret", take(&mut secret.metadata), secret_data(secret))?;
        }
        Ok(objects)
    }

    pub(super) fn inputs(&self, node: NodeFacts) -> MemoryInputs {
        let inputs = MemoryInputs::new(node);
        self.config_maps.iter().for_each(|(name, data)| inputs.set_config_map(name, data.clone()));
        self.secrets.iter().for_each(|(name, data)| inputs.set_secret(name, data.clone()));
        inputs
    }
}

fn list_items(mut document: Value) -> Vec<Value> {
    let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match document.get_mut("items").filter(|_| is_list) {
        Some(Value::Array(list_items)) => take(list_items),
        _ => vec![document],
    }
}

/// Reads an object, refusing as kubectl does whatever would be dropped or read as something else.
fn read_strictly<T: DeserializeOwned + Serialize>(object: &Value) -> anyhow::Result<T> {
    let read = crate::config::settings::from_value(object.clone())?;
    check_nothing_lost(object, &serde_json::to_value(&read)?, &mut Vec::new())?;
    Ok(read)
}

fn check_nothing_lost(written: &Value, read: &Value, path: &mut Vec<String>) -> anyhow::Result<()> {
    let is_quantity = match path.as_slice() {
        [first, ..] if first != "spec" => false,
        [.., parent, key] => {
            matches!(parent.as_str(), "limits" | "requests" | "overhead")
                || matches!(key.as_str(), "sizeLimit" | "divisor")
        }
        _ => false,
    };
    let children: Vec<_> = match (written, read) {
        (Value::Null, _) => Vec::new(),
        (_, Value::Null) => bail!("unknown field {}", path.join(".")),
        (_, Value::String(text)) if is_quantity => return quantity::millis(text).map(drop).context(path.join(".")),
        (Value::Number(_) | Value::Bool(_), Value::String(_)) => {
            bail!("{} must be text: put it in quotes", path.join("."))
        }
        (Value::Object(fields), _) => fields.iter().map(|(key, value)| (key.clone(), value, &read[key])).collect(),
        (Value::Array(list_items), _) => {
            list_items.iter().enumerate().map(|(at, item)| (at.to_string(), item, &read[at])).collect()
        }
        _ => Vec::new(),
    };
    for (key, written, read) in children {
        path.push(key);
        check_nothing_lost(written, read, path)?;
        path.pop();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use outrigger_contract::Inputs;
    use serde_json::json;

    use super::*;

    const POD: &str =
        "apiVersion: v1\nkind: Pod\nmetadata: {name: p}\nspec:\n  containers:\n  - name: a\n    image: b\n";

    #[expect(clippy::disallowed_methods, reason = "a test")]
    fn read(text: &str) -> Result<Objects, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let documents = crate::config::settings::read_documents(file.path());
        documents.and_then(|documents| Objects::of(documents, "node")).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_list_and_several_documents_read_the_same() {
        let secret = json!({"kind": "Secret", "metadata": {"name": "s"}, "data": {"a": "eA==", "b": "eA=="}, "stringData": {"b": "y"}});
        let pod =
            json!({"kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [{"name": "a", "image": "b"}]}});
        let documents = format!("\u{feff}---\n{POD}---\n# nothing\n---\n{secret}\n").replace('\n', "\r\n");
        let expected = read(POD).unwrap().pod;
        for text in [documents, json!({"kind": "List", "items": [secret, pod]}).to_string()] {
            let objects = read(&text).unwrap();
            let inputs = objects.inputs(NodeFacts::default());
            let secret = inputs.secret("s").now_or_never().unwrap().unwrap().unwrap();
            assert_eq!(Vec::from_iter(secret.entries.values().map(|value| &value.0)), ["x", "y"]);
            assert_eq!(objects.pod.spec, expected.spec);
        }
    }

    #[test]
    fn the_api_servers_defaults_apply() {
        let more =
            "    resources: {limits: {cpu: 0.5}}\n    readinessProbe: {httpGet: {port: 80}}\n  volumes:\n  - name: v\n";
        let modes = "  - {name: s, secret: {secretName: s, defaultMode: 0440}}\n";
        let spec = json!(read(&format!("{POD}{more}{modes}")).unwrap().pod.spec);
        let expected = [
            ("/restartPolicy", json!("Always")),
            ("/containers/0/imagePullPolicy", json!("Always")),
            ("/containers/0/resources/requests/cpu", json!("0.5")),
            ("/containers/0/readinessProbe/periodSeconds", json!(10)),
            ("/containers/0/readinessProbe/httpGet/path", json!("/")),
            ("/volumes/0/emptyDir", json!({})),
            ("/volumes/1/secret/defaultMode", json!(0o440)),
        ];
        for (path, value) in expected {
            assert_eq!(spec.pointer(path), Some(&value), "{path}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        let cases = [
            ("    comand: [x]\n", "Pod p: unknown field spec.containers.0.comand"),
            ("    env: [{name: V, value: 1.10}]\n", "spec.containers.0.env.0.value must be text"),
            ("    resources: {limits: {memory: 1GB}}\n", "limits.memory: \"1GB\" is not a quantity"),
            ("    volumeMounts: [{name: v, mountPath: /v}]\n", "no volume \"v\""),
            ("    securityContext: {runAsUser: -1}\n", "runAsUser"),
            ("    livenessProbe: {}\n", "livenessProbe needs exactly one"),
            ("  - {name: ../a, image: b}\n", "\"../a\" is not a valid name"),
            ("  - {name: a, image: b}\n", "\"a\" is used twice"),
            ("  - {name: c}\n", "container c: image is missing"),
            ("  restartPolicy: never\n", "restartPolicy \"never\" must be one of Always, OnFailure, Never"),
            ("---\nkind: Job\nmetadata: {name: j}\n", "object j has the kind \"Job\""),
            ("---\nkind: Secret\nmetadata: {name: s, namespace: o}\n", "another namespace"),
            ("---\n[1]\n", "object number 2 has no kind"),
            (&format!("---\n{POD}"), "2 Pods"),
        ];
        for (more, expected) in cases {
            let error = read(&format!("{POD}{more}")).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
