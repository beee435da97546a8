//! What a pod takes of its node, counted as the scheduler counts it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use outrigger_contract::{Resources, quantity};

type Millis = BTreeMap<String, u128>;

pub(super) struct Demand {
    pub(super) millis: Millis,
    pub(super) ports: Vec<HostPort>,
}

#[derive(PartialEq)]
pub(super) struct HostPort {
    /// `None` for every address.
    ip: Option<String>,
    protocol: String,
    port: i32,
}

impl HostPort {
    pub(super) fn collides_with(&self, other: &Self) -> bool {
        (self.port, &self.protocol) == (other.port, &other.protocol)
            && (self.ip.is_none() || other.ip.is_none() || self.ip == other.ip)
    }
}

impl Demand {
    pub(super) fn of(spec: &PodSpec) -> Self {
        let is_sidecar = |container: &&Container| container.restart_policy.as_deref() == Some("Always");
        let init = || spec.init_containers.iter().flatten();
        // An init container runs beside the sidecars before it, and the others beside all sidecars.
        let (mut lasting, mut peak) = (Millis::new(), Millis::new());
        for container in init() {
            let mut meanwhile = lasting.clone();
            merge(&mut meanwhile, requests(&container.resources), u128::saturating_add);
            if is_sidecar(&container) {
                lasting = meanwhile;
            } else {
                merge(&mut peak, meanwhile, u128::max);
            }
        }
        for container in &spec.containers {
            merge(&mut lasting, requests(&container.resources), u128::saturating_add);
        }
        merge(&mut peak, lasting, u128::max);
        peak.extend(requests(&spec.resources));
        merge(&mut peak, millis(spec.overhead.as_ref()), u128::saturating_add);
        peak.insert("pods".into(), 1000);

        let ports = init().filter(is_sidecar).chain(&spec.containers).flat_map(|one| one.ports.iter().flatten());
        let ports = ports.filter_map(|port| {
            Some(HostPort {
                ip: port.host_ip.clone().filter(|ip| !matches!(ip.as_str(), "" | "0.0.0.0")),
                protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
                port: port.host_port.filter(|port| *port > 0)?,
            })
        });
        Self { millis: peak, ports: ports.collect() }
    }
}

fn requests(resources: &Option<ResourceRequirements>) -> Millis {
    millis(resources.as_ref().and_then(|resources| resources.requests.as_ref()))
}

/// The API server has checked the form, so an amount that cannot be read is too large for any node.
fn millis(amounts: Option<&Resources>) -> Millis {
    let read = |text: &str| quantity::millis(text).unwrap_or(u128::from(u64::MAX) * 1000);
    amounts.into_iter().flatten().map(|(name, amount)| (name.clone(), read(&amount.0))).collect()
}

fn merge(total: &mut Millis, more: Millis, combine: fn(u128, u128) -> u128) {
    for (name, amount) in more {
        let sum = total.entry(name).or_default();
        *sum = combine(*sum, amount);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_init_container_counts_with_the_sidecars_before_it() {
        let cpu = |amount: &str, policy: Option<&str>| json!({"resources": {"requests": {"cpu": amount}}, "restartPolicy": policy});
        let init = [cpu("1", Some("Always")), cpu("5", None), cpu("2", Some("Always"))];
        let demand = |main: &str| {
            let spec = json!({"initContainers": init, "containers": [cpu(main, None)], "overhead": {"cpu": "100m"}});
            Demand::of(&serde_json::from_value(spec).unwrap()).millis["cpu"]
        };
        assert_eq!([demand("1"), demand("4")], [6100, 7100]);
    }
}
