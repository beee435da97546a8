//! File helpers that Outrigger's crates share.
//!
//! Those that touch the file system block, so async code calls them through [`blocking`].

#![expect(
    clippy::disallowed_methods,
    reason = "these helpers block by design: async code calls them through `blocking`"
)]

mod atomic;
mod host_path;
mod remove;
mod size;

use std::fmt::Display;
use std::io;

pub use atomic::{Durability, WriteOptions, sync_dir, write_atomic};
pub use host_path::prepare_host_path;
pub use remove::{remove_all_but, remove_tree};
pub use size::{TreeSize, tree_size};

/// Runs file system work off the async threads. If `work` panics, the result is an error.
pub async fn blocking<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<io::Error> + Send + 'static,
{
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

/// Turns "not found" into `None`.
pub fn unless_missing<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Says what was being done when a call failed.
pub trait Context<T> {
    /// Puts `doing` before the error's text. The error keeps its kind.
    fn context(self, doing: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{doing}: {error}"))
        })
    }
}
