//! What a node checks before it takes a pod: the scheduler may have been bypassed, or have known less.

mod demand;
mod selectors;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodSpec;
use outrigger_contract::{Cause, Resources, quantity};

use self::demand::{Demand, HostPort};
use self::selectors::matches_node;

const REJECTED: &str = "Pod was rejected: ";

pub(super) fn rejection(reason: &str, message: &str) -> Cause {
    Cause::new(reason, format!("{REJECTED}{message}"))
}

/// A rejection's message as its event has it.
pub(super) fn detail(message: &str) -> &str {
    message.trim_start_matches(REJECTED)
}

/// Refuses a pod that is meant for another node, or another kind of node.
pub(super) fn check_placement(spec: &PodSpec, node: &str, labels: &BTreeMap<String, String>) -> Result<(), Cause> {
    if spec.os.as_ref().is_some_and(|os| os.name != labels.get("kubernetes.io/os").map_or("linux", String::as_str)) {
        return Err(rejection("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS"));
    }
    if !matches_node(spec, node, labels) {
        let message = "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector";
        return Err(rejection("NodeAffinity", message));
    }
    Ok(())
}

/// What the pods that have not ended hold between them.
#[derive(Default)]
pub(super) struct Ledger {
    millis: BTreeMap<String, u128>,
    ports: Vec<HostPort>,
}

impl Ledger {
    pub(super) fn check(&self, spec: &PodSpec, allocatable: &Resources) -> Result<(), Cause> {
        let demand = Demand::of(spec);
        for (name, wanted) in demand.millis.iter().filter(|(_, wanted)| **wanted > 0) {
            // As on a kubelet, a resource that the node does not list is someone else's to hand out. Huge pages
            // are nobody else's.
            let listed = allocatable.get(name).and_then(|amount| quantity::millis(&amount.0).ok());
            let Some(capacity) = listed.or(name.starts_with("hugepages-").then_some(0)) else { continue };
            let used = self.millis.get(name).copied().unwrap_or_default();
            if used.saturating_add(*wanted) > capacity {
                let [wanted, used, capacity] =
                    [*wanted, used, capacity].map(|n| if name == "cpu" { n } else { n / 1000 });
                let message = format!(
                    "Node didn't have enough resource: {name}, requested: {wanted}, used: {used}, capacity: {capacity}"
                );
                return Err(rejection(&format!("OutOf{name}"), &message));
            }
        }
        if demand.ports.iter().any(|wanted| self.ports.iter().any(|held| held.collides_with(wanted))) {
            let message = "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports";
            return Err(rejection("NodePorts", message));
        }
        Ok(())
    }

    pub(super) fn add(&mut self, spec: &PodSpec) {
        let demand = Demand::of(spec);
        for (name, amount) in demand.millis {
            let total = self.millis.entry(name).or_default();
            *total = total.saturating_add(amount);
        }
        self.ports.extend(demand.ports);
    }

    pub(super) fn subtract(&mut self, spec: &PodSpec) {
        let demand = Demand::of(spec);
        for (name, amount) in demand.millis {
            self.millis.entry(name).and_modify(|total| *total = total.saturating_sub(amount));
        }
        self.millis.retain(|_, total| *total > 0);
        for port in demand.ports {
            if let Some(index) = self.ports.iter().position(|held| *held == port) {
                self.ports.swap_remove(index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(container: Value) -> PodSpec {
        serde_json::from_value(json!({"containers": [container]})).unwrap()
    }

    fn verdict(ledger: &Ledger, spec: &PodSpec) -> Option<Cause> {
        ledger.check(spec, &serde_json::from_value(json!({"cpu": "1", "pods": "2"})).unwrap()).err()
    }

    #[test]
    fn a_pod_fits_again_once_another_has_left() {
        let (large, mut ledger) =
            (spec(json!({"resources": {"requests": {"cpu": "600m", "a/b": "1"}}})), Ledger::default());
        assert_eq!(verdict(&ledger, &large), None);
        ledger.add(&large);
        let message = "Node didn't have enough resource: cpu, requested: 600, used: 600, capacity: 1000";
        assert_eq!(verdict(&ledger, &large), Some(rejection("OutOfcpu", message)));
        ledger.add(&spec(json!({})));
        assert_eq!(&*verdict(&ledger, &spec(json!({}))).unwrap().reason, "OutOfpods");
        ledger.subtract(&large);
        assert_eq!(verdict(&ledger, &large), None);
    }

    #[test]
    fn a_host_port_is_held_for_its_protocol() {
        let port =
            |protocol: &str, ip: &str| spec(json!({"ports": [{"hostPort": 53, "protocol": protocol, "hostIP": ip}]}));
        let mut ledger = Ledger::default();
        ledger.add(&port("TCP", "10.0.0.1"));
        assert_eq!(&*verdict(&ledger, &port("TCP", "")).unwrap().reason, "NodePorts");
        assert_eq!(verdict(&ledger, &port("UDP", "")), None);
        assert_eq!(verdict(&ledger, &port("TCP", "10.0.0.2")), None);
    }
}
