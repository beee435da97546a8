//! What the pods on a node have requested, and whether another one fits.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodSpec;
use outrigger_contract::{Cause, Resources, quantity};

use super::requests::{HostPort, PodRequests};
use crate::pods::status::{RESIZE_DEFERRED, RESIZE_INFEASIBLE};

/// The sum of the requests of the pods that have not ended.
#[derive(Default)]
pub(in crate::pods) struct Allocated {
    millis: BTreeMap<String, u128>,
    ports: Vec<HostPort>,
}

impl Allocated {
    pub(super) fn check(&self, spec: &PodSpec, allocatable: &Resources) -> Result<(), Cause> {
        let requests = PodRequests::of(spec);
        for (name, wanted) in requests.millis.iter().filter(|(_, wanted)| **wanted > 0) {
            // As on a kubelet, a resource that the Node does not list is not checked, since something else may
            // manage it. Huge pages are the exception: a Node that does not list them has none.
            let offered = allocatable.get(name).and_then(|amount| quantity::millis(&amount.0).ok());
            let Some(capacity) = offered.or(name.starts_with("hugepages-").then_some(0)) else { continue };
            let used = self.millis.get(name).copied().unwrap_or_default();
            if used.saturating_add(*wanted) > capacity {
                return Err(Cause::new(&format!("OutOf{name}"), shortage(name, *wanted, used, capacity)));
            }
        }
        if requests.ports.iter().any(|wanted| self.ports.iter().any(|taken| taken.collides_with(wanted))) {
            let message = "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports";
            return Err(Cause::new("NodePorts", message));
        }
        Ok(())
    }

    /// Whether a pod that has the requests of `old` may have those of `new`. Only what grows is checked.
    pub(in crate::pods) fn check_resize(
        &self,
        old: &PodSpec,
        new: &PodSpec,
        allocatable: &Resources,
    ) -> Result<(), Cause> {
        let (old, mut verdict) = (PodRequests::of(old).millis, Ok(()));
        for (name, wanted) in PodRequests::of(new).millis {
            let had = old.get(&name).copied().unwrap_or_default();
            let offered = allocatable.get(&name).and_then(|amount| quantity::millis(&amount.0).ok());
            let Some(capacity) = offered.filter(|_| wanted > had) else { continue };
            let used = self.millis.get(&name).map_or(0, |total| total.saturating_sub(had));
            if wanted > capacity {
                let [wanted, capacity] = [wanted, capacity].map(|millis| as_kubelet_counts(&name, millis));
                let message =
                    format!("Node didn't have enough capacity: {name}, requested: {wanted}, capacity: {capacity}");
                return Err(Cause::new(RESIZE_INFEASIBLE, message));
            } else if used.saturating_add(wanted) > capacity {
                verdict = verdict.and(Err(Cause::new(RESIZE_DEFERRED, shortage(&name, wanted, used, capacity))));
            }
        }
        verdict
    }

    pub(in crate::pods) fn add(&mut self, spec: &PodSpec) {
        let requests = PodRequests::of(spec);
        for (name, amount) in requests.millis {
            let total = self.millis.entry(name).or_default();
            *total = total.saturating_add(amount);
        }
        self.ports.extend(requests.ports);
    }

    pub(in crate::pods) fn subtract(&mut self, spec: &PodSpec) {
        let requests = PodRequests::of(spec);
        for (name, amount) in requests.millis {
            self.millis.entry(name).and_modify(|total| *total = total.saturating_sub(amount));
        }
        self.millis.retain(|_, total| *total > 0);
        for port in requests.ports {
            if let Some(index) = self.ports.iter().position(|taken| *taken == port) {
                self.ports.swap_remove(index);
            }
        }
    }
}

fn as_kubelet_counts(resource: &str, millis: u128) -> u128 {
    if resource == "cpu" { millis } else { millis / 1000 }
}

fn shortage(name: &str, wanted: u128, used: u128, capacity: u128) -> String {
    let [wanted, used, capacity] = [wanted, used, capacity].map(|millis| as_kubelet_counts(name, millis));
    format!("Node didn't have enough resource: {name}, requested: {wanted}, used: {used}, capacity: {capacity}")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(container: Value) -> PodSpec {
        serde_json::from_value(json!({"containers": [container]})).unwrap()
    }

    fn rejection(allocated: &Allocated, spec: &PodSpec) -> Option<Cause> {
        allocated.check(spec, &serde_json::from_value(json!({"cpu": "1", "pods": "2"})).unwrap()).err()
    }

    #[test]
    fn a_pod_fits_again_once_another_has_left() {
        let (large, mut allocated) =
            (spec(json!({"resources": {"requests": {"cpu": "600m", "a/b": "1"}}})), Allocated::default());
        assert_eq!(rejection(&allocated, &large), None);
        allocated.add(&large);
        let message = "Node didn't have enough resource: cpu, requested: 600, used: 600, capacity: 1000";
        assert_eq!(rejection(&allocated, &large), Some(Cause::new("OutOfcpu", message)));
        allocated.add(&spec(json!({})));
        assert_eq!(&*rejection(&allocated, &spec(json!({}))).unwrap().reason, "OutOfpods");
        allocated.subtract(&large);
        assert_eq!(rejection(&allocated, &large), None);
    }

    #[test]
    fn a_resize_waits_for_room_unless_the_node_can_never_have_it() {
        let cpu = |amount: &str| spec(json!({"resources": {"requests": {"cpu": amount}}}));
        let mut allocated = Allocated::default();
        ["600m", "300m"].iter().for_each(|amount| allocated.add(&cpu(amount)));
        let verdict = |amount, allocatable| {
            let allocatable = serde_json::from_value(json!({"cpu": allocatable})).unwrap();
            allocated.check_resize(&cpu("300m"), &cpu(amount), &allocatable).err().map(|cause| cause.reason.to_string())
        };
        let verdicts = ["400m", "401m", "1001m"].map(|amount| verdict(amount, "1").unwrap_or_default());
        assert_eq!(verdicts, ["", "Deferred", "Infeasible"]);
        assert_eq!(verdict("200m", "100m"), None, "a pod may shrink on a node that is overcommitted");
    }

    #[test]
    fn a_host_port_is_taken_for_its_protocol() {
        let port =
            |protocol: &str, ip: &str| spec(json!({"ports": [{"hostPort": 53, "protocol": protocol, "hostIP": ip}]}));
        let mut allocated = Allocated::default();
        allocated.add(&port("TCP", "10.0.0.1"));
        assert_eq!(&*rejection(&allocated, &port("TCP", "")).unwrap().reason, "NodePorts");
        assert_eq!(rejection(&allocated, &port("UDP", "")), None);
        assert_eq!(rejection(&allocated, &port("TCP", "10.0.0.2")), None);
    }
}
