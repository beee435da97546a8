//! How much of a resource a container has, and a pod's containers need together.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};

use crate::{Resources, quantity};

const RESIZABLE: [&str; 2] = ["cpu", "memory"];

/// What a resize can change: a container's requests and limits of CPU and memory. It is small and cheap to clone.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub struct Size(Arc<str>);

impl PartialEq for Size {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || !RESIZABLE.iter().any(|resource| self.differs_in(other, resource))
    }
}

impl Size {
    /// That part of `resources`.
    pub fn of<'a>(resources: Option<&'a ResourceRequirements>) -> Self {
        let lists = resources.map(|all| [&all.requests, &all.limits]).unwrap_or([&None; 2]);
        let amount = |list: &'a Option<Resources>, name| Some(list.as_ref()?.get(name)?.0.as_str());
        let amounts = RESIZABLE.map(|name| lists.map(|list| amount(list, name).unwrap_or_default()));
        let amounts = amounts.as_flattened();
        if amounts.iter().all(|amount| amount.is_empty()) { Self::default() } else { Self(amounts.join(",").into()) }
    }

    /// The request and the limit, each empty if it is not set.
    fn amounts(&self, resource: &str) -> [&str; 2] {
        let before = RESIZABLE.iter().take_while(|name| **name != resource).count();
        let mut amounts = self.0.split(',').skip(2 * before);
        [(); 2].map(|()| amounts.next().unwrap_or_default())
    }

    /// Whether the two differ in the request or the limit of `resource`, however they are spelled.
    pub fn differs_in(&self, other: &Self, resource: &str) -> bool {
        let values = |size: &Self| size.amounts(resource).map(|amount| quantity::millis(amount).ok());
        values(self) != values(other)
    }

    /// Replaces that part of `resources`.
    pub fn apply_to(&self, resources: &mut ResourceRequirements) {
        for name in RESIZABLE {
            for (list, amount) in [&mut resources.requests, &mut resources.limits].into_iter().zip(self.amounts(name)) {
                let mut amounts = list.take().unwrap_or_default();
                amounts.remove(name);
                amounts.extend((!amount.is_empty()).then(|| (name.into(), Quantity(amount.into()))));
                *list = Some(amounts).filter(|amounts| !amounts.is_empty());
            }
        }
    }
}

/// Whether an init container is a sidecar: one that keeps running beside the containers that start after it.
///
/// Ask this of init containers only. On a regular container, `restartPolicy: Always` does not make a sidecar.
pub fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}

/// The largest total of `amount` over the containers that run at the same time, as the scheduler counts it.
///
/// An init container runs beside the sidecars before it, and the regular containers run beside all sidecars. The sum
/// saturates. Ephemeral containers, the pod-level `resources` and `overhead` are not counted.
pub fn peak(spec: &PodSpec, amount: impl Fn(&Container) -> u128) -> u128 {
    let (mut sidecars, mut init_peak) = (0u128, 0);
    for container in spec.init_containers.iter().flatten() {
        let with_sidecars = sidecars.saturating_add(amount(container));
        init_peak = init_peak.max(with_sidecars);
        if is_sidecar(container) {
            sidecars = with_sidecars;
        }
    }
    spec.containers.iter().map(amount).fold(sidecars, u128::saturating_add).max(init_peak)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A container whose name is its amount.
    fn plain(amount: u128) -> Container {
        Container { name: amount.to_string(), ..Container::default() }
    }

    fn sidecar(amount: u128) -> Container {
        Container { restart_policy: Some("Always".into()), ..plain(amount) }
    }

    fn peak_of(init: &[Container], regular: &[Container]) -> u128 {
        let spec = PodSpec { init_containers: Some(init.into()), containers: regular.into(), ..PodSpec::default() };
        peak(&spec, |container| container.name.parse().unwrap())
    }

    #[test]
    fn regular_containers_add_up_and_init_containers_do_not() {
        assert_eq!(peak_of(&[], &[]), 0);
        assert_eq!(peak_of(&[plain(2), plain(2)], &[plain(1), plain(2)]), 3);
        assert_eq!(peak_of(&[plain(5), plain(4)], &[plain(1), plain(2)]), 5);
    }

    #[test]
    fn a_sidecar_counts_with_every_container_after_it() {
        let init = [sidecar(1), plain(5), sidecar(2)];
        assert_eq!(peak_of(&init, &[plain(1)]), 6);
        assert_eq!(peak_of(&init, &[plain(4)]), 7);
    }

    #[test]
    fn a_size_is_the_cpu_and_memory_alone() {
        let parse = |text| serde_json::from_str::<ResourceRequirements>(text).unwrap();
        let small = Size::of(Some(&parse(r#"{"requests": {"cpu": "1"}, "limits": {"memory": "1Gi", "a/b": "1"}}"#)));
        let mut other = parse(r#"{"requests": {"cpu": "1", "memory": "5"}, "limits": {"memory": "2Gi", "c/d": "2"}}"#);
        assert_eq!(["cpu", "memory"].map(|name| small.differs_in(&Size::of(Some(&other)), name)), [false, true]);
        small.apply_to(&mut other);
        assert_eq!(other, parse(r#"{"requests": {"cpu": "1"}, "limits": {"memory": "1Gi", "c/d": "2"}}"#));
        Size::of(None).apply_to(&mut other);
        assert_eq!(other, parse(r#"{"limits": {"c/d": "2"}}"#));
    }

    #[test]
    fn the_sum_saturates() {
        assert_eq!(peak_of(&[sidecar(u128::MAX), plain(1)], &[plain(1)]), u128::MAX);
    }

    #[test]
    fn only_the_policy_always_makes_a_sidecar() {
        let on_failure = Container { restart_policy: Some("OnFailure".into()), ..plain(0) };
        assert_eq!([sidecar(0), plain(0), on_failure].each_ref().map(is_sidecar), [true, false, false]);
    }
}
