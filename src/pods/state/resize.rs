//! A resize that waits for room on the node, or for the backend.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodCondition, PodSpec};
use outrigger_contract::{Cause, Manifest};

use super::{Now, PodState};
use crate::pods::status::{self, RESIZE_DEFERRED};

/// A pod has this from its first resize on.
pub(super) struct Resize {
    pending: Option<Pending>,
    /// When the resources that the backend has were allocated, and for which generation of the pod.
    allocated: (Timestamp, i64),
}

/// A resize that the node has refused, for now or for good.
struct Pending {
    desired: Manifest,
    refusal: Cause,
    since: Timestamp,
}

impl PodState {
    pub(super) fn resize_mut(&mut self, now: Now) -> &mut Resize {
        let allocated = (now.wall, self.manifest.generation());
        self.resize.get_or_insert_with(|| Box::new(Resize { pending: None, allocated }))
    }

    fn pending_resize(&self) -> Option<&Pending> {
        self.resize.as_ref()?.pending.as_ref()
    }

    pub(super) fn has_pending_resize(&self) -> bool {
        !self.is_terminated() && self.pending_resize().is_some()
    }

    /// The pod as the API server has it. [`Self::manifest`] has the resources that are allocated.
    pub(in crate::pods) fn desired_manifest(&self) -> &Manifest {
        self.pending_resize().map_or(&self.manifest, |pending| &pending.desired)
    }

    pub(in crate::pods) fn is_resize_deferred(&self) -> bool {
        self.occupies_node() && self.pending_resize().is_some_and(|it| &*it.refusal.reason == RESIZE_DEFERRED)
    }

    pub(in crate::pods) fn note_resize_allocated(&mut self, generation: i64, now: Now) {
        self.resize_mut(now).allocated = (now.wall, generation);
    }

    /// Takes the desired manifest and why it is refused, if it is. Returns the refusal if its reason is news.
    pub(in crate::pods) fn set_pending_resize(
        &mut self,
        refused: Option<(Manifest, Cause)>,
        now: Now,
    ) -> Option<Cause> {
        let old = self.resize.as_mut().and_then(|resize| resize.pending.take());
        if old.as_ref().map(|old| &old.refusal) != refused.as_ref().map(|(_, refusal)| refusal) && !self.is_adopting() {
            self.writes.mark_changed();
        }
        let (desired, refusal) = refused?;
        let since = old.filter(|old| old.refusal.reason == refusal.reason).map(|old| old.since);
        self.resize_mut(now).pending =
            Some(Pending { desired, refusal: refusal.clone(), since: since.unwrap_or(now.wall) });
        since.is_none().then_some(refusal)
    }

    pub(super) fn resize_conditions(&self, spec: &PodSpec) -> Vec<PodCondition> {
        let Some(resize) = self.resize.as_ref().filter(|_| !self.is_terminated()) else { return Vec::new() };
        let pending =
            resize.pending.iter().map(|it| status::resize_pending(&it.refusal, it.since, it.desired.generation()));
        pending.chain(status::resize_in_progress(spec, &self.report, resize.allocated.0, resize.allocated.1)).collect()
    }
}
