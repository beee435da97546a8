//! Groups of nodes that are alike.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Taint};
use serde::Deserialize;

use crate::selector::{is_dns_name, is_label_key, is_label_value};
use crate::settings::{Amount, capacity};

const GROUP_LABEL: &str = "outrigger/node-group";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// With `-9999` after it, the name is the value of a label.
const MAX_NAME: usize = 58;
const MAX_ZONES: usize = 100;
const LABEL_RULE: &str = "write at most 63 letters, digits, `-`, `_` and `.`, and for a key an optional DOMAIN/ before";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NodeGroup {
    pub(crate) name: String,
    pub(crate) count: u16,
    cpu: Option<Amount>,
    memory: Option<Amount>,
    pods: Option<Amount>,
    #[serde(default)]
    others: BTreeMap<String, Amount>,
    #[serde(rename = "providerID")]
    provider_id: Option<String>,
    #[serde(default)]
    zones: Vec<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    taints: Vec<GroupTaint>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct GroupTaint {
    key: String,
    value: Option<String>,
    effect: String,
}

/// One node of a group.
pub struct GroupMember {
    /// `GROUP-NUMBER`.
    pub name: String,
    /// It goes after the template's `providerID`.
    pub number: u16,
    /// Its labels, taints, capacity and `providerID`.
    pub template: Arc<Node>,
}

impl NodeGroup {
    /// An error begins with the key, from within the group.
    fn check(&self) -> Result<(), String> {
        let ensure = |holds: bool, key: &str, rule: &str| holds.then_some(()).ok_or_else(|| format!("{key}: {rule}"));
        let is_name = is_dns_name(&self.name) && self.name.len() <= MAX_NAME;
        ensure(is_name, "name", &format!("use at most {MAX_NAME} lower-case letters, digits, dashes and dots"))?;
        ensure(self.zones.len() <= MAX_ZONES, "zones", &format!("name at most {MAX_ZONES}"))?;
        for (index, zone) in self.zones.iter().enumerate() {
            ensure(is_label_value(zone), &format!("zones[{index}]"), LABEL_RULE)?;
        }
        for name in self.others.keys() {
            ensure(is_label_key(name), &format!("others.{name:.320}"), LABEL_RULE)?;
        }
        for (key, value) in &self.labels {
            ensure(is_label_key(key) && is_label_value(value), &format!("labels.{key:.320}"), LABEL_RULE)?;
        }
        for (index, GroupTaint { key, value, effect }) in self.taints.iter().enumerate() {
            let at = |field| format!("taints[{index}].{field}");
            ensure(is_label_key(key), &at("key"), LABEL_RULE)?;
            ensure(value.as_deref().is_none_or(is_label_value), &at("value"), LABEL_RULE)?;
            let is_effect = ["NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect.as_str());
            ensure(is_effect, &at("effect"), "write NoSchedule, PreferNoSchedule or NoExecute")?;
        }
        Ok(())
    }

    /// The nodes go to the zones in turn.
    pub(crate) fn members(&self) -> Result<Vec<GroupMember>, String> {
        self.check()?;
        let mut node = Node::default();
        node.status.get_or_insert_default().capacity =
            Some(capacity([&self.cpu, &self.memory, &self.pods], "110", &self.others)?);
        let taint = |GroupTaint { key, value, effect }| Taint { key, value, effect, time_added: None };
        let spec = node.spec.get_or_insert_default();
        spec.taints = Some(self.taints.iter().cloned().map(taint).collect());
        spec.provider_id = self.provider_id.clone().filter(|id| !id.is_empty());
        let in_zone = |zone: Option<&String>| {
            let mut node = node.clone();
            let labels = node.metadata.labels.insert(self.labels.clone());
            labels.insert(GROUP_LABEL.into(), self.name.clone());
            labels.extend(zone.map(|zone| (ZONE_LABEL.into(), zone.clone())));
            Arc::new(node)
        };
        let templates: Vec<_> = (0..self.zones.len().max(1)).map(|index| in_zone(self.zones.get(index))).collect();
        let member = |(number, template)| GroupMember { name: format!("{}-{number}", self.name), number, template };
        Ok((0..self.count).zip(templates.into_iter().cycle()).map(member).collect())
    }
}
