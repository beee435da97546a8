//! What the pods on a node have requested, and whether another one fits.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodSpec;
use outrigger_contract::{Cause, Resources, quantity};

use super::requests::{HostPort, PodRequests};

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
                let [wanted, used, capacity] =
                    [*wanted, used, capacity].map(|n| if name == "cpu" { n } else { n / 1000 });
                let message = format!(
                    "Node didn't have enough resource: {name}, requested: {wanted}, used: {used}, capacity: {capacity}"
                );
                return Err(Cause::new(&format!("OutOf{name}"), message));
            }
        }
        if requests.ports.iter().any(|wanted| self.ports.iter().any(|taken| taken.collides_with(wanted))) {
            let message = "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports";
            return Err(Cause::new("NodePorts", message));
        }
        Ok(())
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
