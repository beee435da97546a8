//! The resources and host ports that a pod requests, counted as the scheduler counts it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::resources::{is_sidecar, peak};
use outrigger_contract::{Resources, quantity};

pub(super) struct PodRequests {
    /// By resource name, in thousandths of its unit.
    pub(super) millis: BTreeMap<String, u128>,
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

impl PodRequests {
    pub(super) fn of(spec: &PodSpec) -> Self {
        let init = || spec.init_containers.iter().flatten();
        let names: BTreeSet<&String> = init()
            .chain(&spec.containers)
            .filter_map(|one| requests(&one.resources))
            .flat_map(Resources::keys)
            .collect();
        let peak_of = |name: &String| {
            peak(spec, |one: &Container| requests(&one.resources).and_then(|all| all.get(name)).map_or(0, to_millis))
        };
        let mut millis: BTreeMap<String, u128> = names.into_iter().map(|name| (name.clone(), peak_of(name))).collect();
        // A pod-level request replaces those of the containers.
        millis.extend(
            requests(&spec.resources).into_iter().flatten().map(|(name, amount)| (name.clone(), to_millis(amount))),
        );
        for (name, amount) in spec.overhead.iter().flatten() {
            let total = millis.entry(name.clone()).or_default();
            *total = total.saturating_add(to_millis(amount));
        }
        millis.insert("pods".into(), 1000);

        let ports =
            init().filter(|one| is_sidecar(one)).chain(&spec.containers).flat_map(|one| one.ports.iter().flatten());
        let ports = ports.filter_map(|port| {
            Some(HostPort {
                ip: port.host_ip.clone().filter(|ip| !matches!(ip.as_str(), "" | "0.0.0.0")),
                protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
                port: port.host_port.filter(|port| *port > 0)?,
            })
        });
        Self { millis, ports: ports.collect() }
    }
}

/// What a pod requests of one resource, in whole units.
pub(crate) fn requested(spec: &PodSpec, resource: &str) -> u64 {
    PodRequests::of(spec).millis.get(resource).map_or(0, |millis| millis.div_ceil(1000).try_into().unwrap_or(u64::MAX))
}

fn requests(resources: &Option<ResourceRequirements>) -> Option<&Resources> {
    resources.as_ref()?.requests.as_ref()
}

/// The API server has checked the form, so an amount that cannot be read is too large for any node.
fn to_millis(amount: &Quantity) -> u128 {
    quantity::millis(&amount.0).unwrap_or(u128::from(u64::MAX) * 1000)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_init_container_counts_with_the_sidecars_before_it() {
        let cpu = |amount: &str, policy: Option<&str>| json!({"resources": {"requests": {"cpu": amount}}, "restartPolicy": policy});
        let init = [cpu("1", Some("Always")), cpu("5", None), cpu("2", Some("Always"))];
        let requested = |main: &str| {
            let spec = json!({"initContainers": init, "containers": [cpu(main, None)], "overhead": {"cpu": "100m"}});
            PodRequests::of(&serde_json::from_value(spec).unwrap()).millis["cpu"]
        };
        assert_eq!([requested("1"), requested("4")], [6100, 7100]);
    }
}
