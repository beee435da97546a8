//! Reads the runtime's record of a pod: its earlier attempts, and its eviction.

use std::pin::pin;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Attempt, Cause, Event, PodReport, Result};
use tokio::time::{Instant, sleep, timeout};

use super::slow_calls::{Call, PROVIDER_SLOW, SLOW_AFTER};
use super::{PodHandle, termination_message};
use crate::backoff::Backoff;
use crate::resolve;

pub(super) struct RecordReader<'a> {
    handle: &'a PodHandle,
    prior: Option<&'a PodReport>,
    /// The pod's status shows a failure to read the record, which the next report must clear.
    pub(super) fault_was_shown: bool,
}

impl<'a> RecordReader<'a> {
    pub(super) fn new(handle: &'a PodHandle, prior: Option<&'a PodReport>) -> Self {
        Self { handle, prior, fault_was_shown: false }
    }

    pub(super) async fn attempts(&mut self) -> Option<Vec<Attempt>> {
        let PodHandle { runtime, uid, .. } = self.handle;
        self.read(Call::new("attempts"), || runtime.attempts(uid)).await.unwrap_or(Some(Vec::new()))
    }

    pub(super) async fn eviction(&mut self) -> Option<Cause> {
        let PodHandle { runtime, uid, .. } = self.handle;
        self.read(Call::new("eviction"), || runtime.eviction(uid)).await.flatten()
    }

    /// Nothing may start without the record, so this tries until it has it. `None` if it has removed the pod instead.
    async fn read<T, F>(&mut self, call: Call<'_>, mut make: impl FnMut() -> F) -> Option<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (handle, mut failures) = (self.handle, 0);
        loop {
            let mut answer = pin!(handle.call(call, &mut make));
            let answer = match timeout(SLOW_AFTER, &mut answer).await {
                Ok(answer) => answer,
                Err(_) => {
                    self.show(Cause::new(PROVIDER_SLOW, call.slow_message()));
                    answer.await
                }
            };
            let error = match answer {
                Ok(record) => return Some(record),
                Err(error) => error.to_string(),
            };
            // A record that cannot be read must not keep a deleted pod for ever.
            let overdue = handle.stop_deadline().is_some_and(|deadline| deadline <= Instant::now());
            if overdue
                && Box::pin(handle.call(Call::new("remove"), || handle.runtime.remove(&handle.uid))).await.is_ok()
            {
                return None;
            }
            handle.reporter.event(Event::warning(Cause::PROVIDER_FAILED, error.as_str()));
            self.show(Cause::new(Cause::PROVIDER_FAILED, error));
            sleep(Backoff::RETRY.next(&mut failures)).await;
        }
    }

    fn show(&mut self, fault: Cause) {
        self.fault_was_shown = true;
        self.handle.show_fault(self.prior, fault);
    }
}

/// Fills in the termination messages of attempts that exited while the node was down.
pub(super) async fn fill_in_messages(handle: &PodHandle, pod: &Pod, attempts: &mut [Attempt]) {
    for Attempt { id, exit, .. } in attempts {
        if let Some(exit) = exit
            && let Some(container) = resolve::find_container(pod, &id.container)
            && container.termination_message_policy.as_deref() == Some("FallbackToLogsOnError")
        {
            termination_message::fall_back_to_logs(handle, id, exit).await;
        }
    }
}
