//! When a pod's volumes are set up, updated and retried.

use outrigger_contract::Event;

use super::PodLifecycle;
use super::actions::{Action, ProvidedVolumes};
use super::sandbox::Sandbox;
use super::step::Step;
use crate::backoff::Backoff;
use crate::time::Tick;

#[derive(Default)]
pub(super) struct Volumes {
    /// The sandbox has every volume, though perhaps in an old version.
    pub(super) complete: bool,
    pub(super) busy: bool,
    /// When to provide them next.
    due: Option<Tick>,
    /// A volume was added after the call in flight began.
    added: bool,
    failures: u8,
}

impl Sandbox {
    pub(super) fn refresh_volumes(&mut self, added: bool) {
        if let Some(volumes) = &mut self.volumes {
            volumes.due = Some(Tick::default());
            volumes.complete &= !added;
            volumes.added |= added;
        }
    }

    pub(super) fn advance_volumes(&mut self, step: &mut Step) {
        if let Some(volumes) = &mut self.volumes
            && !volumes.busy
            && volumes.due.is_some_and(|due| step.is_due(due))
        {
            (volumes.busy, volumes.due, volumes.added) = (true, None, false);
            step.act(Action::ProvideVolumes);
        }
    }

    pub(super) fn volumes_are_busy(&self) -> bool {
        self.volumes.as_ref().is_some_and(|volumes| volumes.busy)
    }
}

impl PodLifecycle {
    pub(super) fn handle_volumes_provided(&mut self, provided: ProvidedVolumes, step: &mut Step) {
        let Some(volumes) = &mut self.sandbox.volumes else { return };
        volumes.busy = false;
        if provided.sandbox_lost {
            return self.sandbox_lost(step);
        }
        volumes.complete |= !provided.missing && !volumes.added;
        if provided.failures.is_empty() {
            volumes.failures = 0;
        } else {
            volumes.due.get_or_insert(step.now.tick + Backoff::RETRY.next(&mut volumes.failures));
        }
        for (name, error) in provided.failures {
            step.event(Event::warning(
                "FailedMount",
                format!("MountVolume.SetUp failed for volume {name:?} : {error}"),
            ));
        }
    }
}
