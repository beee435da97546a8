//! The restart policy, the restart back-off (`CrashLoopBackOff`), and restarts for a new image.

use std::sync::Arc;
use std::time::Duration;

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
    /// Whether a container that is not running should be started.
    pub(super) fn should_start(&self, policy: RestartPolicy) -> bool {
        let Some(exit) = &self.exit else { return true };
        match (self.spec.role, policy) {
            (Role::Ephemeral, _) => false,
            (Role::Init, _) => !self.initialized && policy != RestartPolicy::Never,
            (Role::Sidecar, _) | (Role::Regular, RestartPolicy::Always) => true,
            (Role::Regular, RestartPolicy::OnFailure) => self.restart_required || exit.code != 0,
            (Role::Regular, RestartPolicy::Never) => self.restart_required,
        }
    }

    /// Whether it has exited and will not restart.
    pub(super) fn is_done(&self, policy: RestartPolicy) -> bool {
        matches!(self.state, State::Idle) && !self.should_start(policy)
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
        self.backoff_since = step.now.tick;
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
}

impl PodLifecycle {
    /// Restarts the containers whose image has changed. A running init container is left to finish.
    pub(super) fn restart_for_new_images(&mut self, step: &mut Step) {
        for container in &mut self.containers {
            if matches!(container.spec.role, Role::Regular | Role::Sidecar)
                && container.running().is_some_and(|running| running.stopping.is_none())
                && container.latest.as_ref().is_some_and(|latest| latest.image != container.spec.image)
            {
                container.restart_required = true;
                let why = format!("Container {} definition changed, will be restarted", container.spec.name);
                container.stop(why, step.now.tick + self.spec.grace, step);
            }
        }
    }
}
