//! Ends a pod's jobs, and makes its last report.

use outrigger_contract::{Cause, PodReport, Result};

use super::PodTask;
use crate::node::job_end::{self, CANCELLED, JOB_FAILED};
use crate::node::pod_state::{Action, History};
use crate::protocol::gang;
use crate::protocol::job::Job;
use crate::protocol::requests::{JobFilter, Request};

impl PodTask {
    /// The pod's last report, or `None` if it turns out that a job has it.
    pub(super) async fn end(&mut self, next_action: Action) -> Result<Option<PodReport>> {
        let (cluster, folder) = (self.cluster.clone(), self.folder.clone());
        let cancel = Request::Scancel(self.job_key.clone(), JobFilter::All);
        let was_abandoned = self.is_abandoned_by_gang();
        let (mut fault, replaces_agent_report) = match next_action {
            Action::Withdraw(fault) => {
                self.handle_records(cluster.relay.call(Request::Withdraw(folder.clone())).await?);
                if self.known.record.owning_job().is_some() && !self.known.is_cancelled {
                    self.withdrawn = None;
                    return Ok(None);
                }
                self.withdrawn = Some(fault.clone());
                if self.known.history != History::Unsubmitted {
                    if !self.known.jobs.iter().flatten().any(Job::has_ended) {
                        self.submitted.abandon_gang(&self.uid).await;
                    }
                    cluster.relay.call::<()>(cancel).await?;
                    if !self.known.record.is_withdrawn_unstarted() {
                        // The folder cannot say that no job runs the pod, and a pod that has ended must not run on.
                        self.known.is_cancelled = true;
                        self.queue.ended().await;
                        self.handle_records(cluster.relay.call(Request::Watch(folder.clone())).await?);
                    }
                }
                (fault, true)
            }
            Action::HandleJobEnd(end) => {
                // The watch may not have delivered the agent's final status yet.
                let jobs = self.known.jobs.clone().unwrap_or_default();
                self.handle_records(cluster.relay.call(Request::Watch(folder.clone())).await?);
                if jobs.iter().any(|job| !job.has_ended()) {
                    cluster.relay.call::<()>(cancel).await?;
                }
                let fault = self.known.fault_at_job_end(end, &jobs);
                (fault.clone(), fault.is_some())
            }
            _ => (None, false),
        };
        if self.known.record.submission.as_ref().is_some_and(|submission| submission.repeated) {
            cluster.relay.call::<()>(Request::Scancel(self.job_key.clone(), JobFilter::Queued)).await?;
        }
        let is_by_peer = |fault: &&mut Cause| was_abandoned && [CANCELLED, JOB_FAILED].contains(&&*fault.reason);
        if let Some(fault) = fault.as_mut().filter(is_by_peer) {
            *fault = gang::member_lost("a pod");
        }
        if let Some(fault) = fault.as_mut().filter(|fault| &*fault.reason == JOB_FAILED) {
            let output: String = cluster.relay.call(Request::JobOutput(folder.clone())).await?;
            fault.message =
                format!("{}: {}", fault.message, if output.is_empty() { "no output" } else { &output }).into();
        }
        if let Err(error) = cluster.relay.call::<Result<()>>(Request::DeleteDesiredState(folder)).await? {
            tracing::warn!("a pod's Secrets stay in its folder until the pod is removed: {error}");
        }
        let prior = self.reported.as_ref().or(self.desired.prior.as_deref()).filter(|_| self.known.began);
        let report =
            self.known.record.status.as_ref().map(|status| &status.report).or(prior).cloned().unwrap_or_default();
        let mut report =
            if replaces_agent_report { job_end::finish_report(report, fault, self.cluster.now()) } else { report };
        (report.location, report.is_disrupted) =
            (self.location(), report.fault.as_ref().is_some_and(job_end::disrupts));
        if self.submitted.membership(&self.uid).is_some() {
            let pod = self.desired.manifest.parse();
            let mut has_succeeded = gang::has_succeeded(pod.spec.as_ref(), &report);
            // A Job would not replace it, and the others could never start again.
            if has_succeeded && self.known.stopping {
                (report.fault, has_succeeded) =
                    (Some(Cause::new("GangMemberDeleted", "it was deleted before it had finished")), false);
            }
            self.submitted.change_gangs(|gangs| gangs.end(&self.uid, has_succeeded));
            self.submitted.save_or_warn().await;
        }
        Ok(Some(report))
    }
}
