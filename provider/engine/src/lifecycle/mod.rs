//! A pod's lifecycle as a state machine, with no I/O and no clock.
//!
//! [`PodLifecycle`] says how to drive it. The other files here each hold one part of a kubelet's behaviour.

mod actions;
mod adoption;
mod container;
mod container_start;
mod graceful_stop;
mod held_status;
mod hooks;
mod image_pull;
mod probes;
mod report;
mod resize;
mod restart_backoff;
mod sandbox;
mod spec;
mod start_order;
mod step;
mod termination;
mod termination_message;
mod volumes;

use outrigger_contract::Manifest;
use outrigger_contract::k8s::Pod;

pub(crate) use self::actions::{Action, CancelGroup, Index, Input, OpenedSandbox, Operation, Outcome, ProvidedVolumes};
use self::container::Container;
use self::resize::Resize;
use self::sandbox::{Sandbox, SandboxState};
use self::spec::{ParsedContainer, ParsedPodSpec};
pub(crate) use self::step::Step;
use self::termination::Termination;
use crate::time::Tick;

/// Decides what to start, probe and stop in one pod, and when.
///
/// # Calling order
///
/// Create it with [`new`](Self::new), then repeat these until [`is_finished`](Self::is_finished):
///
/// 1. Make a [`Step`] with the current time.
/// 2. Pass in what has happened. In the first step that is [`handle_history`](Self::handle_history), which is never
///    called again. Later it is [`handle_manifest`](Self::handle_manifest) or [`handle_input`](Self::handle_input), or
///    nothing if only the deadline has passed. [`handle_stop`](Self::handle_stop) may join any step.
/// 3. Call [`advance`](Self::advance) once.
/// 4. Perform the step's actions in order. Each result comes back as an [`Input`] in a step of its own, and a cancelled
///    operation must deliver none.
/// 5. Publish [`report`](Self::report) if it has changed. Wait for a result, an update or the step's deadline.
///
/// The `handle_` methods record facts. `advance` looks at the whole pod and asks for whatever is missing, so the order in
/// which results arrive does not matter.
///
/// # States
///
/// ```text
/// pod        active ──▶ terminating ──▶ finished
///
/// sandbox    Closed ◀─▶ Opening ──▶ Open ──▶ Destroying
///              ▲                     │           ▲
///              └─────── Lost ◀───────┘           │
///                         └──────────────────────┘
///
/// container  Idle ◀─▶ Creating ──▶ Running ──▶ Idle, and round again if it restarts
/// ```
pub(crate) struct PodLifecycle {
    manifest: Manifest,
    spec: ParsedPodSpec,
    /// The pod's `startTime`.
    start_time: Tick,
    sandbox: Sandbox,
    containers: Vec<Container>,
    /// Set once nothing may start any more.
    termination: Option<Box<Termination>>,
    resize: Option<Box<Resize>>,
    /// Whether the runtime records its attempts. If not, the status is the only record of a start, and is never held.
    has_record: bool,
    finished: bool,
}

impl PodLifecycle {
    #[cfg(test)]
    pub(crate) const BYTES_PER_CONTAINER: usize = size_of::<Container>();

    /// A pod in which nothing has run yet. `pod` is the parsed `manifest`.
    pub(crate) fn new(manifest: Manifest, pod: &Pod, start_time: Tick, has_volumes: bool) -> Self {
        let specs = ParsedContainer::all_of(pod).into_iter().enumerate();
        let mut containers: Vec<_> = specs.map(|(index, spec)| Container::new(index, spec)).collect();
        containers.shrink_to_fit();
        Self {
            manifest,
            spec: ParsedPodSpec::of(pod),
            start_time,
            sandbox: Sandbox::new(has_volumes),
            containers,
            termination: None,
            resize: None,
            has_record: false,
            finished: false,
        }
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub(crate) fn start_time(&self) -> Tick {
        self.start_time
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.finished
    }

    /// Applies an update of the pod: images, resources, deadlines, ephemeral containers, and the metadata in its volumes.
    pub(crate) fn handle_manifest(&mut self, manifest: Manifest, pod: &Pod, step: &mut Step) {
        self.manifest = manifest;
        self.spec = ParsedPodSpec::of(pod);
        let (known, mut is_resized) = (self.containers.len(), false);
        for spec in ParsedContainer::all_of(pod) {
            match self.containers.iter_mut().find(|container| container.spec.name == spec.name) {
                Some(container) => {
                    if container.spec.image != spec.image {
                        container.change_image(spec.image, step);
                    }
                    if container.spec.size != spec.size {
                        container.change_size(spec.size, step);
                        is_resized = true;
                    }
                }
                None if self.termination.is_none() => self.containers.push(Container::new(self.containers.len(), spec)),
                None => {}
            }
        }
        if is_resized {
            self.request_resize();
        }
        // A new container may mount a volume that none did before.
        self.sandbox.refresh_volumes(self.containers.len() > known);
        self.containers.iter_mut().for_each(Container::inputs_changed);
    }

    /// Records the result of an action, or a change in the cluster.
    pub(crate) fn handle_input(&mut self, input: Input, step: &mut Step) {
        match input {
            Input::Sandbox(result) => self.handle_sandbox_opened(result, step),
            Input::Volumes(provided) => self.handle_volumes_provided(provided, step),
            Input::Destroyed(result) => self.handle_sandbox_destroyed(result, step),
            Input::Resized(result) => self.handle_resized(result, step),
            Input::InputsChanged => {
                self.sandbox.refresh_volumes(false);
                self.containers.iter_mut().for_each(Container::inputs_changed);
            }
            Input::OverStorageLimit(cause) => self.evict(cause, step),
            Input::Container(index, outcome) => self.handle_outcome(index, outcome, step),
        }
    }

    fn handle_outcome(&mut self, index: Index, outcome: Outcome, step: &mut Step) {
        let (grace, count, termination) = (self.spec.grace, self.containers.len(), self.termination.is_some());
        let Some(container) = self.containers.get_mut(index) else { return };
        match outcome {
            Outcome::Inspected(result) => container.handle_inspected(result, step),
            Outcome::Pulled(result) => container.handle_pulled(result, step),
            Outcome::Configured(result) => container.handle_configured(result, self.spec.revision, step),
            Outcome::Started(standing, result) => {
                if result.is_ok() && self.has_record {
                    container.hold_status_at_start(standing, step);
                }
                let health = container.handle_started(result, termination, step);
                // A resize that came during a failed start was made without this container.
                if container.running().is_some() && container.old_size.is_some() && self.resize.is_none() {
                    self.request_resize();
                }
                match health {
                    container_start::SandboxHealth::Intact => self.sandbox.reset_backoff(),
                    container_start::SandboxHealth::Lost => self.sandbox_lost(step),
                }
            }
            Outcome::Exited(mut exit) => {
                termination_message::limit_message(&mut exit, count);
                container.hold_status_at_exit(exit.code, self.spec.revision, step);
                container.handle_exit(exit, step);
            }
            Outcome::Hooked(result) => container.handle_hook_result(result, grace, step),
            Outcome::Probed(kind, result) => {
                if let Some(grace) = container.handle_probe_result(kind, result, grace, step) {
                    self.stop_unhealthy(index, kind, grace, step);
                }
            }
        }
    }

    /// Adds every action that is due to `step`, and sets its deadline.
    pub(crate) fn advance(&mut self, step: &mut Step) {
        if self.finished {
            return;
        }
        self.terminate_if_due(step);
        self.advance_sandbox(step);
        if self.termination.is_none() {
            self.restart_for_new_images(step);
            self.advance_resize(step);
            self.advance_creations(step);
        }
        for container in &mut self.containers {
            container.held.take_if(|_| self.termination.is_some() || self.sandbox.state != SandboxState::Open);
            container.release_status_if_due(self.spec.revision, step);
        }
        if self.sandbox.can_signal() {
            self.advance_stops(step);
            self.containers.iter_mut().for_each(|container| container.advance_probes(step));
        }
        self.finish_if_stopped(step);
    }
}
