//! The state of one container.

use std::sync::Arc;

use outrigger_contract::resources::Size;
use outrigger_contract::{AttemptId, Cause, ContainerReport, Event, Exit, Timestamp};

use super::actions::{Action, CancelGroup, Index, Operation, ProbeKind};
use super::container_start::Creation;
use super::graceful_stop::Stopping;
use super::held_status::HeldStatus;
use super::probes::Prober;
use super::spec::ParsedContainer;
use super::step::Step;
use crate::time::Tick;

pub(super) struct Container {
    pub(super) index: Index,
    pub(super) spec: ParsedContainer,
    pub(super) state: State,
    /// The latest attempt that has been started, or has failed to start.
    pub(super) latest: Option<LatestAttempt>,
    /// The exit of the latest attempt that has ended.
    pub(super) exit: Option<Box<Exit>>,
    /// The exit before that one.
    pub(super) earlier_exit: Option<Box<Exit>>,
    /// An init container's status when it last succeeded.
    pub(super) success_report: Option<Box<ContainerReport>>,
    /// The status that it shows in place of its own.
    pub(super) held: Option<Box<HeldStatus>>,
    /// The CPU and memory that its running attempt still has, after a resize.
    pub(super) old_size: Option<Box<Size>>,
    /// Its latest attempt that ended did so by itself, as it started.
    pub(super) has_crashed: bool,
    /// The reason and message of its `Waiting` state, if something is wrong.
    pub(super) waiting_cause: Option<Box<Cause>>,
    /// The containers after it may start in this sandbox: an init container has succeeded, or a sidecar has started.
    pub(super) initialized: bool,
    /// It was stopped for a restart (a failed probe, a new image or a resize), so it restarts whatever its exit code.
    pub(super) restart_required: bool,
    /// What failed, if the latest attempt failed to start.
    pub(super) start_failure: Option<StartFailure>,
    /// When the restart back-off began: usually when `exit` was seen.
    pub(super) backoff_since: Tick,
    /// Restarts since the back-off was last reset.
    pub(super) recent_restarts: u8,
    pub(super) failed_pulls: u8,
    pub(super) failed_starts: u8,
}

pub(super) struct LatestAttempt {
    pub(super) number: u32,
    pub(super) image: Arc<str>,
    pub(super) image_id: Option<Arc<str>>,
}

#[derive(Clone, Copy)]
pub(super) enum StartFailure {
    Program,
    PostStartHook,
}

pub(super) enum State {
    /// Not started yet, or ended.
    Idle,
    Creating(Box<Creation>),
    Running(RunningAttempt),
}

pub(super) struct RunningAttempt {
    pub(super) since: Timestamp,
    /// `since` on the engine's monotonic clock. The runtime's clock may differ.
    pub(super) since_tick: Tick,
    /// Its postStart hook has not passed. Until it does, the container counts as still being created.
    pub(super) in_post_start: bool,
    pub(super) started: bool,
    pub(super) ready: bool,
    /// The probes that currently run.
    pub(super) probers: Vec<Prober>,
    pub(super) stopping: Option<Box<Stopping>>,
}

impl RunningAttempt {
    pub(super) fn new(since: Timestamp, since_tick: Tick) -> Self {
        Self {
            since,
            since_tick,
            in_post_start: false,
            started: false,
            ready: false,
            probers: Vec::new(),
            stopping: None,
        }
    }
}

impl Container {
    pub(super) fn new(index: Index, spec: ParsedContainer) -> Self {
        Self {
            index,
            spec,
            state: State::Idle,
            latest: None,
            exit: None,
            earlier_exit: None,
            success_report: None,
            held: None,
            old_size: None,
            has_crashed: false,
            waiting_cause: None,
            initialized: false,
            restart_required: false,
            start_failure: None,
            backoff_since: Tick::default(),
            recent_restarts: 0,
            failed_pulls: 0,
            failed_starts: 0,
        }
    }

    pub(super) fn running(&self) -> Option<&RunningAttempt> {
        if let State::Running(running) = &self.state { Some(running) } else { None }
    }

    pub(super) fn running_mut(&mut self) -> Option<&mut RunningAttempt> {
        if let State::Running(running) = &mut self.state { Some(running) } else { None }
    }

    /// Whether it has a process, or may have one.
    pub(super) fn is_alive(&self) -> bool {
        match &self.state {
            State::Idle => false,
            State::Creating(creation) => matches!(**creation, Creation::Starting { .. }),
            State::Running(_) => true,
        }
    }

    /// The attempt that runs, or else the next one.
    pub(super) fn attempt(&self) -> AttemptId {
        let offset = u32::from(self.running().is_none());
        let number = self.latest.as_ref().map_or(0, |latest| latest.number.saturating_add(offset));
        AttemptId { container: self.spec.name.clone(), number }
    }

    pub(super) fn begin(&self, operation: Operation, step: &mut Step) {
        step.act(Action::Begin(self.index, self.attempt(), operation));
    }

    pub(super) fn cancel(&self, cancel_group: CancelGroup, step: &mut Step) {
        step.act(Action::Cancel(self.index, cancel_group));
    }

    pub(super) fn normal_event(&self, reason: &str, message: impl Into<Box<str>>, step: &mut Step) {
        step.event(Event::normal(reason, message).of(self.spec.name.clone()));
    }

    pub(super) fn warning_event(&self, reason: &str, message: impl Into<Box<str>>, step: &mut Step) {
        step.event(Event::warning(reason, message).of(self.spec.name.clone()));
    }

    pub(super) fn await_exit(&self, step: &mut Step) {
        self.begin(Operation::Wait { logs_as_message: self.spec.logs_as_message }, step);
    }

    /// Starts the probes. Called once the postStart hook, if any, has succeeded.
    pub(super) fn start_probes(&mut self, step: &mut Step) {
        if self.spec.has_probe(ProbeKind::Startup) {
            self.begin_probe(ProbeKind::Startup, step);
        } else {
            self.mark_started(step);
        }
    }
}
