//! Taking over a pod from an earlier process of the node.
//!
//! There are two witnesses: the runtime's record and the cluster's last status. An attempt that either knows of has
//! been started. The record knows how it ended; the status knows what the probes had found.

use outrigger_contract::{Attempt, ContainerReport, ContainerState, Exit, PodReport};

use super::Machine;
use super::container::{Container, Latest, Run, State};
use super::plan::Role;
use super::report::limit_message;
use super::turn::{ProbeKind, Turn};

const LOST: &str = "The container could not be located when the node restarted. The container used to be Running";

impl Machine {
    /// Comes first, if at all. `record` is `None` for a runtime that keeps none.
    pub(crate) fn handle_history(&mut self, record: Option<&[Attempt]>, prior: Option<&PodReport>, turn: &mut Turn) {
        let count = self.containers.len();
        let believed_to_stand = record.is_none() && prior.is_some_and(|prior| prior.sandbox_ready && !prior.finished);
        let mut ran_here = Vec::with_capacity(count);
        for container in &mut self.containers {
            let name = &container.plan.name;
            let told = prior.and_then(|prior| prior.containers.iter().find(|told| told.name == *name));
            let mut attempts: Vec<_> = record.into_iter().flatten().filter(|it| it.id.container == *name).collect();
            attempts.sort_by_key(|attempt| attempt.id.number);
            container.recall(&attempts, told, record.is_none(), turn);
            container.exit.iter_mut().chain(&mut container.earlier_exit).for_each(|exit| limit_message(exit, count));
            let recorded_here = attempts.last().is_some_and(|attempt| !attempt.sandbox_gone);
            ran_here.push(recorded_here || container.is_alive() || (believed_to_stand && container.latest.is_some()));
        }
        if ran_here.contains(&true) {
            self.sandbox.inherit(prior.map_or(&[], |prior| &prior.ips));
            self.recall_progress(&ran_here);
        }
        if let Some(prior) = prior.filter(|prior| prior.finished) {
            self.end(turn.now.tick + self.plan.grace, prior.fault.clone(), turn);
            self.ending.iter_mut().for_each(|ending| ending.silent = true);
        } else if self.ended_past_deadline(turn) {
            self.exceed_deadline(turn);
        } else if !ran_here.contains(&true) {
            self.end_unless_repeatable(turn);
        }
    }

    /// Works out which init containers and sidecars have passed in the sandbox that stands.
    fn recall_progress(&mut self, ran_here: &[bool]) {
        let mut a_later_one_ran = false;
        for (container, &ran) in self.containers.iter_mut().zip(ran_here).rev() {
            let succeeded = !container.is_alive() && container.exit.as_ref().is_some_and(|exit| exit.code == 0);
            container.passed |= a_later_one_ran || (container.plan.role == Role::Init && ran && succeeded);
            a_later_one_ran |= ran && container.plan.role != Role::Ephemeral;
        }
    }

    /// A pod that ended while the node was away has not beaten its deadline for that.
    fn ended_past_deadline(&self, turn: &Turn) -> bool {
        let regular = self.containers.iter().filter(|container| container.plan.role == Role::Regular);
        let last_end = regular.filter_map(|container| container.exit.as_ref()?.finished_at).max();
        last_end.zip(self.active_deadline()).is_some_and(|(end, deadline)| turn.now.tick_of(end) >= deadline)
    }
}

impl Container {
    /// `attempts` are in order.
    fn recall(&mut self, attempts: &[&Attempt], told: Option<&ContainerReport>, trust_status: bool, turn: &mut Turn) {
        let told = told.filter(|told| {
            told.attempt > 0 || told.last.is_some() || !matches!(told.state, ContainerState::Waiting(_))
        });
        let numbers = attempts.last().map(|attempt| attempt.id.number).into_iter().chain(told.map(|told| told.attempt));
        let Some(number) = numbers.max() else { return };
        let recorded = |number| attempts.iter().find(|attempt| attempt.id.number == number);
        // The status comes first: its message may have been taken from a log that is gone.
        let end_of = |number| {
            let told = told.and_then(|told| told_end(told, number)).cloned();
            told.or_else(|| recorded(number)?.exit.clone()).map(Box::new)
        };
        let current = told.filter(|told| told.attempt == number);
        // A torn record names no image, which must not be taken for a change of image.
        self.latest = Some(match recorded(number).filter(|it| !it.image.is_empty()) {
            Some(it) => Latest { number, image: it.image.clone(), image_id: Some(it.image_id.clone()) },
            None => Latest {
                number,
                image: current.and_then(|told| told.image.clone()).unwrap_or_else(|| self.plan.image.clone()),
                image_id: current.and_then(|told| told.image_id.clone()),
            },
        });
        let succeeded =
            |told: &&ContainerReport| matches!(&told.state, ContainerState::Terminated(end) if end.code == 0);
        self.success = told.filter(succeeded).filter(|_| self.plan.role == Role::Init).cloned().map(Box::new);
        // It was shown waiting for its next attempt, so that is still owed.
        self.replace = self.plan.role == Role::Regular
            && current.is_some_and(|told| matches!(told.state, ContainerState::Waiting(_)));
        self.exit = number.checked_sub(1).and_then(end_of);
        let running_since = match (recorded(number), current.map(|told| &told.state)) {
            (Some(attempt), _) => attempt.exit.is_none().then_some(attempt.started_at),
            (None, Some(ContainerState::Running { since })) if trust_status => Some(*since),
            (None, _) => None,
        };
        match running_since {
            Some(since) => {
                self.state = State::Running(Run::new(since, turn.now.tick_of(since).min(turn.now.tick)));
                self.resume(current, turn);
            }
            None => self.record_exit(end_of(number).unwrap_or_else(|| Box::new(Exit::unknown(LOST))), turn),
        }
    }

    /// Goes on with a running attempt as the cluster last saw it. Its postStart hook is not run again.
    fn resume(&mut self, told: Option<&ContainerReport>, turn: &mut Turn) {
        let Some(told) = told.filter(|told| told.started) else { return self.enter_service(turn) };
        self.mark_started(turn);
        let probed = self.plan.has_probe(ProbeKind::Readiness);
        if let Some(run) = self.run_mut() {
            run.ready = told.ready || !probed;
        }
    }
}

/// The end of attempt `number`, if the status tells of it.
fn told_end(told: &ContainerReport, number: u32) -> Option<&Exit> {
    match (&told.state, told.attempt.checked_sub(number)?) {
        (ContainerState::Terminated(exit), 0) => Some(exit),
        (ContainerState::Waiting(_), 0) | (ContainerState::Running { .. } | ContainerState::Terminated(_), 1) => {
            told.last.as_deref()
        }
        _ => None,
    }
}
