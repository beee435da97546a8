//! A pod's lifecycle, as on a kubelet, for any container runtime.
//!
//! [`Engine`] turns a [`Runtime`](outrigger_contract::Runtime) into a [`Provider`](outrigger_contract::Provider), and
//! [`kit`] checks either against the contract.

// `lifecycle` decides what happens when, and `pod_task` does it. `handlers` runs probes and hooks. `resolve` works out
// variables, mounts, volumes and DNS.

mod backoff;
mod engine;
mod guard;
mod handlers;
pub mod kit;
mod lifecycle;
mod pod_task;
mod poller;
mod resolve;
mod revisions;
mod storage_limits;
mod support;
#[cfg(test)]
mod tests;
mod time;
mod volume_files;

pub use engine::Engine;
pub use poller::Poller;
pub use volume_files::write_files;
// For the Slurm backend alone, and no part of the interface.
#[doc(hidden)]
pub use resolve::{ask_for_inputs, image_request};
