//! One pod's calls to the backend, one at a time: it applies the desired state, and in the end removes the pod.

use std::sync::Arc;

use outrigger_contract::{Cause, Error, Event, Reporter, Result};
use tokio::time::{Instant, timeout_at};
use tracing::field::Empty;
use tracing::{Instrument, info_span};

use super::backend_calls::{self, PERMIT_TIMEOUT};
use super::clock::Now;
use super::managed_pod::{ManagedPod, wait_until};
use super::state::BackendAction;
use crate::client::retry::Backoff;
use crate::telemetry;

/// The reason of the event about a call that takes long.
const PROVIDER_SLOW: &str = "ProviderSlow";

pub(super) async fn run(pod: Arc<ManagedPod>) {
    let (mut backoff, mut was_slow) = (Backoff::backend(), false);
    loop {
        let (action, stop_by, forced_removal_at) = pod.with_lock(|locked| {
            let action = locked.state.next_backend_action(Now::read());
            locked.pod_worker_runs = action != BackendAction::Idle;
            (action, locked.state.stop_by(), locked.state.forced_removal_at())
        });
        match action {
            BackendAction::Idle => return,
            BackendAction::WaitUntil(at) => wait_until(&pod.wake_pod_worker, at).await,
            BackendAction::Acknowledge => match Box::pin(pod.sync.deps.provider.acknowledge(&pod.id().uid)).await {
                Ok(()) => pod.update(|locked| locked.state.handle_acknowledged()),
                Err(error) => {
                    tracing::warn!("the backend's acknowledge failed: {error}");
                    pod.sync.deps.metrics.count_error("acknowledge");
                    wait_until(&pod.wake_pod_worker, Instant::now() + backoff.next()).await;
                }
            },
            BackendAction::Apply | BackendAction::Remove => {
                if Box::pin(sync_pod(&pod, &mut was_slow)).await.is_ok() {
                    backoff.reset();
                    continue;
                }
                // Only a deletion ends the back-off early. If any change did, each status write would cause a retry.
                let deletion = async {
                    while pod.with_lock(|locked| locked.state.stop_by()) == stop_by {
                        pod.wake_pod_worker.notified().await;
                    }
                };
                let limit = forced_removal_at.filter(|_| action == BackendAction::Apply);
                let retry_at = Instant::now() + backoff.next();
                let _ = timeout_at(limit.map_or(retry_at, |limit| limit.min(retry_at)), deletion).await;
            }
        }
    }
}

/// Waits for a permit and does what is due by then. A failure is also recorded as an event.
///
/// `was_slow` says that the last call outlasted its permit and then failed. The next gives its permit back at once, so
/// that pods for which the backend hangs cannot keep all the permits busy with their retries.
async fn sync_pod(pod: &Arc<ManagedPod>, was_slow: &mut bool) -> Result<()> {
    let sync = &pod.sync;
    let parent = pod.with_lock(|locked| locked.spans.current(&locked.state, pod.node_name()));
    if let Some(files) = &sync.deps.resolver_files
        && pod.with_lock(|locked| locked.state.stop_by().is_none())
    {
        files.refresh().await;
    }
    let queued = pod.identify(info_span!(parent: &parent, "queue.wait"));
    let permit = sync.backend_permit().instrument(queued).await.filter(|_| !*was_slow);
    let began = Instant::now();
    let (action, desired) = pod.with_lock(|locked| {
        let action = locked.state.next_backend_action(Now::read());
        let desired = (action == BackendAction::Apply).then(|| {
            locked.state.begin_apply();
            pod.desired_state(locked)
        });
        (action, desired)
    });
    let warn_slow = |message: String| pod.event(Event::warning(PROVIDER_SLOW, message));
    let outcome = match desired {
        Some(desired) => {
            let span = pod.identify(info_span!(parent: &parent, "provider.apply", otel.status_description = Empty));
            let on_slow = |message| {
                warn_slow(message);
                removal_is_due(pod)
            };
            let apply = sync.deps.provider.apply(desired);
            let outcome = backend_calls::call(sync, "apply", permit, apply, on_slow).instrument(span).await;
            pod.update(|locked| match &outcome {
                Ok(()) => locked.state.handle_applied(),
                Err(error) => locked.state.handle_apply_error(cause(error), error.kind()),
            });
            outcome
        }
        None if action == BackendAction::Remove => {
            let span = pod.identify(info_span!(parent: &parent, "provider.remove", otel.status_description = Empty));
            let outcome = backend_calls::remove(sync, permit, &pod.id().uid, warn_slow).instrument(span).await;
            outcome.inspect(|()| pod.update(|locked| locked.state.handle_removed()))
        }
        None => Ok(()),
    };
    *was_slow = outcome.is_err() && began.elapsed() >= PERMIT_TIMEOUT;
    outcome.inspect_err(|error| {
        telemetry::fail(&parent, &error.to_string());
        pod.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
    })
}

/// Waits until the pod is to be removed from the backend, which a call that hangs must not put off.
async fn removal_is_due(pod: &ManagedPod) {
    loop {
        match pod.with_lock(|locked| (locked.state.next_backend_action(Now::read()), locked.state.forced_removal_at()))
        {
            (BackendAction::Remove, _) => return,
            (_, Some(at)) => wait_until(&pod.wake_pod_worker, at).await,
            (_, None) => pod.wake_pod_worker.notified().await,
        }
    }
}

fn cause(error: &Error) -> Cause {
    Cause::new(error.reason().unwrap_or(Cause::PROVIDER_FAILED), error.to_string())
}
