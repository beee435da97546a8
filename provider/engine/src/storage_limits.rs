//! A pod's limits on local storage, checked in a kubelet's order and with its messages.

use outrigger_contract::k8s::{Container, Pod, PodSpec};
use outrigger_contract::resources::peak;
use outrigger_contract::{Cause, DiskUsage, Resources, quantity};

/// The reason of an evicted pod and of its event.
pub(crate) const EVICTED: &str = "Evicted";
/// A kubelet never evicts a pod of `system-cluster-critical` or a higher priority.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

pub(crate) struct StorageLimits {
    /// The `sizeLimit` of each `emptyDir` that has one, by name.
    volumes: Vec<(String, Limit)>,
    pod: Option<Limit>,
    /// Regular containers only. The others count towards the pod's limit.
    containers: Vec<(String, Limit)>,
}

struct Limit {
    bytes: u64,
    /// As the message shows it.
    text: String,
}

impl Limit {
    fn parse(text: &str) -> Option<Self> {
        Some(Self { bytes: quantity::units(text).ok()?, text: text.into() })
    }

    fn among(resources: Option<&Resources>) -> Option<Self> {
        Self::parse(&resources?.get("ephemeral-storage")?.0)
    }

    fn of_container(container: &Container) -> Option<Self> {
        Self::among(container.resources.as_ref()?.limits.as_ref())
    }

    /// The total of the containers that have a limit, even if others have none.
    fn of_pod(spec: &PodSpec) -> Option<Self> {
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let limits: Vec<_> = containers.filter_map(Self::of_container).collect();
        let is_binary = limits.first()?.text.ends_with('i');
        let total = peak(spec, |container| Self::of_container(container).map_or(0, |limit| limit.bytes.into()));
        let overhead = Self::among(spec.overhead.as_ref()).filter(|_| total > 0).map_or(0, |overhead| overhead.bytes);
        let bytes = u64::try_from(total).unwrap_or(u64::MAX).saturating_add(overhead);
        let only_one = limits.into_iter().find(|limit| limit.bytes == bytes);
        only_one.or_else(|| Some(Self { bytes, text: canonical(bytes, is_binary) }))
    }
}

/// Writes a quantity as Kubernetes does: with the largest suffix that leaves a whole number.
fn canonical(mut amount: u64, is_binary: bool) -> String {
    let (base, suffixes) =
        if is_binary { (1024, ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) } else { (1000, ["k", "M", "G", "T", "P", "E"]) };
    let mut suffix = "";
    for next in suffixes {
        if amount == 0 || !amount.is_multiple_of(base) {
            break;
        }
        (amount, suffix) = (amount / base, next);
    }
    format!("{amount}{suffix}")
}

impl StorageLimits {
    /// `None` for a pod that is never evicted for its use of storage.
    pub(crate) fn of(pod: &Pod) -> Option<Self> {
        let spec = pod.spec.as_ref().filter(|spec| spec.priority.unwrap_or(0) < CRITICAL_PRIORITY)?;
        let is_set = |(_, limit): &(String, Limit)| limit.bytes > 0;
        // A volume in memory cannot grow past its limit.
        let volumes = spec.volumes.iter().flatten().filter_map(|volume| {
            let on_disk = volume.empty_dir.as_ref().filter(|it| it.medium.as_deref().is_none_or(str::is_empty))?;
            Limit::parse(&on_disk.size_limit.as_ref()?.0).map(|limit| (volume.name.clone(), limit))
        });
        let containers =
            spec.containers.iter().filter_map(|it| Limit::of_container(it).map(|limit| (it.name.clone(), limit)));
        let limits = Self {
            volumes: volumes.filter(is_set).collect(),
            pod: Limit::of_pod(spec),
            containers: containers.filter(is_set).collect(),
        };
        (limits.pod.is_some() || !limits.volumes.is_empty()).then_some(limits)
    }

    /// Why a pod with this usage is evicted. Each of a kubelet's messages ends in a space.
    pub(crate) fn exceeded_by(&self, usage: &DiskUsage) -> Option<Cause> {
        let is_over = |used: Option<&u64>, limit: &Limit| used.is_some_and(|used| *used > limit.bytes);
        let total = usage.volumes.values().chain(usage.containers.values()).fold(0, |sum, it| it.saturating_add(sum));
        let volume = self.volumes.iter().find(|(name, limit)| is_over(usage.volumes.get(name), limit));
        let message = if let Some((name, limit)) = volume {
            format!("Usage of EmptyDir volume {name:?} exceeds the limit {:?}. ", limit.text)
        } else if let Some(limit) = self.pod.as_ref().filter(|limit| total > limit.bytes) {
            format!("Pod ephemeral local storage usage exceeds the total limit of containers {}. ", limit.text)
        } else {
            let (name, limit) =
                self.containers.iter().find(|(name, limit)| is_over(usage.containers.get(name), limit))?;
            format!("Container {name} exceeded its local ephemeral storage limit {:?}. ", limit.text)
        };
        Some(Cause::new(EVICTED, message))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod_limit(init: &[&str], regular: &[&str]) -> Option<String> {
        let containers = |limits: &[&str]| -> Value {
            let limits =
                limits.iter().map(|it| if it.is_empty() { json!({}) } else { json!({"ephemeral-storage": it}) });
            limits.map(|limits| json!({"name": "c", "resources": {"limits": limits}})).collect()
        };
        let spec = json!({"initContainers": containers(init), "containers": containers(regular)});
        Limit::of_pod(&serde_json::from_value(spec).unwrap()).map(|limit| limit.text)
    }

    #[test]
    fn a_pods_limit_is_the_peak_of_its_containers_in_the_notation_of_the_first() {
        assert_eq!(pod_limit(&[""], &[""]), None);
        let cases: [(&[&str], &[&str], &str); 6] = [
            (&[], &["1Mi", "512Ki"], "1536Ki"),
            (&[], &["512Mi", "", "512Mi"], "1Gi"),
            (&[], &["1M", "500k"], "1500k"),
            (&[], &["1Mi", "1M"], "2048576"),
            (&["1G"], &["1Mi", "1Mi"], "1G"),
            (&["1Mi"], &["1Mi", "1Mi"], "2Mi"),
        ];
        for (init, regular, expected) in cases {
            assert_eq!(pod_limit(init, regular).as_deref(), Some(expected));
        }
    }
}
