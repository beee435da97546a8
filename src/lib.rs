//! A virtual kubelet: it registers as a Kubernetes node, hands the pods scheduled to it to a backend, and serves the
//! kubelet API.
//!
//! This is a whole program, with `outrigger` as its only dependency. It takes all the flags of a node, such as
//! `--nodename` and `--kubeconfig`, and its pods get init containers, restarts and variables as on a kubelet.
//!
#![doc = concat!("```no_run\n", include_str!("../examples/minimal.rs"), "```")]
//!
//! | To | See |
//! |---|---|
//! | Start containers and tell when they end | [`contract::Runtime`], and `examples/runtime.rs` for real processes |
//! | Take whole pods, as a queue or another cluster does | [`contract::Provider`] and [`Poller`] |
//! | Offer logs, exec and port-forward | [`contract::Access`] |
//! | Read the backend's settings | [`Setup`] |
//! | Test a backend with no cluster | [`kit`] |
//!
//! The crates whose types the traits use are re-exported here. [`k8s_openapi`] comes with its feature `v1_34`, so
//! choose no other. Without Outrigger's default features, its own backends are left out.

mod cli;
mod client;
mod config;
mod controllers;
mod events;
mod gateway;
mod heap;
mod inputs;
mod network;
mod node;
mod pods;
mod server;
mod telemetry;

pub use cli::{main, main_with};
pub use config::Setup;
pub use outrigger_contract as contract;
pub use outrigger_engine::{Engine, Poller, kit, write_files};
pub use {bytes, futures, k8s_openapi, serde, tokio};
