//! The stages of starting a container: image, configuration, and the call to the runtime.

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{AttemptId, Cause, ContainerSpec, Error, ErrorKind, Exit, Image, Result, Timestamp};

use super::actions::{CancelGroup, Operation};
use super::container::{Container, LatestAttempt, RunningAttempt, StartFailure, State};
use super::image_pull::ImageResult;
use super::step::Step;
use crate::backoff::Backoff;
use crate::revisions::Revision;
use crate::time::Tick;

/// How often a missing image or a bad configuration is checked again.
pub(super) const RECHECK_INTERVAL: Duration = Duration::from_secs(10);
/// How long an error such as `ErrImagePull` shows before its back-off takes its place.
pub(super) const ERROR_SHOWN_FOR: Duration = Duration::from_secs(5);
/// An image that was looked up early is looked up again after this long: it may have been removed, or its tag moved.
const IMAGE_RESULT_TTL: Duration = Duration::from_secs(10);

/// How far a container's start has got.
///
/// Its image is pulled while the sandbox is created and earlier containers start. Events and status are held back until
/// the container may start, so the pod looks as it would on a kubelet.
pub(super) enum Creation {
    /// Starts over at `until`, or when the image changes.
    Waiting {
        until: Option<Tick>,
    },
    ConfigFailed {
        until: Tick,
    },
    PullFailed {
        shown_until: Tick,
        until: Tick,
    },
    StartFailed {
        shown_until: Tick,
        then: Cause,
        until: Tick,
    },
    Inspecting,
    Pulling {
        since: Tick,
        announced: bool,
    },
    ImageChecked {
        image_result: ImageResult,
        at: Tick,
    },
    /// `outdated`: an input has changed since it began.
    Configuring {
        outdated: bool,
    },
    Starting {
        image: Arc<str>,
        image_id: Arc<str>,
    },
}

/// Whose processes an ephemeral container shares.
pub(super) enum Target {
    None,
    Running(AttemptId),
    NotRunning,
}

pub(super) enum SandboxHealth {
    Intact,
    Lost,
}

impl Creation {
    pub(super) fn is_under_way(&self) -> bool {
        !matches!(
            self,
            Self::Waiting { .. } | Self::ConfigFailed { .. } | Self::PullFailed { .. } | Self::StartFailed { .. }
        )
    }
}

impl Container {
    pub(super) fn set_creation(&mut self, creation: Creation) {
        self.state = State::Creating(Box::new(creation));
    }

    pub(super) fn creation(&mut self) -> Option<&mut Creation> {
        if let State::Creating(creation) = &mut self.state { Some(creation) } else { None }
    }

    /// Cancels the creation, unless the runtime has already been asked to start the container.
    pub(super) fn cancel_creation(&mut self, step: &mut Step) {
        if self.creation().is_some() && !self.is_alive() {
            self.state = State::Idle;
            self.cancel(CancelGroup::Creation, step);
        }
    }

    pub(super) fn inputs_changed(&mut self) {
        match self.creation() {
            Some(Creation::ConfigFailed { until }) => *until = Tick::default(),
            Some(Creation::Configuring { outdated }) => *outdated = true,
            _ => {}
        }
    }

    pub(super) fn advance_creation(&mut self, may_start: bool, target: Target, step: &mut Step) {
        match self.creation() {
            Some(Creation::Pulling { announced: announced @ false, .. }) if may_start => {
                *announced = true;
                self.announce_pull(step);
            }
            Some(Creation::ImageChecked { at, .. }) if may_start && step.now.tick - *at > IMAGE_RESULT_TTL => {
                self.inspect(step)
            }
            Some(Creation::ImageChecked { image_result, .. }) if may_start => {
                let image_result = std::mem::replace(image_result, ImageResult::Absent);
                if let Some(image) = self.report_image(image_result, step) {
                    self.use_image(image, target, step);
                }
            }
            _ => {}
        }
        if let Some(&mut Creation::PullFailed { shown_until, until }) = self.creation()
            && step.is_due(shown_until)
        {
            self.back_off_pull(until, step);
        }
        if let Some(Creation::StartFailed { shown_until, then, until }) = self.creation()
            && step.is_due(*shown_until)
        {
            let until = Some(*until);
            self.waiting_cause = Some(Box::new(then.clone()));
            self.set_creation(Creation::Waiting { until });
        }
        if let Some(&mut (Creation::Waiting { until: Some(until) } | Creation::ConfigFailed { until })) =
            self.creation()
            && step.is_due(until)
        {
            self.inspect(step);
        }
    }

    fn use_image(&mut self, image: Box<Image>, target: Target, step: &mut Step) {
        let Some(volume) = self.image_volumes().find(|volume| volume.id.is_none()) else {
            return self.configure(image, target, step);
        };
        volume.id = Some(image.id);
        self.inspect(step);
    }

    fn configure(&mut self, image: Box<Image>, target: Target, step: &mut Step) {
        let volume_images = self.image_volumes().filter_map(|it| Some((it.name.clone(), it.id.take()?))).collect();
        self.set_creation(Creation::Configuring { outdated: false });
        let target = match target {
            Target::None => None,
            Target::Running(attempt) => Some(attempt),
            Target::NotRunning => {
                let error = Error::retry("the container that targetContainerName names is not running");
                return self.handle_configured(Err(error), None, step);
            }
        };
        self.begin(Operation::Configure { image, volume_images, target }, step);
    }

    pub(super) fn handle_configured(
        &mut self,
        result: Result<Box<ContainerSpec>>,
        revision: Option<Revision>,
        step: &mut Step,
    ) {
        let Some(&mut Creation::Configuring { outdated }) = self.creation() else { return };
        match result {
            Ok(spec) => {
                self.set_creation(Creation::Starting {
                    image: self.spec.image.clone(),
                    image_id: spec.image.id.clone(),
                });
                self.begin(Operation::Start(spec, self.revision(revision)), step);
            }
            Err(error) => {
                self.fail_creation(error.reason().unwrap_or("CreateContainerConfigError"), &error, step);
                self.set_creation(Creation::ConfigFailed {
                    until: step.now.tick + if outdated { Duration::ZERO } else { RECHECK_INTERVAL },
                });
            }
        }
    }

    fn fail_creation(&mut self, reason: &str, error: &Error, step: &mut Step) {
        self.warning_event("Failed", format!("Error: {error}"), step);
        self.waiting_cause = Some(Box::new(Cause::new(reason, error.to_string())));
    }

    pub(super) fn handle_started(
        &mut self,
        result: Result<Timestamp>,
        pod_is_terminating: bool,
        step: &mut Step,
    ) -> SandboxHealth {
        let number = self.attempt().number;
        let Some(Creation::Starting { image, image_id }) = self.creation() else { return SandboxHealth::Intact };
        let latest = LatestAttempt { number, image: image.clone(), image_id: Some(image_id.clone()) };
        self.state = State::Idle;
        match result {
            Ok(since) => {
                self.record_attempt(latest, step);
                self.begin_running(since, pod_is_terminating, step);
            }
            Err(error) if error.kind() == ErrorKind::Rejected => {
                self.record_attempt(latest, step);
                self.start_failure = Some(StartFailure::Program);
                self.warning_event("Failed", format!("Error: {error}"), step);
                self.record_exit(Box::new(Exit::start_error(error.to_string(), step.now.wall)), step);
            }
            Err(error) if error.kind() == ErrorKind::NotFound => return SandboxHealth::Lost,
            Err(error) => {
                self.fail_creation(error.reason().unwrap_or("CreateContainerError"), &error, step);
                let until = step.now.tick + Backoff::RETRY.next(&mut self.failed_starts);
                self.set_creation(Creation::Waiting { until: Some(until) });
            }
        }
        SandboxHealth::Intact
    }

    fn record_attempt(&mut self, attempt: LatestAttempt, step: &mut Step) {
        // On a kubelet, the first restart does not add to the back-off if the kubelet stopped the container itself.
        let keeps_backoff = self.restart_required && self.earlier_exit.is_none();
        if self.latest.replace(attempt).is_some() && !keeps_backoff {
            self.recent_restarts = self.recent_restarts.saturating_add(1);
        }
        (self.waiting_cause, self.restart_required, self.start_failure, self.failed_starts) = (None, false, None, 0);
        self.normal_event("Created", format!("Created container: {}", self.spec.name), step);
    }

    fn begin_running(&mut self, since: Timestamp, pod_is_terminating: bool, step: &mut Step) {
        let hook = self.spec.extras.as_ref().and_then(|extras| extras.post_start.clone());
        self.state = State::Running(RunningAttempt {
            in_post_start: hook.is_some(),
            ..RunningAttempt::new(since, step.now.tick)
        });
        self.normal_event("Started", format!("Started container {}", self.spec.name), step);
        self.await_exit(step);
        match hook {
            _ if pod_is_terminating => {}
            Some(hook) => self.begin(Operation::Hook(hook), step),
            None => self.start_probes(step),
        }
    }
}
