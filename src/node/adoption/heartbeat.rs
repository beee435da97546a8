//! Whether another program is at work on a Node. No I/O.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::ResourceExt;
use tokio::time::Instant;

use crate::node::lease::DEFAULT_DURATION;

pub(super) const FAKE: &str = "kwok.x-k8s.io/node";
const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);

/// Another program's latest sign of life, and how long that holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Heartbeat {
    at: Timestamp,
    pub(super) duration: Duration,
}

pub(super) fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
}

/// Whether a kubelet has held the Node, and nobody has said that it is fake. Its machine may only be cut off, so to
/// report on its pods could end a Job that still runs, or let a StatefulSet's pod run twice.
pub(super) fn is_real(node: &Node, lease: &Lease) -> bool {
    let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref());
    holder == node.metadata.name.as_ref()
        && Heartbeat::of_kubelet(node).is_some()
        && !node.annotations().contains_key(FAKE)
}

impl Heartbeat {
    pub(super) fn of_lease(lease: &Lease) -> Option<Self> {
        let spec = lease.spec.as_ref()?;
        let seconds = spec.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
        // A kubelet renews at its own pace, whatever duration it finds in the Lease.
        let duration = Duration::from_secs(seconds.unwrap_or_default()).clamp(DEFAULT_DURATION, MAX_DURATION);
        Some(Self { at: spec.renew_time.as_ref()?.0, duration })
    }

    /// A kubelet creates its Node some seconds before its Lease. Autoscalers' copies of Nodes have the version `fake`.
    pub(super) fn of_kubelet(node: &Node) -> Option<Self> {
        let version = &node.status.as_ref()?.node_info.as_ref()?.kubelet_version;
        let is_real =
            version.strip_prefix('v').is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()));
        let at = ready_condition(node).filter(|_| is_real)?.last_heartbeat_time.as_ref()?.0;
        Some(Self { at, duration: DEFAULT_DURATION })
    }
}

/// For how long one heartbeat has been the latest.
#[derive(Default)]
pub(super) struct Silence(Option<(Heartbeat, Instant)>);

impl Silence {
    /// How much longer its sender counts as alive. The two clocks may differ, so it must be seen to miss two renewals.
    pub(super) fn time_left(&mut self, latest: Heartbeat, now: Instant, wall: Timestamp) -> Duration {
        let since = self.0.filter(|(seen, _)| *seen == latest).map_or(now, |(_, since)| since);
        self.0 = Some((latest, since));
        let unobserved = |time: Duration| time.saturating_sub(now - since);
        let by_its_clock =
            latest.duration.saturating_sub(wall.duration_since(latest.at).try_into().unwrap_or_default());
        by_its_clock.clamp(unobserved(latest.duration / 2), unobserved(latest.duration))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The second at which a Node is free whose holder renews every ten seconds until `last`.
    fn free_at(skew: i64, last: i64) -> Option<i64> {
        let (mut silence, began) = (Silence::default(), Instant::now());
        let wall = |second| Timestamp::from_second(1_000_000 + second).unwrap();
        (0..600).find(|&second| {
            let latest = Heartbeat { at: wall((second / 10 * 10).min(last) + skew), duration: DEFAULT_DURATION };
            silence.time_left(latest, began + Duration::from_secs(second as u64), wall(second)).is_zero()
        })
    }

    #[test]
    fn a_holder_that_renews_keeps_its_node_whatever_its_clock() {
        assert_eq!([-3600, 0, 3600].map(|skew| free_at(skew, 600)), [None; 3]);
    }

    #[test]
    fn a_silent_holder_loses_it_between_half_its_lease_and_all_of_it() {
        assert_eq!([-3600, 0, 3600].map(|skew| free_at(skew, 100)), [120, 140, 140].map(Some));
        assert_eq!(free_at(0, -1000), Some(20));
    }

    #[test]
    fn a_node_that_a_kubelet_has_held_is_real_however_long_ago() {
        let is = |holder: &str, annotations| {
            let ready = json!({"type": "Ready", "status": "Unknown", "lastHeartbeatTime": "2000-01-01T00:00:00Z"});
            let status = json!({"nodeInfo": {"kubeletVersion": "v1.34.3"}, "conditions": [ready]});
            let node = json!({"metadata": {"name": "n", "annotations": annotations}, "status": status});
            let lease = json!({"spec": {"holderIdentity": holder}});
            is_real(&serde_json::from_value(node).unwrap(), &serde_json::from_value(lease).unwrap())
        };
        assert_eq!([is("n", json!({})), is("kwok_1", json!({})), is("n", json!({FAKE: "fake"}))], [true, false, false]);
    }

    #[test]
    fn only_a_kubelets_status_is_a_heartbeat() {
        let has_one = |version: &str, time| {
            let conditions = json!([{"type": "Ready", "status": "True", "lastHeartbeatTime": time}]);
            let node = json!({"status": {"nodeInfo": {"kubeletVersion": version}, "conditions": conditions}});
            Heartbeat::of_kubelet(&serde_json::from_value(node).unwrap()).is_some()
        };
        let time = Some("2026-01-01T00:00:00Z");
        assert_eq!([has_one("v1.34.3", time), has_one("fake", time), has_one("v1.34.3", None)], [true, false, false]);
    }
}
