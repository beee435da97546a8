//! From the decision to start a container to its running: image, configuration, start and postStart.

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{AttemptId, Cause, ContainerSpec, Error, ErrorKind, Exit, Image, Result, Timestamp};

use super::container::{Container, FalseStart, Latest, Run, State};
use super::plan::PullPolicy;
use super::time::{Backoff, Tick, spell};
use super::turn::{Lane, Task, Turn};
use crate::check::Verdict;

/// How often something is looked at again that gives no notice of its changes.
const RECHECK: Duration = Duration::from_secs(10);
/// How long an error such as `ErrImagePull` shows before its back-off takes its place.
pub(super) const ERROR_SHOWN: Duration = Duration::from_secs(5);
/// An image that was fetched ahead of its container's turn may have been collected, or its tag moved, after this long.
const FETCH_KEEPS: Duration = Duration::from_secs(10);

/// The image is fetched while the sandbox is made and earlier containers start, but nothing of that shows until the
/// container's turn has come, so the pod looks as it would on a kubelet.
pub(super) enum Launch {
    /// Begins again at `until`, or with another image.
    Held {
        until: Option<Tick>,
    },
    Misconfigured {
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
    Fetched {
        fetch: Fetch,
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

pub(super) enum Fetch {
    Present(Box<Image>),
    Absent,
    InspectFailed(Error),
    Pulled { result: Result<Box<Image>>, took: Duration, announced: bool },
}

/// Whose processes an ephemeral container shares.
pub(super) enum Target {
    None,
    Running(AttemptId),
    NotRunning,
}

pub(super) enum SandboxIs {
    Sound,
    Lost,
}

impl Launch {
    pub(super) fn is_under_way(&self) -> bool {
        !matches!(
            self,
            Self::Held { .. } | Self::Misconfigured { .. } | Self::PullFailed { .. } | Self::StartFailed { .. }
        )
    }
}

impl Container {
    pub(super) fn enter(&mut self, launch: Launch) {
        self.state = State::Launching(Box::new(launch));
    }

    fn launch(&mut self) -> Option<&mut Launch> {
        if let State::Launching(launch) = &mut self.state { Some(launch) } else { None }
    }

    pub(super) fn inspect(&mut self, turn: &mut Turn) {
        self.enter(Launch::Inspecting);
        self.order(Task::Inspect(self.plan.image.clone()), turn);
    }

    /// Calls off a launch, unless it has reached the point of no return.
    pub(super) fn abandon_launch(&mut self, turn: &mut Turn) {
        if self.launch().is_some() && !self.is_alive() {
            self.state = State::Idle;
            self.cancel(Lane::Launch, turn);
        }
    }

    pub(super) fn reconsider_config(&mut self) {
        match self.launch() {
            Some(Launch::Misconfigured { until }) => *until = Tick::default(),
            Some(Launch::Configuring { outdated }) => *outdated = true,
            _ => {}
        }
    }

    pub(super) fn advance_launch(&mut self, its_turn: bool, target: Target, turn: &mut Turn) {
        match self.launch() {
            Some(Launch::Pulling { announced: announced @ false, .. }) if its_turn => {
                *announced = true;
                self.announce_pull(turn);
            }
            Some(Launch::Fetched { at, .. }) if its_turn && turn.now.tick - *at > FETCH_KEEPS => self.inspect(turn),
            Some(Launch::Fetched { fetch, .. }) if its_turn => {
                let fetch = std::mem::replace(fetch, Fetch::Absent);
                if let Some(image) = self.reveal(fetch, turn) {
                    self.configure(image, target, turn);
                }
            }
            _ => {}
        }
        if let Some(&mut Launch::PullFailed { shown_until, until }) = self.launch()
            && turn.is_due(shown_until)
        {
            self.back_off_pull(until, turn);
        }
        if let Some(Launch::StartFailed { shown_until, then, until }) = self.launch()
            && turn.is_due(*shown_until)
        {
            let until = Some(*until);
            self.trouble = Some(Box::new(then.clone()));
            self.enter(Launch::Held { until });
        }
        if let Some(&mut (Launch::Held { until: Some(until) } | Launch::Misconfigured { until })) = self.launch()
            && turn.is_due(until)
        {
            self.inspect(turn);
        }
    }

    pub(super) fn inspected(&mut self, result: Result<Option<Box<Image>>>, turn: &mut Turn) {
        let fetch = match (result, self.plan.pull) {
            (Err(error), _) => Fetch::InspectFailed(error),
            (Ok(Some(image)), PullPolicy::IfNotPresent | PullPolicy::Never) => Fetch::Present(image),
            (Ok(None), PullPolicy::Never) => Fetch::Absent,
            (Ok(_), _) => {
                self.enter(Launch::Pulling { since: turn.now.tick, announced: false });
                return self.order(Task::Pull(self.plan.image.clone()), turn);
            }
        };
        self.enter(Launch::Fetched { fetch, at: turn.now.tick });
    }

    pub(super) fn pulled(&mut self, result: Result<Box<Image>>, turn: &mut Turn) {
        if let Some(&mut Launch::Pulling { since, announced }) = self.launch() {
            let fetch = Fetch::Pulled { result, took: turn.now.tick - since, announced };
            self.enter(Launch::Fetched { fetch, at: turn.now.tick });
        }
    }

    fn announce_pull(&self, turn: &mut Turn) {
        self.note("Pulling", format!("Pulling image {:?}", self.plan.image), turn);
    }

    /// Tells the pod how fetching its image went.
    fn reveal(&mut self, fetch: Fetch, turn: &mut Turn) -> Option<Box<Image>> {
        let name = self.plan.image.clone();
        let recheck = Some(turn.now.tick + RECHECK);
        if let Fetch::Pulled { announced: false, .. } = fetch {
            self.announce_pull(turn);
        }
        match fetch {
            Fetch::Present(image) => {
                self.note("Pulled", format!("Container image {name:?} already present on machine"), turn);
                return Some(image);
            }
            Fetch::Pulled { result: Ok(image), took, .. } => {
                let (took, size) = (spell(took), image.size);
                let message = format!(
                    "Successfully pulled image {name:?} in {took} ({took} including waiting). Image size: {size} bytes."
                );
                self.note("Pulled", message, turn);
                self.failed_pulls = 0;
                return Some(image);
            }
            Fetch::Pulled { result: Err(error), .. } => {
                self.warn("Failed", format!("Failed to pull image {name:?}: {error}"), turn);
                self.fail_image(error.reason().unwrap_or("ErrImagePull"), error.to_string(), turn);
                let until = turn.now.tick + Backoff::KUBELET.next(&mut self.failed_pulls);
                self.enter(Launch::PullFailed { shown_until: turn.now.tick + ERROR_SHOWN, until });
            }
            Fetch::Absent => {
                let message = format!("Container image {name:?} is not present with pull policy of Never");
                self.warn("ErrImageNeverPull", message.as_str(), turn);
                self.fail_image("ErrImageNeverPull", message, turn);
                self.enter(Launch::Held { until: recheck });
            }
            Fetch::InspectFailed(error) => {
                let (reason, step, until) = match error.kind() {
                    ErrorKind::Rejected => ("InvalidImageName", "apply default image tag", None),
                    _ => ("ImageInspectError", "inspect image", recheck),
                };
                let message = format!("Failed to {step} {name:?}: {error}");
                self.warn("InspectFailed", message.as_str(), turn);
                self.fail_image(error.reason().unwrap_or(reason), message, turn);
                self.enter(Launch::Held { until });
            }
        }
        None
    }

    fn fail_image(&mut self, reason: &str, message: String, turn: &mut Turn) {
        self.warn("Failed", format!("Error: {reason}"), turn);
        self.trouble = Some(Box::new(Cause::new(reason, message)));
    }

    fn back_off_pull(&mut self, until: Tick, turn: &mut Turn) {
        let mut message = format!("Back-off pulling image {:?}", self.plan.image);
        self.note("BackOff", message.as_str(), turn);
        if let Some(cause) = &self.trouble {
            message = format!("{message}: {}: {}", cause.reason, cause.message);
        }
        self.fail_image("ImagePullBackOff", message, turn);
        self.enter(Launch::Held { until: Some(until) });
    }

    fn configure(&mut self, image: Box<Image>, target: Target, turn: &mut Turn) {
        self.enter(Launch::Configuring { outdated: false });
        let target = match target {
            Target::None => None,
            Target::Running(attempt) => Some(attempt),
            Target::NotRunning => {
                let error = Error::retry("the container that targetContainerName names is not running");
                return self.configured(Err(error), turn);
            }
        };
        self.order(Task::Configure { image, target }, turn);
    }

    pub(super) fn configured(&mut self, result: Result<Box<ContainerSpec>>, turn: &mut Turn) {
        let Some(&mut Launch::Configuring { outdated }) = self.launch() else { return };
        match result {
            Ok(spec) => {
                self.enter(Launch::Starting { image: self.plan.image.clone(), image_id: spec.image.id.clone() });
                self.order(Task::Start(spec), turn);
            }
            Err(error) => {
                self.fail_creation(error.reason().unwrap_or("CreateContainerConfigError"), &error, turn);
                self.enter(Launch::Misconfigured {
                    until: turn.now.tick + if outdated { Duration::ZERO } else { RECHECK },
                });
            }
        }
    }

    fn fail_creation(&mut self, reason: &str, error: &Error, turn: &mut Turn) {
        self.warn("Failed", format!("Error: {error}"), turn);
        self.trouble = Some(Box::new(Cause::new(reason, error.to_string())));
    }

    pub(super) fn started(&mut self, result: Result<Timestamp>, pod_is_ending: bool, turn: &mut Turn) -> SandboxIs {
        let number = self.attempt().number;
        let Some(Launch::Starting { image, image_id }) = self.launch() else { return SandboxIs::Sound };
        let latest = Latest { number, image: image.clone(), image_id: Some(image_id.clone()) };
        self.state = State::Idle;
        match result {
            Ok(since) => {
                self.use_up(latest, turn);
                self.begin_run(since, pod_is_ending, turn);
            }
            Err(error) if error.kind() == ErrorKind::Rejected => {
                self.use_up(latest, turn);
                self.false_start = Some(FalseStart::Program);
                self.warn("Failed", format!("Error: {error}"), turn);
                self.record_exit(Box::new(Exit::start_error(error.to_string(), turn.now.wall)), turn);
            }
            Err(error) if error.kind() == ErrorKind::NotFound => return SandboxIs::Lost,
            Err(error) => {
                self.fail_creation(error.reason().unwrap_or("CreateContainerError"), &error, turn);
                let until = turn.now.tick + Backoff::RETRY.next(&mut self.failed_starts);
                self.enter(Launch::Held { until: Some(until) });
            }
        }
        SandboxIs::Sound
    }

    fn use_up(&mut self, attempt: Latest, turn: &mut Turn) {
        // A kubelet has seen no end yet when it restarts a first attempt that it has stopped itself.
        let is_free = self.replace && self.earlier_exit.is_none();
        if self.latest.replace(attempt).is_some() && !is_free {
            self.crashes = self.crashes.saturating_add(1);
        }
        (self.trouble, self.replace, self.false_start, self.failed_starts) = (None, false, None, 0);
        self.note("Created", format!("Created container: {}", self.plan.name), turn);
    }

    fn begin_run(&mut self, since: Timestamp, pod_is_ending: bool, turn: &mut Turn) {
        let hook = self.plan.extras.as_ref().and_then(|extras| extras.post_start.clone());
        self.state = State::Running(Run { in_post_start: hook.is_some(), ..Run::new(since, turn.now.tick) });
        self.note("Started", format!("Started container {}", self.plan.name), turn);
        self.await_exit(turn);
        match hook {
            _ if pod_is_ending => {}
            Some(hook) => self.order(Task::Hook(hook), turn),
            None => self.enter_service(turn),
        }
    }

    pub(super) fn hooked(&mut self, verdict: Verdict, grace: Duration, turn: &mut Turn) {
        let Some(run) = self.run_mut() else { return };
        if run.stopping.is_some() {
            self.pre_stop_ended(&verdict, turn);
        } else if verdict.passed() {
            run.in_post_start = false;
            self.enter_service(turn);
        } else {
            // The hook's output may hold secrets, so the kubelet keeps it out of the event.
            self.warn("FailedPostStartHook", "PostStartHook failed", turn);
            self.false_start = Some(FalseStart::Hook);
            self.stop("FailedPostStartHook".into(), turn.now.tick + grace, turn);
        }
    }
}
