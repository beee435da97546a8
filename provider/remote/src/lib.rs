//! A backend that runs each pod in a namespace of another cluster, with a tenant's rights. See `docs/remote.md`.
//!
//! "Home" is the node's own cluster. The backend stores nothing: a finalizer keeps each remote pod until home has its result.

mod backend;
mod capacity;
mod cluster;
mod copies;
mod doctor;
mod exec;
mod logs;
mod names;
mod pod_task;
mod port_forward;
mod remote_pod;
mod removal;
mod settings;
mod translate;
mod usage;
mod watch;

pub use backend::Remote;
pub use settings::Settings;
