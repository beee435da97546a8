//! What the machine knows of one container.

use std::sync::Arc;

use outrigger_contract::{AttemptId, Cause, ContainerReport, Event, Exit, Timestamp};

use super::launch::Launch;
use super::plan::ContainerPlan;
use super::probes::Prober;
use super::termination::Stopping;
use super::time::Tick;
use super::turn::{Action, Index, Lane, ProbeKind, Task, Turn};

pub(super) struct Container {
    pub(super) index: Index,
    pub(super) plan: ContainerPlan,
    pub(super) state: State,
    /// The latest attempt that was used up, whether it runs or not.
    pub(super) latest: Option<Latest>,
    /// The end of the latest attempt that has ended.
    pub(super) exit: Option<Box<Exit>>,
    /// The end before that one.
    pub(super) earlier_exit: Option<Box<Exit>>,
    /// An init container as it was when it last succeeded.
    pub(super) success: Option<Box<ContainerReport>>,
    /// Why it does not run, if something is wrong.
    pub(super) trouble: Option<Box<Cause>>,
    /// In this sandbox, it has let the containers after it go ahead: an init container by succeeding, a sidecar by
    /// starting.
    pub(super) passed: bool,
    /// It was stopped in order to run again, so how it ended does not matter.
    pub(super) replace: bool,
    /// What failed, if the latest attempt never got going.
    pub(super) false_start: Option<FalseStart>,
    /// From when the back-off counts: mostly, when `exit` was learnt of.
    pub(super) ended: Tick,
    /// Restarts since the last long run.
    pub(super) crashes: u8,
    pub(super) failed_pulls: u8,
    pub(super) failed_starts: u8,
}

pub(super) struct Latest {
    pub(super) number: u32,
    pub(super) image: Arc<str>,
    pub(super) image_id: Option<Arc<str>>,
}

#[derive(Clone, Copy)]
pub(super) enum FalseStart {
    Program,
    Hook,
}

pub(super) enum State {
    /// Not started yet, or ended.
    Idle,
    Launching(Box<Launch>),
    Running(Run),
}

pub(super) struct Run {
    pub(super) since: Timestamp,
    /// `since` on the machine's own clock, which the runtime's may differ from.
    pub(super) began: Tick,
    /// Its postStart hook has not passed. Until it does, the container counts as still being created.
    pub(super) in_post_start: bool,
    pub(super) started: bool,
    pub(super) ready: bool,
    /// The probes that are in force.
    pub(super) probers: Vec<Prober>,
    pub(super) stopping: Option<Box<Stopping>>,
}

impl Run {
    pub(super) fn new(since: Timestamp, began: Tick) -> Self {
        Self { since, began, in_post_start: false, started: false, ready: false, probers: Vec::new(), stopping: None }
    }
}

impl Container {
    pub(super) fn new(index: Index, plan: ContainerPlan) -> Self {
        Self {
            index,
            plan,
            state: State::Idle,
            latest: None,
            exit: None,
            earlier_exit: None,
            success: None,
            trouble: None,
            passed: false,
            replace: false,
            false_start: None,
            ended: Tick::default(),
            crashes: 0,
            failed_pulls: 0,
            failed_starts: 0,
        }
    }

    pub(super) fn run(&self) -> Option<&Run> {
        if let State::Running(run) = &self.state { Some(run) } else { None }
    }

    pub(super) fn run_mut(&mut self) -> Option<&mut Run> {
        if let State::Running(run) = &mut self.state { Some(run) } else { None }
    }

    /// Whether it has a process, or may have one.
    pub(super) fn is_alive(&self) -> bool {
        match &self.state {
            State::Idle => false,
            State::Launching(launch) => matches!(**launch, Launch::Starting { .. }),
            State::Running(_) => true,
        }
    }

    /// The attempt that runs, or else the next one.
    pub(super) fn attempt(&self) -> AttemptId {
        let step = u32::from(self.run().is_none());
        let number = self.latest.as_ref().map_or(0, |latest| latest.number.saturating_add(step));
        AttemptId { container: self.plan.name.clone(), number }
    }

    pub(super) fn order(&self, task: Task, turn: &mut Turn) {
        turn.act(Action::Run(self.index, self.attempt(), task));
    }

    pub(super) fn cancel(&self, lane: Lane, turn: &mut Turn) {
        turn.act(Action::Cancel(self.index, lane));
    }

    pub(super) fn note(&self, reason: &str, message: impl Into<Box<str>>, turn: &mut Turn) {
        turn.event(Event::normal(reason, message).of(self.plan.name.clone()));
    }

    pub(super) fn warn(&self, reason: &str, message: impl Into<Box<str>>, turn: &mut Turn) {
        turn.event(Event::warning(reason, message).of(self.plan.name.clone()));
    }

    pub(super) fn await_exit(&self, turn: &mut Turn) {
        self.order(Task::Wait { logs_as_message: self.plan.logs_as_message }, turn);
    }

    /// Goes on from a start, once any postStart hook has passed.
    pub(super) fn enter_service(&mut self, turn: &mut Turn) {
        if self.plan.has_probe(ProbeKind::Startup) {
            self.begin_probe(ProbeKind::Startup, turn);
        } else {
            self.mark_started(turn);
        }
    }
}
