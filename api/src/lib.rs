//! The kubelet's HTTPS API: logs, exec, attach, port-forward and usage, for callers that prove their rights.
//!
//! The crate holds no Kubernetes client. Give a [`Server`] a [`Node`] to serve, a [`Reviewer`] to ask about callers,
//! and its [`Tls`] material, which can be replaced while it runs.

mod callers;
mod limits;
mod logs;
mod node;
mod refusal;
mod routes;
mod server;
mod spdy;
mod streams;
mod target;
#[cfg(test)]
mod testing;
mod tls;
mod usage;

pub use callers::{Permission, Reviewer, User};
pub use node::Node;
pub use server::Server;
pub use tls::{Tls, TlsError};
