//! What a backend reports about a pod. The node derives the phase and conditions from it.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Event;
use crate::resources::Size;

/// Where one pod's reports, events and spans go. No method blocks or fails.
///
/// ```
/// # use outrigger_contract::*;
/// fn report_running(reporter: &dyn Reporter, since: Timestamp) {
///     let mut report = PodReport::default();
///     report.sandbox_ready = true;
///     report.containers.push(ContainerReport::new("main", ContainerState::Running { since }));
///     reporter.report(report);
///     reporter.event(Event::normal("Started", "Started container main").of("main"));
/// }
/// ```
pub trait Reporter: Send + Sync {
    /// Replaces what is known of the pod. The latest report wins; earlier ones may never be published.
    fn report(&self, report: PodReport);

    /// Records an event on the pod. Repeats are counted and floods are dropped.
    fn event(&self, event: Event);

    /// Adds a span that has not been entered yet to the pod's trace, as a child of the node's latest span for the pod.
    ///
    /// Mark a failure by recording the span's field `otel.status_description`, declared as `tracing::field::Empty`.
    fn trace(&self, span: tracing::Span) -> tracing::Span {
        span
    }

    /// Adds a span that another process has timed to the pod's trace, with the same parent as [`Reporter::trace`].
    fn trace_past(&self, span: PastSpan) {
        let _ = span;
    }
}

/// A span that has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PastSpan {
    /// Such as `image.pull`.
    pub name: String,
    /// When it began.
    pub start: Timestamp,
    /// When it ended.
    pub end: Timestamp,
    /// Names and values.
    pub attributes: Vec<(String, String)>,
    /// Why the step failed, if it did.
    pub error: Option<String>,
}

impl PastSpan {
    /// A step that succeeded.
    pub fn new(name: impl Into<String>, start: Timestamp, end: Timestamp) -> Self {
        Self { name: name.into(), start, end, attributes: Vec::new(), error: None }
    }
}

/// A snapshot of a pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PodReport {
    /// Whether the pod's sandbox and network are ready.
    pub sandbox_ready: bool,
    /// The pod's addresses, the primary one first. If this becomes empty, the node keeps showing the last ones.
    pub ips: Vec<IpAddr>,
    /// Containers of every kind, in any order. One that is left out is waiting for its first start.
    pub containers: Vec<ContainerReport>,
    /// Nothing runs and nothing will start again. Set it when the pod has ended or has been stopped.
    pub finished: bool,
    /// What is wrong with the pod as a whole. With `finished`, the pod has failed for this reason, whatever its
    /// containers report. Without it, the backend is still trying.
    pub fault: Option<Cause>,
    /// The pod did not cause its `fault`. It ends with the condition `DisruptionTarget`, which a Job can choose not to count.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disrupted: bool,
    /// Where the backend runs the pod. It is the pod's `status.message` unless there is a `fault`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<Box<str>>,
    /// Why the pod's containers do not have their new resources yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resize_error: Option<Box<str>>,
    /// For a backend whose own system decides when and how a pod ends. Without it, the node also ends a pod whose
    /// containers have ended and will not restart, and takes the phase from their exit codes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
}

/// How a pod has ended. It counts once the report is [finished](PodReport::finished).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// It has not.
    Open,
    /// It has succeeded, unless the report has a fault.
    Succeeded,
    /// It has failed.
    Failed,
}

/// A CamelCase reason with a message for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// Such as `ImagePullBackOff`.
    pub reason: Box<str>,
    /// May be empty.
    pub message: Box<str>,
}

impl Cause {
    /// The reason of a pod whose backend has failed.
    pub const PROVIDER_FAILED: &str = "ProviderFailed";
    /// The reason of a failed [`dial`](crate::Access::dial) to a port on which something other than the pod listens.
    pub const PORT_IN_USE: &str = "PortInUse";
    /// The reason of a failed [`sandbox`](crate::Runtime::sandbox) call that shows only as an event, as on a kubelet.
    pub const FAILED_SANDBOX: &str = "FailedCreatePodSandBox";

    /// A cause.
    pub fn new(reason: &str, message: impl Into<Box<str>>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }

    /// Whether a pod that fails for this cause has run out of time: the reason is `DeadlineExceeded`, or a backend's own
    /// that ends in `TimeLimit`.
    pub fn is_time_limit(&self) -> bool {
        &*self.reason == "DeadlineExceeded" || self.reason.ends_with("TimeLimit")
    }
}

/// A snapshot of a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ContainerReport {
    /// The container's name.
    pub name: Arc<str>,
    /// The number of its latest attempt that was started, or 0 before the first: its `restartCount`.
    pub attempt: u32,
    /// What it is doing.
    pub state: ContainerState,
    /// Its `lastState`: the exit of the latest attempt while it waits to restart, and otherwise of the attempt before.
    pub last: Option<Box<Exit>>,
    /// It runs, and its postStart hook and start-up probe have passed.
    pub started: bool,
    /// It has started and its readiness probe passes.
    pub ready: bool,
    /// The image of its latest attempt, as the spec named it then. If `None`, the node shows the current one.
    pub image: Option<Arc<str>>,
    /// That image by digest.
    pub image_id: Option<Arc<str>>,
    /// How many pulls of its image have failed in a row.
    #[serde(default)]
    pub failed_pulls: u32,
    /// The CPU and memory that it has. If `None`, the node shows those of the manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
}

impl ContainerReport {
    /// A container's first attempt. One that runs counts as started and ready.
    pub fn new(name: impl Into<Arc<str>>, state: ContainerState) -> Self {
        let runs = matches!(state, ContainerState::Running { .. });
        Self {
            name: name.into(),
            attempt: 0,
            state,
            last: None,
            started: runs,
            ready: runs,
            image: None,
            image_id: None,
            failed_pulls: 0,
            size: None,
        }
    }
}

/// The three states that Kubernetes knows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ContainerState {
    /// Not running. With no cause, the node shows `ContainerCreating` or `PodInitializing`.
    Waiting(Option<Cause>),
    /// Running.
    Running {
        /// When this attempt started.
        since: Timestamp,
    },
    /// Ended.
    Terminated(Box<Exit>),
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exit {
    /// The exit code; 128 plus the number of a fatal signal.
    pub code: i32,
    /// `Completed`, `Error`, `OOMKilled`, `StartError`, `ContainerStatusUnknown`, or a backend's own.
    pub reason: Box<str>,
    /// The termination message, or the backend's explanation. May be empty.
    pub message: Box<str>,
    /// When the attempt started, if that is known.
    pub started_at: Option<Timestamp>,
    /// When the attempt ended, if that is known.
    pub finished_at: Option<Timestamp>,
}

impl Exit {
    /// The reason of an attempt whose outcome was lost.
    pub const UNKNOWN: &str = "ContainerStatusUnknown";

    /// An ordinary end with `code`.
    pub fn new(code: i32, started_at: Timestamp, finished_at: Timestamp) -> Self {
        let reason = if code == 0 { "Completed" } else { "Error" }.into();
        Self { code, reason, message: "".into(), started_at: Some(started_at), finished_at: Some(finished_at) }
    }

    /// An attempt whose program could not be started.
    pub fn start_error(message: impl Into<Box<str>>, at: Timestamp) -> Self {
        Self { reason: "StartError".into(), message: message.into(), ..Self::new(128, at, at) }
    }

    /// An attempt whose outcome was lost.
    pub fn unknown(message: impl Into<Box<str>>) -> Self {
        Self { code: 137, reason: Self::UNKNOWN.into(), message: message.into(), started_at: None, finished_at: None }
    }
}
