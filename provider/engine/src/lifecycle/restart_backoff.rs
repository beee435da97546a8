//! The restart policy, the restart back-off (`CrashLoopBackOff`), and restarts for a new image.

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::restart::rule_matches;
use outrigger_contract::{Cause, Exit, PodRef};

use super::PodLifecycle;
use super::actions::CancelGroup;
use super::container::{Container, StartFailure, State};
use super::container_start::{Creation, ERROR_SHOWN_FOR};
use super::spec::{RestartPolicy, Role};
use super::step::Step;
use crate::backoff::Backoff;
use crate::time::go_duration;

/// A container that runs this long has its back-off reset.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(600);

impl Container {
    /// Whether its policy or one of its rules has it start again after an exit with `code`.
    pub(super) fn restarts_after(&self, code: i32) -> bool {
        rule_matches(self.spec.restart_rules(), code)
            || match self.spec.restart {
                RestartPolicy::Always => true,
                RestartPolicy::OnFailure => code != 0,
                RestartPolicy::Never => false,
            }
    }

    /// Whether a container that is not running should be started.
    pub(super) fn should_start(&self) -> bool {
        let Some(exit) = &self.exit else { return true };
        match self.spec.role {
            Role::Ephemeral => false,
            // One that has succeeded runs again in a new sandbox.
            Role::Init => !self.initialized && (exit.code == 0 || self.restarts_after(exit.code)),
            Role::Sidecar | Role::Regular => self.restart_required || self.restarts_after(exit.code),
        }
    }

    /// Whether it has exited and will not restart.
    pub(super) fn is_done(&self) -> bool {
        matches!(self.state, State::Idle) && !self.should_start()
    }

    pub(super) fn handle_exit(&mut self, exit: Box<Exit>, step: &mut Step) {
        let Some(since_tick) = self.running().map(|running| running.since_tick) else { return };
        if step.now.tick - since_tick > BACKOFF_RESET_AFTER {
            self.recent_restarts = 0;
        }
        for cancel_group in [CancelGroup::Hook, CancelGroup::Probe, CancelGroup::Stop] {
            self.cancel(cancel_group, step);
        }
        self.state = State::Idle;
        self.initialized |= self.spec.role == Role::Init && exit.code == 0;
        self.record_exit(exit, step);
        // As on a kubelet, a container that was stopped for a restart starts again at once if it ran for longer than
        // its back-off.
        if self.restart_required && since_tick + Backoff::KUBELET.after(self.recent_restarts) <= step.now.tick {
            self.backoff_since = since_tick;
        }
    }

    pub(super) fn record_exit(&mut self, exit: Box<Exit>, step: &Step) {
        let initializes = self.spec.role == Role::Init && exit.code == 0;
        self.earlier_exit = self.exit.replace(exit);
        (self.backoff_since, self.old_size) = (step.now.tick, None);
        if initializes {
            self.success_report = self.report(false, None).map(Box::new);
        }
    }

    /// Begins a start, or the back-off before it. The first restart is immediate, and each later one waits twice as
    /// long.
    pub(super) fn begin_creation(&mut self, pod: &PodRef, step: &mut Step) {
        let delay = Backoff::KUBELET.after(self.recent_restarts);
        let until = self.backoff_since + delay;
        if until <= step.now.tick {
            return self.inspect(step);
        }
        let (name, pod) = (&self.spec.name, format!("{}_{}({})", pod.name, pod.namespace, pod.uid));
        self.warning_event("BackOff", format!("Back-off restarting failed container {name} in pod {pod}"), step);
        let message = format!("back-off {} restarting failed container={name} pod={pod}", go_duration(delay));
        let then = Cause::new("CrashLoopBackOff", message);
        let (first, creation) = match self.start_failure_cause() {
            Some(cause) => {
                (cause, Creation::StartFailed { shown_until: self.backoff_since + ERROR_SHOWN_FOR, then, until })
            }
            None => (then, Creation::Waiting { until: Some(until) }),
        };
        self.waiting_cause = Some(Box::new(first));
        self.set_creation(creation);
    }

    fn start_failure_cause(&self) -> Option<Cause> {
        Some(match self.start_failure? {
            StartFailure::Program => Cause::new("RunContainerError", self.exit.as_ref()?.message.clone()),
            StartFailure::PostStartHook => Cause::new("PostStartHookError", "PostStartHook failed"),
        })
    }

    /// A new image resets the restart and pull back-offs.
    pub(super) fn change_image(&mut self, image: Arc<str>, step: &mut Step) {
        self.spec.image = image;
        (self.recent_restarts, self.failed_pulls) = (0, 0);
        self.cancel_creation(step);
    }

    pub(super) fn has_old_image(&self) -> bool {
        self.latest.as_ref().is_some_and(|latest| latest.image != self.spec.image)
    }

    /// Stops a regular container or sidecar that runs, and has it start again under any policy.
    pub(super) fn stop_for_restart(&mut self, why: &str, grace: Duration, step: &mut Step) {
        if matches!(self.spec.role, Role::Regular | Role::Sidecar)
            && self.running().is_some_and(|running| running.stopping.is_none())
        {
            self.restart_required = true;
            self.stop(format!("Container {} {why}", self.spec.name), step.now.tick + grace, step);
        }
    }
}

impl PodLifecycle {
    /// Restarts the containers whose image has changed. A running init container is left to finish.
    pub(super) fn restart_for_new_images(&mut self, step: &mut Step) {
        for container in self.containers.iter_mut().filter(|container| container.has_old_image()) {
            container.stop_for_restart("definition changed, will be restarted", self.spec.grace, step);
        }
    }
}
