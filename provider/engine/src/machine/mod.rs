//! A pod's life as a state machine, with no I/O and no clock.
//!
//! A turn is any one of the `handle_` methods, or none when a deadline has come, and then [`Machine::advance`]. The
//! handlers take note of facts. `advance` looks at the whole pod afresh and orders whatever is missing, so the order in
//! which facts arrive does not matter.

mod adoption;
mod container;
mod init;
mod launch;
mod plan;
mod probes;
mod report;
mod restart;
mod sandbox;
mod termination;
mod time;
mod turn;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Manifest, Timestamp};

use self::container::Container;
use self::plan::{ContainerPlan, PodPlan, Role};
use self::sandbox::Sandbox;
use self::termination::Ending;
pub(crate) use self::time::{Backoff, Now, Tick, seconds, spell};
pub(crate) use self::turn::{Action, Index, Input, Lane, Opened, Outcome, Provided, Task, Turn};

pub(crate) struct Machine {
    manifest: Manifest,
    plan: PodPlan,
    /// The pod's `startTime`.
    born: Tick,
    sandbox: Sandbox,
    containers: Vec<Container>,
    /// Set once nothing may start any more.
    ending: Option<Box<Ending>>,
    finished: bool,
}

impl Machine {
    #[cfg(test)]
    pub(crate) const BYTES_PER_CONTAINER: usize = size_of::<Container>();

    /// A pod of which nothing has run. `pod` is `manifest`, parsed.
    pub(crate) fn new(manifest: Manifest, pod: &Pod, start_time: Timestamp, has_volumes: bool, now: Now) -> Self {
        let plans = ContainerPlan::all_of(pod).into_iter().enumerate();
        let mut containers: Vec<_> = plans.map(|(index, plan)| Container::new(index, plan)).collect();
        containers.shrink_to_fit();
        Self {
            manifest,
            plan: PodPlan::of(pod),
            born: now.tick_of(start_time),
            sandbox: Sandbox::new(has_volumes),
            containers,
            ending: None,
            finished: false,
        }
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.finished
    }

    /// Takes in what may change of a pod: images, deadlines, ephemeral containers, and what its volumes show.
    pub(crate) fn handle_manifest(&mut self, manifest: Manifest, pod: &Pod, turn: &mut Turn) {
        self.manifest = manifest;
        self.plan = PodPlan::of(pod);
        let known = self.containers.len();
        for plan in ContainerPlan::all_of(pod) {
            match self.containers.iter_mut().find(|container| container.plan.name == plan.name) {
                Some(container) if container.plan.image != plan.image => container.change_image(plan.image, turn),
                Some(_) => {}
                None if self.ending.is_none() => self.containers.push(Container::new(self.containers.len(), plan)),
                None => {}
            }
        }
        // A new container may mount a volume that none did before.
        self.sandbox.refresh_volumes(self.containers.len() > known);
        self.containers.iter_mut().for_each(Container::reconsider_config);
    }

    pub(crate) fn handle(&mut self, input: Input, turn: &mut Turn) {
        match input {
            Input::Sandbox(result) => self.sandbox_opened(result, turn),
            Input::Volumes(provided) => self.volumes_provided(provided, turn),
            Input::Destroyed(result) => self.sandbox_destroyed(result, turn),
            Input::InputsChanged => {
                self.sandbox.refresh_volumes(false);
                self.containers.iter_mut().for_each(Container::reconsider_config);
            }
            Input::Container(index, outcome) => self.handle_outcome(index, outcome, turn),
        }
    }

    fn handle_outcome(&mut self, index: Index, outcome: Outcome, turn: &mut Turn) {
        let (grace, count, ending) = (self.plan.grace, self.containers.len(), self.ending.is_some());
        let is_another =
            |other: &Container| other.index != index && other.plan.role == Role::Regular && other.is_alive();
        let is_last = !self.containers.iter().any(is_another);
        let Some(container) = self.containers.get_mut(index) else { return };
        match outcome {
            Outcome::Inspected(result) => container.inspected(result, turn),
            Outcome::Pulled(result) => container.pulled(result, turn),
            Outcome::Configured(result) => container.configured(result, turn),
            Outcome::Started(result) => match container.started(result, ending, turn) {
                launch::SandboxIs::Sound => self.sandbox.proved_sound(),
                launch::SandboxIs::Lost => self.sandbox_lost(turn),
            },
            Outcome::Exited(mut exit) => {
                report::limit_message(&mut exit, count);
                container.exited(exit, turn);
            }
            Outcome::Hooked(verdict) => container.hooked(verdict, grace, turn),
            Outcome::Probed(kind, verdict) => container.probed(kind, verdict, &self.plan, is_last, turn),
        }
    }

    /// Orders everything that is due, and sets the turn's deadline.
    pub(crate) fn advance(&mut self, turn: &mut Turn) {
        if self.finished {
            return;
        }
        self.notice_end(turn);
        self.advance_sandbox(turn);
        if self.ending.is_none() {
            self.replace_outdated(turn);
            self.advance_launches(turn);
        }
        if self.sandbox.is_at_hand() {
            self.advance_stops(turn);
            self.containers.iter_mut().for_each(|container| container.advance_probes(turn));
        }
        self.finish_if_still(turn);
    }
}
