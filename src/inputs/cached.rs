//! A value that a watch keeps current.

use std::time::Duration;

use outrigger_contract::{Error, Result};
use tokio::sync::watch;
use tokio::time::Instant;

/// How long a read waits for the watch's first value.
pub(super) const FIRST_VALUE_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether the readers of a watch that `began` then still wait for its first value, which so needs no notification.
pub(super) fn is_awaited(began: Instant) -> bool {
    began.elapsed() < FIRST_VALUE_TIMEOUT / 2
}

/// What a watch has told so far.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Cached<T> {
    /// Nothing yet; holds the last failure.
    Unknown(Option<Error>),
    Value(T),
}

impl<T> Cached<T> {
    /// A value that was known stays good through a failure.
    pub(super) fn note_failure(&mut self, error: Error) {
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
        Cached::Unknown(Some(error)) => {
            Err(Error::retry(format!("failed to fetch {what}: {error}")).with_source(error.clone()))
        }
        Cached::Unknown(None) => {
            Err(Error::retry(format!("failed to fetch {what}: the API server has not answered yet")))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_read_fails_with_the_cause_of_the_watch_s_failure() {
        let failure = Error::retry("refused").with_source(io::Error::from(io::ErrorKind::ConnectionRefused));
        let (_publisher, watched) = watch::channel(Cached::<()>::Unknown(Some(failure)));
        let error = anyhow::Error::from(read(watched, "it", |()| ()).await.unwrap_err());
        assert_eq!(error.to_string(), "failed to fetch it: refused");
        assert!(error.root_cause().is::<io::Error>());
    }
}
