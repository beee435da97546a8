//! Turns a backend's panic into an error, and gives its calls a deadline.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use outrigger_contract::{Cause, Error, Result};
use tokio::time::timeout;

/// The deadline of a call that has no reason to be slow: a kubelet's `--runtime-request-timeout`.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// The panic's own text may hold a secret, so it stays in the log.
pub(crate) fn panicked(name: &str) -> Error {
    Error::retry(format!("the backend panicked in {name}; see the node's log")).with_reason(Cause::PROVIDER_FAILED)
}

/// Makes the call `name`, with a panic as its error. `call` runs inside, since it can panic before it has a future.
pub(crate) async fn catch_panic<T, F>(name: &str, call: impl FnOnce() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    AssertUnwindSafe(async { call().await }).catch_unwind().await.unwrap_or_else(|_| Err(panicked(name)))
}

/// Makes a call once, and drops it at `limit`. Its outcome is then unknown.
pub(crate) async fn within<T, F>(name: &str, limit: Duration, call: impl FnOnce() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let late = |_| Err(Error::retry(format!("the backend did not finish {name} within {} s", limit.as_secs())));
    timeout(limit, catch_panic(name, call)).await.unwrap_or_else(late)
}

/// Makes an idempotent call until it answers. It is dropped at `limit` and made again with twice the time, so a call that
/// hangs is replaced, and one that is rightly slow succeeds in the end.
pub(crate) async fn until_answered<T, F>(name: &str, mut limit: Duration, mut call: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    loop {
        if let Ok(answer) = timeout(limit, catch_panic(name, &mut call)).await {
            return answer;
        }
        tracing::warn!("the backend did not finish {name} within {} s, so it is called again", limit.as_secs());
        limit = limit.saturating_mul(2);
    }
}
