//! An Outrigger backend that runs OCI containers with no daemon.

mod cni;
mod logs;
mod seccomp;
