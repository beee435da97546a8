//! The backend that takes whole pods.

use async_trait::async_trait;

use crate::{Access, Backend, DesiredPod, Result};

/// Runs whole pods. The node makes one call to `apply` or [`remove`](Backend::remove) at a time for one pod.
#[async_trait]
pub trait Provider: Backend + Access {
    /// Brings a pod to the desired state: creates, adopts, updates or stops it.
    ///
    /// Idempotent, and called again when the manifest or the stop deadline changes. Return once the order is taken, and
    /// tell of progress through `pod.reporter`. A pod that has [finished](crate::PodReport::finished) must never run
    /// again, and one that arrives with `stop` set must start nothing.
    ///
    /// A [rejection](crate::Error::rejected) fails the pod. Any other error is shown on the pod and retried without end.
    async fn apply(&self, pod: DesiredPod) -> Result<()>;
}
