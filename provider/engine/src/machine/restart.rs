//! What follows a container's end.

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Cause, Exit, PodRef};

use super::Machine;
use super::container::{Container, FalseStart, State};
use super::launch::{ERROR_SHOWN, Launch};
use super::plan::{RestartPolicy, Role};
use super::time::{Backoff, spell};
use super::turn::{Lane, Turn};

/// A run of this length wipes out the back-off.
const LONG_RUN: Duration = Duration::from_secs(600);

impl Container {
    /// For a container that does not run: whether it should, once its turn has come.
    pub(super) fn should_start(&self, policy: RestartPolicy) -> bool {
        let Some(exit) = &self.exit else { return true };
        match (self.plan.role, policy) {
            (Role::Ephemeral, _) => false,
            (Role::Init, _) => !self.passed && policy != RestartPolicy::Never,
            (Role::Sidecar, _) | (Role::Regular, RestartPolicy::Always) => true,
            (Role::Regular, RestartPolicy::OnFailure) => self.replace || exit.code != 0,
            (Role::Regular, RestartPolicy::Never) => self.replace,
        }
    }

    /// Whether it has ended for good.
    pub(super) fn is_done(&self, policy: RestartPolicy) -> bool {
        matches!(self.state, State::Idle) && !self.should_start(policy)
    }

    pub(super) fn exited(&mut self, exit: Box<Exit>, turn: &mut Turn) {
        let Some(began) = self.run().map(|run| run.began) else { return };
        if turn.now.tick - began > LONG_RUN {
            self.crashes = 0;
        }
        for lane in [Lane::Hook, Lane::Probe, Lane::Stop] {
            self.cancel(lane, turn);
        }
        self.state = State::Idle;
        self.passed |= self.plan.role == Role::Init && exit.code == 0;
        self.record_exit(exit, turn);
        // A kubelet restarts what it has stopped itself before it has seen the end, so the run counts as waiting.
        if self.replace && began + Backoff::KUBELET.after(self.crashes) <= turn.now.tick {
            self.ended = began;
        }
    }

    pub(super) fn record_exit(&mut self, exit: Box<Exit>, turn: &Turn) {
        let initializes = self.plan.role == Role::Init && exit.code == 0;
        self.earlier_exit = self.exit.replace(exit);
        self.ended = turn.now.tick;
        if initializes {
            self.success = self.report(false).map(Box::new);
        }
    }

    /// The first restart comes at once, and each further one after twice the wait.
    pub(super) fn begin_launch(&mut self, pod: &PodRef, turn: &mut Turn) {
        let delay = Backoff::KUBELET.after(self.crashes);
        let until = self.ended + delay;
        if until <= turn.now.tick {
            return self.inspect(turn);
        }
        let (name, pod) = (&self.plan.name, format!("{}_{}({})", pod.name, pod.namespace, pod.uid));
        self.warn("BackOff", format!("Back-off restarting failed container {name} in pod {pod}"), turn);
        let message = format!("back-off {} restarting failed container={name} pod={pod}", spell(delay));
        let then = Cause::new("CrashLoopBackOff", message);
        let (first, launch) = match self.false_start_cause() {
            Some(cause) => (cause, Launch::StartFailed { shown_until: self.ended + ERROR_SHOWN, then, until }),
            None => (then, Launch::Held { until: Some(until) }),
        };
        self.trouble = Some(Box::new(first));
        self.enter(launch);
    }

    fn false_start_cause(&self) -> Option<Cause> {
        Some(match self.false_start? {
            FalseStart::Program => Cause::new("RunContainerError", self.exit.as_ref()?.message.clone()),
            FalseStart::Hook => Cause::new("PostStartHookError", "PostStartHook failed"),
        })
    }

    /// Another image is another chance: the back-offs of the old one are forgotten.
    pub(super) fn change_image(&mut self, image: Arc<str>, turn: &mut Turn) {
        self.plan.image = image;
        (self.crashes, self.failed_pulls) = (0, 0);
        self.abandon_launch(turn);
    }
}

impl Machine {
    /// Restarts the containers whose image has been changed. An init container is left to end.
    pub(super) fn replace_outdated(&mut self, turn: &mut Turn) {
        for container in &mut self.containers {
            if matches!(container.plan.role, Role::Regular | Role::Sidecar)
                && container.run().is_some_and(|run| run.stopping.is_none())
                && container.latest.as_ref().is_some_and(|latest| latest.image != container.plan.image)
            {
                container.replace = true;
                let why = format!("Container {} definition changed, will be restarted", container.plan.name);
                container.stop(why, turn.now.tick + self.plan.grace, turn);
            }
        }
    }
}
