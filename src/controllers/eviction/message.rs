//! What a kubelet says of a pod that it evicts. No I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};

use super::ranking::Use;
use super::thresholds::{Amount, Resource, Shortage};

/// The pod's message, in which each sentence ends in a space, and the annotations of its event.
pub(super) fn explain(
    Shortage { resource, threshold, available }: Shortage,
    pod_name: &str,
    spec: &PodSpec,
    used: Option<&Use>,
) -> (String, BTreeMap<String, String>) {
    let name = resource.name();
    let mut message =
        format!("The node was low on resource: {name}. Threshold quantity: {threshold}, available: {available}. ");
    let Some(used) = used else { return (message, BTreeMap::new()) };
    let request = |resources: &Option<ResourceRequirements>| {
        Amount::parse(&resources.as_ref()?.requests.as_ref()?.get(name)?.0).ok()
    };
    let mut blame = |kind: &str, who: &str, used: Amount, request: Amount| {
        message += &format!("{kind} {who} was using {used}, request is {request}, has larger consumption of {name}. ");
    };
    let mut annotations = vec![("starved_resource", name.to_owned())];
    if let Some(request) = request(&spec.resources) {
        let total = Amount::binary(used.total);
        blame("Pod", pod_name, total, request);
        annotations.extend([("offending_pod", pod_name.to_owned()), ("offending_pod_usage", total.to_string())]);
    }
    let (mut names, mut amounts) = (Vec::new(), Vec::new());
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    for container in containers.filter(|_| resource != Resource::Pids) {
        let request = request(&container.resources).unwrap_or(Amount::binary(0));
        if let Some(&used) = used.containers.get(&container.name).filter(|used| **used > request.units) {
            blame("Container", &container.name, Amount::binary(used), request);
            names.push(container.name.as_str());
            amounts.push(Amount::binary(used).to_string());
        }
    }
    annotations.extend([("offending_containers", names.join(",")), ("offending_containers_usage", amounts.join(","))]);
    (message, annotations.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_containers_over_their_requests_are_named() {
        let asking = |name, memory| json!({"name": name, "resources": {"requests": {"memory": memory}}});
        let spec = json!({"containers": [asking("a", "1Mi"), asking("b", "1Gi")], "initContainers": [{"name": "c"}]});
        let containers = [("a", 2 << 20), ("b", 1 << 30), ("c", 4096)].map(|(name, used)| (name.to_owned(), used));
        let used = Use { total: 0, containers: containers.into() };
        let (threshold, available) = (Amount::binary(100 << 20), Amount::binary(5 << 10));
        let shortage = Shortage { resource: Resource::Memory, threshold, available };
        let (message, annotations) = explain(shortage, "p", &serde_json::from_value(spec).unwrap(), Some(&used));
        assert_eq!(
            message,
            "The node was low on resource: memory. Threshold quantity: 100Mi, available: 5Ki. \
             Container a was using 2Mi, request is 1Mi, has larger consumption of memory. \
             Container c was using 4Ki, request is 0, has larger consumption of memory. "
        );
        let expected = json!({"offending_containers": "a,c", "offending_containers_usage": "2Mi,4Ki", "starved_resource": "memory"});
        assert_eq!(json!(annotations), expected);
    }
}
