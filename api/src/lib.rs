//! The kubelet's HTTPS API: logs, exec, attach, port-forward and usage, for callers that prove their rights.
//!
//! The crate holds no Kubernetes client. Give a [`Server`] a [`Node`] to serve, a [`Reviewer`] to ask about callers,
//! and its [`Tls`] material, which can be replaced while it runs.

mod auth;
mod error;
mod limits;
mod logs;
mod node;
mod pieces;
mod routes;
mod server;
#[doc(hidden)]
mod spdy;
mod streams;
mod target;
#[cfg(test)]
mod testing;
mod tls;
mod unauthenticated;
mod usage;

/// What the fuzz target for SPDY needs.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::spdy::{Decoder, Error, Event, MAX_CONTROL_BYTES};
}

pub use auth::{Permission, Reviewer, User};
pub use node::{Node, RunningContainer, RunningPod};
pub use server::Server;
pub use spdy::client::{forward_port, forward_port_with_half_close, port_forward_request};
pub use tls::{Tls, TlsError, crypto};
pub use unauthenticated::{Unauthenticated, UnauthenticatedConnection};
pub use usage::resource_metrics_path;
