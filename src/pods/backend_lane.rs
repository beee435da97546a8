//! One pod's calls to the backend, one at a time.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use outrigger_contract::{Cause, Error, ErrorKind, Event, Reporter, Result};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout};
use tracing::field::Empty;
use tracing::{Instrument, Span, info_span};

use super::Synchronizer;
use super::entry::{Entry, wait_until};
use super::state::BackendStep;
use crate::client::retry::Backoff;
use crate::telemetry;

/// A call that takes longer goes on without its worker, so that slow pods cannot hold the others.
const WORKER_LOAN: Duration = Duration::from_secs(3);
/// A call that takes longer is dropped, and its outcome is unknown.
const CALL_LIMIT: Duration = Duration::from_secs(300);

pub(super) async fn run(entry: Arc<Entry>) {
    let mut backoff = Backoff::backend();
    loop {
        let (step, stop_by) = entry.with(|inner| {
            let step = inner.state.backend_step(Timestamp::now());
            inner.backend_lane_runs = step != BackendStep::Rest;
            (step, inner.state.stop_by)
        });
        match step {
            BackendStep::Rest => return,
            BackendStep::WaitUntil(at) => wait_until(&entry.backend_news, at).await,
            BackendStep::Apply | BackendStep::Remove if Box::pin(work(&entry)).await => backoff.reset(),
            BackendStep::Apply | BackendStep::Remove => {
                // A deletion cuts the pause short. Other news must not, or each status echo would be a retry.
                let deletion = async {
                    while entry.with(|inner| inner.state.stop_by) == stop_by {
                        entry.backend_news.notified().await;
                    }
                };
                let _ = timeout(backoff.next(), deletion).await;
            }
        }
    }
}

/// Takes a worker and does what is due by then. Returns whether the next step may follow at once.
async fn work(entry: &Arc<Entry>) -> bool {
    let sync = &entry.sync;
    let step = entry.with(|inner| inner.steps.current(&inner.state, entry.node()));
    let queued = entry.identify(info_span!(parent: &step, "queue.wait"));
    let worker = sync.turn("backend", &sync.workers).instrument(queued).await;
    let due = entry.with(|inner| match inner.state.backend_step(Timestamp::now()) {
        BackendStep::Apply => {
            inner.state.begin_apply();
            Ok(entry.desired(inner))
        }
        other => Err(other),
    });
    let provider = &sync.parts.provider;
    let outcome = match due {
        Ok(desired) => {
            let span = entry.identify(info_span!(parent: &step, "provider.apply", otel.status_description = Empty));
            let outcome = call(sync, "apply", worker, provider.apply(desired)).instrument(span).await;
            let permanent = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Rejected);
            entry.update(|inner| match &outcome {
                Ok(()) => inner.state.note_applied(),
                Err(error) => inner.state.note_apply_failed(cause(error), permanent),
            });
            outcome
        }
        Err(BackendStep::Remove) => {
            let span = entry.identify(info_span!(parent: &step, "provider.remove", otel.status_description = Empty));
            let outcome = remove(sync, worker, &entry.id.uid).instrument(span).await;
            outcome.inspect(|()| entry.update(|inner| inner.state.note_removed()))
        }
        Err(_) => Ok(()),
    };
    let Err(error) = outcome else { return true };
    telemetry::fail(&step, &error.to_string());
    entry.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
    false
}

fn cause(error: &Error) -> Cause {
    Cause::new(error.reason().unwrap_or(Cause::PROVIDER_FAILED), error.to_string())
}

/// "Already gone" is success.
pub(super) async fn remove(
    sync: &Synchronizer,
    worker: Option<SemaphorePermit<'_>>,
    uid: &outrigger_contract::PodUid,
) -> Result<()> {
    let removal = sync.parts.provider.remove(uid).map(|outcome| match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    });
    call(sync, "remove", worker, removal).await
}

/// Makes a call to the backend: bounded, measured, and with a failure or panic noted on the current span.
pub(super) async fn call<T>(
    sync: &Synchronizer,
    name: &str,
    worker: Option<SemaphorePermit<'_>>,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    let began = Instant::now();
    let mut call = std::pin::pin!(AssertUnwindSafe(call).catch_unwind());
    let prompt = timeout(WORKER_LOAN, &mut call).await;
    drop(worker);
    let ended = match prompt {
        Err(_) => timeout(CALL_LIMIT, call).await,
        prompt => prompt,
    };
    let outcome = match ended {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_)) => Err(Error::retry(format!("the backend panicked in {name}; see the node's log"))),
        Err(_) => Err(Error::retry(format!("the backend did not finish {name} within {} s", CALL_LIMIT.as_secs()))),
    };
    let metrics = &sync.parts.metrics;
    metrics.provider_calls.with_label_values(&[name]).observe(began.elapsed().as_secs_f64());
    if let Err(error) = &outcome {
        metrics.count_error(name);
        telemetry::fail(&Span::current(), &error.to_string());
        tracing::warn!("the backend's {name} failed: {error}");
    }
    outcome
}
