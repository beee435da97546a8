//! A pod's task in the node: it writes the desired state, submits the job, and reports the pod's status.
//!
//! This module does the I/O and the waiting. What to do next is decided in `pod_state`.

mod desired_state;
mod end;
mod first_pull;
mod images;
mod submit;
#[cfg(test)]
mod tests;
mod update;

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use outrigger_contract::{
    Cause, ContainerReport, ContainerState, DesiredPod, Error, Event, Gang, PastSpan, PodReport, PodUid, Reporter,
    Result, Timestamp,
};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use self::images::ImageWork;
pub(super) use self::update::Update;
use super::Settings;
use super::gangs::{Gangs, WaitingMember};
use super::image_store::ImageStore;
use super::pod_state::{self, Action, History, PodState};
use super::relay_client::{RelayClient, no_answer};
use super::squeue::{JobWatch, SqueuePoller};
use super::submit_limit::{NextSubmit, SubmitLimiter};
use super::submitted::SubmittedPods;
use crate::protocol::frames::{self, Channel};
use crate::protocol::inputs::InputSnapshot;
use crate::protocol::job::Job;
use crate::protocol::job_settings::JobSettings;
use crate::protocol::pod_folder::PodFolder;
use crate::protocol::records::{EventOrSpan, Owner, PodRecords};
use crate::protocol::requests::{JobFilter, Request};
use crate::protocol::tunnel::TunnelUse;

const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
const INPUT_DELAY_PER_POD: Duration = Duration::from_millis(10);
const PANICKED: &str = "the node's task for this pod has panicked and starts again; the node's log says where";

/// For how many polls a pod waits while `sacct` fails.
const MAX_SACCT_FAILURES: u32 = 12;

/// What the tasks of all pods share. A task reaches the relay and the wall clock only through this.
pub(super) struct Cluster {
    pub(super) settings: Arc<Settings>,
    pub(super) for_jobs: JobSettings,
    pub(super) relay: RelayClient,
    pub(super) images: ImageStore,
    pub(super) squeue: Arc<SqueuePoller>,
    /// The pause between two calls of `squeue`.
    pub(super) period: Duration,
    pub(super) limiter: SubmitLimiter,
    pub(super) gangs: Gangs,
    pub(super) clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    /// When this process opened the backend.
    pub(super) opened: Timestamp,
}

impl Cluster {
    fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// One Service can change the inputs of every pod, so their writes are spread out, and those of one pod merged.
    fn input_delay(&self) -> Duration {
        INPUT_DELAY_PER_POD.mul_f64(self.squeue.watchers() as f64 * fastrand::f64())
    }

    async fn sleep_until(&self, at: Option<Timestamp>) {
        match at {
            Some(at) => sleep(at.duration_since(self.now()).try_into().unwrap_or_default()).await,
            None => pending().await,
        }
    }
}

pub(super) struct PodTask {
    cluster: Arc<Cluster>,
    uid: PodUid,
    folder: PodFolder,
    reporter: Arc<dyn Reporter>,
    /// `None` cancels the task.
    updates: watch::Receiver<Option<Update>>,
    desired: DesiredPod,
    stop_at: Option<Instant>,
    /// The stop that the folder has taken.
    written_stop_at: Option<Instant>,
    /// Why the last write of the desired state failed.
    write_failure: Option<Error>,
    /// Why the pod's RuntimeClass stands for no runtime.
    runtime_failure: Option<String>,
    submitted: Arc<SubmittedPods>,
    /// When the pod was created, if `submitted` begins later and accounting has yet to be asked for its jobs.
    unrecorded_since: Option<Timestamp>,
    /// What the job is named by: the pod's UID, or the key of its gang's job.
    job_key: PodUid,
    queue: JobWatch,
    waiting_member: Option<WaitingMember>,
    known: PodState,
    images: ImageWork,
    /// The last report that was passed on.
    reported: Option<PodReport>,
    /// The number of the agent's last event or span that has been passed on.
    last_forwarded: u64,
    /// Events and spans from before this belong to an earlier process of the node.
    adopted_at: Option<Timestamp>,
    /// The fault for which the pod was withdrawn.
    withdrawn: Option<Option<Cause>>,
    /// Why the last `sbatch` made no job.
    delay: Option<String>,
    /// Held so that the delay of the group is remembered between two calls of `sbatch`.
    submit_group: Option<Arc<NextSubmit>>,
    /// The inputs that were sent last.
    inputs: Option<InputSnapshot>,
    /// Gets what the running agent says of its tunnel.
    tunnel_use: watch::Sender<Option<TunnelUse>>,
    /// How often accounting has failed to answer.
    sacct_failures: u32,
}

impl PodTask {
    pub(super) fn new(
        cluster: Arc<Cluster>,
        submitted: Arc<SubmittedPods>,
        folder: PodFolder,
        Update { pod: desired, stop_at }: Update,
        updates: watch::Receiver<Option<Update>>,
        tunnel_use: watch::Sender<Option<TunnelUse>>,
    ) -> Self {
        let (uid, prior) = (desired.manifest.id().uid.clone(), desired.prior.as_deref());
        let created = desired.manifest.parse().metadata.creation_timestamp.as_ref().map(|time| time.0);
        let history = match prior {
            _ if submitted.contains(&uid) => History::Submitted,
            Some(prior) => History::of(prior, submitted.covers(desired.start_time)),
            None => History::Unsubmitted,
        };
        // An earlier process may have submitted a job and ended before it could write any status.
        let is_older = created.is_some_and(|created| created.as_second() < cluster.opened.as_second());
        let is_inherited = prior.is_some() || history != History::Unsubmitted || is_older;
        let began = prior.is_some_and(pod_state::has_begun);
        let job_key = submitted.membership(&uid).map_or_else(|| uid.clone(), |membership| membership.job);
        Self {
            queue: cluster.squeue.watch_pod(&job_key),
            job_key,
            waiting_member: None,
            reporter: desired.reporter.clone(),
            known: PodState { began, history, is_inherited, ..PodState::default() },
            unrecorded_since: created.filter(|created| is_inherited && !submitted.covers(*created)),
            images: ImageWork::default(),
            written_stop_at: None,
            write_failure: None,
            runtime_failure: None,
            stop_at,
            submitted,
            reported: None,
            last_forwarded: 0,
            adopted_at: desired.prior.is_some().then_some(cluster.opened),
            withdrawn: None,
            delay: None,
            submit_group: None,
            inputs: None,
            sacct_failures: 0,
            tunnel_use,
            cluster,
            uid,
            folder,
            updates,
            desired,
        }
    }

    /// Returns whether the pod has ended with no job left to wait for. It is cancelled only between two requests, so
    /// that none of them can undo the pod's removal.
    pub(super) async fn run(mut self) -> bool {
        let (mut backoff, mut last_error) = (MIN_BACKOFF, None);
        loop {
            let began = Instant::now();
            // Each round reads the folder and the queue anew, so it can follow one that has panicked.
            let followed = AssertUnwindSafe(self.follow()).catch_unwind().await;
            let error = match followed.unwrap_or_else(|_| Err(Error::retry(PANICKED))) {
                Ok(Some(report)) => {
                    self.reporter.report(report);
                    return true;
                }
                Ok(None) => return false,
                Err(error) => error,
            };
            backoff = if began.elapsed() > MAX_BACKOFF { MIN_BACKOFF } else { MAX_BACKOFF.min(backoff * 2) };
            // A connection that is made again at once is not worth an event.
            let is_repeated = last_error.replace(error.clone()).as_ref() == Some(&error) && backoff > MIN_BACKOFF;
            if is_repeated || error == no_answer() {
                self.reporter.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
                self.report_waiting(error.to_string());
                if self.known.history != History::Unsubmitted {
                    // It may be only the folder that fails. If not, the next round tries again.
                    let _ = self.stop_through_slurm().await;
                }
            }
            let stop_at = self.stop_at;
            let is_urgent = |update: &Option<Update>| update.as_ref().is_none_or(|update| update.stop_at != stop_at);
            if let Ok(Err(_)) = tokio::time::timeout(backoff, self.updates.wait_for(is_urgent)).await {
                return false;
            }
        }
    }

    /// Reads the pod's folder, and follows the pod to its last report. `None` if the task is cancelled first.
    async fn follow(&mut self) -> Result<Option<PodReport>> {
        if !self.read_update() {
            return Ok(None);
        }
        let cluster = self.cluster.clone();
        let mut records = self.watch_folder().await?;
        self.forget_jobs();
        let (mut changes, mut permit) = (self.desired.inputs.changes(), None);
        let (mut sent, mut resend_at, mut deadline) = (None, Some(Instant::now()), None);
        loop {
            let is_missing = !self.known.record.has_desired_state && self.known.needs_desired_state();
            if sent.take_if(|_| is_missing).is_some() || resend_at.take_if(|at| *at <= Instant::now()).is_some() {
                if !self.read_update() {
                    return Ok(None);
                }
                changes.mark_unchanged();
                deadline = self.active_deadline();
                if self.known.needs_desired_state() {
                    resend_at = self.write_desired_state(&mut sent).await?;
                }
            }
            self.known.stopping = self.desired.stop.is_some();
            self.known.overdue = deadline.is_some_and(|at| at <= self.cluster.now());
            let next_action = self.withdrawn.clone().map_or_else(|| self.known.next_action(), Action::Withdraw);
            let may_submit =
                next_action == Action::Submit && self.write_failure.is_none() && self.runtime_failure.is_none();
            if may_submit || (self.images.has_begun() && !self.known.began) {
                self.prepare_images();
            }
            let submits = may_submit && self.images.is_ready();
            // A member that is being submitted stays, to hear the outcome.
            let stays =
                |member: &WaitingMember| submits || (next_action == Action::Wait && member.is_being_submitted());
            if self.waiting_member.as_ref().is_some_and(|member| !stays(member)) {
                self.leave_waiting_gang();
                continue;
            }
            let missing_members = submits.then(|| self.wait_with_gang()).flatten();
            let submits = submits && self.waiting_member.is_none();
            if next_action == Action::CreateFolder {
                let id = self.desired.manifest.id().clone();
                cluster.relay.call::<()>(Request::CreatePodFolder(self.folder.clone(), id)).await?;
                // The old watch may still deliver what it read before.
                (records, resend_at) = (self.watch_folder().await?, Some(Instant::now()));
                continue;
            } else if matches!(next_action, Action::Submit | Action::Wait) {
                self.report_progress(missing_members);
            } else if permit.take().is_some() {
                continue;
            } else if let Some(report) = self.end(next_action).await? {
                return Ok(Some(report));
            } else {
                resend_at = Some(Instant::now());
                continue;
            }
            // The future outlives each round of the loop, so the pod keeps its place among those that wait to submit.
            if submits != permit.is_some() {
                permit = submits.then(|| self.request_permit());
            }
            tokio::select! {
                biased;
                update = self.updates.changed() => match update {
                    Ok(()) => resend_at = Some(Instant::now()),
                    Err(_) => return Ok(None),
                },
                Ok(()) = changes.changed() => {
                    let at = Instant::now() + cluster.input_delay();
                    resend_at = Some(resend_at.map_or(at, |earlier| earlier.min(at)));
                }
                record = frames::receive_result(&mut records) => self.handle_records(record?),
                changed = self.images.changed() => changed?,
                jobs = self.queue.next(), if !submits => self.handle_jobs(jobs).await?,
                Some(()) = OptionFuture::from(resend_at.map(sleep_until)) => {}
                () = cluster.sleep_until(deadline), if !self.known.overdue => {}
                Some(granted) = OptionFuture::from(permit.as_mut()) => {
                    permit = None;
                    self.submit(granted).await?;
                }
                Some(outcome) = OptionFuture::from(self.waiting_member.as_mut().map(WaitingMember::outcome)) => {
                    self.leave_waiting_gang();
                    self.handle_outcome(outcome);
                }
            }
        }
    }

    async fn watch_folder(&mut self) -> Result<Channel> {
        let (record, channel) = self.cluster.relay.begin(Request::Watch(self.folder.clone())).await?;
        // An `sbatch` whose answer was lost is known only to the folder.
        self.known.record.submission = None;
        self.handle_records(record);
        Ok(channel)
    }

    fn active_deadline(&self) -> Option<Timestamp> {
        let seconds = self.desired.manifest.parse().spec.as_ref()?.active_deadline_seconds?;
        self.desired.start_time.checked_add(Duration::from_secs(seconds.unsigned_abs())).ok()
    }

    /// Takes in what the node wants now. Returns `false` if the task is cancelled.
    fn read_update(&mut self) -> bool {
        let Some(Update { pod, stop_at }) = self.updates.borrow_and_update().clone() else { return false };
        (self.desired, self.stop_at) = (pod, stop_at);
        true
    }

    fn forget_jobs(&mut self) {
        self.queue.ignore_earlier_polls();
        self.known.jobs = None;
    }

    /// Takes in the folder's state, and passes the agent's events and spans on.
    fn handle_records(&mut self, mut record: PodRecords) {
        self.known.began |= record.owning_job().is_some() || record.status.is_some();
        self.known.lost_desired_state |= record.owning_job().is_some() && !record.has_desired_state;
        if self.known.began || record.submission.is_some() {
            self.known.history = History::Submitted;
        }
        if let Some(gang) = record.submission.as_ref().and_then(|submission| submission.gang.as_ref())
            && self.submitted.membership(&self.uid).is_none()
        {
            self.follow_job(gang.key.clone());
            // So that its success counts if another member fails and is replaced.
            if let (Some(_), Ok(Some(own))) = (record.owning_job(), Gang::of(&self.desired.manifest.parse())) {
                self.submitted.change_gangs(|gangs| gangs.submit(&gang.key, &[(self.uid.clone(), own)], &[]));
            }
        }
        self.known.is_in_gang = self.job_key != self.uid;
        let has_finished = |record: &PodRecords| record.status.as_ref().is_some_and(|status| status.report.finished);
        let member_has_ended = self.known.is_in_gang && has_finished(&record) && !has_finished(&self.known.record);
        if record.owner != self.known.record.owner || member_has_ended {
            self.forget_jobs();
        }
        let is_new = |at: Timestamp| self.adopted_at.is_none_or(|adopted| adopted <= at);
        if let (Some(status), Some(Owner::Job(id))) = (&record.status, record.owner) {
            if let (None, Some(submission), true) =
                (&self.known.record.status, &record.submission, is_new(status.started))
            {
                let mut span = PastSpan::new("slurm.queue", submission.at, status.started.max(submission.at));
                span.attributes.push(("slurm.job.id".into(), id.to_string()));
                self.reporter.trace_past(span);
            }
            for (_, _, entry) in
                status.events_and_spans.iter().filter(|(number, at, _)| *number > self.last_forwarded && is_new(*at))
            {
                match entry.clone() {
                    EventOrSpan::Event(event) => {
                        self.images.unless_repeated(event).into_iter().for_each(|event| self.reporter.event(event));
                    }
                    EventOrSpan::Span(span) => self.reporter.trace_past(span),
                }
            }
            self.last_forwarded = status.events_and_spans.last().map_or(self.last_forwarded, |(number, ..)| *number);
        }
        record.status.iter().for_each(|status| self.answer_queries(&status.image_queries));
        // The watch may be behind this task's own submission, and a status that is deleted has still been true.
        record.submission = self.known.record.submission.take().or(record.submission);
        record.status = record.status.or(self.known.record.status.take());
        self.tunnel_use.send_replace(
            record.status.as_ref().filter(|status| !status.report.finished).and_then(|status| status.tunnel),
        );
        self.known.record = record;
    }

    /// Slurm forgets a job some minutes after its end. Accounting, where there is any, does not.
    async fn ask_accounting(&mut self, jobs: &mut Vec<Job>) -> Result<()> {
        let (relay, record) = (&self.cluster.relay, &self.known.record);
        let expected = record.owning_job().or(record.submitted_job().filter(|_| !self.is_abandoned_by_gang()));
        if let Some(id) = expected.filter(|id| jobs.iter().all(|job| job.id != *id)) {
            let past: Option<Job> = relay.call(Request::Sacct(self.job_key.clone(), id)).await?;
            jobs.extend(past.filter(Job::has_ended));
        }
        let seems_new = jobs.is_empty() && !record.is_unstarted && self.known.history != History::Submitted;
        if let Some(created) = self.unrecorded_since.filter(|_| seems_new) {
            let age = self.cluster.now().duration_since(created).try_into().unwrap_or_default();
            if relay.call(Request::SacctByName(self.uid.clone(), age)).await? {
                self.known.history = History::Submitted;
            }
            self.unrecorded_since = None;
        }
        Ok(())
    }

    /// Takes in the queue's state, and cancels the jobs that do not own the pod.
    async fn handle_jobs(&mut self, mut jobs: Vec<Job>) -> Result<()> {
        if let Err(error) = self.ask_accounting(&mut jobs).await {
            if self.sacct_failures < MAX_SACCT_FAILURES {
                self.sacct_failures += 1;
                return Ok(());
            }
            tracing::warn!("the past jobs of pod {} stay unknown: {error}", self.uid);
            if self.known.history == History::Unrecorded {
                self.known.history = History::Submitted;
            }
        }
        if !jobs.is_empty() {
            self.known.history = History::Submitted;
        }
        let (relay, owner) = (&self.cluster.relay, self.known.record.owning_job());
        let needs_new_gang = owner.is_none() && self.is_abandoned_by_gang();
        if jobs.iter().any(|job| job.is_queued() && (needs_new_gang || owner.is_some_and(|id| id != job.id))) {
            relay.call::<()>(Request::Scancel(self.job_key.clone(), JobFilter::Queued)).await?;
        }
        jobs.retain(|job| !(needs_new_gang && job.has_ended()));
        self.known.jobs = Some(jobs);
        Ok(())
    }

    fn report(&mut self, report: PodReport) {
        if self.reported.as_ref() != Some(&report) {
            self.reporter.report(self.reported.insert(report).clone());
        }
    }

    /// The job and the compute node that run the pod, or ran it.
    fn location(&self) -> Option<Box<str>> {
        let (id, status) = (self.known.record.owning_job()?, self.known.record.status.as_ref()?);
        let node = status.compute_node.as_ref().map(|name| format!(" on {name}"));
        Some(format!("Slurm job {id}{}", node.unwrap_or_default()).into())
    }

    fn report_progress(&mut self, missing_members: Option<String>) {
        match &self.known.record.status {
            Some(status) if status.report.finished => {}
            Some(status) => {
                let mut report = status.report.clone();
                report.location = self.location();
                self.report(report);
            }
            None => {
                let delay = self.write_failure.as_ref().map(Error::to_string).or(missing_members);
                let delay = delay.or_else(|| self.runtime_failure.clone()).or_else(|| self.delay.clone());
                self.report_waiting(self.known.waiting_message(delay.as_deref()));
            }
        }
    }

    /// Does nothing once a job has started the pod.
    fn report_waiting(&mut self, message: String) {
        if self.known.began || self.known.record.status.is_some() {
            return;
        }
        let pod = self.desired.manifest.parse();
        let containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
        let has_init = pod.spec.iter().any(|spec| spec.init_containers.iter().flatten().next().is_some());
        let waiting = |name: &str| {
            let mut cause = self.images.cause(name).unwrap_or_else(|| Cause::new("ContainerCreating", &*message));
            if has_init && &*cause.reason == "ContainerCreating" {
                cause.reason = "PodInitializing".into();
            }
            ContainerReport::new(name, ContainerState::Waiting(Some(cause)))
        };
        let mut report = PodReport::default();
        report.containers = containers.map(|one| waiting(&one.name)).collect();
        self.report(report);
    }
}
