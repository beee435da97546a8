//! Pauses between tries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Jittered pauses that double up to a cap, without end.
pub(crate) struct Backoff {
    builder: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        // Jitter adds up to as much again, hence the halves.
        let builder = ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(longest / 2);
        let builder = builder.with_jitter().without_max_times();
        Self { builder, pauses: builder.build() }
    }

    /// For the API server: quick at first, since its authorizer learns of a new pod a moment after the node does, and
    /// never long, so that the node catches up soon after an outage.
    pub(crate) fn api() -> Self {
        Self::new(Duration::from_millis(20), Duration::from_secs(5))
    }

    /// For calls to the backend.
    pub(crate) fn backend() -> Self {
        Self::new(Duration::from_millis(500), Duration::from_secs(30))
    }

    pub(crate) fn next(&mut self) -> Duration {
        self.pauses.next().unwrap_or(Duration::from_secs(1))
    }

    pub(crate) async fn pause(&mut self) {
        tokio::time::sleep(self.next()).await;
    }

    pub(crate) fn reset(&mut self) {
        self.pauses = self.builder.build();
    }
}
