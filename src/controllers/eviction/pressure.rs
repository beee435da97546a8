//! The Node's pressure conditions, and the pods that they keep out. No I/O and no clock.

use std::time::Duration;

use k8s_openapi::api::core::v1::{PodSpec, Toleration};
use outrigger_contract::{Cause, Pressure, quantity};
use tokio::time::Instant;

use super::EVICTED;
use super::ranking::is_critical;

const CONDITIONS: [(Pressure, &str); 3] =
    [(Pressure::Memory, "MemoryPressure"), (Pressure::Disk, "DiskPressure"), (Pressure::Pids, "PIDPressure")];

/// When a threshold of each condition was last met.
#[derive(Default)]
pub(super) struct LastMet([Option<Instant>; CONDITIONS.len()]);

impl LastMet {
    /// Returns the conditions that hold: each stays for `period` after it was last met, so that it does not flap.
    pub(super) fn update(&mut self, met: &[Pressure], period: Duration, now: Instant) -> Vec<Pressure> {
        let holds = |((pressure, _), last): (&(Pressure, &str), &mut Option<Instant>)| {
            let is_met = met.contains(pressure);
            *last = if is_met { Some(now) } else { last.filter(|last| now - *last < period) };
            last.map(|_| *pressure)
        };
        CONDITIONS.iter().zip(&mut self.0).filter_map(holds).collect()
    }
}

/// Memory pressure keeps out `BestEffort` pods that do not tolerate it. The other conditions keep out every pod.
pub(super) fn admit(conditions: &[Pressure], spec: &PodSpec) -> Result<(), Cause> {
    let is_tolerated = || spec.tolerations.iter().flatten().any(tolerates_memory_pressure);
    let is_admitted = match conditions {
        [] => true,
        [Pressure::Memory] => !is_best_effort(spec) || is_tolerated(),
        _ => false,
    };
    if is_admitted || is_critical(spec) {
        return Ok(());
    }
    let names: Vec<&str> = CONDITIONS.iter().filter(|(it, _)| conditions.contains(it)).map(|(_, name)| *name).collect();
    Err(Cause::new(EVICTED, format!("The node had condition: [{}]. ", names.join(" "))))
}

fn is_best_effort(spec: &PodSpec) -> bool {
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let resources = containers.map(|container| &container.resources).chain([&spec.resources]).flatten();
    let mut amounts = resources.flat_map(|it| [&it.requests, &it.limits]).flatten().flatten();
    !amounts.any(|(name, amount)| matches!(name.as_str(), "cpu" | "memory") && quantity::millis(&amount.0) != Ok(0))
}

fn tolerates_memory_pressure(toleration: &Toleration) -> bool {
    let allows =
        |field: &Option<String>, value| field.as_deref().is_none_or(|given| given.is_empty() || given == value);
    allows(&toleration.key, "node.kubernetes.io/memory-pressure")
        && allows(&toleration.effect, "NoSchedule")
        && allows(&toleration.value, "")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_condition_ends_one_period_after_it_was_last_met() {
        let (mut last, start) = (LastMet::default(), Instant::now());
        let mut at =
            |second, met: &[Pressure]| last.update(met, Duration::from_secs(300), start + Duration::from_secs(second));
        assert_eq!(at(0, &[Pressure::Disk]), [Pressure::Disk]);
        assert_eq!(at(100, &[Pressure::Disk]), [Pressure::Disk]);
        assert_eq!(at(399, &[Pressure::Memory]), [Pressure::Memory, Pressure::Disk]);
        assert_eq!(at(400, &[]), [Pressure::Memory]);
        assert_eq!(LastMet::default().update(&[Pressure::Pids], Duration::ZERO, start), [Pressure::Pids]);
    }

    fn refusal(conditions: &[Pressure], spec: Value) -> Option<Box<str>> {
        admit(conditions, &serde_json::from_value(spec).unwrap()).err().map(|cause| cause.message)
    }

    #[test]
    fn memory_pressure_keeps_out_best_effort_pods_that_do_not_tolerate_it() {
        let admitted = |spec| refusal(&[Pressure::Memory], spec).is_none();
        let asking = |resources| json!({"containers": [{"resources": {"requests": resources}}]});
        assert!(admitted(asking(json!({"cpu": "1m"}))));
        assert!(!admitted(asking(json!({"cpu": "0", "ephemeral-storage": "1Gi"}))));
        assert!(admitted(json!({"tolerations": [{"operator": "Exists"}]})));
        assert!(admitted(json!({"tolerations": [{"key": "node.kubernetes.io/memory-pressure"}]})));
        assert!(!admitted(json!({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]})));
    }

    #[test]
    fn other_pressure_keeps_out_all_but_critical_pods() {
        let both = [Pressure::Memory, Pressure::Disk];
        let refused = refusal(&both, json!({"tolerations": [{"operator": "Exists"}]}));
        assert_eq!(refused.as_deref(), Some("The node had condition: [MemoryPressure DiskPressure]. "));
        assert_eq!([refusal(&both, json!({"priority": 2_000_000_000})), refusal(&[], json!({}))], [None, None]);
    }
}
