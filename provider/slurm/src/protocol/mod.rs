//! What the node, the relay and the agent share.
//!
//! A job keeps the agent that it was submitted with, so an old agent must work with a new node and relay. Every
//! serialized name here is therefore fixed. Where the Rust name differs, `serde(rename)` holds the released one.

pub(crate) mod frames;
pub(crate) mod gang;
pub(crate) mod images;
pub(crate) mod inputs;
pub(crate) mod job;
pub(crate) mod job_settings;
pub(crate) mod logs;
pub(crate) mod pod_folder;
pub(crate) mod records;
pub(crate) mod requests;
pub(crate) mod session;
pub(crate) mod tunnel;

/// The first argument that starts the program in each of its hidden modes.
pub(crate) mod mode {
    pub(crate) const RELAY: &str = "slurm-relay";
    pub(crate) const JOB: &str = "slurm-job";
    pub(crate) const GANG: &str = "slurm-gang";
    pub(crate) const MEMBER: &str = "slurm-member";
    pub(crate) const MEMBER_CLEANUP: &str = "slurm-member-cleanup";
    pub(crate) const AGENT: &str = "slurm-agent";
    pub(crate) const BRIDGE: &str = "slurm-bridge";
}
