//! What extensions may change about a pod's life.

use jiff::Timestamp;
use outrigger_contract::Cause;

use super::{Now, PodState, later};
use crate::pods::status::ExtensionCondition;
use crate::pods::update::grace_period;

/// What extensions ask of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Overrides {
    /// The backend does not get the pod yet. The pod shows this as its reason and message.
    pub(crate) hold_start: Option<Cause>,
    /// A graceful deletion does not reach the running containers yet. The grace period runs on.
    pub(crate) hold_stop: bool,
    /// The pod's final status is not written yet.
    pub(crate) hold_end: bool,
    /// The pod is not Ready, for this reason.
    pub(crate) not_ready: Option<Cause>,
    /// Stops the pod and fails it, unless its containers had all ended by that time.
    pub(crate) verdict: Option<(Cause, Timestamp)>,
    /// Added to the pod's status. An adopted pod begins with those that its status has.
    pub(crate) conditions: Vec<ExtensionCondition>,
}

static NO_OVERRIDES: Overrides = Overrides {
    hold_start: None,
    hold_stop: false,
    hold_end: false,
    not_ready: None,
    verdict: None,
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
        let must_stop = new.verdict.is_some() && old.verdict.is_none();
        if (&new.hold_start, &new.not_ready, &new.conditions) != (&old.hold_start, &old.not_ready, &old.conditions) {
            self.writes.mark_changed();
        }
        self.overrides = new.boxed();
        if must_stop {
            let seconds = self.manifest.parse().spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
            self.stage.terminate_by(later(now.instant, grace_period(seconds)));
        }
        true
    }
}
