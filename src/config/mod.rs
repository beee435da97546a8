//! Reads what users write: settings files and durations.

pub(crate) mod duration;
pub(crate) mod settings;
