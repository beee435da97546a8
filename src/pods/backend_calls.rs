//! What the synchronizer's calls to the backend get beside their deadline: a metric, and a way to show that they are slow.

use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use outrigger_contract::{Error, ErrorKind, PodUid, Result};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, timeout};
use tracing::Span;

use super::Synchronizer;
use crate::telemetry;

/// A call that takes longer gives up its permit and goes on, so that slow pods cannot block the others.
pub(super) const PERMIT_TIMEOUT: Duration = Duration::from_secs(3);
/// Users are told of a call that takes longer.
const SLOW_AFTER: Duration = Duration::from_secs(30);

/// Keeps `permit` until `work` ends, or for [`PERMIT_TIMEOUT`].
async fn with_permit<T>(permit: Option<SemaphorePermit<'_>>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    let early = timeout(PERMIT_TIMEOUT, &mut work).await;
    drop(permit);
    match early {
        Ok(outcome) => outcome,
        Err(_) => work.await,
    }
}

/// Makes the call `name`. A failure is recorded on the current span.
///
/// If the call is slow, `on_slow` gets a message that says so. Should its future end first, the call is cancelled.
pub(super) async fn call<T, F: Future<Output = ()>>(
    sync: &Synchronizer,
    name: &str,
    permit: Option<SemaphorePermit<'_>>,
    call: impl Future<Output = Result<T>>,
    on_slow: impl FnOnce(String) -> F,
) -> Result<T> {
    let began = Instant::now();
    let cancelled = async {
        sleep(SLOW_AFTER).await;
        let message = format!("the backend has not finished {name} after {} s", SLOW_AFTER.as_secs());
        tracing::warn!("{message}");
        on_slow(message).await;
        Error::retry(format!("the backend did not finish {name} within {} s", began.elapsed().as_secs()))
    };
    let outcome = tokio::select! {
        biased;
        outcome = with_permit(permit, call) => outcome,
        error = cancelled => Err(error),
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
pub(super) async fn remove(
    sync: &Synchronizer,
    permit: Option<SemaphorePermit<'_>>,
    uid: &PodUid,
    on_slow: impl FnOnce(String),
) -> Result<()> {
    let removal = sync.deps.provider.remove(uid).map(|outcome| match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    });
    call(sync, "remove", permit, removal, |message| {
        on_slow(message);
        std::future::pending()
    })
    .await
}

#[cfg(test)]
mod tests {
    use tokio::sync::Semaphore;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn slow_work_gives_up_its_permit_and_goes_on() {
        let (permits, began) = (Semaphore::new(1), Instant::now());
        let slow = with_permit(permits.try_acquire().ok(), sleep(SLOW_AFTER).map(|()| began.elapsed()));
        let next = permits.acquire().map(|_| began.elapsed());
        assert_eq!(tokio::join!(slow, next), (SLOW_AFTER, PERMIT_TIMEOUT));
    }
}
