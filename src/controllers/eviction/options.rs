//! The flags that set resources aside and bound what pods take, with a kubelet's names and syntax.

use std::collections::BTreeMap;
use std::time::Duration;

use outrigger_contract::{EvictionSignal, quantity};
use serde_json::{Value, json};

use super::thresholds::{Level, Threshold};
use crate::config::duration;
use crate::node::Reservation;

const RESERVABLE: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];

/// The items of one use of a flag. An empty list is allowed.
#[derive(Clone, Debug)]
struct List<T>(Vec<T>);

fn list<T>(text: &str, item: fn(&str) -> Result<T, String>) -> Result<List<T>, String> {
    text.split(',').filter(|text| !text.trim().is_empty()).map(item).collect::<Result<_, _>>().map(List)
}

#[derive(Clone, Debug)]
struct Reserved {
    resource: String,
    text: String,
    millis: u128,
}

impl Reserved {
    fn parse(text: &str) -> Result<Self, String> {
        let (resource, text) = text.split_once('=').ok_or("write RESOURCE=AMOUNT, such as memory=1Gi")?;
        let (resource, text) = (resource.trim().to_owned(), text.trim().to_owned());
        if !RESERVABLE.contains(&resource.as_str()) {
            return Err(format!("{resource:?} cannot be reserved: use {}", RESERVABLE.join(", ")));
        }
        Ok(Self { millis: quantity::millis(&text).map_err(|error| error.to_string())?, resource, text })
    }
}

/// Of two amounts for one resource, the later counts.
fn by_resource(lists: &[List<Reserved>]) -> BTreeMap<&str, &Reserved> {
    lists.iter().flat_map(|list| &list.0).map(|reserved| (reserved.resource.as_str(), reserved)).collect()
}

#[derive(clap::Args, Clone, Debug)]
pub(crate) struct EvictionOptions {
    /// Evicts pods while less than this is left, such as 'memory.available<100Mi,nodefs.available<10%'.
    #[arg(long, value_name = "SIGNAL<AMOUNT", value_parser = |text: &str| list(text, Threshold::parse))]
    eviction_hard: Vec<List<Threshold>>,
    /// How long a pressure condition stays after its threshold was last met.
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration::parse)]
    pub(super) eviction_pressure_transition_period: Duration,
    /// What is set aside for the system and not allocatable to pods, such as cpu=500m,memory=1Gi.
    #[arg(long, value_name = "RESOURCE=AMOUNT", value_parser = |text: &str| list(text, Reserved::parse))]
    system_reserved: Vec<List<Reserved>>,
    /// The same for the node's own processes.
    #[arg(long, value_name = "RESOURCE=AMOUNT", value_parser = |text: &str| list(text, Reserved::parse))]
    kube_reserved: Vec<List<Reserved>>,
    /// The most processes and threads that a pod may have; -1 is no limit [default: the backend's]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    pod_max_pids: Option<i64>,
}

impl EvictionOptions {
    fn by_signal(&self) -> BTreeMap<&str, &Threshold> {
        self.eviction_hard.iter().flat_map(|list| &list.0).map(|threshold| (threshold.name, threshold)).collect()
    }

    /// Those that are turned on. Of two for one signal, the later counts.
    pub(super) fn thresholds(&self) -> Vec<Threshold> {
        self.by_signal().into_values().filter(|threshold| threshold.level.is_some()).cloned().collect()
    }

    fn reserved(&self) -> impl Iterator<Item = &Reserved> {
        [&self.system_reserved, &self.kube_reserved].into_iter().flat_map(|lists| by_resource(lists).into_values())
    }

    pub(super) fn reserved_memory(&self) -> u64 {
        let memory = self.reserved().filter(|reserved| reserved.resource == "memory");
        u64::try_from(memory.map(|reserved| reserved.millis.div_ceil(1000)).sum::<u128>()).unwrap_or(u64::MAX)
    }

    /// What is taken off the node's capacity: both reservations, and the thresholds for memory and the node's disk.
    pub(crate) fn reservation(&self) -> Reservation {
        let mut reservation = Reservation::default();
        self.reserved().for_each(|reserved| reservation.add(&reserved.resource, reserved.millis));
        for Threshold { signal, resource, level, .. } in self.thresholds() {
            match level.filter(|_| matches!(signal, EvictionSignal::Memory | EvictionSignal::NodeFs)) {
                Some(Level::Amount(amount)) => reservation.add(resource.name(), u128::from(amount.units) * 1000),
                Some(Level::Fraction(fraction)) => reservation.set_fraction(resource.name(), fraction),
                None => {}
            }
        }
        reservation
    }

    /// As on a kubelet, 0 is no limit too.
    pub(crate) fn pod_max_pids(&self) -> Option<u64> {
        self.pod_max_pids.map(|limit| if limit > 0 { limit.unsigned_abs() } else { u64::MAX })
    }

    pub(crate) fn warnings(&self) -> Option<String> {
        let reserves_pids = self.reserved().any(|reserved| reserved.resource == "pid");
        reserves_pids
            .then(|| "reserving pid has no effect: use --pod-max-pids, or pid.available in --eviction-hard".into())
    }

    /// Adds the settings to those for `/configz`.
    pub(crate) fn add_to_configz(&self, config: &mut Value) {
        let texts = |lists| -> Value { by_resource(lists).into_iter().map(|(name, it)| (name, &*it.text)).collect() };
        config["evictionHard"] = self.by_signal().into_iter().map(|(name, it)| (name, &*it.text)).collect();
        config["evictionPressureTransitionPeriod"] =
            kube::core::Duration::from(self.eviction_pressure_transition_period).to_string().into();
        config["systemReserved"] = texts(&self.system_reserved);
        config["kubeReserved"] = texts(&self.kube_reserved);
        config["podPidsLimit"] = json!(self.pod_max_pids);
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn parse(flags: &[&str]) -> Result<EvictionOptions, clap::Error> {
        let command = EvictionOptions::augment_args(clap::Command::new("node").no_binary_name(true));
        EvictionOptions::from_arg_matches(&command.try_get_matches_from(flags)?)
    }

    #[test]
    fn with_no_flags_or_empty_ones_nothing_is_set_aside() {
        for flags in [&[][..], &["--eviction-hard=", "--kube-reserved="]] {
            let options = parse(flags).unwrap();
            assert_eq!((options.thresholds(), options.reservation()), (vec![], Reservation::default()));
            assert_eq!(options.pod_max_pids(), None);
        }
    }

    #[test]
    fn allocatable_is_capacity_less_reservations_and_thresholds() {
        let options = parse(&[
            "--system-reserved=cpu=500m,memory=9Gi,pid=100",
            "--system-reserved=memory=1Gi",
            "--kube-reserved=cpu=1,memory=512Mi,ephemeral-storage=1Gi",
            "--eviction-hard=memory.available<512Mi,nodefs.available<25%,imagefs.available<50%,pid.available<9",
        ])
        .unwrap();
        let capacity = json!({"cpu": "4", "memory": "8Gi", "ephemeral-storage": "8Gi", "pods": "110"});
        let allocatable = options.reservation().allocatable(&serde_json::from_value(capacity).unwrap());
        let expected = json!({"cpu": "2500m", "memory": "6291456Ki", "ephemeral-storage": "5242880Ki", "pods": "110"});
        assert_eq!(json!(allocatable), expected);
        assert_eq!((options.reserved_memory(), options.warnings().is_some()), (1536 << 20, true));
    }

    #[test]
    fn a_later_value_turns_a_threshold_off() {
        assert_eq!(parse(&["--eviction-hard=pid.available<9,pid.available<0%"]).unwrap().thresholds(), []);
    }

    #[test]
    fn minus_one_and_zero_are_no_limit_on_processes() {
        let limit = |value| parse(&["--pod-max-pids", value]).unwrap().pod_max_pids();
        assert_eq!(["-1", "0", "64"].map(limit), [u64::MAX, u64::MAX, 64].map(Some));
    }

    #[test]
    fn an_error_names_its_flag() {
        for (flag, value) in [
            ("--eviction-hard", "memory.available=1Gi"),
            ("--system-reserved", "memory=-1"),
            ("--kube-reserved", "pods=1"),
            ("--kube-reserved", "memory"),
            ("--pod-max-pids", "-2"),
        ] {
            let error = parse(&[&format!("{flag}={value}")]).unwrap_err().to_string();
            assert!(error.contains(flag) && error.contains(value), "{error}");
        }
    }
}
