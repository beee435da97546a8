//! A value that a watch keeps current.

use std::time::Duration;

use outrigger_contract::{Error, Result};
use tokio::sync::watch;

/// How long a read waits for the watch's first value.
pub(super) const FIRST_VALUE_TIMEOUT: Duration = Duration::from_secs(5);

/// What a watch has told so far.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Cached<T> {
    /// Nothing yet; holds the last failure.
    Unknown(Option<String>),
    Value(T),
}

impl<T> Cached<T> {
    /// A value that was known stays good through a failure.
    pub(super) fn note_failure(&mut self, error: String) {
        if let Self::Unknown(last) = self {
            *last = Some(error);
        }
    }
}

/// Reads a watched value, waiting a while for the first.
pub(super) async fn read<T, R>(
    mut watched: watch::Receiver<Cached<T>>,
    what: &str,
    pick: impl FnOnce(&T) -> R,
) -> Result<R> {
    let first = async { watched.wait_for(|state| matches!(state, Cached::Value(_))).await.is_ok() };
    let _ = tokio::time::timeout(FIRST_VALUE_TIMEOUT, first).await;
    match &*watched.borrow() {
        Cached::Value(value) => Ok(pick(value)),
        Cached::Unknown(error) => {
            let cause = error.as_deref().unwrap_or("the API server has not answered yet");
            Err(Error::retry(format!("failed to fetch {what}: {cause}")))
        }
    }
}
