//! Former names that other modules still use.

use std::sync::Arc;

use tracing::Span;

use super::state::Overrides;
use super::{Dependencies, PodHandle, PodLister, Synchronizer};

pub(crate) type Parts = Dependencies;
pub(crate) type Directory = PodLister;

impl Synchronizer {
    pub(crate) fn directory(self: &Arc<Self>) -> PodLister {
        self.lister()
    }
}

impl PodLister {
    pub(crate) async fn complete(&self) {
        self.wait_for_sync().await;
    }
}

impl PodHandle {
    pub(crate) fn steer(&self, change: impl FnOnce(&mut Overrides)) -> bool {
        self.set_overrides(change)
    }

    pub(crate) fn step(&self, span: Span) -> Span {
        self.start_span(span)
    }
}
