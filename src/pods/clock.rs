//! Deadlines are kept on the monotonic clock, so that setting the wall clock neither cuts nor stretches them.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

/// Times further away than this are cut to it, so that no sum overflows.
const MAX_DISTANCE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// One moment on both clocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub(crate) instant: Instant,
    pub(crate) wall: Timestamp,
}

impl Now {
    pub(crate) fn read() -> Self {
        Self { instant: Instant::now(), wall: Timestamp::now() }
    }

    /// Converts a time from outside the process. Keep the result: it holds when the wall clock is set later.
    pub(crate) fn instant_of(self, time: Timestamp) -> Instant {
        let distance = time.duration_since(self.wall);
        match distance.is_negative() {
            true => self.instant.checked_sub(distance.unsigned_abs()).unwrap_or(self.instant),
            false => later(self.instant, distance.unsigned_abs()),
        }
    }

    /// What the wall clock shows at `instant`, as it is set now.
    pub(crate) fn wall_of(self, instant: Instant) -> Timestamp {
        match instant.checked_duration_since(self.instant) {
            Some(ahead) => self.wall.checked_add(ahead).unwrap_or(Timestamp::MAX),
            None => self.wall.checked_sub(self.instant - instant).unwrap_or(Timestamp::MIN),
        }
    }
}

pub(crate) fn later(at: Instant, by: Duration) -> Instant {
    at + by.min(MAX_DISTANCE)
}

/// Waits until `at`, or without end.
pub(crate) async fn sleep_until(at: Option<Instant>) {
    match at {
        Some(at) => tokio::time::sleep_until(at).await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
impl Now {
    /// `second` on both clocks, which begin together at the Unix epoch.
    pub(crate) fn at(second: i64) -> Self {
        static EPOCH: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
        let wall = Timestamp::from_second(second).unwrap();
        Self { instant: *EPOCH + Duration::from_secs(second.try_into().unwrap()), wall }
    }

    /// The same moment, with the wall clock set forward or back.
    pub(crate) fn stepped(self, seconds: i64) -> Self {
        Self { wall: self.wall + jiff::SignedDuration::from_secs(seconds), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_before_and_after_now_convert_both_ways() {
        for other in [3, 10, 17].map(Now::at) {
            assert_eq!(Now::at(10).instant_of(other.wall), other.instant);
            assert_eq!(Now::at(10).stepped(60).wall_of(other.instant), other.stepped(60).wall);
        }
    }

    #[test]
    fn extreme_times_do_not_overflow() {
        let now = Now::at(0);
        assert!(now.instant_of(Timestamp::MIN) <= now.instant);
        assert!(later(now.instant_of(Timestamp::MAX), Duration::MAX) > now.instant);
    }
}
