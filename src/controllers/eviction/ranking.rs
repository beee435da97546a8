//! Which pod is evicted first. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodSpec;
use outrigger_contract::{DiskUsage, PodUsage};

use super::thresholds::Resource;
use crate::pods::requested;

/// That of `system-cluster-critical`.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// A critical pod is never evicted, nor kept out by pressure.
pub(super) fn is_critical(spec: &PodSpec) -> bool {
    spec.priority.unwrap_or(0) >= CRITICAL_PRIORITY
}

/// What one pod uses of the resource that is short.
#[derive(Debug, Default)]
pub(super) struct Use {
    pub(super) total: u64,
    pub(super) containers: BTreeMap<String, u64>,
}

fn sum<'a>(amounts: impl Iterator<Item = &'a u64>) -> u64 {
    amounts.fold(0, |sum, amount| amount.saturating_add(sum))
}

impl Use {
    /// Memory stands in for the number of processes, where the backend does not count them.
    pub(super) fn of_running(usage: &PodUsage, resource: Resource) -> Self {
        if let Some(total) = usage.processes.filter(|_| resource == Resource::Pids) {
            return Self { total, ..Self::default() };
        }
        let containers =
            usage.containers.iter().map(|it| (it.attempt.container.to_string(), it.usage.working_set_bytes));
        let containers: BTreeMap<_, _> = containers.collect();
        Self { total: sum(containers.values()), containers }
    }

    pub(super) fn of_disk(usage: DiskUsage, resource: Resource) -> Self {
        if resource == Resource::Inodes {
            return Self { total: usage.inodes, ..Self::default() };
        }
        Self { total: sum(usage.containers.values().chain(usage.volumes.values())), containers: usage.containers }
    }
}

/// The pod with the lowest rank goes first: one that uses more than it requests, then the lowest priority, then the
/// largest excess. As on a kubelet, a pod whose use is unknown counts as the worst.
///
/// Processes cannot be requested, so priority comes first for them.
pub(super) fn rank(resource: Resource, spec: &PodSpec, used: Option<&Use>) -> impl Ord + use<> {
    let excess = used.map(|used| i128::from(used.total) - i128::from(requested(spec, resource.name())));
    let class = match excess {
        _ if resource == Resource::Pids => 0,
        None => 0,
        Some(1..) => 1,
        Some(_) => 2,
    };
    (class, spec.priority.unwrap_or(0), Reverse(excess.unwrap_or(i128::MAX)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each pod's name, priority, request and use.
    const PODS: [(&str, i32, u64, Option<u64>); 6] = [
        ("within-request", -5, 900, Some(900)),
        ("important", 10, 0, Some(800)),
        ("slightly-over", 0, 600, Some(610)),
        ("best-effort", 0, 0, Some(20)),
        ("far-within", -5, 900, Some(1)),
        ("unknown", 20, 0, None),
    ];

    fn order(resource: Resource) -> [&'static str; 6] {
        let mut pods = PODS;
        pods.sort_by_key(|(_, priority, request, used)| {
            let requests = json!({"memory": request.to_string(), "ephemeral-storage": request.to_string()});
            let spec = json!({"priority": priority, "containers": [{"resources": {"requests": requests}}]});
            let used = used.map(|total| Use { total, ..Use::default() });
            rank(resource, &serde_json::from_value(spec).unwrap(), used.as_ref())
        });
        pods.map(|(name, ..)| name)
    }

    #[test]
    fn memory_and_disk_go_by_request_then_priority_then_excess() {
        let expected = ["unknown", "best-effort", "slightly-over", "important", "within-request", "far-within"];
        assert_eq!([order(Resource::Memory), order(Resource::EphemeralStorage)], [expected; 2]);
    }

    #[test]
    fn inodes_and_processes_go_by_priority_then_use() {
        let known = ["within-request", "far-within", "slightly-over", "best-effort", "important"];
        assert_eq!(order(Resource::Inodes)[1..], known);
        assert_eq!(order(Resource::Pids)[..5], known);
    }
}
