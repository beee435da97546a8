//! What the node and a shim share: their messages, and the files that one writes and the other reads.

pub(crate) mod log_files;
pub(crate) mod messages;
pub(crate) mod records;
mod reserved;
pub(crate) mod wire;

pub(crate) use messages::*;
