//! What the node knows of one pod, and what follows from it. No I/O and no clock: the time is passed in.

#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use outrigger_contract::{Cause, ContainerState, Manifest, PodReport};

use super::extension::Steering;
use super::observed::{Observed, Past, Revision};
use super::status::{self, Facts, Gates, Phase, Transitions};

/// A first `Pending` is held back this long, so that a quick start costs one write.
const PENDING_HOLD: Duration = Duration::from_millis(500);
/// A change that nobody waits for is held back this long, so that it can go with the next. A first `Pending` that has
/// nothing to tell is held for both times.
const MINOR_HOLD: Duration = Duration::from_secs(2);
/// A backend that has not ended a pod this long after its deadline is told to remove it.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BackendStep {
    Apply,
    Remove,
    WaitUntil(Timestamp),
    Rest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ApiStep {
    /// Write the status, if it differs from the API server's.
    Publish,
    Delete,
    WaitUntil(Timestamp),
    Rest,
}

/// How far the pod's object has come on its way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Object {
    Live,
    Deleting,
    /// Its grace period is 0: it goes, or only finalizers keep it.
    Released,
    /// A write has found it gone. The watch may still bring older versions, so its UID must stay known.
    Missing,
    Gone,
}

pub(super) struct State {
    pub(super) manifest: Manifest,
    pub(super) start_time: Timestamp,
    pub(super) report: Arc<PodReport>,
    /// Until the backend has taken the pod, `report` is what an earlier process published.
    pub(super) adopting: bool,
    pub(super) phase: Phase,
    pub(super) object: Object,
    pub(super) stop_by: Option<Timestamp>,
    /// It was deleted before it ended.
    pub(super) is_aborted: bool,
    /// When it was deleted, if that was before this process saw it.
    deleted_unseen: Option<Timestamp>,
    pub(super) is_tracked: bool,
    /// `None` while it is the default, as for most pods.
    steering: Option<Box<Steering>>,
    /// The stop deadline that the backend was last given.
    stop_sent: Option<Timestamp>,
    /// The backend may have something of the pod.
    held: bool,
    rejected: bool,
    ended_initializing: bool,
    /// The failure of the last `apply`, while it is being retried.
    failure: Option<Box<Cause>>,
    must_apply: bool,
    must_publish: bool,
    /// The API server has the status that the pod ends with.
    pub(super) end_published: bool,
    is_introduced: bool,
    hold_until: Option<Timestamp>,
    /// When a minor change is written, if nothing else has taken it along.
    minor_due: Option<Timestamp>,
    published: Revision,
    gates: Gates,
    transitions: Transitions,
}

fn later(at: Timestamp, by: Duration) -> Timestamp {
    at.checked_add(by).unwrap_or(Timestamp::MAX)
}

impl State {
    /// `held` says whether the backend's inventory has the pod.
    pub(super) fn new(observed: Observed, past: Past, held: bool, now: Timestamp) -> Self {
        let finished = past.prior.as_ref().is_some_and(|prior| prior.finished);
        let mut state = Self {
            manifest: observed.manifest.clone(),
            start_time: past.start_time.unwrap_or(now),
            adopting: past.prior.is_some(),
            rejected: finished && past.prior.as_ref().is_some_and(|prior| prior.containers.is_empty()),
            // A final status has given their ends to all whose turn had come.
            ended_initializing: finished,
            report: Arc::new(past.prior.unwrap_or_default()),
            phase: observed.phase,
            object: Object::Live,
            // Part of the grace period may have passed while no process of the node ran.
            stop_by: observed.deletion.map(|deletion| deletion.ends_at.max(now)),
            is_aborted: observed.deletion.is_some_and(|deletion| !deletion.grace.is_zero()),
            deleted_unseen: observed.deletion.and_then(|deletion| deletion.ends_at.checked_sub(deletion.grace).ok()),
            is_tracked: observed.is_tracked,
            steering: past.place.map(|place| Box::new(Steering { place: Some(place), ..Steering::default() })),
            stop_sent: None,
            held,
            failure: None,
            must_apply: !finished,
            must_publish: false,
            end_published: finished,
            is_introduced: past.start_time.is_some() || finished,
            hold_until: past.start_time.is_none().then(|| later(now, PENDING_HOLD)),
            minor_due: None,
            published: observed.revision,
            gates: observed.gates.clone(),
            transitions: past.transitions,
        };
        // An adopted pod keeps its status until the backend says otherwise.
        state.must_publish = !state.adopting;
        state.observe(observed, false, now);
        state
    }

    /// Takes in a newer version of the object. After a relist, trusts it whatever its version: etcd may have been restored.
    ///
    /// Returns whether the manifest has changed.
    pub(super) fn observe(&mut self, observed: Observed, relisted: bool, now: Timestamp) -> bool {
        self.is_tracked = observed.is_tracked;
        let has_changed = observed.manifest != self.manifest;
        if has_changed || observed.manifest.generation() != self.manifest.generation() {
            if !has_changed && !self.adopting && observed.deletion.is_some() {
                // A deletion raises the generation, and the final status says so too.
                self.publish_soon(now);
            } else {
                self.must_publish |= !self.adopting;
            }
            self.must_apply |= has_changed;
            self.manifest = observed.manifest;
        }
        if observed.gates != self.gates {
            (self.gates, self.must_publish) = (observed.gates, true);
        }
        if relisted || observed.revision.version > self.published.version {
            self.must_publish |= observed.revision.fingerprint != self.published.fingerprint;
            self.published = observed.revision;
        }
        if let Some(deletion) = observed.deletion {
            self.object = self.object.max(if deletion.grace.is_zero() { Object::Released } else { Object::Deleting });
            self.is_aborted |= !self.report.finished;
            self.stop_within(deletion.grace, now);
        }
        if observed.phase.is_final() && !self.report.finished {
            // Someone else has ended the pod, and a final phase never changes.
            self.phase = observed.phase;
            self.stop_within(observed.grace, now);
        }
        has_changed
    }

    pub(super) fn steering(&self) -> &Steering {
        const NONE: &Steering =
            &Steering { wait: None, unready: None, hold_stop: false, hold_end: false, verdict: None, place: None };
        self.steering.as_deref().unwrap_or(NONE)
    }

    /// Returns whether that changed anything.
    pub(super) fn steer(&mut self, change: impl FnOnce(&mut Steering), now: Timestamp) -> bool {
        let (before, mut after) = (self.steering(), self.steering().clone());
        change(&mut after);
        if after == *before {
            return false;
        }
        let is_condemned = after.verdict.is_some() && before.verdict.is_none();
        self.must_publish |=
            (&after.wait, &after.unready, after.place) != (&before.wait, &before.unready, before.place);
        self.steering = (after != Steering::default()).then(|| Box::new(after));
        if is_condemned {
            let grace = self.manifest.parse().spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
            self.stop_within(super::observed::grace(grace), now);
        }
        true
    }

    /// The deadline that the backend is to have.
    pub(super) fn stop_order(&self) -> Option<Timestamp> {
        let runs = || self.report.containers.iter().any(|one| matches!(one.state, ContainerState::Running { .. }));
        let is_held =
            self.steering().hold_stop && self.object == Object::Deleting && self.stop_sent.is_none() && runs();
        self.stop_by.filter(|_| !is_held)
    }

    pub(super) fn has_begun(&self) -> bool {
        self.held || status::has_begun(&self.report)
    }

    pub(super) fn version(&self) -> u64 {
        self.published.version
    }

    pub(super) fn note_gone(&mut self, how: Object, now: Timestamp) {
        self.object = self.object.max(how);
        self.is_aborted |= !self.report.finished;
        self.stop_within(Duration::ZERO, now);
    }

    fn stop_within(&mut self, grace: Duration, now: Timestamp) {
        let deadline = later(now, grace);
        if self.stop_by.is_none_or(|earlier| deadline < earlier) {
            (self.stop_by, self.must_apply) = (Some(deadline), true);
        }
    }

    /// Holds nothing back any longer: someone will look at a pod that has met with trouble or a wait.
    pub(super) fn publish_now(&mut self) {
        self.hold_until = None;
        self.must_publish |= self.minor_due.take().is_some();
    }

    /// Whether the API server has a status of the node's, or will get none.
    pub(super) fn is_introduced(&self) -> bool {
        self.is_introduced || self.object >= Object::Missing
    }

    fn publish_soon(&mut self, now: Timestamp) {
        self.minor_due.get_or_insert(later(now, MINOR_HOLD));
    }

    /// Takes in the backend's word, unless the pod has finished already.
    pub(super) fn take_report(&mut self, report: PodReport, host_ips: &[IpAddr], now: Timestamp) {
        let may_wait = !self.must_publish && !self.adopting;
        self.replace_report(report, host_ips);
        if may_wait && self.is_in_passing() {
            self.must_publish = false;
            self.publish_soon(now);
        }
    }

    /// Whether only the sandbox is at work: before the first container, or after the last of a pod that is stopped.
    fn is_in_passing(&self) -> bool {
        let mut states = self.report.containers.iter().map(|one| (&one.state, &one.last));
        let is_passing = match self.stop_by {
            None => states.all(|state| matches!(state, (ContainerState::Waiting(None), None))),
            Some(_) => !states.any(|(state, _)| matches!(state, ContainerState::Running { .. })),
        };
        is_passing && !self.report.finished && self.fault().is_none() && self.steering().wait.is_none()
    }

    fn replace_report(&mut self, mut report: PodReport, host_ips: &[IpAddr]) {
        if self.report.finished {
            return;
        }
        if report.ips.is_empty() {
            report.ips = if report.sandbox_ready { host_ips.to_vec() } else { self.report.ips.clone() };
        }
        let pod = self.manifest.parse();
        let Some(spec) = &pod.spec else { return };
        let mut phase = status::phase(spec, &report);
        report.finished |= phase.is_final();
        self.ended_initializing |=
            (report.finished || self.stop_by.is_some()) && !status::is_initialized(spec, &self.report);
        if report.finished {
            let had_ended = |at| status::had_ended(spec, &report, at);
            self.is_aborted &= !self.deleted_unseen.is_some_and(had_ended);
            if let Some((cause, _)) = self.steering().verdict.as_ref().filter(|(_, since)| !had_ended(*since)) {
                (report.fault, phase) = (Some(cause.clone()), Phase::Failed);
            }
        }
        if !self.phase.is_final() {
            self.phase = phase;
        }
        self.failure.take_if(|_| report.finished);
        report.containers.shrink_to_fit();
        (self.report, self.adopting, self.must_publish) = (Arc::new(report), false, true);
    }

    /// Ends the pod without the backend's word. Nothing of it may be running.
    fn finish(&mut self, fault: Option<Cause>) {
        let mut report = PodReport::clone(&self.report);
        (report.finished, report.sandbox_ready) = (true, false);
        report.fault = fault.or(report.fault);
        self.replace_report(report, &[]);
    }

    /// Fails a pod that was not admitted.
    pub(super) fn reject(&mut self, cause: Cause) {
        self.rejected = self.report.containers.is_empty();
        self.finish(Some(cause));
    }

    pub(super) fn backend_step(&self, now: Timestamp) -> BackendStep {
        if self.report.finished {
            // The status goes first: once the backend has forgotten the pod, a crash would lose its exit codes.
            let may_go = self.object >= Object::Missing || (self.object != Object::Live && self.end_published);
            return if self.held && may_go { BackendStep::Remove } else { BackendStep::Rest };
        }
        let is_refused = self.failure.is_some() && !self.must_apply;
        let give_up_at = self.stop_by.map(|deadline| later(deadline, STOP_PATIENCE));
        if is_refused || give_up_at.is_some_and(|at| at <= now) {
            BackendStep::Remove
        } else if self.steering().wait.is_some() && self.stop_by.is_none() {
            BackendStep::Rest
        } else if self.must_apply || (self.failure.is_none() && self.stop_order() != self.stop_sent) {
            BackendStep::Apply
        } else {
            give_up_at.map_or(BackendStep::Rest, BackendStep::WaitUntil)
        }
    }

    pub(super) fn begin_apply(&mut self) {
        (self.held, self.must_apply, self.stop_sent) = (true, false, self.stop_order());
    }

    pub(super) fn note_applied(&mut self) {
        self.must_publish |= self.failure.take().is_some();
    }

    /// After a permanent failure the pod is removed from the backend, and only then shown as failed.
    pub(super) fn note_apply_failed(&mut self, cause: Cause, permanent: bool) {
        if !self.report.finished {
            (self.failure, self.must_apply, self.must_publish) = (Some(Box::new(cause)), !permanent, true);
        }
    }

    pub(super) fn note_removed(&mut self) {
        self.held = false;
        let fault = self.failure.take();
        self.finish(fault.map(|cause| *cause));
    }

    pub(super) fn api_step(&self, now: Timestamp) -> ApiStep {
        let is_quiet = self.phase == Phase::Pending && self.fault().is_none();
        let longer = if self.is_in_passing() { MINOR_HOLD } else { Duration::ZERO };
        match self.hold_until.map(|until| later(until, longer)) {
            _ if self.object >= Object::Missing || (self.report.finished && self.steering().hold_end) => ApiStep::Rest,
            Some(until) if self.must_publish && is_quiet && now < until => ApiStep::WaitUntil(until),
            _ if self.must_publish => ApiStep::Publish,
            _ if self.object == Object::Deleting && self.end_published && !self.held => ApiStep::Delete,
            _ => match self.minor_due {
                Some(due) if now < due => ApiStep::WaitUntil(due),
                Some(_) => ApiStep::Publish,
                None => ApiStep::Rest,
            },
        }
    }

    /// The status to write, or `None` if the API server has it.
    pub(super) fn begin_publish(&mut self, backend: &str, host_ips: &[IpAddr], now: Timestamp) -> Option<Publication> {
        if self.report.finished && self.steering().hold_end {
            return None;
        }
        (self.must_publish, self.hold_until, self.minor_due) = (false, None, None);
        let status = self.status(backend, host_ips, now);
        let publication =
            Publication { fingerprint: status::fingerprint(&status), status, is_end: self.report.finished };
        if publication.fingerprint == self.published.fingerprint {
            self.end_published = publication.is_end;
            return None;
        }
        Some(publication)
    }

    pub(super) fn note_published(&mut self, publication: &Publication, resource_version: Option<&str>) {
        let written = Revision::new(resource_version, publication.fingerprint);
        if written.version >= self.published.version {
            self.published = written;
        } else {
            self.must_publish |= written.fingerprint != self.published.fingerprint;
        }
        self.is_introduced = true;
        self.end_published = publication.is_end;
    }

    /// A write that failed may still have arrived, so nothing is known of the API server's status.
    pub(super) fn note_publish_failed(&mut self) {
        (self.must_publish, self.published.fingerprint) = (true, 0);
    }

    /// The pod with the status that the node gives it.
    pub(super) fn pod(&mut self, backend: &str, host_ips: &[IpAddr], now: Timestamp) -> Box<Pod> {
        let status = Some(self.status(backend, host_ips, now));
        Box::new(Pod { status, ..Pod::clone(&self.manifest.parse()) })
    }

    fn status(&mut self, backend: &str, host_ips: &[IpAddr], now: Timestamp) -> PodStatus {
        let pod = self.manifest.parse();
        let Self { report, phase, rejected, start_time, gates, transitions, failure, steering, .. } = self;
        let steering = steering.as_deref();
        let facts = Facts {
            report,
            phase: *phase,
            rejected: *rejected,
            ended_initializing: self.ended_initializing,
            backend,
            host_ips,
            start_time: *start_time,
            gates,
            unready: steering.and_then(|steering| steering.unready.as_ref()),
            place: steering.and_then(|steering| steering.place),
        };
        let mut status = status::compute(&pod, &facts, transitions, now);
        let wait = steering.and_then(|steering| steering.wait.as_ref()).filter(|_| !report.finished);
        if let Some(cause) = failure.as_deref().or(wait) {
            (status.reason, status.message) = (Some(cause.reason.to_string()), Some(cause.message.to_string()));
        }
        status
    }

    pub(super) fn fault(&self) -> Option<&Cause> {
        self.failure.as_deref().or(self.report.fault.as_ref())
    }

    /// Whether the pod counts against the node's capacity.
    pub(super) fn occupies_node(&self) -> bool {
        !self.report.finished && self.object < Object::Missing
    }

    /// Whether the backend has nothing left of a pod that is on its way out.
    pub(super) fn is_cleared(&self) -> bool {
        self.report.finished && !self.held && self.object >= Object::Released
    }
}

pub(super) struct Publication {
    pub(super) status: PodStatus,
    fingerprint: u64,
    is_end: bool,
}
