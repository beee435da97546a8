//! Gives running containers their new CPU and memory: in place, or by a restart where their `resizePolicy` asks for one.

use outrigger_contract::resources::Size;
use outrigger_contract::{AttemptId, ErrorKind, Event, Result};

use super::PodLifecycle;
use super::actions::Action;
use super::container::Container;
use super::container_start::Creation;
use super::sandbox::SandboxState;
use super::spec::Role;
use super::step::Step;
use crate::backoff::Backoff;
use crate::time::Tick;

/// A resize that the runtime has not carried out yet.
#[derive(Default)]
pub(super) struct Resize {
    /// When to call the runtime next.
    due: Option<Tick>,
    busy: bool,
    failures: u8,
    pub(super) error: Option<Box<str>>,
}

impl Container {
    pub(super) fn change_size(&mut self, size: Size, step: &mut Step) {
        let old = std::mem::replace(&mut self.spec.size, size);
        if self.is_alive() {
            let in_force = self.old_size.take().map_or(old, |size| *size);
            self.set_size_in_force(in_force);
        } else if matches!(self.creation(), Some(Creation::Configuring { .. })) {
            self.cancel_creation(step);
        }
    }

    pub(super) fn set_size_in_force(&mut self, size: Size) {
        self.old_size = (size != self.spec.size).then(|| Box::new(size));
    }

    fn must_restart_for_size(&self) -> bool {
        let mut resources = self.spec.extras.iter().flat_map(|extras| &extras.restart_to_resize);
        self.old_size.as_ref().is_some_and(|old| resources.any(|resource| old.differs_in(&self.spec.size, resource)))
    }
}

impl PodLifecycle {
    pub(super) fn request_resize(&mut self) {
        let resize = self.resize.get_or_insert_default();
        (resize.due, resize.failures, resize.error) = (Some(Tick::default()), 0, None);
    }

    /// A container that starts with its new resources needs the pod to have its own.
    pub(super) fn resize_holds_starts(&self) -> bool {
        self.resize.as_ref().is_some_and(|resize| resize.failures == 0)
    }

    pub(super) fn advance_resize(&mut self, step: &mut Step) {
        let Some(resize) = self.resize.as_mut().filter(|it| !it.busy && self.sandbox.state == SandboxState::Open)
        else {
            return;
        };
        // Those that restart go first, since they may use more than the pod is to have.
        let mut must_wait = false;
        for container in self.containers.iter_mut().filter(|container| container.is_alive()) {
            must_wait |= container.running().is_none() || container.must_restart_for_size();
            if container.must_restart_for_size() {
                container.stop_for_restart("resize requires restart", self.spec.grace, step);
            }
        }
        if !must_wait && resize.due.is_some_and(|due| step.is_due(due)) {
            (resize.busy, resize.due) = (true, None);
            let running = self.containers.iter().filter(|it| it.is_alive() && it.spec.role != Role::Ephemeral);
            step.act(Action::Resize(running.map(|it| (it.attempt(), it.spec.size.clone())).collect()));
        }
    }

    pub(super) fn handle_resized(&mut self, result: Result<Vec<(AttemptId, Size)>>, step: &mut Step) {
        let Some(resize) = &mut self.resize else { return };
        resize.busy = false;
        match result {
            Ok(sizes) => {
                for (attempt, size) in sizes {
                    let container = self.containers.iter_mut().find(|it| it.is_alive() && it.attempt() == attempt);
                    container.into_iter().for_each(|container| container.set_size_in_force(size.clone()));
                }
                if self.resize.take_if(|resize| resize.due.is_none()).is_some() {
                    step.event(Event::normal("ResizeCompleted", "Pod resize completed"));
                }
            }
            // A newer resize has come meanwhile.
            Err(_) if resize.due.is_some() => {}
            Err(error) => {
                step.event(Event::warning("ResizeError", format!("Pod resize error: {error}")));
                let retry = step.now.tick + Backoff::RETRY.next(&mut resize.failures);
                resize.due = (error.kind() != ErrorKind::Unsupported).then_some(retry);
                resize.error = Some(error.to_string().into());
            }
        }
    }
}
