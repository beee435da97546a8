//! The machine's idea of time: a steady count that a change of the wall clock cannot move.

use std::ops::{Add, Sub};
use std::time::Duration;

use outrigger_contract::Timestamp;

/// Milliseconds since some moment that the caller chose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(i64);

impl Add<Duration> for Tick {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

/// Zero if `earlier` is the later one.
impl Sub for Tick {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

/// One moment on both clocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub(crate) tick: Tick,
    pub(crate) wall: Timestamp,
}

impl Now {
    /// When `time` of the wall clock comes, or came.
    pub(crate) fn tick_of(self, time: Timestamp) -> Tick {
        Tick(self.tick.0.saturating_add(time.as_millisecond() - self.wall.as_millisecond()))
    }
}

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

/// A number of seconds from a pod's spec. Less than none is none.
pub(crate) fn seconds(count: impl Into<i64>) -> Duration {
    Duration::from_secs(count.into().try_into().unwrap_or(0))
}

/// Spells `span` as Go does, since the kubelet's messages do: `250ms`, `1.5s`, `2m40s`.
pub(crate) fn spell(span: Duration) -> String {
    let millis = span.as_millis();
    let (minutes, rest) = (millis / 60_000, (millis % 60_000) as f64 / 1000.0);
    match millis {
        1..1000 => format!("{millis}ms"),
        0 | 1000..60_000 => format!("{rest}s"),
        60_000..3_600_000 => format!("{minutes}m{rest}s"),
        _ => format!("{}h{}m{rest}s", minutes / 60, minutes % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn back_off_doubles_up_to_its_limit() {
        let delays = [0, 1, 2, 5, 6, u8::MAX].map(|failures| spell(Backoff::KUBELET.after(failures)));
        assert_eq!(delays, ["0s", "10s", "20s", "2m40s", "5m0s", "5m0s"]);
    }

    #[test]
    fn spans_are_spelled_as_in_go() {
        let spelled = [250, 1500, 3_723_000].map(|millis| spell(Duration::from_millis(millis)));
        assert_eq!(spelled, ["250ms", "1.5s", "1h2m3s"]);
    }

    #[test]
    fn absurd_spans_saturate() {
        assert!(Tick::default() + seconds(i64::MAX) + seconds(1) > Tick::default());
        assert_eq!(seconds(-1), Duration::ZERO);
    }
}
