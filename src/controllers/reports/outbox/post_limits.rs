//! Limits the posts to the receiver, so that those of one pod cannot use up what the others need.

use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

/// Posts that begin at a time, for first tries and again for retries.
const MAX_STARTING: usize = 4;
/// A post that takes longer is slow. It lets the next one begin, and goes on.
const SLOW_AFTER: Duration = Duration::from_millis(100);
/// A post that fails at once delays the next this long, which bounds the rate of failures however many reports wait.
const FAILURE_PAUSE: Duration = Duration::from_millis(250);
/// Posts in flight, each on a connection of its own.
pub(super) const MAX_IN_FLIGHT: usize = 128;
/// Those among them that repeat a slow failure. With more, a receiver that is merely slow would never catch up.
pub(super) const MAX_SLOW_RETRIES: usize = 4;

/// How the last post of a report has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Failure {
    Quick,
    Slow,
}

pub(super) struct PostLimits {
    first_tries: Semaphore,
    retries: Semaphore,
    slow_retries: Semaphore,
    in_flight: Semaphore,
}

impl PostLimits {
    pub(super) fn new() -> Self {
        Self {
            first_tries: Semaphore::new(MAX_STARTING),
            retries: Semaphore::new(MAX_STARTING),
            slow_retries: Semaphore::new(MAX_SLOW_RETRIES),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
        }
    }

    /// Runs `post` when the limits allow. It says whether it has succeeded.
    pub(super) async fn run<F: Future<Output = bool>>(
        &self,
        last: Option<Failure>,
        post: impl FnOnce() -> F,
    ) -> Result<(), Failure> {
        let _slow_retry = if last == Some(Failure::Slow) { self.slow_retries.acquire().await.ok() } else { None };
        let starting = if last.is_some() { &self.retries } else { &self.first_tries }.acquire().await;
        let _in_flight = self.in_flight.acquire().await;
        // Boxed only now, so that a report that waits takes little memory.
        let mut post = Box::pin(post());
        match timeout(SLOW_AFTER, &mut post).await {
            Ok(true) => Ok(()),
            Ok(false) => {
                sleep(FAILURE_PAUSE).await;
                Err(Failure::Quick)
            }
            Err(_) => {
                drop(starting);
                post.await.then_some(()).ok_or(Failure::Slow)
            }
        }
    }
}
