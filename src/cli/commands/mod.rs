//! The subcommands.

pub(super) mod dev;
pub(super) mod doctor;
#[cfg(feature = "local")]
pub(super) mod image;
pub(super) mod run;
