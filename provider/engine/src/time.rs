//! Monotonic time, which a change of the wall clock cannot move, and durations as Kubernetes writes them.

use std::ops::{Add, Sub};
use std::time::Duration;

use outrigger_contract::Timestamp;

/// Milliseconds since some moment that the caller chose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(i64);

impl Add<Duration> for Tick {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX)))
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
    /// Converts the wall-clock time of something that has happened. It is never later than now, though a clock that has
    /// been set back, or another machine's, may say so.
    pub(crate) fn tick_of_past(self, time: Timestamp) -> Tick {
        Tick(self.tick.0.saturating_add((time.as_millisecond() - self.wall.as_millisecond()).min(0)))
    }
}

#[cfg(not(test))]
pub(crate) fn wall_clock() -> Timestamp {
    Timestamp::now()
}

/// In tests the wall clock follows tokio's simulated one, so that a stalled process cannot move a deadline.
#[cfg(test)]
pub(crate) fn wall_clock() -> Timestamp {
    thread_local! {
        static ORIGIN: (tokio::time::Instant, Timestamp) = (tokio::time::Instant::now(), Timestamp::now());
    }
    ORIGIN.with(|(instant, wall)| *wall + instant.elapsed() + WALL_CLOCK_STEPS.get())
}

#[cfg(test)]
thread_local! {
    static WALL_CLOCK_STEPS: std::cell::Cell<jiff::SignedDuration> = const { std::cell::Cell::new(jiff::SignedDuration::ZERO) };
}

/// Sets the wall clock of this test forward, or back.
#[cfg(test)]
pub(crate) fn step_wall_clock(seconds: i64) {
    WALL_CLOCK_STEPS.set(WALL_CLOCK_STEPS.get() + jiff::SignedDuration::from_secs(seconds));
}

/// A number of seconds from a pod's spec. A negative one counts as zero.
pub(crate) fn seconds(count: impl Into<i64>) -> Duration {
    Duration::from_secs(count.into().try_into().unwrap_or(0))
}

/// Formats a duration as Go does in the kubelet's messages: `250ms`, `1.5s`, `2m40s`.
pub(crate) fn go_duration(duration: Duration) -> String {
    let millis = duration.as_millis();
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
    fn durations_are_formatted_as_in_go() {
        let formatted = [250, 1500, 3_723_000].map(|millis| go_duration(Duration::from_millis(millis)));
        assert_eq!(formatted, ["250ms", "1.5s", "1h2m3s"]);
    }

    #[test]
    fn huge_durations_saturate() {
        assert!(Tick::default() + seconds(i64::MAX) + seconds(1) > Tick::default());
        assert_eq!(seconds(-1), Duration::ZERO);
    }
}
