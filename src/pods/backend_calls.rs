//! What every call to the backend gets: a deadline, a metric, and protection from a panic.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use outrigger_contract::{Error, ErrorKind, PodUid, Result};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout};
use tracing::Span;

use super::Synchronizer;
use crate::telemetry;

/// A call that takes longer gives up its permit and goes on, so that slow pods cannot block the others.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(3);
/// A call that takes longer is dropped, and its outcome is unknown.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);

/// Makes the call `name`. A failure or panic is recorded on the current span.
pub(super) async fn call<T>(
    sync: &Synchronizer,
    name: &str,
    permit: Option<SemaphorePermit<'_>>,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    let began = Instant::now();
    let mut call = std::pin::pin!(AssertUnwindSafe(call).catch_unwind());
    let with_permit = timeout(PERMIT_TIMEOUT, &mut call).await;
    drop(permit);
    let ended = match with_permit {
        Err(_) => timeout(CALL_TIMEOUT, call).await,
        ended => ended,
    };
    let outcome = match ended {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_panic)) => Err(Error::retry(format!("the backend panicked in {name}; see the node's log"))),
        Err(elapsed) => {
            let message = format!("the backend did not finish {name} within {} s", CALL_TIMEOUT.as_secs());
            Err(Error::retry(message).with_source(elapsed))
        }
    };
    let metrics = &sync.deps.metrics;
    metrics.provider_calls.with_label_values(&[name]).observe(began.elapsed().as_secs_f64());
    if let Err(error) = &outcome {
        metrics.count_error(name);
        telemetry::fail(&Span::current(), &error.to_string());
        tracing::warn!("the backend's {name} failed: {error}");
    }
    outcome
}

/// Removes a pod from the backend. It succeeds if the pod is gone already.
pub(super) async fn remove(sync: &Synchronizer, permit: Option<SemaphorePermit<'_>>, uid: &PodUid) -> Result<()> {
    let removal = sync.deps.provider.remove(uid).map(|outcome| match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    });
    call(sync, "remove", permit, removal).await
}
