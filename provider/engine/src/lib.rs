//! A pod's life, as on a kubelet, for any container runtime.

mod files;
pub mod kit;
mod resolve;

pub use files::write_files;
