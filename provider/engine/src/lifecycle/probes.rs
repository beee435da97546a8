//! When probes run, and what their results mean.

use std::time::Duration;

use super::PodLifecycle;
use super::actions::{Index, Operation, ProbeKind};
use super::container::Container;
use super::spec::{ParsedProbe, RestartPolicy, Role};
use super::step::Step;
use crate::handlers::HandlerResult;
use crate::time::Tick;

/// One probe of one attempt.
///
/// A kubelet runs its first probe up to one period after the start, and programs rely on that time, so failures count
/// only from then on. Until then a readiness or startup probe is tried at doubling intervals, and only a success
/// counts.
pub(super) struct Prober {
    spec: ParsedProbe,
    begun: Tick,
    counts_from: Tick,
    /// When it runs next, or was due while it is in flight.
    due: Tick,
    in_flight: bool,
    passing: bool,
    /// How many results in a row have been the same.
    streak: u32,
}

impl Prober {
    const FIRST_READINESS_RETRY: Duration = Duration::from_millis(100);
    const READINESS_COUNTS_AFTER: Duration = Duration::from_secs(2);
    const FIRST_STARTUP_TRY: Duration = Duration::from_secs(1);

    fn new(spec: ParsedProbe, container_start: Tick, now: Tick) -> Self {
        let (first_try, first_counted) = match spec.kind {
            ProbeKind::Readiness => (Duration::ZERO, spec.period.min(Self::READINESS_COUNTS_AFTER)),
            ProbeKind::Startup => (Self::FIRST_STARTUP_TRY, spec.period),
            ProbeKind::Liveness => (spec.period, spec.period),
        };
        let earliest = container_start + spec.initial_delay;
        let (due, counts_from) = (earliest.max(now + first_try), earliest.max(now + first_counted));
        Self { spec, begun: now, counts_from, due, in_flight: false, passing: false, streak: 0 }
    }

    /// Schedules the next run, and says whether this result counts.
    fn reschedule(&mut self, passed: bool, now: Tick) -> bool {
        self.in_flight = false;
        let counts = passed || self.due >= self.counts_from;
        self.due = if counts {
            self.counts_from = self.due;
            (self.due + self.spec.period).max(now)
        } else {
            (now + (now - self.begun).max(Self::FIRST_READINESS_RETRY)).min(self.counts_from)
        };
        counts
    }

    /// Counts the result, and says whether its success or failure threshold has been reached.
    fn count_result(&mut self, passed: bool) -> bool {
        self.streak = if passed == self.passing { self.streak.saturating_add(1) } else { 1 };
        self.passing = passed;
        self.streak >= if passed { self.spec.success_threshold } else { self.spec.failure_threshold }
    }
}

impl ProbeKind {
    fn name(self) -> &'static str {
        match self {
            Self::Startup => "Startup",
            Self::Liveness => "Liveness",
            Self::Readiness => "Readiness",
        }
    }
}

impl Container {
    pub(super) fn begin_probe(&mut self, kind: ProbeKind, step: &mut Step) {
        let spec = self.spec.probes().iter().find(|spec| spec.kind == kind).cloned();
        if let (Some(spec), Some(running)) = (spec, self.running_mut()) {
            running.probers.reserve_exact(1);
            running.probers.push(Prober::new(spec, running.since_tick, step.now.tick));
        }
    }

    pub(super) fn mark_started(&mut self, step: &mut Step) {
        let ready = !self.spec.has_probe(ProbeKind::Readiness);
        let Some(running) = self.running_mut() else { return };
        (running.started, running.ready) = (true, ready);
        running.probers.clear();
        self.initialized |= self.spec.role == Role::Sidecar;
        self.begin_probe(ProbeKind::Liveness, step);
        self.begin_probe(ProbeKind::Readiness, step);
    }

    /// Stops the startup and liveness probes of a container that is stopping. It may still become unready.
    pub(super) fn stop_startup_and_liveness_probes(&mut self) {
        if let Some(running) = self.running_mut() {
            running.probers.retain(|prober| prober.spec.kind == ProbeKind::Readiness);
        }
    }

    pub(super) fn advance_probes(&mut self, step: &mut Step) {
        let Some(running) = self.running_mut() else { return };
        let mut due = Vec::new();
        for prober in &mut running.probers {
            if !prober.in_flight && step.is_due(prober.due) {
                prober.in_flight = true;
                due.push(Operation::Probe(prober.spec.kind, prober.spec.handler.clone(), prober.spec.timeout));
            }
        }
        due.into_iter().for_each(|operation| self.begin(operation, step));
    }

    /// Returns the grace period to stop the container with, if its startup or liveness probe has now failed.
    pub(super) fn handle_probe_result(
        &mut self,
        kind: ProbeKind,
        result: HandlerResult,
        pod_grace: Duration,
        step: &mut Step,
    ) -> Option<Duration> {
        let running = self.running_mut()?;
        let prober = running.probers.iter_mut().find(|prober| prober.spec.kind == kind)?;
        let passed = result.passed();
        if !prober.reschedule(passed, step.now.tick) {
            return None;
        }
        let reached_threshold = !matches!(result, HandlerResult::Unknown(_)) && prober.count_result(passed);
        let grace = prober.spec.grace.unwrap_or(pod_grace);
        if reached_threshold && kind == ProbeKind::Readiness {
            running.ready = passed;
        }
        let name = kind.name();
        match result {
            HandlerResult::Success => {}
            HandlerResult::Warning(text) => {
                self.warning_event("ProbeWarning", format!("{name} probe warning: {text}"), step)
            }
            HandlerResult::Failure(text) => {
                self.warning_event("Unhealthy", format!("{name} probe failed: {text}"), step)
            }
            HandlerResult::Unknown(text) => {
                self.warning_event(
                    "Unhealthy",
                    format!("{name} probe errored and resulted in unknown state: {text}"),
                    step,
                );
            }
        }
        match (kind, passed) {
            (ProbeKind::Startup, true) if reached_threshold => self.mark_started(step),
            (ProbeKind::Startup | ProbeKind::Liveness, false) if reached_threshold => return Some(grace),
            _ => {}
        }
        None
    }
}

impl PodLifecycle {
    /// Stops the container at `index`, which has failed its probe of that `kind`.
    pub(super) fn stop_unhealthy(&mut self, index: Index, kind: ProbeKind, grace: Duration, step: &mut Step) {
        let is_another =
            |other: &Container| other.index != index && other.spec.role == Role::Regular && other.is_alive();
        let is_last = !self.containers.iter().any(is_another);
        let container = &mut self.containers[index];
        container.restart_required = container.spec.restart != RestartPolicy::Never;
        let failure = format!("{} failed {} probe", container.spec.name, kind.name().to_lowercase());
        let why = match container.spec.role {
            Role::Sidecar => format!("Init container {failure}"),
            _ if container.restart_required => format!("Container {failure}, will be restarted"),
            _ if is_last => format!("Stopping container {}", container.spec.name),
            _ => format!("Container {failure}"),
        };
        container.stop(why, step.now.tick + grace, step);
    }
}
