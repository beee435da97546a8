//! The node's capacity: from the settings, or else from the quotas of its remote namespaces.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::Api;
use kube::api::ListParams;
use outrigger_contract::k8s::{ResourceQuota, ResourceQuotaSpec};
use outrigger_contract::{Resources, Result, quantity};

use crate::cluster::{Cluster, within_deadline};

/// For what nothing limits. They are large, so that pods which wait there do not keep others from being tried.
const UNLIMITED: [(&str, &str); 4] =
    [("cpu", "1000"), ("memory", "10Ti"), ("pods", "1000"), ("ephemeral-storage", "1Pi")];

/// Amounts in thousandths.
type Limits = BTreeMap<String, u128>;

/// The resource of a node that a quota's key limits.
fn resource(key: &str) -> Option<&str> {
    match key.strip_prefix("requests.") {
        Some("storage") => None,
        Some(name) => Some(name),
        None if key == "count/pods" => Some("pods"),
        None => UNLIMITED.iter().any(|(name, _)| *name == key).then_some(key),
    }
}

/// A quota with scopes covers only some pods, and so says nothing of the room for others.
fn limits(quotas: impl Iterator<Item = ResourceQuotaSpec>) -> Limits {
    let mut limits = Limits::new();
    let unscoped = quotas.filter(|it| it.scope_selector.is_none() && it.scopes.as_ref().is_none_or(Vec::is_empty));
    for (key, amount) in unscoped.flat_map(|quota| quota.hard.unwrap_or_default()) {
        if let Some((name, amount)) = resource(&key).zip(quantity::millis(&amount.0).ok()) {
            limits.entry(name.into()).and_modify(|least| *least = amount.min(*least)).or_insert(amount);
        }
    }
    limits
}

fn total(namespaces: &[Limits], settings: &BTreeMap<String, String>) -> Resources {
    let mut capacity = Resources::from_iter(UNLIMITED.map(|(name, amount)| (name.into(), Quantity(amount.into()))));
    for name in namespaces.iter().flat_map(Limits::keys) {
        let is_standard = UNLIMITED.iter().any(|(standard, _)| standard == name);
        if !is_standard || namespaces.iter().all(|limits| limits.contains_key(name)) {
            let sum = namespaces.iter().filter_map(|limits| limits.get(name)).fold(0, |sum, it| it.saturating_add(sum));
            let amount = if sum % 1000 == 0 { (sum / 1000).to_string() } else { format!("{sum}m") };
            capacity.insert(name.clone(), Quantity(amount));
        }
    }
    capacity.extend(settings.iter().map(|(name, amount)| (name.clone(), Quantity(amount.clone()))));
    capacity
}

/// It always asks, and so also tells whether the cluster can be reached.
pub(crate) async fn capacity(cluster: &Cluster) -> Result<Resources> {
    let of_namespace = async |namespace: &String| {
        let api = Api::<ResourceQuota>::namespaced(cluster.client.clone(), namespace);
        let quotas =
            within_deadline(&format!("list the quotas of {namespace}"), api.list(&ListParams::default())).await?;
        Result::<_>::Ok(limits(quotas.into_iter().filter_map(|quota| quota.spec)))
    };
    let mut lists = Vec::new();
    cluster.namespaces.iter().for_each(|namespace| lists.push(of_namespace(namespace)));
    Ok(total(&futures::future::try_join_all(lists).await?, &cluster.settings.capacity))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_least_quota_counts_in_a_namespace_and_the_sum_across_them() {
        let of = |quotas: Value| limits(serde_json::from_value::<Vec<_>>(quotas).unwrap().into_iter());
        let first = of(json!([
            {"hard": {"cpu": "8", "requests.nvidia.com/gpu": "4", "memory": "1Ki", "requests.storage": "1", "secrets": "1"}},
            {"hard": {"requests.cpu": "2500m", "count/pods": "5"}},
            {"hard": {"cpu": "1"}, "scopes": ["Terminating"]},
        ]));
        let second = of(json!([{"hard": {"cpu": "1", "pods": "5"}}]));
        let capacity = total(&[first, second], &[("ephemeral-storage".into(), "1Gi".into())].into());
        let expected =
            json!({"cpu": "3500m", "memory": "10Ti", "pods": "10", "nvidia.com/gpu": "4", "ephemeral-storage": "1Gi"});
        assert_eq!(json!(capacity), expected);
    }
}
