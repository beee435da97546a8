//! Retries the requests that a node makes as it starts, within `--startup-timeout`.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::client;
use crate::client::retry::Backoff;

const FIRST_START_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct StartupRetry {
    server: String,
    deadline: Option<Instant>,
    /// What to do about credentials that the API server does not accept.
    unauthorized_remedy: &'static str,
}

impl StartupRetry {
    /// A node that has run before waits out an outage. For a new one, a silent server is more likely a wrong address.
    pub(crate) fn new(server: &http::Uri, limit: Option<Duration>, has_run_before: bool) -> Self {
        let limit = limit.or((!has_run_before).then_some(FIRST_START_TIMEOUT)).filter(|limit| !limit.is_zero());
        let unauthorized_remedy = "give --kubeconfig a current certificate or token of this cluster";
        Self { server: server.to_string(), deadline: limit.map(|limit| Instant::now() + limit), unauthorized_remedy }
    }

    pub(crate) fn refused_with(self, unauthorized_remedy: &'static str) -> Self {
        Self { unauthorized_remedy, ..self }
    }

    /// Repeats `request` through an outage. `action` completes "cannot ..." in the error for a refusal.
    pub(crate) async fn run<T>(
        &self,
        action: &str,
        mut request: impl AsyncFnMut() -> kube::Result<T>,
    ) -> anyhow::Result<T> {
        // An API server that has just started refuses what it will allow in a moment.
        const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);
        let (mut backoff, mut refused_since) = (Backoff::new(Duration::from_millis(100), Duration::from_secs(2)), None);
        let (mut cause, mut last_error) = ("it did not answer".to_owned(), None);
        let tries = async {
            loop {
                let error = match client::with_deadline(request()).await {
                    Ok(value) => return Some(value),
                    Err(error) => &*last_error.insert(error),
                };
                let is_new_cause = std::mem::replace(&mut cause, client::explain(error)) != cause;
                match client::status_code(error) {
                    _ if client::is_outage(error) => refused_since = None,
                    Some(403 | 404 | 409)
                        if refused_since.get_or_insert_with(Instant::now).elapsed() < REFUSAL_TIMEOUT => {}
                    _ => return None,
                }
                if is_new_cause && self.deadline.is_none() {
                    tracing::warn!("waiting for the API server at {}: {cause}", self.server);
                }
                backoff.pause().await;
            }
        };
        let outcome = match self.deadline {
            Some(deadline) => timeout_at(deadline, tries).await.ok().flatten(),
            None => tries.await,
        };
        outcome.ok_or_else(|| {
            let refused = format!("cannot {action} at {}: {cause}", self.server);
            let message = match last_error.as_ref().and_then(client::status_code) {
                None => format!("cannot reach the API server at {} (check --kubeconfig): {cause}", self.server),
                Some(401) => format!("{refused}; {}", self.unauthorized_remedy),
                Some(403) => format!("{refused}; `outrigger doctor` lists the rights that the node needs"),
                Some(_) => refused,
            };
            match last_error {
                Some(error) => client::describe_as(message, error),
                None => anyhow::Error::msg(message),
            }
        })
    }
}
