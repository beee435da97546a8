//! What can be measured, and how its numbers are written.

use std::collections::BTreeMap;

/// In the order of a table's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Figure {
    ReadyOnHostNetwork,
    Ready,
    AddedToStart,
    FirstStart,
    FirstStartCpu,
    Gone,
    JobStart,
    JobEnd,
    AllReady,
    AllGone,
    AllAdopted,
    Log,
    PortForward,
    Download,
    RoundTrip,
    Connections,
    Requests,
    RemoteRequests,
    CpuPerStart,
    IdleCpu,
    IdleMemory,
    MemoryPerPod,
    MemoryAfterRelist,
    Memory,
    PeakMemory,
    PeakMemoryWithReads,
    ScrapeCpu,
    Spans,
    LeaseGap,
    NodesNotReady,
}

/// The figures of one run on one node, in their units.
pub(crate) type Run = BTreeMap<Figure, f64>;

impl Figure {
    pub(crate) fn label(self) -> &'static str {
        self.label_and_unit().0
    }

    pub(crate) fn show(self, value: f64) -> String {
        let decimals = if self == Self::NodesNotReady { 0 } else { decimals(value) };
        format!("{} {}", grouped(value, decimals), self.label_and_unit().1).trim_end().to_owned()
    }

    fn label_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Self::ReadyOnHostNetwork => ("Bound to Ready, host network", "ms"),
            Self::Ready => ("Bound to Ready, pod network", "ms"),
            Self::AddedToStart => ("Added to a start", "ms"),
            Self::FirstStart => ("Bound to Ready, with the pull", "s"),
            Self::FirstStartCpu => ("CPU for that", "s"),
            Self::Gone => ("Deleted to gone", "ms"),
            Self::JobStart => ("Submitted to running, or bound to Ready", "ms"),
            Self::JobEnd => ("Cancelled to ended, or deleted to gone", "ms"),
            Self::AllReady => ("Burst, all Ready", "s"),
            Self::AllGone => ("Burst, all gone", "s"),
            Self::AllAdopted => ("All Nodes Ready", "s"),
            Self::Log => ("Reading the whole log", "ms"),
            Self::PortForward => ("A download by kubectl port-forward", "s"),
            Self::Download => ("The same from the pod's address", "s"),
            Self::RoundTrip => ("Round trip to the pod's address", "ms"),
            Self::Connections => ("Opening and using the connections", "s"),
            Self::Requests => ("API requests in a pod's life", ""),
            Self::RemoteRequests => ("Requests to the other cluster", ""),
            Self::CpuPerStart => ("CPU per start", "ms"),
            Self::IdleCpu => ("Idle CPU, holding the burst", "ms/s"),
            Self::IdleMemory => ("Idle memory, no pods", "MiB"),
            Self::MemoryPerPod => ("Memory per pod", "KiB"),
            Self::MemoryAfterRelist => ("Memory per pod after a relist", "KiB"),
            Self::Memory => ("Memory, holding the burst", "MiB"),
            Self::PeakMemory => ("Peak resident memory", "MiB"),
            Self::PeakMemoryWithReads => ("The same after reading all metrics, /pods and /stats/summary", "MiB"),
            Self::ScrapeCpu => ("CPU for the first scrape of every node", "s"),
            Self::Spans => ("Spans received per pod", ""),
            Self::LeaseGap => ("Longest gap in a lease's renewals", "s"),
            Self::NodesNotReady => ("Nodes that were ever not Ready", ""),
        }
    }
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(values[(values.len() - 1) / 2].midpoint(*upper))
}

/// About three digits, and every whole one.
pub(crate) fn number(value: f64) -> String {
    grouped(value, decimals(value))
}

fn decimals(value: f64) -> usize {
    match value.abs() {
        99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    }
}

fn grouped(value: f64, decimals: usize) -> String {
    let mut text = format!("{value:.decimals$}");
    let (sign, mut end) = (usize::from(text.starts_with('-')), text.find('.').unwrap_or(text.len()));
    while end > sign + 3 {
        end -= 3;
        text.insert(end, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_order_and_outliers() {
        assert_eq!(median([900.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median([4.0, 1.0, 900.0, 2.0]), Some(3.0));
        assert_eq!(median([5.0]), Some(5.0));
        assert_eq!(median([]), None);
    }

    #[test]
    fn numbers_have_three_digits_and_commas() {
        let values = [0.0, 0.833, 9.996, 22.74, 99.96, 665.4, 3817.0, 1_234_567.0, -123.0, -1234.0];
        let expected = ["0.00", "0.83", "10.0", "22.7", "100", "665", "3,817", "1,234,567", "-123", "-1,234"];
        assert_eq!(values.map(number), expected);
        assert_eq!(Figure::NodesNotReady.show(0.0), "0");
        assert_eq!(Figure::Gone.show(1296.2), "1,296 ms");
    }
}
