//! One pod's calls to the backend, one at a time: it applies the desired state, and in the end removes the pod.

use std::sync::Arc;

use outrigger_contract::{Cause, Error, Event, Reporter, Result};
use tokio::time::timeout;
use tracing::field::Empty;
use tracing::{Instrument, info_span};

use super::backend_calls;
use super::clock::Now;
use super::managed_pod::{ManagedPod, wait_until};
use super::state::BackendAction;
use crate::client::retry::Backoff;
use crate::telemetry;

pub(super) async fn run(pod: Arc<ManagedPod>) {
    let mut backoff = Backoff::backend();
    loop {
        let (action, stop_by) = pod.with_lock(|locked| {
            let action = locked.state.next_backend_action(Now::read());
            locked.pod_worker_runs = action != BackendAction::Idle;
            (action, locked.state.stop_by())
        });
        match action {
            BackendAction::Idle => return,
            BackendAction::WaitUntil(at) => wait_until(&pod.wake_pod_worker, at).await,
            BackendAction::Apply | BackendAction::Remove if Box::pin(sync_pod(&pod)).await.is_ok() => backoff.reset(),
            BackendAction::Apply | BackendAction::Remove => {
                // Only a deletion ends the back-off early. If any change did, each status write would cause a retry.
                let deletion = async {
                    while pod.with_lock(|locked| locked.state.stop_by()) == stop_by {
                        pod.wake_pod_worker.notified().await;
                    }
                };
                let _ = timeout(backoff.next(), deletion).await;
            }
        }
    }
}

/// Waits for a permit and does what is due by then. A failure is also recorded as an event.
async fn sync_pod(pod: &Arc<ManagedPod>) -> Result<()> {
    let sync = &pod.sync;
    let parent = pod.with_lock(|locked| locked.spans.current(&locked.state, pod.node_name()));
    if let Some(files) = &sync.deps.resolver_files
        && pod.with_lock(|locked| locked.state.stop_by().is_none())
    {
        files.refresh().await;
    }
    let queued = pod.identify(info_span!(parent: &parent, "queue.wait"));
    let permit = sync.backend_permit().instrument(queued).await;
    let (action, desired) = pod.with_lock(|locked| {
        let action = locked.state.next_backend_action(Now::read());
        let desired = (action == BackendAction::Apply).then(|| {
            locked.state.begin_apply();
            pod.desired_state(locked)
        });
        (action, desired)
    });
    let outcome = match desired {
        Some(desired) => {
            let span = pod.identify(info_span!(parent: &parent, "provider.apply", otel.status_description = Empty));
            let outcome =
                backend_calls::call(sync, "apply", permit, sync.deps.provider.apply(desired)).instrument(span).await;
            pod.update(|locked| match &outcome {
                Ok(()) => locked.state.handle_applied(),
                Err(error) => locked.state.handle_apply_error(cause(error), error.kind()),
            });
            outcome
        }
        None if action == BackendAction::Remove => {
            let span = pod.identify(info_span!(parent: &parent, "provider.remove", otel.status_description = Empty));
            let outcome = backend_calls::remove(sync, permit, &pod.id.uid).instrument(span).await;
            outcome.inspect(|()| pod.update(|locked| locked.state.handle_removed()))
        }
        None => Ok(()),
    };
    outcome.inspect_err(|error| {
        telemetry::fail(&parent, &error.to_string());
        pod.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
    })
}

fn cause(error: &Error) -> Cause {
    Cause::new(error.reason().unwrap_or(Cause::PROVIDER_FAILED), error.to_string())
}
