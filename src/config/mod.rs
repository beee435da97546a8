//! What users configure: settings files, durations, and the [`Setup`] that a backend is opened with.

pub(crate) mod account;
pub(crate) mod duration;
pub(crate) mod settings;
mod setup;

pub use self::setup::Setup;
