//! Whose turn it is to start.

use super::Machine;
use super::container::{Container, State};
use super::launch::Target;
use super::plan::{RestartPolicy, Role};
use super::turn::Turn;

impl Container {
    /// Whether the containers after it must wait for it to pass.
    fn holds_the_rest(&self) -> bool {
        matches!(self.plan.role, Role::Init | Role::Sidecar) && !self.passed
    }

    /// A kubelet starts a pod's containers one by one and waits for each postStart hook. Service meshes rely on it.
    fn is_being_created(&self) -> bool {
        match &self.state {
            State::Idle => false,
            State::Launching(launch) => launch.is_under_way(),
            State::Running(run) => run.in_post_start,
        }
    }
}

impl Machine {
    pub(super) fn advance_launches(&mut self, turn: &mut Turn) {
        let open = self.sandbox.takes_containers();
        let (mut held, mut queued) = (false, false);
        for index in 0..self.containers.len() {
            let target = self.target_of(index);
            let container = &mut self.containers[index];
            let ephemeral = container.plan.role == Role::Ephemeral;
            if ephemeral || !held {
                if matches!(container.state, State::Idle) && container.should_start(self.plan.restart) {
                    container.begin_launch(self.manifest.id(), turn);
                }
                container.advance_launch(open && (ephemeral || !queued), target, turn);
            }
            held |= container.holds_the_rest();
            queued |= container.plan.role == Role::Regular && container.is_being_created();
        }
    }

    /// The attempt whose processes the container at `index` is to share.
    fn target_of(&self, index: usize) -> Target {
        let Some(name) = self.containers[index].plan.extras.as_ref().and_then(|extras| extras.target.as_deref()) else {
            return Target::None;
        };
        let running = self.containers.iter().find(|other| *other.plan.name == *name && other.run().is_some());
        running.map_or(Target::NotRunning, |target| Target::Running(target.attempt()))
    }

    /// A new sandbox means running the init containers again, which a pod that never restarts may not do.
    pub(super) fn end_unless_repeatable(&mut self, turn: &mut Turn) {
        let has_run = self.containers.iter().any(|container| container.latest.is_some() || container.is_alive());
        if self.plan.restart == RestartPolicy::Never && has_run {
            self.end(turn.now.tick, None, turn);
        }
    }
}
