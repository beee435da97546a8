//! Creating the pod's sandbox, and recreating one that was lost.

use std::net::IpAddr;

use outrigger_contract::{Cause, Error, ErrorKind, Event, Result};

use super::PodLifecycle;
use super::actions::{Action, OpenedSandbox};
use super::container::Container;
use super::step::Step;
use super::volumes::Volumes;
use crate::backoff::Backoff;
use crate::time::Tick;

pub(super) struct Sandbox {
    pub(super) state: SandboxState,
    /// Whether the status shows the sandbox as ready. As on a kubelet, that waits for its volumes.
    pub(super) reported_ready: bool,
    pub(super) ips: Box<[IpAddr]>,
    pub(super) fault: Option<Box<Cause>>,
    failures: u8,
    /// `None` if the runtime needs no volumes.
    pub(super) volumes: Option<Volumes>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SandboxState {
    /// `exists`: an earlier process has left a sandbox to reuse.
    Closed {
        exists: bool,
        retry: Tick,
    },
    Opening {
        exists: bool,
    },
    Open,
    /// A new sandbox is opened once nothing runs in this one.
    Lost,
    Destroying,
}

impl Sandbox {
    pub(super) fn new(has_volumes: bool) -> Self {
        Self {
            state: SandboxState::Closed { exists: false, retry: Tick::default() },
            reported_ready: false,
            ips: Box::default(),
            fault: None,
            failures: 0,
            volumes: has_volumes.then(Volumes::default),
        }
    }

    /// Assumes that the sandbox of an earlier process still exists.
    pub(super) fn adopt(&mut self, ips: &[IpAddr]) {
        self.state = SandboxState::Closed { exists: true, retry: Tick::default() };
        (self.reported_ready, self.ips) = (true, ips.into());
    }

    /// Whether there is a sandbox to send signals to.
    pub(super) fn can_signal(&self) -> bool {
        matches!(self.state, SandboxState::Open | SandboxState::Lost)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.state == SandboxState::Open && self.volumes.as_ref().is_none_or(|volumes| volumes.complete)
    }

    pub(super) fn reset_backoff(&mut self) {
        self.failures = 0;
    }
}

impl PodLifecycle {
    pub(super) fn advance_sandbox(&mut self, step: &mut Step) {
        let is_active = self.termination.is_none();
        let alive = self.containers.iter().any(Container::is_alive);
        let sandbox = &mut self.sandbox;
        if sandbox.state == SandboxState::Lost && is_active && !alive && !sandbox.volumes_are_busy() {
            // Backs off if the sandbox keeps getting lost before anything has started in it.
            let retry = step.now.tick + Backoff::RETRY.after(sandbox.failures);
            sandbox.failures = sandbox.failures.saturating_add(1);
            sandbox.state = SandboxState::Closed { exists: false, retry };
            sandbox.volumes = sandbox.volumes.take().map(|_| Volumes::default());
            self.containers.iter_mut().for_each(|container| container.initialized = false);
            step.event(Event::normal("SandboxChanged", "Pod sandbox changed, it will be killed and re-created."));
        }
        if let SandboxState::Closed { exists, retry } = sandbox.state
            && (is_active || exists)
            && step.is_due(retry)
        {
            sandbox.state = SandboxState::Opening { exists };
            sandbox.refresh_volumes(false);
            step.act(Action::OpenSandbox { exists });
        }
        // A pod that is stopping still needs its token renewed.
        if matches!(sandbox.state, SandboxState::Opening { .. } | SandboxState::Open) && (is_active || alive) {
            sandbox.advance_volumes(step);
        }
        sandbox.reported_ready |= sandbox.is_ready();
    }

    pub(super) fn handle_sandbox_opened(&mut self, result: Result<OpenedSandbox>, step: &mut Step) {
        let SandboxState::Opening { exists } = self.sandbox.state else { return };
        match result {
            Ok(OpenedSandbox { ips, replaced }) => {
                (self.sandbox.state, self.sandbox.ips, self.sandbox.fault) = (SandboxState::Open, ips.into(), None);
                self.containers.iter().filter(|adopted| adopted.running().is_some()).for_each(|it| it.await_exit(step));
                if replaced {
                    self.sandbox_lost(step);
                }
            }
            Err(error) => self.sandbox_failed(&error, exists, step),
        }
    }

    fn sandbox_failed(&mut self, error: &Error, exists: bool, step: &mut Step) {
        step.event(Event::warning(Cause::FAILED_SANDBOX, format!("Failed to create pod sandbox: {error}")));
        if let Some(volumes) = &mut self.sandbox.volumes {
            volumes.busy = false;
        }
        let fault = Cause::new(error.reason().unwrap_or(Cause::PROVIDER_FAILED), error.to_string());
        // Running containers must be watched until they exit, even if the runtime rejects the sandbox.
        let alive = self.containers.iter().any(Container::is_alive);
        if error.kind() == ErrorKind::Rejected && !alive {
            self.terminate(step.now.tick, Some(fault), step);
        } else {
            self.sandbox.fault = (&*fault.reason != Cause::FAILED_SANDBOX).then(|| Box::new(fault));
        }
        let retry = step.now.tick + Backoff::RETRY.next(&mut self.sandbox.failures);
        self.sandbox.state = SandboxState::Closed { exists: exists && (alive || self.termination.is_none()), retry };
    }

    pub(super) fn sandbox_lost(&mut self, step: &mut Step) {
        if self.sandbox.state == SandboxState::Open {
            (self.sandbox.state, self.sandbox.reported_ready) = (SandboxState::Lost, false);
            self.containers.iter_mut().for_each(|container| container.cancel_creation(step));
            self.terminate_unless_restartable(step);
        }
    }
}
