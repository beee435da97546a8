//! The cap on the rate of deletions.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// Allows at most so many acts in any window of time.
pub(super) struct Pace {
    most: usize,
    window: Duration,
    acts: VecDeque<Instant>,
}

impl Pace {
    pub(super) fn new(most: usize, window: Duration) -> Self {
        Self { most, window, acts: VecDeque::new() }
    }

    pub(super) fn allows(&mut self, now: Instant) -> bool {
        while self.acts.pop_front_if(|at| now.duration_since(*at) >= self.window).is_some() {}
        self.acts.len() < self.most
    }

    pub(super) fn spend(&mut self, now: Instant) {
        self.acts.push_back(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_window_holds_more_than_the_cap() {
        let (mut pace, start) = (Pace::new(2, Duration::from_secs(60)), Instant::now());
        let acts = [0, 10, 20, 59, 60, 61, 70, 200, 200, 200].into_iter().filter(|&second| {
            let now = start + Duration::from_secs(second);
            pace.allows(now).then(|| pace.spend(now)).is_some()
        });
        assert_eq!(acts.collect::<Vec<_>>(), [0, 10, 60, 70, 200, 200]);
    }
}
