//! When the node gives up on a run: it takes too long, or its image cannot be had.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use outrigger_contract::{Cause, ContainerState, PodReport};
use tokio::time::Instant;

use super::report::TIMED_OUT;
use crate::config::duration;
use crate::pods::{Now, later};

pub(super) const ANNOTATION: &str = "outrigger/timeout";

/// The annotation's duration, which may also be a number of seconds.
pub(super) fn timeout(annotation: &str) -> Result<Duration, String> {
    let text = annotation.trim();
    let read = duration::parse(text).or_else(|_| duration::parse(&format!("{text}s"))).ok();
    read.filter(|timeout| !timeout.is_zero()).ok_or_else(|| {
        format!("The annotation {ANNOTATION} is ignored: \"{text:.64}\" is not a duration such as 90s or 1h30m")
    })
}

#[derive(Clone, Copy)]
pub(super) struct TimeLimit {
    pub(super) started: Instant,
    pub(super) lifetime: Duration,
}

impl TimeLimit {
    pub(super) fn deadline(self) -> Instant {
        later(self.started, self.lifetime)
    }

    /// Once the time is up: why the pod fails, unless its containers had ended by the time that is returned.
    pub(super) fn failure(self, now: Now) -> Option<(Cause, Timestamp)> {
        let lifetime = SignedDuration::try_from(self.lifetime).ok().filter(|_| self.deadline() <= now.instant)?;
        let message = format!("The pod ran longer than its limit of {lifetime:#}");
        Some((Cause::new(TIMED_OUT, message), now.wall_of(self.deadline())))
    }
}

/// Why a container of `required` will never have its image.
pub(super) fn permanent_image_failure(report: &PodReport, required: impl Fn(&str) -> bool, tries: u8) -> Option<Cause> {
    report.containers.iter().filter(|container| required(&container.name)).find_map(|container| {
        let ContainerState::Waiting(Some(Cause { reason, message })) = &container.state else { return None };
        let reason = match &**reason {
            "InvalidImageName" | "ErrImageNeverPull" => reason,
            _ if container.failed_pulls >= u32::from(tries) => "ErrImagePull",
            _ => return None,
        };
        Some(Cause::new(reason, format!("Container {} has no image: {message}", container.name)))
    })
}

#[cfg(test)]
mod tests {
    use outrigger_contract::ContainerReport;

    use super::*;

    #[test]
    fn a_timeout_is_a_duration_or_seconds() {
        assert_eq!(["90", " 1m30s"].map(timeout), [Ok(Duration::from_secs(90)), Ok(Duration::from_secs(90))]);
        assert!(["0", "-5", "soon", ""].map(timeout).iter().all(Result::is_err));
    }

    #[test]
    fn a_step_of_the_wall_clock_does_not_move_a_time_limit() {
        let limit = TimeLimit { started: Now::at(10).instant, lifetime: Duration::from_secs(90) };
        for step in [3600, -3600] {
            assert_eq!(limit.failure(Now::at(99).stepped(step)), None);
            let cause = Cause::new(TIMED_OUT, "The pod ran longer than its limit of 1m 30s");
            assert_eq!(limit.failure(Now::at(101).stepped(step)), Some((cause, Now::at(100).stepped(step).wall)));
        }
    }

    #[test]
    fn pulls_get_their_tries_and_a_bad_name_gets_none() {
        let failure = |reason, failed_pulls, required: bool| {
            let mut report = PodReport::default();
            report.containers =
                vec![ContainerReport::new("main", ContainerState::Waiting(Some(Cause::new(reason, ""))))];
            report.containers[0].failed_pulls = failed_pulls;
            permanent_image_failure(&report, |_| required, 3).map(|cause| cause.reason.to_string())
        };
        assert_eq!(failure("ImagePullBackOff", 2, true), None);
        assert_eq!(failure("ImagePullBackOff", 3, true).as_deref(), Some("ErrImagePull"));
        assert_eq!(failure("InvalidImageName", 0, true).as_deref(), Some("InvalidImageName"));
        assert_eq!(failure("InvalidImageName", 0, false), None);
    }
}
