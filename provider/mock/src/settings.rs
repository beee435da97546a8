//! The settings file: that of the Go virtual-kubelet's mock, with more keys that no node can have for a name.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::{Error, NodeProfile, Resources, Result, quantity};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::groups::{GroupMember, NodeGroup};
use crate::node_script::{NodeScript, NodeScripts};
use crate::pod_script::{PodScript, PodScripts};
use crate::values::Seed;

const MAX_NODES: usize = 10_000;
/// Each is tried on every pod or Node.
const MAX_SCRIPTS: usize = 256;

/// The mock's nodes, and how they and their pods behave.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    nodes: BTreeMap<String, NodeSettings>,
    groups: Vec<NodeGroup>,
    node_scripts: Vec<NodeScript>,
    pod_scripts: Vec<PodScript>,
    seed: Option<Seed>,
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(file: D) -> Result<Self, D::Error> {
        file.deserialize_map(Keys)
    }
}

struct Keys;

impl<'de> Visitor<'de> for Keys {
    type Value = Settings;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("keys with values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut file: A) -> Result<Settings, A::Error> {
        let mut settings = Settings::default();
        while let Some(key) = file.next_key::<String>()? {
            match key.as_str() {
                "nodeGroups" => settings.groups = file.next_value()?,
                "nodeScripts" => settings.node_scripts = file.next_value()?,
                "podScripts" => settings.pod_scripts = file.next_value()?,
                "randomSeed" => settings.seed = file.next_value()?,
                _ => drop(settings.nodes.insert(key, file.next_value()?)),
            }
        }
        Ok(settings)
    }
}

// Go reads keys in any case, so files hold its own names for these fields too.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a node's settings: the file's keys are node names, nodeGroups, nodeScripts, podScripts and randomSeed"
)]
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
pub(crate) enum Amount {
    Text(String),
    Number(f64),
}

/// `basic` has the CPU, memory and pods. An error begins with the resource's name.
pub(crate) fn capacity(
    basic: [&Option<Amount>; 3],
    default_pods: &str,
    others: &BTreeMap<String, Amount>,
) -> Result<Resources, String> {
    let text = |amount: &Amount| match amount {
        Amount::Text(text) => text.trim().to_owned(),
        Amount::Number(number) => number.to_string(),
    };
    let defaults = [("cpu", "20"), ("memory", "100Gi"), ("pods", default_pods)];
    let basic = defaults.into_iter().zip(basic).map(|((name, default), amount)| {
        (name, amount.as_ref().map(text).filter(|text| !text.is_empty()).unwrap_or_else(|| default.into()))
    });
    let check = |(name, amount): (&str, String)| match quantity::millis(&amount) {
        Err(error) => Err(format!("{name}: {error}")),
        Ok(millis) if millis % 1000 != 0 && (name == "pods" || name.contains('/')) => {
            Err(format!("{name}: {amount} is not a whole number"))
        }
        Ok(_) => Ok((name.to_owned(), Quantity(amount))),
    };
    basic.chain(others.iter().map(|(name, amount)| (name.as_str(), text(amount)))).map(check).collect()
}

fn refuse(problem: String) -> Error {
    Error::rejected(format!("the mock's setting {problem}"))
}

impl Settings {
    pub(crate) fn profile(&self, node: &str) -> Result<NodeProfile> {
        let mut profile = NodeProfile::default();
        if self.nodes.is_empty() {
            return Ok(profile);
        }
        let own = self.nodes.get(node).ok_or_else(|| {
            let known = self.nodes.keys().take(8).cloned().collect::<Vec<_>>().join(", ");
            Error::rejected(format!(
                "the mock's settings have no key {node:?}, only {known}: add it or change --nodename"
            ))
        })?;
        profile.capacity = capacity([&own.cpu, &own.memory, &own.pods], "20", &own.others)
            .map_err(|problem| refuse(format!("{node}.{problem}")))?;
        profile.provider_id = own.provider_id.clone().filter(|id| !id.is_empty());
        Ok(profile)
    }

    /// The nodes of `nodeGroups`, or `None` if there is no group.
    pub fn group_members(&self) -> Result<Option<Vec<GroupMember>>> {
        let (mut members, mut names) = (Vec::new(), HashSet::new());
        for (index, group) in self.groups.iter().enumerate() {
            let refuse = |problem| refuse(format!("nodeGroups[{index}].{problem}"));
            if !names.insert(&group.name) {
                return Err(refuse(format!("name: an earlier group is named {:.64} too", group.name)));
            } else if members.len() + usize::from(group.count) > MAX_NODES {
                return Err(refuse(format!("count: one process runs at most {MAX_NODES} nodes")));
            }
            members.extend(group.members().map_err(refuse)?);
        }
        Ok((!self.groups.is_empty()).then_some(members))
    }

    /// The scripts of `nodeScripts`.
    pub fn node_scripts(&self) -> Result<NodeScripts> {
        if let Some(index) = self.node_scripts.iter().position(NodeScript::lacks_period) {
            return Err(refuse(format!("nodeScripts[{index}]: notReadyFor and notReadyRate need notReadyEvery")));
        }
        Ok(NodeScripts { seed: self.seed.unwrap_or_default(), scripts: limited("nodeScripts", &self.node_scripts)? })
    }

    pub(crate) fn pod_scripts(&self) -> Result<PodScripts> {
        let (seed, scripts) = (self.seed.unwrap_or_default(), limited("podScripts", &self.pod_scripts)?);
        Ok(PodScripts { seed, scripts, finishes_jobs: false })
    }
}

fn limited<T: Clone>(key: &str, scripts: &[T]) -> Result<Vec<T>> {
    (scripts.len() <= MAX_SCRIPTS)
        .then(|| scripts.to_vec())
        .ok_or_else(|| refuse(format!("{key}: write at most {MAX_SCRIPTS}")))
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
