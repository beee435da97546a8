//! A pod's stop deadline on the monotonic clock.

use std::time::Duration;

use outrigger_contract::Timestamp;
use tokio::time::Instant;

use crate::time::wall_clock;

/// A caller repeats its latest deadline, or takes turns among a few.
const REMEMBERED_REQUESTS: usize = 8;

/// Each wall-clock deadline is converted once, when it first arrives, so a later step of that clock cannot move it.
#[derive(Default)]
pub(super) struct StopDeadline {
    earliest: Option<Instant>,
    /// The latest comes last.
    requests: Vec<Timestamp>,
    is_unread: bool,
}

impl StopDeadline {
    pub(super) fn request(&mut self, deadline: Timestamp) {
        if let Some(at) = self.requests.iter().position(|known| *known == deadline) {
            return self.requests[at..].rotate_left(1);
        }
        if self.requests.len() == REMEMBERED_REQUESTS {
            self.requests.remove(0);
        }
        self.requests.push(deadline);
        let left = Duration::try_from(wall_clock().duration_until(deadline)).unwrap_or_default();
        self.earliest = self.earliest.into_iter().chain(Instant::now().checked_add(left)).min();
        self.is_unread = true;
    }

    pub(super) fn get(&self) -> Option<Instant> {
        self.earliest
    }

    /// The deadline, if there has been a new request since the last call.
    pub(super) fn take_unread(&mut self) -> Option<Instant> {
        self.earliest.filter(|_| std::mem::take(&mut self.is_unread))
    }
}
