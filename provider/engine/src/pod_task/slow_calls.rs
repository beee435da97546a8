//! Shows on a pod which call to the backend it is waiting for.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outrigger_contract::{Access, AttemptId, Connection, Event, PodUid, Process, Result, Streams};
use tokio::time::sleep;

use super::PodHandle;
use crate::guard::{REQUEST_TIMEOUT, catch_panic, until_answered};
use crate::time::go_duration;

/// The reason of the event about a call that is slow or hangs. The engine cannot tell which.
pub(super) const PROVIDER_SLOW: &str = "ProviderSlow";
pub(super) const SLOW_AFTER: Duration = Duration::from_secs(30);
/// The event is repeated, since the cluster forgets it after an hour.
const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(600);

/// A method of the backend, and the volume, image or container that it is called for.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    name: &'static str,
    subject: Option<&'a str>,
    slow_after: Duration,
    first_timeout: Duration,
}

impl<'a> Call<'a> {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, subject: None, slow_after: SLOW_AFTER, first_timeout: REQUEST_TIMEOUT }
    }

    pub(super) fn of(name: &'static str, subject: &'a str) -> Self {
        Self { subject: Some(subject), ..Self::new(name) }
    }

    /// A large image takes minutes, and the pod already has a `Pulling` event.
    pub(super) fn pull(image: &'a str) -> Self {
        Self { slow_after: REQUEST_TIMEOUT, first_timeout: Duration::from_secs(3600), ..Self::of("pull", image) }
    }

    pub(super) fn slow_message(&self) -> String {
        let subject = self.subject.map(|subject| format!(" for {subject:?}")).unwrap_or_default();
        let (name, time) = (self.name, go_duration(self.slow_after));
        format!("the backend's {name} call{subject} has taken more than {time}; still waiting for it")
    }
}

/// Keeps a message in the pod's list of slow calls until it is dropped.
struct Listed<'a>(&'a PodHandle, Arc<str>);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.edit_slow_calls(|calls| calls.retain(|call| !Arc::ptr_eq(call, &self.1)));
    }
}

impl PodHandle {
    /// Makes an idempotent call that may be dropped: see [`until_answered`].
    pub(super) async fn call<T, F>(&self, call: Call<'_>, make: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.warn_if_slow(call, until_answered(call.name, call.first_timeout, make)).await
    }

    /// Waits for `answer`, however long it takes.
    pub(crate) async fn warn_if_slow<T>(&self, call: Call<'_>, answer: impl Future<Output = T>) -> T {
        tokio::select! {
            biased;
            answer = answer => answer,
            never = self.warn(call) => match never {},
        }
    }

    async fn warn(&self, call: Call<'_>) -> Infallible {
        sleep(call.slow_after).await;
        let listed = Listed(self, call.slow_message().into());
        self.edit_slow_calls(|calls| calls.push(listed.1.clone()));
        loop {
            self.reporter.event(Event::warning(PROVIDER_SLOW, &*listed.1));
            sleep(REPEAT_WARNING_AFTER).await;
        }
    }
}

/// What probes and hooks call. A command must not run twice, so neither call is repeated.
#[async_trait]
impl Access for PodHandle {
    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        let exec = catch_panic("exec", || self.runtime.exec(uid, attempt, command, streams));
        self.warn_if_slow(Call::of("exec", &attempt.container), exec).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        self.warn_if_slow(Call::new("dial"), catch_panic("dial", || self.runtime.dial(uid, host, port))).await
    }
}
