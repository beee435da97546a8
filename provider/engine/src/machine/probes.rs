//! When probes run, and what their results mean.

use std::time::Duration;

use super::container::Container;
use super::plan::{PodPlan, ProbePlan, RestartPolicy, Role};
use super::time::Tick;
use super::turn::{ProbeKind, Task, Turn};
use crate::check::Verdict;

/// One probe of one attempt.
///
/// A kubelet notices a start up to a period late, and programs count on that time. So failures count only from then on.
/// Before, a readiness or start-up probe is tried at doubling intervals, and only a success is taken note of.
pub(super) struct Prober {
    plan: ProbePlan,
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

    fn new(plan: ProbePlan, container_start: Tick, now: Tick) -> Self {
        let (first_try, first_counted) = match plan.kind {
            ProbeKind::Readiness => (Duration::ZERO, plan.period.min(Self::READINESS_COUNTS_AFTER)),
            ProbeKind::Startup => (Self::FIRST_STARTUP_TRY, plan.period),
            ProbeKind::Liveness => (plan.period, plan.period),
        };
        let earliest = container_start + plan.initial_delay;
        let (due, counts_from) = (earliest.max(now + first_try), earliest.max(now + first_counted));
        Self { plan, begun: now, counts_from, due, in_flight: false, passing: false, streak: 0 }
    }

    /// Schedules the next run, and says whether this result counts.
    fn reschedule(&mut self, passed: bool, now: Tick) -> bool {
        self.in_flight = false;
        let counts = passed || self.due >= self.counts_from;
        self.due = if counts {
            self.counts_from = self.due;
            (self.due + self.plan.period).max(now)
        } else {
            (now + (now - self.begun).max(Self::FIRST_READINESS_RETRY)).min(self.counts_from)
        };
        counts
    }

    /// Whether the result has now come often enough in a row to be believed.
    fn tally(&mut self, passed: bool) -> bool {
        self.streak = if passed == self.passing { self.streak.saturating_add(1) } else { 1 };
        self.passing = passed;
        self.streak >= if passed { self.plan.successes } else { self.plan.failures }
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
    pub(super) fn begin_probe(&mut self, kind: ProbeKind, turn: &mut Turn) {
        let plan = self.plan.probes().iter().find(|plan| plan.kind == kind).cloned();
        if let (Some(plan), Some(run)) = (plan, self.run_mut()) {
            run.probers.reserve_exact(1);
            run.probers.push(Prober::new(plan, run.began, turn.now.tick));
        }
    }

    pub(super) fn mark_started(&mut self, turn: &mut Turn) {
        let ready = !self.plan.has_probe(ProbeKind::Readiness);
        let Some(run) = self.run_mut() else { return };
        (run.started, run.ready) = (true, ready);
        run.probers.clear();
        self.passed |= self.plan.role == Role::Sidecar;
        self.begin_probe(ProbeKind::Liveness, turn);
        self.begin_probe(ProbeKind::Readiness, turn);
    }

    /// A container that is stopping can no longer be restarted by a probe, but may still turn unready.
    pub(super) fn end_fatal_probes(&mut self) {
        if let Some(run) = self.run_mut() {
            run.probers.retain(|prober| prober.plan.kind == ProbeKind::Readiness);
        }
    }

    pub(super) fn advance_probes(&mut self, turn: &mut Turn) {
        let Some(run) = self.run_mut() else { return };
        let mut due = Vec::new();
        for prober in &mut run.probers {
            if !prober.in_flight && turn.is_due(prober.due) {
                prober.in_flight = true;
                due.push(Task::Probe(prober.plan.kind, prober.plan.handler.clone(), prober.plan.timeout));
            }
        }
        due.into_iter().for_each(|task| self.order(task, turn));
    }

    /// `is_last`: no other regular container runs.
    pub(super) fn probed(&mut self, kind: ProbeKind, verdict: Verdict, pod: &PodPlan, is_last: bool, turn: &mut Turn) {
        let Some(run) = self.run_mut() else { return };
        let Some(prober) = run.probers.iter_mut().find(|prober| prober.plan.kind == kind) else { return };
        let passed = verdict.passed();
        if !prober.reschedule(passed, turn.now.tick) {
            return;
        }
        let believed = !matches!(verdict, Verdict::Error(_)) && prober.tally(passed);
        let grace = prober.plan.grace.unwrap_or(pod.grace);
        if believed && kind == ProbeKind::Readiness {
            run.ready = passed;
        }
        let name = kind.name();
        match verdict {
            Verdict::Pass => {}
            Verdict::Warning(text) => self.warn("ProbeWarning", format!("{name} probe warning: {text}"), turn),
            Verdict::Failure(text) => self.warn("Unhealthy", format!("{name} probe failed: {text}"), turn),
            Verdict::Error(text) => {
                self.warn("Unhealthy", format!("{name} probe errored and resulted in unknown state: {text}"), turn);
            }
        }
        match (kind, passed) {
            (ProbeKind::Startup, true) if believed => self.mark_started(turn),
            (ProbeKind::Startup | ProbeKind::Liveness, false) if believed => {
                self.replace = self.plan.role == Role::Sidecar || pod.restart != RestartPolicy::Never;
                let failure = format!("{} failed {} probe", self.plan.name, name.to_lowercase());
                let why = match self.plan.role {
                    Role::Sidecar => format!("Init container {failure}"),
                    _ if self.replace => format!("Container {failure}, will be restarted"),
                    _ if is_last => format!("Stopping container {}", self.plan.name),
                    _ => format!("Container {failure}"),
                };
                self.stop(why, turn.now.tick + grace, turn);
            }
            _ => {}
        }
    }
}
