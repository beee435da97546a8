//! The cap on the rate of deletions.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::pods::Now;

pub(super) const WINDOW: Duration = Duration::from_secs(60);
/// The API server cuts its times to whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);

/// Allows at most `limit` deletions in any [`WINDOW`].
pub(super) struct RateLimit {
    limit: usize,
    /// When each recent deletion stops counting.
    expiries: Vec<Instant>,
}

impl RateLimit {
    /// Counts the deletions that earlier processes made at `times`. None counts as later than now.
    pub(super) fn after(limit: usize, times: impl IntoIterator<Item = Timestamp>, now: Now) -> Self {
        let expiry = |time| (now.instant_of(time) + ROUNDING).min(now.instant) + WINDOW;
        Self { limit, expiries: times.into_iter().map(expiry).collect() }
    }

    /// For when earlier deletions are unknown: it allows none until they have all stopped counting.
    pub(super) fn exhausted(limit: usize, now: Now) -> Self {
        Self::after(limit, std::iter::repeat_n(now.wall, limit), now)
    }

    pub(super) fn allows(&mut self, now: Instant) -> bool {
        self.expiries.retain(|expiry| now < *expiry);
        self.expiries.len() < self.limit
    }

    pub(super) fn record(&mut self, now: Instant) {
        self.expiries.push(now + WINDOW);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Those of `seconds` at which a deletion is allowed.
    fn allowed(mut rate_limit: RateLimit, seconds: &[i64]) -> Vec<i64> {
        let delete = |second: &i64| {
            let now = Now::at(*second).instant;
            rate_limit.allows(now).then(|| rate_limit.record(now)).is_some()
        };
        seconds.iter().copied().filter(delete).collect()
    }

    #[test]
    fn no_window_holds_more_than_the_cap() {
        let rate_limit = RateLimit::after(2, [], Now::at(0));
        assert_eq!(allowed(rate_limit, &[0, 10, 20, 59, 60, 61, 70, 200, 200, 200]), [0, 10, 60, 70, 200, 200]);
    }

    #[test]
    fn an_earlier_process_s_deletions_count() {
        let rate_limit = RateLimit::after(2, [80, 10].map(|second| Now::at(second).wall), Now::at(100));
        assert_eq!(allowed(rate_limit, &[100, 101, 140, 141, 142]), [100, 141]);
    }

    #[test]
    fn unknown_deletions_and_those_from_a_clock_that_is_ahead_count_for_one_window() {
        let now = Now::at(100);
        for rate_limit in [RateLimit::exhausted(1, now), RateLimit::after(1, [Timestamp::MAX], now)] {
            assert_eq!(allowed(rate_limit, &[100, 159, 160]), [160]);
        }
    }
}
