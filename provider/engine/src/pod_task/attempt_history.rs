//! Reads the runtime's record of a pod's earlier attempts.

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Attempt, Cause, Event, PodReport};

use super::{PodHandle, termination_message};
use crate::backoff::Backoff;
use crate::resolve;
use crate::time::wall_clock;

pub(super) struct Record {
    pub(super) attempts: Option<Vec<Attempt>>,
    /// The pod's status shows a failure to read the record, which the next report must clear.
    pub(super) fault_was_shown: bool,
}

/// Nothing may start without the record, so this tries until it has it.
pub(super) async fn fetch(handle: &PodHandle, prior: Option<&PodReport>) -> Record {
    let mut failures = 0;
    loop {
        let fault_was_shown = failures > 0;
        let error = match handle.runtime.attempts(&handle.uid).await {
            Ok(attempts) => return Record { attempts, fault_was_shown },
            Err(error) => error,
        };
        // A record that cannot be read must not keep a deleted pod for ever.
        let overdue = handle.unread_stop().is_some_and(|deadline| deadline <= wall_clock());
        if overdue && handle.runtime.remove(&handle.uid).await.is_ok() {
            return Record { attempts: Some(Vec::new()), fault_was_shown };
        }
        handle.reporter.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
        let mut report = prior.cloned().unwrap_or_default();
        if !report.finished {
            report.fault = Some(Cause::new(Cause::PROVIDER_FAILED, error.to_string()));
            handle.reporter.report(report);
        }
        tokio::time::sleep(Backoff::RETRY.next(&mut failures)).await;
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
