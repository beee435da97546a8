//! The order in which containers start: init containers and sidecars one by one, then the regular ones.

use super::PodLifecycle;
use super::container::{Container, State};
use super::container_start::Target;
use super::spec::{RestartPolicy, Role};
use super::step::Step;

impl Container {
    /// Whether the containers after it must still wait for it.
    fn blocks_later_containers(&self) -> bool {
        matches!(self.spec.role, Role::Init | Role::Sidecar) && !self.initialized
    }

    /// A kubelet starts a pod's containers one by one and waits for each postStart hook. Service meshes rely on it.
    pub(super) fn is_being_created(&self) -> bool {
        match &self.state {
            State::Idle => false,
            State::Creating(creation) => creation.is_under_way(),
            State::Running(running) => running.in_post_start,
        }
    }
}

impl PodLifecycle {
    pub(super) fn advance_creations(&mut self, step: &mut Step) {
        let sandbox_is_ready = self.sandbox.is_ready() && !self.resize_holds_starts();
        let (mut blocked, mut queued) = (false, false);
        for index in 0..self.containers.len() {
            let target = self.target_of(index);
            let container = &mut self.containers[index];
            let ephemeral = container.spec.role == Role::Ephemeral;
            if ephemeral || !blocked {
                if matches!(container.state, State::Idle) && container.should_start() {
                    container.begin_creation(self.manifest.id(), step);
                }
                container.advance_creation(sandbox_is_ready && (ephemeral || !queued), target, step);
            }
            blocked |= container.blocks_later_containers();
            queued |= container.spec.role == Role::Regular && container.is_being_created();
        }
    }

    /// The attempt whose processes the container at `index` is to share.
    fn target_of(&self, index: usize) -> Target {
        let Some(name) = self.containers[index].spec.extras.as_ref().and_then(|extras| extras.target.as_deref()) else {
            return Target::None;
        };
        let running = self.containers.iter().find(|other| *other.spec.name == *name && other.running().is_some());
        running.map_or(Target::NotRunning, |target| Target::Running(target.attempt()))
    }

    /// Ends a pod with `restartPolicy: Never` that has lost its sandbox, since a new one would run its containers
    /// again. As on a kubelet, their own policies and rules do not matter here.
    pub(super) fn terminate_unless_restartable(&mut self, step: &mut Step) {
        let has_run = self.containers.iter().any(|container| container.latest.is_some() || container.is_alive());
        if self.spec.restart == RestartPolicy::Never && has_run {
            self.terminate(step.now.tick, None, step);
        }
    }
}
