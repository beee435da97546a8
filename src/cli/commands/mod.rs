//! One module for each command.

pub(super) mod completion;
pub(super) mod dev;
pub(super) mod doctor;
pub(super) mod failover;
pub(super) mod gateway;
#[cfg(feature = "local")]
pub(super) mod image;
pub(super) mod join;
pub(super) mod man_pages;
pub(super) mod node;
pub(super) mod reset;
pub(super) mod run;
pub(super) mod status;
pub(super) mod token;
