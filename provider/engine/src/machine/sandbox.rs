//! The sandbox and its volumes, which must stand before any container starts.

use std::net::IpAddr;

use outrigger_contract::{Cause, Error, ErrorKind, Event, Result};

use super::Machine;
use super::container::Container;
use super::time::{Backoff, Tick};
use super::turn::{Action, Opened, Provided, Turn};

pub(super) struct Sandbox {
    pub(super) phase: Phase,
    /// Whether the pod is told that it has one. As on a kubelet, that waits for its volumes.
    pub(super) shown: bool,
    pub(super) ips: Box<[IpAddr]>,
    pub(super) fault: Option<Box<Cause>>,
    failures: u8,
    /// `None` where the runtime wants none.
    volumes: Option<Volumes>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// `stands`: an earlier process has left one to take over.
    Closed {
        stands: bool,
        retry: Tick,
    },
    Opening {
        stands: bool,
    },
    Open,
    /// Another is opened once nothing runs in this one.
    Lost,
    Destroying,
}

#[derive(Default)]
struct Volumes {
    /// The sandbox has every volume, though perhaps in an old version.
    complete: bool,
    busy: bool,
    /// When to provide them next.
    due: Option<Tick>,
    /// More volumes are wanted than the round in flight knows of.
    grown: bool,
    failures: u8,
}

impl Sandbox {
    pub(super) fn new(has_volumes: bool) -> Self {
        Self {
            phase: Phase::Closed { stands: false, retry: Tick::default() },
            shown: false,
            ips: Box::default(),
            fault: None,
            failures: 0,
            volumes: has_volumes.then(Volumes::default),
        }
    }

    /// Takes it that the sandbox of an earlier process stands.
    pub(super) fn inherit(&mut self, ips: &[IpAddr]) {
        self.phase = Phase::Closed { stands: true, retry: Tick::default() };
        (self.shown, self.ips) = (true, ips.into());
    }

    /// Whether there is a sandbox to send signals to.
    pub(super) fn is_at_hand(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Lost)
    }

    pub(super) fn takes_containers(&self) -> bool {
        self.phase == Phase::Open && self.volumes.as_ref().is_none_or(|volumes| volumes.complete)
    }

    pub(super) fn refresh_volumes(&mut self, grown: bool) {
        if let Some(volumes) = &mut self.volumes {
            volumes.due = Some(Tick::default());
            volumes.complete &= !grown;
            volumes.grown |= grown;
        }
    }

    pub(super) fn proved_sound(&mut self) {
        self.failures = 0;
    }

    fn advance_volumes(&mut self, turn: &mut Turn) {
        if let Some(volumes) = &mut self.volumes
            && !volumes.busy
            && volumes.due.is_some_and(|due| turn.is_due(due))
        {
            (volumes.busy, volumes.due, volumes.grown) = (true, None, false);
            turn.act(Action::ProvideVolumes);
        }
    }

    fn volumes_are_busy(&self) -> bool {
        self.volumes.as_ref().is_some_and(|volumes| volumes.busy)
    }
}

impl Machine {
    pub(super) fn advance_sandbox(&mut self, turn: &mut Turn) {
        let goes_on = self.ending.is_none();
        let alive = self.containers.iter().any(Container::is_alive);
        let sandbox = &mut self.sandbox;
        if sandbox.phase == Phase::Lost && goes_on && !alive && !sandbox.volumes_are_busy() {
            // One that is lost again before anything has started in it is not made anew at full speed.
            let retry = turn.now.tick + Backoff::RETRY.after(sandbox.failures);
            sandbox.failures = sandbox.failures.saturating_add(1);
            sandbox.phase = Phase::Closed { stands: false, retry };
            sandbox.volumes = sandbox.volumes.take().map(|_| Volumes::default());
            self.containers.iter_mut().for_each(|container| container.passed = false);
            turn.event(Event::normal("SandboxChanged", "Pod sandbox changed, it will be killed and re-created."));
        }
        if let Phase::Closed { stands, retry } = sandbox.phase
            && (goes_on || stands)
            && turn.is_due(retry)
        {
            sandbox.phase = Phase::Opening { stands };
            sandbox.refresh_volumes(false);
            turn.act(Action::OpenSandbox { stands });
        }
        // A pod that is stopping still needs its token renewed.
        if matches!(sandbox.phase, Phase::Opening { .. } | Phase::Open) && (goes_on || alive) {
            sandbox.advance_volumes(turn);
        }
        sandbox.shown |= sandbox.takes_containers();
    }

    pub(super) fn sandbox_opened(&mut self, result: Result<Opened>, turn: &mut Turn) {
        let Phase::Opening { stands } = self.sandbox.phase else { return };
        match result {
            Ok(Opened { ips, replaced }) => {
                (self.sandbox.phase, self.sandbox.ips, self.sandbox.fault) = (Phase::Open, ips.into(), None);
                self.containers.iter().filter(|adopted| adopted.run().is_some()).for_each(|it| it.await_exit(turn));
                if replaced {
                    self.sandbox_lost(turn);
                }
            }
            Err(error) => self.sandbox_failed(&error, stands, turn),
        }
    }

    fn sandbox_failed(&mut self, error: &Error, stands: bool, turn: &mut Turn) {
        turn.event(Event::warning("FailedCreatePodSandBox", format!("Failed to create pod sandbox: {error}")));
        if let Some(volumes) = &mut self.sandbox.volumes {
            volumes.busy = false;
        }
        let fault = Cause::new(error.reason().unwrap_or(Cause::PROVIDER_FAILED), error.to_string());
        // Containers that run must be seen to their end, whatever the backend says.
        let alive = self.containers.iter().any(Container::is_alive);
        if error.kind() == ErrorKind::Rejected && !alive {
            self.end(turn.now.tick, Some(fault), turn);
        } else {
            self.sandbox.fault = Some(Box::new(fault));
        }
        let retry = turn.now.tick + Backoff::RETRY.next(&mut self.sandbox.failures);
        self.sandbox.phase = Phase::Closed { stands: stands && (alive || self.ending.is_none()), retry };
    }

    pub(super) fn volumes_provided(&mut self, provided: Provided, turn: &mut Turn) {
        let Some(volumes) = &mut self.sandbox.volumes else { return };
        volumes.busy = false;
        if provided.sandbox_lost {
            return self.sandbox_lost(turn);
        }
        volumes.complete |= !provided.missing && !volumes.grown;
        if provided.failures.is_empty() {
            volumes.failures = 0;
        } else {
            volumes.due.get_or_insert(turn.now.tick + Backoff::RETRY.next(&mut volumes.failures));
        }
        for (name, error) in provided.failures {
            turn.event(Event::warning(
                "FailedMount",
                format!("MountVolume.SetUp failed for volume {name:?} : {error}"),
            ));
        }
    }

    pub(super) fn sandbox_lost(&mut self, turn: &mut Turn) {
        if self.sandbox.phase == Phase::Open {
            (self.sandbox.phase, self.sandbox.shown) = (Phase::Lost, false);
            self.containers.iter_mut().for_each(|container| container.abandon_launch(turn));
            self.end_unless_repeatable(turn);
        }
    }
}
