//! The traits between an Outrigger node and its backends.
//!
//! The node tells a backend the desired state of each pod, and the backend reports the pod's status whenever it
//! changes. Pods are identified by [`PodUid`].
//!
//! - A backend that starts containers implements [`Runtime`]. The engine turns it into a [`Provider`], and adds init
//!   containers, restarts, probes, hooks, variables and volumes.
//! - A backend that takes whole pods implements [`Provider`].
//!
//! Structs that may grow are `#[non_exhaustive]`: make one with `new` or `default`, then set its public fields.

mod access;
mod backend;
pub mod downward_api;
mod error;
mod event;
mod from_status;
mod gang;
mod inputs;
mod manifest;
mod node;
mod pod;
mod provider;
pub mod quantity;
mod report;
pub mod resources;
pub mod restart;
mod runtime;
mod spec;
mod support;
mod usage;

pub use access::{
    Access, Connection, LogBatches, LogRecord, LogRequest, Process, Reader, Resizer, Streams, TerminalSize, Writer,
};
pub use async_trait::async_trait;
pub use backend::Backend;
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, EventKind};
pub use gang::Gang;
pub use inputs::{Data, Inputs, Sensitive, ServiceAddress, ServicePort, TokenRequest};
pub use jiff::Timestamp;
pub use k8s_openapi::api::core::v1 as k8s;
pub use manifest::Manifest;
pub use node::{Availability, EvictionSignal, NodeFacts, NodeIdentity, NodeProfile, Pressure, Resources};
pub use pod::{AttemptId, DesiredPod, PodRef, PodUid, Stop};
pub use provider::Provider;
pub use report::{Cause, ContainerReport, ContainerState, Exit, PastSpan, PodReport, Reporter, Verdict};
pub use runtime::{Attempt, Check, Runtime, Sandbox, Signal, Started};
pub use spec::{ContainerSpec, Image, ImageRequest, Mount, SandboxSpec, Volume, VolumeFile, VolumeSource};
pub use support::{Feature, Support};
pub use usage::{ContainerUsage, DiskUsage, PodUsage, Usage, UsageReport};
