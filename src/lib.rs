//! A virtual kubelet: it registers as a Kubernetes node, hands the pods scheduled to it to a backend, and serves the
//! kubelet API.
//!
//! A program with a backend of its own is a node with all of Outrigger's flags:
//!
//! ```no_run
//! use outrigger::contract::Runtime;
//!
//! fn serve(runtime: impl Runtime) -> std::process::ExitCode {
//!     outrigger::main_with(|_setup| Ok(outrigger::Engine::new(runtime)))
//! }
//! ```
//!
//! [`contract::Runtime`] is the trait to implement; `examples/runtime.rs` is a complete one.

mod cli;
mod cluster;
mod dev;
mod doctor;
mod durable;
mod events;
mod failover;
mod inputs;
mod memory;
mod metrics;
mod node;
mod pods;
mod readiness;
mod retry;
mod run;
mod runs;
mod serving;
mod settings;
mod stateful;
mod telemetry;
mod throttle;

pub use cli::backends::Setup;
pub use cli::{main, main_with};
pub use outrigger_contract as contract;
pub use outrigger_engine::{Engine, Poller, kit, write_files};
