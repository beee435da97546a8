//! What goes into the machine, and what comes out.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{AttemptId, Check, ContainerSpec, Error, Event, Exit, Image, Result, Signal, Timestamp};

use super::time::{Now, Tick};
use crate::check::{Handler, Verdict};

/// A container's place in its pod: init containers, then regular ones, then ephemeral ones as they came.
pub(crate) type Index = usize;

/// The result of an [`Action`], or news from the cluster.
#[derive(Debug)]
pub(crate) enum Input {
    Sandbox(Result<Opened>),
    Volumes(Provided),
    Destroyed(Result<()>),
    /// A Secret, ConfigMap, Service or token of the pod has changed.
    InputsChanged,
    Container(Index, Outcome),
}

/// How [`Action::OpenSandbox`] went.
#[derive(Debug)]
pub(crate) struct Opened {
    pub(crate) ips: Vec<IpAddr>,
    /// The sandbox that was to be taken over had been lost meanwhile, and this is a new one.
    pub(crate) replaced: bool,
}

/// How [`Action::ProvideVolumes`] went.
#[derive(Debug, Default)]
pub(crate) struct Provided {
    /// The volumes that could not be brought up to date.
    pub(crate) failures: Vec<(String, Error)>,
    /// Whether the sandbox has never had one of those, in any version.
    pub(crate) missing: bool,
    pub(crate) sandbox_lost: bool,
}

/// The result of a [`Task`].
#[derive(Debug)]
pub(crate) enum Outcome {
    Inspected(Result<Option<Box<Image>>>),
    Pulled(Result<Box<Image>>),
    Configured(Result<Box<ContainerSpec>>),
    Started(Result<Timestamp>),
    Exited(Box<Exit>),
    Hooked(Verdict),
    Probed(ProbeKind, Verdict),
}

#[derive(Debug)]
pub(crate) enum Action {
    Event(Event),
    /// Creates the sandbox, or takes over the one that `stands`.
    OpenSandbox {
        stands: bool,
    },
    /// May come while the sandbox is being opened. If that fails, this is called off and has no result.
    ProvideVolumes,
    DestroySandbox,
    Run(Index, AttemptId, Task),
    /// Calls off a container's tasks of one kind. None of them has a result afterwards.
    Cancel(Index, Lane),
}

/// Work on one attempt.
#[derive(Debug)]
pub(crate) enum Task {
    Inspect(Arc<str>),
    Pull(Arc<str>),
    Configure {
        image: Box<Image>,
        target: Option<AttemptId>,
    },
    Start(Box<ContainerSpec>),
    Wait {
        logs_as_message: bool,
    },
    Hook(Arc<Handler>),
    Probe(ProbeKind, Arc<Handler>, Duration),
    /// Marks the time from the decision to stop until the end. No result.
    Stopping,
    /// Repeated until it is delivered. No result.
    Signal(Signal),
}

/// The tasks that are called off together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Launch,
    Hook,
    Probe,
    Stop,
}

impl Task {
    /// `None` for a task that is never called off.
    pub(crate) fn lane(&self) -> Option<Lane> {
        match self {
            Self::Inspect(_) | Self::Pull(_) | Self::Configure { .. } => Some(Lane::Launch),
            Self::Start(_) | Self::Wait { .. } => None,
            Self::Hook(_) => Some(Lane::Hook),
            Self::Probe(..) => Some(Lane::Probe),
            Self::Stopping | Self::Signal(_) => Some(Lane::Stop),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeKind {
    Startup,
    Liveness,
    Readiness,
}

impl From<ProbeKind> for Check {
    fn from(kind: ProbeKind) -> Self {
        match kind {
            ProbeKind::Startup => Self::Startup,
            ProbeKind::Liveness => Self::Liveness,
            ProbeKind::Readiness => Self::Readiness,
        }
    }
}

/// One step of the machine: the time going in, and the actions and the next deadline coming out.
pub(crate) struct Turn {
    pub(crate) now: Now,
    pub(crate) actions: Vec<Action>,
    /// When the machine wants its next turn if nothing happens before.
    pub(crate) deadline: Option<Tick>,
}

impl Turn {
    pub(crate) fn at(now: Now) -> Self {
        Self { now, actions: Vec::new(), deadline: None }
    }

    /// Whether `time` has come. If not, the machine gets a turn when it does, so no timer is ever set or cleared.
    pub(super) fn is_due(&mut self, time: Tick) -> bool {
        let due = time <= self.now.tick;
        if !due {
            self.deadline = Some(self.deadline.map_or(time, |earlier| earlier.min(time)));
        }
        due
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub(super) fn event(&mut self, event: Event) {
        self.act(Action::Event(event));
    }
}
