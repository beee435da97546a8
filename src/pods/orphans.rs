//! The backend's inventory, and the removal of what no pod accounts for.

use std::sync::Arc;

use outrigger_contract::{ErrorKind, PodRef, Result};
use tracing::field::Empty;
use tracing::{Instrument, info_span};

use super::{Synchronizer, backend_lane};
use crate::client::retry::Backoff;
use crate::telemetry::{self, PodTrace, pod_span};

/// What the backend holds. Fails only if the backend rejects the node.
pub(super) async fn inventory(sync: &Synchronizer) -> Result<Vec<PodRef>> {
    let (parts, mut backoff) = (&sync.parts, Backoff::backend());
    loop {
        let span = info_span!("provider.recover", otel.status_description = Empty);
        let outcome =
            backend_lane::call(sync, "recover", None, parts.provider.recover(&parts.identity)).instrument(span).await;
        parts.inventory_failure.send_replace(outcome.as_ref().err().map(ToString::to_string));
        match outcome {
            Ok(held) => return Ok(held),
            Err(error) if error.kind() == ErrorKind::Rejected => return Err(error),
            Err(_) => backoff.pause().await,
        }
    }
}

/// Starts to remove what the node does not know, and returns how many pods that is. Call it only after a full list.
pub(super) fn reap(sync: &Arc<Synchronizer>, held: impl IntoIterator<Item = PodRef>) -> usize {
    let is_watched = |pod: &PodRef| sync.parts.namespace.as_deref().is_none_or(|watched| *pod.namespace == *watched);
    let mut orphans = 0;
    for pod in held.into_iter().filter(|pod| is_watched(pod) && sync.entry(&pod.uid).is_none()) {
        tokio::spawn(remove(sync.clone(), pod));
        orphans += 1;
    }
    orphans
}

async fn remove(sync: Arc<Synchronizer>, pod: PodRef) {
    let node = &sync.parts.identity.node;
    let step = PodTrace::new(&pod.uid, None).step(pod_span!("pod.delete"), &pod, node);
    step.in_scope(|| tracing::info!("removing a pod that the cluster no longer has"));
    let mut backoff = Backoff::backend();
    while sync.entry(&pod.uid).is_none() {
        let worker = sync.turn("backend", &sync.workers).await;
        let span = telemetry::identify(
            info_span!(parent: &step, "provider.remove", otel.status_description = Empty),
            &pod,
            node,
        );
        match backend_lane::remove(&sync, worker, &pod.uid).instrument(span).await {
            Ok(()) => return,
            Err(error) => telemetry::fail(&step, &error.to_string()),
        }
        backoff.pause().await;
    }
}
