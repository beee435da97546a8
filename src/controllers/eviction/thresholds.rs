//! The thresholds of `--eviction-hard`, and which of them are met. No I/O.

use std::collections::BTreeMap;
use std::fmt;

use outrigger_contract::{Availability, EvictionSignal, Pressure, quantity};

/// What evicting a pod frees, in the order in which a shortage is dealt with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Resource {
    Memory,
    EphemeralStorage,
    Inodes,
    Pids,
}

impl Resource {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::EphemeralStorage => "ephemeral-storage",
            Self::Inodes => "inodes",
            Self::Pids => "pids",
        }
    }

    pub(super) fn pressure(self) -> Pressure {
        match self {
            Self::Memory => Pressure::Memory,
            Self::EphemeralStorage | Self::Inodes => Pressure::Disk,
            Self::Pids => Pressure::Pids,
        }
    }
}

const SIGNALS: [(&str, EvictionSignal, Resource); 6] = [
    ("memory.available", EvictionSignal::Memory, Resource::Memory),
    ("nodefs.available", EvictionSignal::NodeFs, Resource::EphemeralStorage),
    ("nodefs.inodesFree", EvictionSignal::NodeFsInodes, Resource::Inodes),
    ("imagefs.available", EvictionSignal::ImageFs, Resource::EphemeralStorage),
    ("imagefs.inodesFree", EvictionSignal::ImageFsInodes, Resource::Inodes),
    ("pid.available", EvictionSignal::Pids, Resource::Pids),
];

/// A whole number that prints as Kubernetes prints a quantity: with the largest suffix that leaves no fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Amount {
    pub(super) units: u64,
    is_binary: bool,
}

impl Amount {
    pub(super) fn binary(units: u64) -> Self {
        Self { units, is_binary: true }
    }

    pub(super) fn parse(text: &str) -> outrigger_contract::Result<Self> {
        Ok(Self { units: quantity::units(text)?, is_binary: text.ends_with('i') })
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (base, suffixes) = match self.is_binary && self.units >= 1024 {
            true => (1024, ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]),
            false => (1000, ["k", "M", "G", "T", "P", "E"]),
        };
        let (mut number, mut suffix) = (self.units, "");
        for next in suffixes {
            if number == 0 || !number.is_multiple_of(base) {
                break;
            }
            (number, suffix) = (number / base, next);
        }
        write!(to, "{number}{suffix}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Level {
    Amount(Amount),
    /// Of the capacity. A kubelet keeps it in 32 bits, which shows in its messages and its allocatable resources.
    Fraction(f32),
}

impl Level {
    /// `None` for the two values that turn a threshold off.
    fn parse(text: &str) -> Result<Option<Self>, &'static str> {
        if matches!(text, "0%" | "100%") {
            return Ok(None);
        }
        let level = match text.strip_suffix('%') {
            Some(percent) => {
                let percent = percent.parse::<f32>().ok().filter(|percent| (0.0..=100.0).contains(percent));
                percent.map(|percent| Self::Fraction(percent / 100.0))
            }
            None => Amount::parse(text).ok().filter(|amount| amount.units > 0).map(Self::Amount),
        };
        level.map(Some).ok_or("write an amount above 0, such as 100Mi, or a percentage from 0% to 100%")
    }

    fn of(self, capacity: u64) -> Amount {
        match self {
            Self::Amount(amount) => amount,
            Self::Fraction(fraction) => Amount::binary((capacity as f64 * f64::from(fraction)) as u64),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Threshold {
    pub(super) name: &'static str,
    /// The value as it was given.
    pub(super) text: String,
    pub(super) signal: EvictionSignal,
    pub(super) resource: Resource,
    /// `None` if it is turned off.
    pub(super) level: Option<Level>,
}

/// A threshold that is met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shortage {
    pub(super) resource: Resource,
    pub(super) threshold: Amount,
    pub(super) available: Amount,
}

impl Threshold {
    /// Reads `SIGNAL<VALUE`.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('<').ok_or("write SIGNAL<AMOUNT, such as 'memory.available<100Mi'")?;
        let (name, value) = (name.trim(), value.trim());
        let Some(&(name, signal, resource)) = SIGNALS.iter().find(|(known, ..)| *known == name) else {
            return Err(format!("{name:?} is not a signal: use {}", SIGNALS.map(|(name, ..)| name).join(", ")));
        };
        Ok(Self { name, text: value.to_owned(), signal, resource, level: Level::parse(value)? })
    }

    pub(super) fn shortage(&self, left: Availability) -> Option<Shortage> {
        let threshold = self.level?.of(left.capacity);
        let is_binary = matches!(self.resource, Resource::Memory | Resource::EphemeralStorage);
        let available = Amount { units: left.available, is_binary };
        (left.available < threshold.units).then_some(Shortage { resource: self.resource, threshold, available })
    }

    /// A kubelet applies the memory threshold a second time, to what the reservations leave for pods.
    pub(super) fn allocatable_shortage(&self, machine: Availability, reserved: u64, used: u64) -> Option<Shortage> {
        let capacity = machine.capacity.saturating_sub(reserved);
        self.shortage(Availability { available: capacity.saturating_sub(used), capacity })
    }

    /// Whether pods must be measured to rule that out. They use no more than the whole machine does.
    pub(super) fn may_have_allocatable_shortage(&self, machine: Availability, reserved: u64) -> bool {
        let used = machine.capacity.saturating_sub(machine.available);
        self.signal == EvictionSignal::Memory
            && self.shortage(machine).is_none()
            && self.allocatable_shortage(machine, reserved, used).is_some()
    }
}

/// The thresholds that are met. A signal that the backend does not measure meets none.
pub(super) fn shortages(thresholds: &[Threshold], left: &BTreeMap<EvictionSignal, Availability>) -> Vec<Shortage> {
    thresholds.iter().filter_map(|threshold| threshold.shortage(*left.get(&threshold.signal)?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(available: u64, capacity: u64) -> Availability {
        Availability { available, capacity }
    }

    fn met(threshold: &str, left: Availability) -> Option<String> {
        let shortage = Threshold::parse(threshold).unwrap().shortage(left)?;
        Some(format!("{} < {}", shortage.available, shortage.threshold))
    }

    #[test]
    fn a_threshold_is_met_only_below_its_level() {
        assert_eq!(met("memory.available<100Mi", left(100 << 20, 1 << 30)), None);
        assert_eq!(met(" memory.available < 0.5Gi", left(2048, 1 << 30)).unwrap(), "2Ki < 512Mi");
        assert_eq!(met("pid.available<5k", left(2048, 9000)).unwrap(), "2048 < 5k");
        assert_eq!(met("nodefs.available<25%", left(1 << 28, 1 << 30)), None);
        // A tenth in 32 bits is a little more than a tenth.
        assert_eq!(met("nodefs.available<10%", left(1000, 10 << 30)).unwrap(), "1k < 1073741840");
    }

    #[test]
    fn zero_and_a_hundred_percent_turn_a_threshold_off() {
        assert_eq!(["0%", "100%"].map(|level| met(&format!("pid.available<{level}"), left(0, 9))), [None, None]);
    }

    #[test]
    fn nonsense_is_refused() {
        for level in ["", "0", "-1", "1GB", "-1%", "101%", "NaN%", "%"] {
            assert!(Threshold::parse(&format!("memory.available<{level}")).is_err(), "{level}");
        }
        assert!(Threshold::parse("memory.available>1").is_err());
        assert!(Threshold::parse("memory<1").unwrap_err().contains("memory.available, nodefs.available"));
    }

    #[test]
    fn pods_are_measured_only_when_they_may_have_used_up_their_share() {
        let threshold = Threshold::parse("memory.available<100").unwrap();
        let must_measure =
            |available, reserved| threshold.may_have_allocatable_shortage(left(available, 1000), reserved);
        assert_eq!([must_measure(100, 0), must_measure(400, 300), must_measure(399, 300)], [false, false, true]);
        let shortage = |used| threshold.allocatable_shortage(left(399, 1000), 300, used).map(|it| it.available.units);
        assert_eq!([shortage(600), shortage(601), shortage(900)], [None, Some(99), Some(0)]);
    }
}
