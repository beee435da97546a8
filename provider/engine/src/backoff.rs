//! Exponential back-off.

use std::time::Duration;

/// A delay that doubles with each failure in a row.
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// The kubelet's, for restarts and pulls.
    pub(crate) const KUBELET: Self = Self { first: Duration::from_secs(10), longest: Duration::from_secs(300) };
    /// For calls to the backend and for volumes.
    pub(crate) const RETRY: Self = Self { first: Duration::from_millis(500), longest: Duration::from_secs(30) };

    /// Zero before the first failure.
    pub(crate) fn after(&self, failures: u8) -> Duration {
        let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
        self.first.saturating_mul(2u32.saturating_pow(doublings.into())).min(self.longest)
    }

    /// Counts one more failure, and gives the delay that follows it.
    pub(crate) fn next(&self, failures: &mut u8) -> Duration {
        *failures = failures.saturating_add(1);
        self.after(*failures)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::go_duration;

    #[test]
    fn back_off_doubles_up_to_its_limit() {
        let delays = [0, 1, 2, 5, 6, u8::MAX].map(|failures| go_duration(Backoff::KUBELET.after(failures)));
        assert_eq!(delays, ["0s", "10s", "20s", "2m40s", "5m0s", "5m0s"]);
    }
}
