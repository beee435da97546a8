//! A pod's life, as on a kubelet, for any container runtime.

mod check;
mod driver;
mod engine;
mod files;
pub mod kit;
mod machine;
mod polled;
mod resolve;
#[cfg(test)]
mod tests;

pub use engine::Engine;
pub use files::write_files;
pub use polled::Poller;
// For the Slurm backend alone, and no part of the interface.
#[doc(hidden)]
pub use resolve::ask_for_inputs;
