//! What the backend hands to a pod's task.

use outrigger_contract::{DesiredPod, Timestamp};
use tokio::time::Instant;

#[derive(Clone)]
pub(in crate::node) struct Update {
    pub(super) pod: DesiredPod,
    /// The stop's deadline on the monotonic clock.
    pub(super) stop_at: Option<Instant>,
}

impl Update {
    /// Each deadline is converted once, when it arrives, so that a later step of the wall clock cannot move it.
    pub(in crate::node) fn new(pod: DesiredPod, previous: Option<&Self>, now: Timestamp) -> Self {
        let new_stop = pod.stop.as_ref().filter(|_| previous.is_none_or(|previous| previous.pod.stop != pod.stop));
        let left = new_stop.map(|stop| stop.deadline.duration_since(now).try_into().unwrap_or_default());
        let new = left.and_then(|left| Instant::now().checked_add(left));
        Self { pod, stop_at: new.into_iter().chain(previous.and_then(|previous| previous.stop_at)).min() }
    }
}
