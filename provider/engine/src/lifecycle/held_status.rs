//! Keeps a container's earlier status for a moment, where a kubelet would never show the one in between.
//!
//! A kubelet looks at its containers about once a second, and not while it replaces one. So it seldom sees a container
//! run that crashes at once, and a pod stays Ready through a change of its image.

use std::time::Duration;

use outrigger_contract::ContainerReport;

use super::actions::{Action, ProbeKind};
use super::container::Container;
use super::spec::Role;
use super::step::Step;
use crate::revisions::{Revision, Standing};
use crate::time::Tick;

/// A container that ends sooner has crashed as it started. The next one shows only once it has run this long.
const CRASH_TIME: Duration = Duration::from_secs(1);
/// The same wait for the first containers of a revision.
const FIRST_RUN_TIME: Duration = Duration::from_millis(200);
/// A pod whose container takes longer to replace, as with a large image, leaves its Services.
const REPLACEMENT_TIME: Duration = Duration::from_secs(30);

pub(super) struct HeldStatus {
    pub(super) report: Option<ContainerReport>,
    until: Tick,
    reason: HoldReason,
}

enum HoldReason {
    /// The container was stopped for a new image or new resources.
    Replacement,
    /// It runs, and may be about to crash.
    Start(Standing),
}

impl Container {
    /// Whether it is Ready merely by running.
    pub(super) fn is_ready_as_it_starts(&self) -> bool {
        matches!(self.spec.role, Role::Regular | Role::Sidecar)
            && !self.spec.has_probe(ProbeKind::Readiness)
            && !self.spec.has_probe(ProbeKind::Startup)
    }

    /// This container in the pods of `revision`.
    pub(super) fn revision(&self, revision: Option<Revision>) -> Option<Revision> {
        Some(revision.filter(|_| self.is_ready_as_it_starts())?.container(&self.spec.name, &self.spec.image))
    }

    fn hold_status(&mut self, until: Tick, reason: HoldReason) {
        let report = self.held.take().map_or_else(|| self.report(false, None), |held| held.report);
        self.held = Some(Box::new(HeldStatus { report, until, reason }));
    }

    /// Call it just before a start is recorded. `standing` is that of the container's revision.
    pub(super) fn hold_status_at_start(&mut self, standing: Standing, step: &Step) {
        let standing = if self.has_crashed { Standing::Crashed } else { standing };
        let time = match standing {
            _ if !self.is_ready_as_it_starts() => return,
            Standing::Stable => return,
            Standing::Unknown => FIRST_RUN_TIME,
            Standing::Crashed => CRASH_TIME,
        };
        self.hold_status(step.now.tick + time, HoldReason::Start(standing));
    }

    /// Call it just before the exit of the running attempt is recorded.
    pub(super) fn hold_status_at_exit(&mut self, code: i32, revision: Option<Revision>, step: &mut Step) {
        let Some(running) = self.running() else { return };
        let was_stopped = running.stopping.is_some();
        self.has_crashed = !was_stopped && step.now.tick - running.since_tick < CRASH_TIME;
        if let Some(revision) = self.revision(revision).filter(|_| self.has_crashed) {
            step.act(Action::RecordStanding { revision, watched_for: Standing::Unknown, seen: Standing::Crashed });
        }
        let is_replaced = was_stopped && self.restart_required && (self.has_old_image() || self.old_size.is_some());
        // Otherwise only the status tells the node's next process that the container must start again.
        if is_replaced && self.restarts_after(code) {
            self.hold_status(step.now.tick + REPLACEMENT_TIME, HoldReason::Replacement);
        } else {
            self.held = None;
        }
    }

    pub(super) fn release_status_if_due(&mut self, revision: Option<Revision>, step: &mut Step) {
        let Some(held) = &self.held else { return };
        let has_outcome = self.waiting_cause.is_some()
            || self.start_failure.is_some()
            || self.running().is_some_and(|running| !running.in_post_start);
        match held.reason {
            HoldReason::Replacement if has_outcome || step.is_due(held.until) => self.held = None,
            HoldReason::Start(watched_for) if step.is_due(held.until) => {
                self.held = None;
                if let Some(revision) = self.revision(revision) {
                    step.act(Action::RecordStanding { revision, watched_for, seen: Standing::Stable });
                }
            }
            _ => {}
        }
    }
}
