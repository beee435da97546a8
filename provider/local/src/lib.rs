//! An Outrigger backend that runs OCI containers with no daemon, as root or not.
//!
//! [`Local`] lives in the node. Each pod is held by a shim, a small process that outlives the node, so a program that
//! uses this crate must call [`dispatch`] first in its `main`.
//!
//! The source is split by process:
//!
//! | Folder | Runs in | May import |
//! |---|---|---|
//! | `node` | The node | `protocol`, `linux` |
//! | `shim` | The spawner (`spawner.rs`), each pod's shim, and after a further fork (`helper.rs`, `launch`) | `protocol`, `linux` |
//! | `protocol` | Both: messages and records | `linux` |
//! | `linux` | Both: system calls, cgroups, `/proc` | |

mod linux;
#[cfg(test)]
mod log_tests;
mod node;
mod protocol;
mod shim;

pub use node::backend::Local;
pub use node::host::allow_absent_security_modules;
pub use node::host_info::{HostInfo, probe_host};
pub use node::inspect::{list_pods, list_volumes, open_images, remove_all_but_volumes};
pub use node::process::{enter_user_namespace, request_delegated_scope};
pub use node::second_user::{last_lines, second_user_event};
pub use node::settings::{Network, Settings, runtime_of_handler};
pub use node::shared_network::SharedNetwork;
pub use shim::spawner::dispatch;

/// What the fuzz targets call.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::node::logs::line::{Decoder, MAX_RECORD_BYTES};
}
