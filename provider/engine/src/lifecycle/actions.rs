//! The actions that a pod's lifecycle asks for, and their results.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::resources::Size;
use outrigger_contract::{
    AttemptId, Cause, Check, ContainerSpec, Error, Event, Exit, Image, Result, Signal, Timestamp,
};

use crate::handlers::{Handler, HandlerResult};
use crate::revisions::{Revision, Standing};

/// A container's position in its pod: init containers, then regular ones, then ephemeral ones in the order they were
/// added.
pub(crate) type Index = usize;

/// The result of an [`Action`], or a change in the cluster.
#[derive(Debug)]
pub(crate) enum Input {
    Sandbox(Result<OpenedSandbox>),
    Volumes(ProvidedVolumes),
    Destroyed(Result<()>),
    /// What [`Action::Resize`] asked for.
    Resized(Result<Vec<(AttemptId, Size)>>),
    /// A Secret, ConfigMap, Service or token of the pod has changed.
    InputsChanged,
    /// The pod must be evicted.
    OverStorageLimit(Cause),
    Container(Index, Outcome),
}

/// How [`Action::OpenSandbox`] went.
#[derive(Debug)]
pub(crate) struct OpenedSandbox {
    pub(crate) ips: Vec<IpAddr>,
    /// The sandbox that was to be reused had been lost, and this is a new one.
    pub(crate) replaced: bool,
}

/// How [`Action::ProvideVolumes`] went.
#[derive(Debug, Default)]
pub(crate) struct ProvidedVolumes {
    /// The volumes that could not be brought up to date.
    pub(crate) failures: Vec<(String, Error)>,
    /// At least one of those has never been set up in this sandbox.
    pub(crate) missing: bool,
    pub(crate) sandbox_lost: bool,
}

/// The result of a [`Operation`].
#[derive(Debug)]
pub(crate) enum Outcome {
    Inspected(Result<Option<Box<Image>>>),
    Pulled(Result<Box<Image>>),
    Configured(Result<Box<ContainerSpec>>),
    /// With the standing of the container's revision as the start began.
    Started(Standing, Result<Timestamp>),
    Exited(Box<Exit>),
    Hooked(HandlerResult),
    Probed(ProbeKind, HandlerResult),
}

#[derive(Debug)]
pub(crate) enum Action {
    Event(Event),
    /// Creates the sandbox, or reuses the one that an earlier process left if `exists` is set.
    OpenSandbox {
        exists: bool,
    },
    /// May be asked for while the sandbox is being opened. If opening fails, this is cancelled and has no result.
    ProvideVolumes,
    DestroySandbox,
    /// Destroys the sandbox to end containers that SIGKILL has not ended. No result but their exits.
    KillSandbox,
    /// Gives the pod and these attempts the resources of the current manifest.
    Resize(Vec<(AttemptId, Size)>),
    /// See [`Revisions::record`](crate::revisions::Revisions::record). No result.
    RecordStanding {
        revision: Revision,
        watched_for: Standing,
        seen: Standing,
    },
    Begin(Index, AttemptId, Operation),
    /// Cancels one group of a container's operations. None of them delivers a result afterwards.
    Cancel(Index, CancelGroup),
}

/// Work on one attempt.
#[derive(Debug)]
pub(crate) enum Operation {
    Inspect(Arc<str>),
    Pull(Arc<str>),
    Configure {
        image: Box<Image>,
        /// The name of each `image` volume, and the id of its image.
        volume_images: Vec<(String, Arc<str>)>,
        target: Option<AttemptId>,
    },
    Start(Box<ContainerSpec>, Option<Revision>),
    Wait {
        logs_as_message: bool,
    },
    Hook(Arc<Handler>),
    Probe(ProbeKind, Arc<Handler>, Duration),
    /// Holds the `container.stop` span open until the container has exited. No result.
    Stopping,
    /// Repeated until it is delivered. No result.
    Signal(Signal),
}

/// Operations that are cancelled together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CancelGroup {
    Creation,
    Hook,
    Probe,
    Stop,
    Wait,
}

impl Operation {
    /// `None` for an operation that is never cancelled.
    pub(crate) fn cancel_group(&self) -> Option<CancelGroup> {
        match self {
            Self::Inspect(_) | Self::Pull(_) | Self::Configure { .. } => Some(CancelGroup::Creation),
            Self::Start(..) => None,
            Self::Wait { .. } => Some(CancelGroup::Wait),
            Self::Hook(_) => Some(CancelGroup::Hook),
            Self::Probe(..) => Some(CancelGroup::Probe),
            Self::Stopping | Self::Signal(_) => Some(CancelGroup::Stop),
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
