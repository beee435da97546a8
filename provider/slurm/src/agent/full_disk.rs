//! Waits for a full disk or quota, which often passes, instead of failing the pod.

use std::io::{self, ErrorKind};
use std::time::Duration;

use outrigger_contract::{Error, Result};
use tokio::time::{Instant, sleep};

/// How long a job holds its allocation for a write that keeps failing.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(30 * 60);
pub(super) const RETRY_PAUSE: Duration = Duration::from_secs(2);

fn is_full(error: &Error) -> bool {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let mut kinds = causes.filter_map(|cause| cause.downcast_ref().map(io::Error::kind));
    kinds.any(|kind| matches!(kind, ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

/// Repeats `work` while it fails for lack of space, for at most [`MAX_WAIT`].
pub(super) async fn retry<T>(mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match work().await {
            Err(error) if is_full(&error) && began.elapsed() < MAX_WAIT => sleep(RETRY_PAUSE).await,
            done => return done,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_lack_of_space_is_waited_for_and_not_for_ever() {
        for (kind, waited) in [(ErrorKind::QuotaExceeded, MAX_WAIT), (ErrorKind::NotFound, Duration::ZERO)] {
            let began = Instant::now();
            assert!(retry::<()>(async || Err(io::Error::from(kind).into())).await.is_err());
            assert_eq!(began.elapsed(), waited);
        }
    }
}
