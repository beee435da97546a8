//! The backend's inventory, and the removal of orphans: pods that the backend has and the cluster does not.
//!
//! [`watch`](super::watch) decides when a pod is an orphan.

use std::sync::Arc;

use outrigger_contract::{PodRef, Result};
use tracing::field::Empty;
use tracing::{Instrument, info_span};

use super::{Synchronizer, backend_calls};
use crate::client::retry::Backoff;
use crate::telemetry::{self, PodTrace, pod_span};

/// Asks the backend once which pods it has.
pub(super) async fn inventory(sync: &Synchronizer) -> Result<Vec<PodRef>> {
    let deps = &sync.deps;
    let span = info_span!("provider.recover", otel.status_description = Empty);
    let on_slow = |message| {
        deps.inventory_failure.send_replace(Some(message));
        std::future::pending()
    };
    let recover = deps.provider.recover(&deps.identity);
    let outcome = backend_calls::call(sync, "recover", None, recover, on_slow).instrument(span).await;
    deps.inventory_failure.send_replace(outcome.as_ref().err().map(ToString::to_string));
    outcome
}

/// Tries until the orphan is removed, or until the watch brings a pod with its UID after all.
pub(super) async fn remove(sync: Arc<Synchronizer>, pod: PodRef) {
    let node = &sync.deps.identity.node;
    let parent = PodTrace::new(&pod.uid, None).step(pod_span!("pod.delete"), &pod, node);
    parent.in_scope(|| tracing::info!("removing a pod that the cluster no longer has"));
    let mut backoff = Backoff::backend();
    while sync.pod(&pod.uid).is_none() {
        let permit = sync.backend_permit().await;
        let span = info_span!(parent: &parent, "provider.remove", otel.status_description = Empty);
        let span = telemetry::identify(span, &pod, node);
        match backend_calls::remove(&sync, permit, &pod.uid, drop).instrument(span).await {
            Ok(()) => return,
            Err(error) => telemetry::fail(&parent, &error.to_string()),
        }
        backoff.pause().await;
    }
}
