//! The traits between an Outrigger node and its backends.
//!
//! Level-triggered commands go down, snapshots are pushed up, and everything is keyed by [`PodUid`].
//!
//! - A backend that starts containers implements [`Runtime`]. The engine makes a [`Provider`] of it, and brings init
//!   containers, restarts, probes, hooks, variables and volumes.
//! - A backend that takes whole pods implements [`Provider`].
//!
//! Structs that may grow are `#[non_exhaustive]`: make one with `new` or `default`, then set its public fields.

mod access;
mod error;
mod inputs;
mod node;
mod pod;
mod provider;
pub mod quantity;
mod report;
pub mod resources;
mod runtime;
mod shorthand;
mod spec;
mod support;

pub use access::{
    Access, Connection, ContainerUsage, LogBatches, LogRecord, LogRequest, PodUsage, Process, Reader, Resizer, Streams,
    TerminalSize, Usage, UsageReport, Writer,
};
pub use async_trait::async_trait;
pub use error::{Error, ErrorKind, Result};
pub use inputs::{Data, Inputs, Sensitive, ServiceAddress, ServicePort, TokenRequest};
pub use jiff::Timestamp;
pub use k8s_openapi::api::core::v1 as k8s;
pub use node::{Backend, NodeFacts, NodeIdentity, NodeProfile, Pressure, Resources};
pub use pod::{AttemptId, DesiredPod, Manifest, PodRef, PodUid, Stop};
pub use provider::Provider;
pub use report::{Cause, ContainerReport, ContainerState, Event, EventKind, Exit, PastSpan, PodReport, Reporter};
pub use runtime::{Attempt, Check, Runtime, Sandbox, Signal, Started};
pub use spec::{ContainerSpec, Image, ImageRequest, Mount, SandboxSpec, Volume, VolumeFile, VolumeSource};
pub use support::{Feature, Support};
