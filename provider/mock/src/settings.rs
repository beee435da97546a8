//! The settings file of the Go virtual-kubelet's mock.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::{Error, NodeProfile, Result, quantity};
use serde::Deserialize;

/// The capacity of mock nodes, by node name.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct Settings(BTreeMap<String, NodeSettings>);

// Go reads keys in any case, so files hold its own names for these fields too.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a node's settings: the file's keys are node names")]
struct NodeSettings {
    #[serde(alias = "CPU", alias = "Cpu")]
    cpu: Option<Amount>,
    #[serde(alias = "Memory")]
    memory: Option<Amount>,
    #[serde(alias = "Pods")]
    pods: Option<Amount>,
    #[serde(alias = "Others")]
    others: BTreeMap<String, Amount>,
    #[serde(rename = "providerID", alias = "ProviderID", alias = "providerId", alias = "providerid")]
    provider_id: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a quantity, such as 4 or 8Gi")]
enum Amount {
    Text(String),
    Number(f64),
}

impl Settings {
    pub(crate) fn profile(&self, node: &str) -> Result<NodeProfile> {
        let mut profile = NodeProfile::default();
        if self.0.is_empty() {
            return Ok(profile);
        }
        let own = self.0.get(node).ok_or_else(|| {
            let known = self.0.keys().take(8).cloned().collect::<Vec<_>>().join(", ");
            Error::rejected(format!(
                "the mock's settings have no key {node:?}, only {known}: add it or change --nodename"
            ))
        })?;
        let text = |amount: &Amount| match amount {
            Amount::Text(text) => text.trim().to_owned(),
            Amount::Number(number) => number.to_string(),
        };
        let basic = [("cpu", &own.cpu, "20"), ("memory", &own.memory, "100Gi"), ("pods", &own.pods, "20")];
        let basic = basic.map(|(name, amount, default)| {
            (name, amount.as_ref().map(text).filter(|text| !text.is_empty()).unwrap_or_else(|| default.into()))
        });
        let others = own.others.iter().map(|(name, amount)| (name.as_str(), text(amount)));
        for (name, amount) in basic.into_iter().chain(others) {
            let refuse = |problem| Error::rejected(format!("the mock's setting {node}.{name}: {problem}"));
            let millis = quantity::millis(&amount).map_err(|error| refuse(error.to_string()).with_source(error))?;
            if millis % 1000 != 0 && (name == "pods" || name.contains('/')) {
                return Err(refuse(format!("{amount} is not a whole number")));
            }
            profile.capacity.insert(name.into(), Quantity(amount));
        }
        profile.provider_id = own.provider_id.clone().filter(|id| !id.is_empty());
        Ok(profile)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn profile(file: Value) -> Result<NodeProfile, String> {
        let settings: Settings = serde_json::from_value(file).map_err(|error| error.to_string())?;
        settings.profile("a").map_err(|error| error.to_string())
    }

    #[test]
    fn a_node_gets_its_own_entry_over_the_go_mocks_defaults() {
        let own = json!({"cpu": 0.5, "memory": "", "others": {"a.example/gpu": 2}, "providerID": "mock://a"});
        let profile = profile(json!({"a": own, "b": {"pods": "1"}})).unwrap();
        let capacity: Vec<_> = profile.capacity.iter().map(|(name, amount)| format!("{name}={}", amount.0)).collect();
        assert_eq!(capacity, ["a.example/gpu=2", "cpu=0.5", "memory=100Gi", "pods=20"]);
        assert_eq!(profile.provider_id.as_deref(), Some("mock://a"));
    }

    #[test]
    fn gos_own_spelling_reads_the_same() {
        let go = json!({"a": {"CPU": "1", "Memory": "2", "Pods": "3", "Others": {"b/c": "4"}, "ProviderID": "d"}});
        let usual = json!({"a": {"cpu": "1", "memory": "2", "pods": "3", "others": {"b/c": "4"}, "providerID": "d"}});
        assert_eq!(profile(go).unwrap(), profile(usual).unwrap());
    }

    #[test]
    fn no_file_leaves_the_nodes_defaults() {
        assert_eq!(Settings::default().profile("a"), Ok(NodeProfile::default()));
    }

    #[test]
    fn a_mistake_is_named() {
        let cases = [
            (json!({"b": {}}), "no key \"a\", only b"),
            (json!({"cpu": "4"}), "keys are node names"),
            (json!({"a": {"cpus": "4"}}), "cpus"),
            (json!({"a": {"memory": "8GB"}}), "a.memory: \"8GB\" is not a quantity"),
            (json!({"a": {"pods": 1.5}}), "a.pods: 1.5 is not a whole number"),
        ];
        for (file, expected) in cases {
            let error = profile(file).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
