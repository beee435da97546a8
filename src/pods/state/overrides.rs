//! What extensions may change about a pod's life.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use outrigger_contract::Cause;

use super::{Now, PodState, later};
use crate::pods::status::ExtensionCondition;
use crate::pods::update::grace_period;

/// What a kubelet gives a pod under a hard threshold.
const EVICTION_GRACE: Duration = Duration::from_secs(1);

/// What extensions ask of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Overrides {
    /// The backend does not get the pod yet. The pod shows this as its reason and message.
    pub(crate) hold_start: Option<Cause>,
    /// A graceful deletion does not reach the running containers yet. The grace period runs on.
    pub(crate) hold_stop: bool,
    /// The pod's final status is not written yet.
    pub(crate) hold_final_status: bool,
    /// The pod is not Ready, for this reason.
    pub(crate) not_ready: Option<Cause>,
    /// Stops the pod and fails it, unless its containers had all ended by that time.
    pub(crate) fail: Option<(Cause, Timestamp)>,
    /// Makes `fail` an eviction: the pod gets no grace period, is marked as disrupted, and leaves the backend.
    pub(crate) evict: bool,
    /// The pod's address, in place of the one that the backend reports.
    pub(crate) pod_ip: Option<IpAddr>,
    /// Added to the pod's status. An adopted pod begins with those that its status has.
    pub(crate) conditions: Vec<ExtensionCondition>,
}

static NO_OVERRIDES: Overrides = Overrides {
    hold_start: None,
    hold_stop: false,
    hold_final_status: false,
    not_ready: None,
    fail: None,
    evict: false,
    pod_ip: None,
    conditions: Vec::new(),
};

impl Overrides {
    /// Adds a condition, or replaces its message. The type must be an extension's `condition_type`.
    pub(crate) fn set_condition(&mut self, type_: &'static str, message: String) {
        self.conditions.retain(|condition| condition.type_ != type_);
        self.conditions.push(ExtensionCondition { type_, message: message.into() });
    }

    pub(super) fn boxed(self) -> Option<Box<Self>> {
        (self != NO_OVERRIDES).then(|| Box::new(self))
    }
}

impl PodState {
    pub(in crate::pods) fn overrides(&self) -> &Overrides {
        self.overrides.as_deref().unwrap_or(&NO_OVERRIDES)
    }

    /// Returns whether that changed anything.
    pub(in crate::pods) fn set_overrides(&mut self, change: impl FnOnce(&mut Overrides), now: Now) -> bool {
        let (old, mut new) = (self.overrides(), self.overrides().clone());
        change(&mut new);
        if new == *old {
            return false;
        }
        let must_stop = new.fail.is_some() && old.fail.is_none();
        let must_evict = new.evict && !old.evict;
        if (&new.hold_start, &new.not_ready, new.pod_ip, &new.conditions)
            != (&old.hold_start, &old.not_ready, old.pod_ip, &old.conditions)
        {
            self.writes.mark_changed();
        }
        self.overrides = new.boxed();
        if must_stop {
            let seconds = self.manifest.parse().spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
            self.stage.terminate_by(later(now.instant, grace_period(seconds)));
        }
        if must_evict {
            self.stage.terminate_by(later(now.instant, EVICTION_GRACE));
        }
        true
    }

    /// Why and when the node evicted the pod. `None` also if the pod turned out to have ended by itself before that.
    pub(in crate::pods) fn eviction(&self) -> Option<&(Cause, Timestamp)> {
        let is_failed_by = |cause: &Cause| self.report.fault.as_ref().is_some_and(|fault| fault.reason == cause.reason);
        let overrides = self.overrides();
        overrides.fail.as_ref().filter(|(cause, _)| overrides.evict && (!self.is_terminated() || is_failed_by(cause)))
    }
}
