//! OCI images pulled and unpacked into a store that processes share.
//!
//! [`Store`] is the entry point. It needs no daemon and no root, and hands out layers that overlayfs can stack.

mod access;
pub mod blobs;
mod credentials;
mod digest;
mod disk;
#[cfg(test)]
mod fixtures;
mod gc;
mod import;
pub mod json;
mod layers;
mod listing;
mod manifest;
mod name;
mod pull;
mod registry;
mod settings;
mod store;
mod unpack;

pub use listing::StoredImage;
pub use settings::Settings;
pub use store::{Checkout, Store};
pub use unpack::Owners;
