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

/// File system work that the backend `slurm` does too.
pub mod files {
    pub use crate::tree::{remove as remove_tree, unless_missing};
    pub use crate::volumes::host_path;

    /// Runs file system work off the async threads.
    pub async fn blocking<T: Send + 'static>(
        work: impl FnOnce() -> outrigger_contract::Result<T> + Send + 'static,
    ) -> outrigger_contract::Result<T> {
        tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
    }
}
