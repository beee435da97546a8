//! System calls, cgroups and `/proc`, for any of the processes.

#![expect(
    clippy::disallowed_methods,
    reason = "/proc and cgroup files are not on a disk, and the node does the rest through `blocking`"
)]

pub(crate) mod cgroup;
pub(crate) mod cpu_budget;
pub(crate) mod ids;
pub(crate) mod listeners;
pub(crate) mod netlink;
pub(crate) mod packet_socket;
pub(crate) mod paths;
pub(crate) mod pids;
pub(crate) mod pod_users;
pub(crate) mod process_group;
pub(crate) mod procfs;
pub(crate) mod seccomp;
pub(crate) mod sys;
