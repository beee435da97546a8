//! Requests to the other cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use kube::{Api, Client};
use outrigger_contract::Error;
use outrigger_contract::k8s::Pod;
use tokio::sync::Semaphore;

use crate::Settings;

const IN_FLIGHT: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) settings: Settings,
    pub(crate) namespaces: BTreeSet<String>,
    permits: Semaphore,
}

/// A request that has failed.
#[derive(Debug)]
pub(crate) struct Failure {
    /// The HTTP status of a refusal. Without one, the request may have been carried out.
    pub(crate) refusal: Option<u16>,
    message: String,
}

impl Failure {
    pub(crate) fn new(action: &str, error: &(dyn std::error::Error + 'static)) -> Self {
        let deepest = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        let status = deepest.downcast_ref::<Box<kube::core::Status>>();
        let cause = status.map_or_else(|| deepest.to_string(), |status| status.message.clone());
        let refusal = status.map(|status| status.code).filter(|code| (400..500).contains(code));
        Self { refusal, message: format!("cannot {action} in the remote cluster: {cause}") }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        if failure.refusal == Some(404) { Self::not_found(failure.message) } else { Self::retry(failure.message) }
    }
}

pub(crate) fn unless_absent<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match outcome {
        Err(Failure { refusal: Some(404), .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// Pauses without end. They double up to `longest`, and jitter adds as much again.
pub(crate) fn backoff(longest: Duration) -> ExponentialBackoff {
    let builder = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_delay(longest);
    builder.with_jitter().without_max_times().build()
}

/// Gives a request its deadline. `action` completes "cannot ...".
pub(crate) async fn within_deadline<T>(
    action: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Failure> {
    match tokio::time::timeout(TIMEOUT, Box::pin(request)).await {
        Ok(outcome) => outcome.map_err(|error| Failure::new(action, &error)),
        Err(elapsed) => Err(Failure::new(action, &elapsed)),
    }
}

impl Cluster {
    pub(crate) fn new(client: Client, mut settings: Settings) -> Self {
        if settings.namespaces.is_empty() {
            settings.namespace.get_or_insert_with(|| client.default_namespace().into());
        }
        let namespaces = settings.namespaces.values().chain(&settings.namespace).cloned().collect();
        Self { client, settings, namespaces, permits: Semaphore::new(IN_FLIGHT) }
    }

    pub(crate) fn pods(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// For the requests of a pod's life, of which a burst of pods makes many at once.
    pub(crate) async fn call<T>(
        &self,
        action: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Failure> {
        let _permit = self.permits.acquire().await;
        within_deadline(action, request).await
    }
}
