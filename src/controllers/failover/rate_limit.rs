//! The cap on the rate of deletions.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// Allows at most `limit` deletions in any window of time.
pub(super) struct RateLimit {
    limit: usize,
    window: Duration,
    times: VecDeque<Instant>,
}

impl RateLimit {
    pub(super) fn new(limit: usize, window: Duration) -> Self {
        Self { limit, window, times: VecDeque::new() }
    }

    pub(super) fn allows(&mut self, now: Instant) -> bool {
        while self.times.pop_front_if(|at| now.duration_since(*at) >= self.window).is_some() {}
        self.times.len() < self.limit
    }

    pub(super) fn record(&mut self, now: Instant) {
        self.times.push_back(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_window_holds_more_than_the_cap() {
        let (mut rate_limit, start) = (RateLimit::new(2, Duration::from_secs(60)), Instant::now());
        let times = [0, 10, 20, 59, 60, 61, 70, 200, 200, 200].into_iter().filter(|&second| {
            let now = start + Duration::from_secs(second);
            rate_limit.allows(now).then(|| rate_limit.record(now)).is_some()
        });
        assert_eq!(times.collect::<Vec<_>>(), [0, 10, 60, 70, 200, 200]);
    }
}
