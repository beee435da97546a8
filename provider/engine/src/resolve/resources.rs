//! What follows from a pod's requests and limits.

use outrigger_contract::k8s::{Container, Pod, ResourceFieldSelector, ResourceRequirements};
use outrigger_contract::resources::peak;
use outrigger_contract::{Error, NodeFacts, Resources, Result, quantity};

use super::{init_and_regular_containers, spec, text};

/// The value of a `resourceFieldRef`, for the container that it names or else for `own`.
pub(super) fn field(
    pod: &Pod,
    own: Option<&Container>,
    selector: &ResourceFieldSelector,
    node: &NodeFacts,
) -> Result<String> {
    let name = text(&selector.container_name);
    let container =
        own.filter(|_| name.is_empty()).or_else(|| init_and_regular_containers(pod).find(|c| c.name == name));
    let resources = &container.ok_or_else(|| Error::retry(format!("container {name} not found")))?.resources;
    let known = |name: &str| matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.starts_with("hugepages-");
    let (resource, amount) = match selector.resource.split_once('.').filter(|(_, resource)| known(resource)) {
        Some(("requests", resource)) => {
            (resource, amount(resources.as_ref().and_then(|resources| resources.requests.as_ref()), resource))
        }
        Some(("limits", resource)) if resource.starts_with("hugepages-") => (resource, limit(resources, resource)),
        Some(("limits", resource)) => {
            let declared = limit(resources, resource).or_else(|| limit(&spec(pod).resources, resource));
            (resource, declared.or_else(|| amount(Some(&node.allocatable), resource)))
        }
        _ => return Err(Error::retry(format!("unsupported container resource : {}", selector.resource))),
    };
    let divisor = selector.divisor.as_ref().and_then(|divisor| in_base_units(resource, &divisor.0));
    let divisor = divisor.or_else(|| in_base_units(resource, "1")).unwrap_or(1);
    Ok(amount.unwrap_or(0).div_ceil(divisor).to_string())
}

/// Gives a container the pod's own CPU and memory limits where it has none.
pub(super) fn inherit_limits(pod: &Pod, container: &mut Container) {
    for (resource, quantity) in spec(pod).resources.iter().flat_map(|resources| resources.limits.iter().flatten()) {
        if matches!(resource.as_str(), "cpu" | "memory") && limit(&container.resources, resource).is_none() {
            let limits = container.resources.get_or_insert_default().limits.get_or_insert_default();
            limits.insert(resource.clone(), quantity.clone());
        }
    }
}

/// The size of an `emptyDir` in memory: the least of what the volume, the pod and the node allow.
pub(super) fn memory_volume_size(pod: &Pod, own_limit: Option<u64>, node: &NodeFacts) -> Option<u64> {
    [own_limit, pod_memory_limit(pod), amount(Some(&node.allocatable), "memory")].into_iter().flatten().min()
}

/// A pod has a limit if it declares one, or if every container does.
pub(super) fn pod_memory_limit(pod: &Pod) -> Option<u64> {
    let overhead = amount(spec(pod).overhead.as_ref(), "memory").unwrap_or(0);
    if let Some(declared) = limit(&spec(pod).resources, "memory") {
        return Some(declared.saturating_add(overhead));
    }
    let memory = |container: &Container| limit(&container.resources, "memory");
    if !init_and_regular_containers(pod).all(|container| memory(container).is_some()) {
        return None;
    }
    let bytes = peak(spec(pod), |container| memory(container).unwrap_or(0).into());
    Some(u64::try_from(bytes).unwrap_or(u64::MAX).saturating_add(overhead))
}

fn limit(resources: &Option<ResourceRequirements>, resource: &str) -> Option<u64> {
    amount(resources.as_ref()?.limits.as_ref(), resource)
}

fn amount(resources: Option<&Resources>, resource: &str) -> Option<u64> {
    in_base_units(resource, &resources?.get(resource)?.0)
}

/// Millicores or bytes. Zero means the same as not set.
fn in_base_units(resource: &str, text: &str) -> Option<u64> {
    let amount = match resource {
        "cpu" => quantity::millis(text).ok()?.try_into().ok()?,
        _ => quantity::units(text).ok()?,
    };
    (amount > 0).then_some(amount)
}
