//! Submits the pod's job: by itself, or as a member of a gang.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use outrigger_contract::{Cause, Event, Gang, PodUid, Result};
use tokio::time::Instant;

use super::{Cluster, PodTask};
use crate::node::gang_records::MemberState;
use crate::node::gangs::WaitingMember;
use crate::node::pod_state::History;
use crate::node::submit_limit::{NextSubmit, Permit};
use crate::node::{batch_script, sbatch_options};
use crate::protocol::records::Submission;
use crate::protocol::requests::{Request, SbatchOutcome};

impl Cluster {
    pub(in crate::node) fn limit_rate(&self, permit: &mut Permit) {
        *permit.all = Instant::now() + Duration::from_secs_f64(1.0 / self.settings.submissions_per_second);
    }

    pub(in crate::node) fn delay_after(&self, outcome: &SbatchOutcome, permit: &mut Permit) {
        if matches!(outcome, SbatchOutcome::Later(_) | SbatchOutcome::Unsure(_)) {
            *permit.group = Instant::now() + self.period;
        }
    }
}

impl PodTask {
    fn submit_group(&mut self) -> Arc<NextSubmit> {
        let Cluster { limiter, settings, .. } = &*self.cluster;
        let options = sbatch_options::for_pods(&[&self.desired.manifest.parse()], settings).unwrap_or_default();
        self.submit_group.insert(limiter.group(options)).clone()
    }

    pub(super) fn request_permit(&mut self) -> BoxFuture<'static, Permit> {
        let group = self.submit_group();
        self.cluster.limiter.acquire(group)
    }

    pub(super) async fn submit(&mut self, mut permit: Permit) -> Result<()> {
        let (cluster, pod) = (self.cluster.clone(), self.desired.manifest.parse());
        cluster.limit_rate(&mut permit);
        let settings = (&*cluster.settings, &cluster.for_jobs);
        let outcome = match batch_script::request(settings, &self.job_key, None, &[(&pod, &self.folder)]) {
            Ok(request) => {
                self.submitted.insert(self.desired.manifest.id()).await?;
                self.known.history = History::Submitted;
                cluster.relay.call(Request::Sbatch(Box::new(request))).await?
            }
            Err(error) => SbatchOutcome::Refused(error.to_string()),
        };
        cluster.delay_after(&outcome, &mut permit);
        self.handle_outcome(outcome);
        Ok(())
    }

    pub(super) fn handle_outcome(&mut self, outcome: SbatchOutcome) {
        let job;
        (job, self.delay) = match outcome {
            SbatchOutcome::Job(id) => (Some(id), None),
            SbatchOutcome::Unsure(why) => (None, Some(why)),
            SbatchOutcome::Later(why) => return self.delay = Some(why),
            SbatchOutcome::Refused(why) => {
                self.reporter.event(Event::warning("SlurmRefused", why.as_str()));
                return self.withdrawn = Some(Some(Cause::new("SlurmRefused", why)));
            }
        };
        let repeated = self.known.record.submission.is_some();
        self.known.record.submission = Some(Submission { at: self.cluster.now(), job, repeated, gang: None });
        self.forget_jobs();
    }

    /// Waits with the pod's gang, if it has one. Returns whom the gang waits for.
    pub(super) fn wait_with_gang(&mut self) -> Option<String> {
        if self.waiting_member.is_none() {
            // A gang that is not well described is refused as the pod is submitted.
            let gang = Gang::of(&self.desired.manifest.parse()).ok()??;
            let (shared, group) = ((self.cluster.clone(), self.submitted.clone()), self.submit_group());
            let (manifest, folder) = (self.desired.manifest.clone(), self.folder.clone());
            self.waiting_member = Some(WaitingMember::join(shared, group, gang, manifest, folder));
        }
        self.waiting_member.as_ref()?.submit_if_complete()
    }

    /// Stops waiting with the gang, and follows the job that it may have by now.
    pub(super) fn leave_waiting_gang(&mut self) {
        self.waiting_member = None;
        if let Some(membership) = self.submitted.membership(&self.uid) {
            self.known.history = History::Submitted;
            self.follow_job(membership.job);
        }
    }

    pub(super) fn follow_job(&mut self, key: PodUid) {
        if key != self.job_key {
            (self.queue, self.job_key) = (self.cluster.squeue.watch_pod(&key), key);
            self.forget_jobs();
        }
    }

    pub(super) fn is_abandoned_by_gang(&self) -> bool {
        self.submitted.membership(&self.uid).is_some_and(|it| it.state == MemberState::Abandoned)
    }
}
