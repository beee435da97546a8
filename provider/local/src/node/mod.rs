//! What runs in the node's own process, which has async threads and runs no code after a fork.

pub(crate) mod backend;
mod cdi;
mod cluster_network;
pub(crate) mod cni;
pub(crate) mod container_config;
mod devices;
pub(crate) mod dial;
mod disk_usage;
pub(crate) mod exec;
mod folders;
pub(crate) mod host;
pub(crate) mod host_info;
pub(crate) mod inspect;
pub(crate) mod logs;
pub(crate) mod pod;
pub(crate) mod policy;
pub(crate) mod process;
mod resize;
pub(crate) mod sandbox;
mod seccomp_profile;
pub(crate) mod second_user;
pub(crate) mod settings;
pub(crate) mod shared_network;
pub(crate) mod spawner;
pub(crate) mod stop_signal;
mod teardown;
pub(crate) mod volumes;
