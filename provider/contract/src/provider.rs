//! The backend that takes whole pods.

use async_trait::async_trait;

use crate::{Access, Backend, DesiredPod, PodUid, Result};

/// Runs whole pods. The node makes one call to `apply` or [`remove`](Backend::remove) at a time for one pod.
///
/// ```
/// # use outrigger_contract::*;
/// # struct Instant;
/// # impl Access for Instant {}
/// # #[async_trait]
/// # impl Backend for Instant {
/// #     fn name(&self) -> &str { "instant" }
/// #     async fn remove(&self, _: &PodUid) -> Result<()> { Ok(()) }
/// # }
/// // Every container succeeds at once.
/// #[async_trait]
/// impl Provider for Instant {
///     async fn apply(&self, pod: DesiredPod) -> Result<()> {
///         let mut report = PodReport::default();
///         if pod.stop.is_none() {
///             for container in pod.manifest.parse().spec.iter().flat_map(|spec| &spec.containers) {
///                 let exit = Box::new(Exit::new(0, pod.start_time, pod.start_time));
///                 report.containers.push(ContainerReport::new(&*container.name, ContainerState::Terminated(exit)));
///             }
///         }
///         report.finished = true;
///         pod.reporter.report(report);
///         Ok(())
///     }
/// }
/// ```
#[async_trait]
pub trait Provider: Backend + Access {
    /// Brings a pod to the desired state: creates, adopts, updates or stops it.
    ///
    /// Idempotent, and called again when the manifest or the stop deadline changes. Return as soon as the request is
    /// accepted, and report progress through `pod.reporter`. A pod that has [finished](crate::PodReport::finished) must
    /// never run again, and one that arrives with `stop` set must start nothing.
    ///
    /// A [rejection](crate::Error::rejected) fails the pod. Any other error is shown on the pod and retried
    /// indefinitely.
    async fn apply(&self, pod: DesiredPod) -> Result<()>;

    /// Says that the cluster has a finished pod's last status, so that only its logs are still needed.
    ///
    /// Called for a pod that is not about to be removed, and again after each restart of the node. An error is retried.
    async fn acknowledge(&self, uid: &PodUid) -> Result<()> {
        let _ = uid;
        Ok(())
    }
}
