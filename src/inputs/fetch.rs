//! Single requests on a pod's behalf.

use std::time::Duration;

use outrigger_contract::{Error, Result};
use tokio::sync::Semaphore;

use crate::client;
use crate::client::retry::Backoff;

/// Retries a refusal for a while. The Node authorizer allows the request because of the pod, and may learn of that pod
/// a moment after the node does.
pub(super) async fn fetch<T, F: Future<Output = kube::Result<T>>>(what: &str, request: impl Fn() -> F) -> Result<T> {
    // Five to ten seconds in all.
    const MAX_TRIES: usize = 18;
    // Each request in flight takes a connection, which both sides pay for and keep.
    static PERMITS: Semaphore = Semaphore::const_new(8);
    let (mut backoff, mut tries) = (Backoff::new(Duration::from_millis(4), Duration::from_secs(1)), 1);
    loop {
        let limited = async {
            let _permit = PERMITS.acquire().await;
            request().await
        };
        match client::with_deadline(limited).await {
            Ok(value) => return Ok(value),
            Err(error) if matches!(client::status_code(&error), Some(403 | 429)) && tries < MAX_TRIES => {
                backoff.pause().await
            }
            Err(error) => {
                return Err(
                    Error::retry(format!("failed to fetch {what}: {}", client::explain(&error))).with_source(error)
                );
            }
        }
        tries += 1;
    }
}
