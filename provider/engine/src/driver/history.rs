//! Asks the runtime what has run of a pod before.

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Attempt, Cause, Event, PodReport, Timestamp};

use super::{PodLink, message};
use crate::machine::Backoff;
use crate::resolve;

pub(super) struct Record {
    pub(super) attempts: Option<Vec<Attempt>>,
    /// The pod has been told of a failure to read it, which the next report must take back.
    pub(super) fault_was_shown: bool,
}

/// Nothing may start without the record, so this tries until it has it.
pub(super) async fn fetch(link: &PodLink, prior: Option<&PodReport>) -> Record {
    let mut failures = 0;
    loop {
        let fault_was_shown = failures > 0;
        let error = match link.runtime.attempts(&link.uid).await {
            Ok(attempts) => return Record { attempts, fault_was_shown },
            Err(error) => error,
        };
        // A record that cannot be read must not keep a deleted pod for ever.
        let overdue = link.posted_stop().is_some_and(|deadline| deadline <= Timestamp::now());
        if overdue && link.runtime.remove(&link.uid).await.is_ok() {
            return Record { attempts: Some(Vec::new()), fault_was_shown };
        }
        link.reporter.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
        let mut report = prior.cloned().unwrap_or_default();
        if !report.finished {
            report.fault = Some(Cause::new(Cause::PROVIDER_FAILED, error.to_string()));
            link.reporter.report(report);
        }
        tokio::time::sleep(Backoff::RETRY.next(&mut failures)).await;
    }
}

/// Gives the attempts that ended unwatched the termination messages that they would have got.
pub(super) async fn complete_messages(link: &PodLink, pod: &Pod, attempts: &mut [Attempt]) {
    for Attempt { id, exit, .. } in attempts {
        if let Some(exit) = exit
            && let Some(container) = resolve::find_container(pod, &id.container)
            && container.termination_message_policy.as_deref() == Some("FallbackToLogsOnError")
        {
            message::fall_back_to_logs(link, id, exit).await;
        }
    }
}
