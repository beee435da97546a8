//! An Outrigger backend that runs OCI containers with no daemon, as root or not.
//!
//! [`Local`] lives in the node. Each pod is held by a shim, a small process that outlives the node, so a program that
//! uses this crate must call [`dispatch`] first in its `main`.

mod backend;
mod cgroup;
mod cni;
mod examine;
mod launch;
mod logs;
mod machine;
mod plan;
mod pod;
mod policy;
mod procfs;
mod protocol;
mod sandbox;
mod seccomp;
mod settings;
mod shim;
mod spawner;
mod state;
mod streams;
mod sys;
mod tree;
mod volumes;
mod wire;

pub use backend::Local;
pub use examine::{Means, examine};
pub use settings::{Network, Settings};
pub use spawner::dispatch;

/// Runs file system work off the async threads.
async fn blocking<T: Send + 'static, E: Into<outrigger_contract::Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> outrigger_contract::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?.map_err(Into::into)
}
