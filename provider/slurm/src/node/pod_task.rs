//! A pod's task in the node: it writes the desired state, submits the job, and reports the pod's status.
//!
//! This file does the I/O and the waiting. What to do next is decided in `pod_state`.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, OptionFuture};
use outrigger_contract::{
    Cause, ContainerReport, ContainerState, DesiredPod, Event, PastSpan, PodReport, PodUid, Reporter, Result, Timestamp,
};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::pod_state::{Action, PodState};
use super::relay_client::RelayClient;
use super::squeue::{JobWatch, SqueuePoller};
use super::submit_limit::{NextSubmit, Permit, SubmitLimiter};
use super::{Settings, job_end, sbatch_options};
use crate::protocol::frames;
use crate::protocol::inputs::InputSnapshot;
use crate::protocol::job::Job;
use crate::protocol::job_settings::JobSettings;
use crate::protocol::pod_folder::PodFolder;
use crate::protocol::records::{DesiredState, EventOrSpan, Owner, PodRecords, Submission};
use crate::protocol::requests::{JobFilter, Request, SbatchOutcome, SbatchRequest};

const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// How soon an input that could not be fetched is asked for again.
const INPUT_RETRY: Duration = Duration::from_secs(5);

/// For how many polls a job's end waits while `sacct` fails.
const MAX_SACCT_FAILURES: u32 = 12;

/// What the tasks of all pods share. A task reaches the relay and the wall clock only through this.
pub(super) struct Cluster {
    pub(super) settings: Arc<Settings>,
    pub(super) for_jobs: JobSettings,
    pub(super) relay: RelayClient,
    pub(super) squeue: Arc<SqueuePoller>,
    /// The pause between two calls of `squeue`.
    pub(super) period: Duration,
    pub(super) limiter: SubmitLimiter,
    pub(super) clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    /// When this process opened the backend.
    pub(super) opened: Timestamp,
}

impl Cluster {
    fn now(&self) -> Timestamp {
        (self.clock)()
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
    updates: watch::Receiver<Option<DesiredPod>>,
    desired: DesiredPod,
    queue: JobWatch,
    known: PodState,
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
    /// How often accounting has failed to answer.
    sacct_failures: u32,
}

impl PodTask {
    pub(super) fn new(
        cluster: Arc<Cluster>,
        folder: PodFolder,
        desired: DesiredPod,
        updates: watch::Receiver<Option<DesiredPod>>,
    ) -> Self {
        let ran = |one: &ContainerReport| one.last.is_some() || !matches!(one.state, ContainerState::Waiting(_));
        let began = desired.prior.as_ref().is_some_and(|prior| prior.containers.iter().any(ran));
        let uid = desired.manifest.id().uid.clone();
        Self {
            queue: cluster.squeue.watch_pod(&uid),
            reporter: desired.reporter.clone(),
            known: PodState { began, ..PodState::default() },
            reported: None,
            last_forwarded: 0,
            adopted_at: desired.prior.is_some().then_some(cluster.opened),
            withdrawn: None,
            delay: None,
            submit_group: None,
            inputs: None,
            sacct_failures: 0,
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
            let error = match self.follow().await {
                Ok(Some(report)) => {
                    self.reporter.report(report);
                    return true;
                }
                Ok(None) => return false,
                Err(error) => error,
            };
            backoff = if began.elapsed() > MAX_BACKOFF { MIN_BACKOFF } else { MAX_BACKOFF.min(backoff * 2) };
            // A connection that is made again at once is not worth an event.
            if last_error.replace(error.clone()).as_ref() == Some(&error) && backoff > MIN_BACKOFF {
                self.reporter.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
                self.report_waiting(error.to_string());
            }
            if tokio::time::timeout(backoff, self.updates.wait_for(Option::is_none)).await.is_ok() {
                return false;
            }
        }
    }

    /// Reads the pod's folder, and follows the pod to its last report. `None` if the task is cancelled first.
    async fn follow(&mut self) -> Result<Option<PodReport>> {
        let cluster = self.cluster.clone();
        let (record, mut records) = cluster.relay.begin(Request::Watch(self.folder.clone())).await?;
        self.handle_records(record);
        self.forget_jobs();
        let (mut changes, mut permit) = (self.desired.inputs.changes(), None);
        let (mut sent, mut resend_at, mut deadline) = (None, Some(Timestamp::MIN), None);
        loop {
            if resend_at.is_some_and(|at| at <= self.cluster.now()) {
                let Some(desired) = self.updates.borrow_and_update().clone() else { return Ok(None) };
                self.desired = desired;
                changes.mark_unchanged();
                deadline = self.active_deadline();
                resend_at = self.write_desired_state(&mut sent).await?.then(|| self.cluster.now() + INPUT_RETRY);
            }
            self.known.stopping = self.desired.stop.is_some();
            self.known.overdue = deadline.is_some_and(|at| at <= self.cluster.now());
            let next_action = self.withdrawn.clone().map_or_else(|| self.known.next_action(), Action::Withdraw);
            let submits = next_action == Action::Submit;
            if matches!(next_action, Action::Submit | Action::Wait) {
                self.report_progress();
            } else if permit.take().is_some() {
                continue;
            } else if let Some(report) = self.end(next_action).await? {
                cluster.relay.call::<()>(Request::DeleteDesiredState(self.folder.clone())).await?;
                return Ok(Some(report));
            } else {
                continue;
            }
            // The future outlives each round of the loop, so the pod keeps its place among those that wait to submit.
            if submits != permit.is_some() {
                permit = submits.then(|| self.request_permit());
            }
            tokio::select! {
                biased;
                update = self.updates.changed() => match update {
                    Ok(()) => resend_at = Some(Timestamp::MIN),
                    Err(_) => return Ok(None),
                },
                Ok(()) = changes.changed() => resend_at = Some(Timestamp::MIN),
                record = frames::receive_result(&mut records) => self.handle_records(record?),
                jobs = self.queue.next(), if !submits => self.handle_jobs(jobs).await?,
                () = cluster.sleep_until(resend_at) => {}
                () = cluster.sleep_until(deadline), if !self.known.overdue => {}
                Some(Permit { mut group, mut all }) = OptionFuture::from(permit.as_mut()) => {
                    permit = None;
                    *all = Instant::now() + Duration::from_secs_f64(1.0 / cluster.settings.submissions_per_second);
                    if !self.submit().await? {
                        *group = Instant::now() + cluster.period;
                    }
                }
            }
        }
    }

    fn request_permit(&mut self) -> BoxFuture<'static, Permit> {
        let Cluster { limiter, settings, .. } = &*self.cluster;
        let options = sbatch_options::for_pod(&self.desired.manifest.parse(), settings).unwrap_or_default();
        limiter.acquire(self.submit_group.insert(limiter.group(options)).clone())
    }

    fn active_deadline(&self) -> Option<Timestamp> {
        let seconds = self.desired.manifest.parse().spec.as_ref()?.active_deadline_seconds?;
        self.desired.start_time.checked_add(Duration::from_secs(seconds.unsigned_abs())).ok()
    }

    /// Writes the desired state unless it is the one `sent`, and returns whether an input was missing from it.
    async fn write_desired_state(&mut self, sent: &mut Option<Box<DesiredState>>) -> Result<bool> {
        let DesiredPod { manifest, start_time, stop, inputs, traceparent, .. } = &self.desired;
        let state = Box::new(DesiredState {
            // A stop must not wait for an API server that is slow to answer.
            inputs: match self.inputs.as_ref().filter(|_| stop.is_some()) {
                Some(last) => last.clone(),
                None => InputSnapshot::fetch(&manifest.parse(), &**inputs).await,
            },
            manifest: manifest.clone(),
            start_time: *start_time,
            stop_by: stop.as_ref().map(|stop| stop.deadline),
            traceparent: sent.as_ref().map_or(traceparent, |sent| &sent.traceparent).clone(),
        });
        let incomplete = self.inputs.insert(state.inputs.clone()).has_failures();
        if sent.as_ref() != Some(&state) {
            self.cluster.relay.call::<()>(Request::WriteDesiredState(self.folder.clone(), state.clone())).await?;
            *sent = Some(state);
        }
        Ok(incomplete)
    }

    fn forget_jobs(&mut self) {
        self.queue.ignore_earlier_polls();
        self.known.jobs = None;
    }

    /// Returns `false` if the group's next `sbatch` should wait for a period.
    async fn submit(&mut self) -> Result<bool> {
        let Cluster { relay, settings, for_jobs, .. } = &*self.cluster;
        let submitted = match sbatch_options::for_pod(&self.desired.manifest.parse(), settings) {
            Ok(options) => {
                let (uid, setup) = (self.uid.clone(), settings.job_setup.clone());
                let request = SbatchRequest { uid, options, setup, settings: for_jobs.clone() };
                relay.call(Request::Sbatch(self.folder.clone(), Box::new(request))).await?
            }
            Err(error) => SbatchOutcome::Refused(error.to_string()),
        };
        let job = match submitted {
            SbatchOutcome::Job(id) => {
                self.delay = None;
                Some(id)
            }
            SbatchOutcome::Unsure(why) => {
                self.delay = Some(why);
                None
            }
            SbatchOutcome::Later(why) => {
                self.delay = Some(why);
                return Ok(false);
            }
            SbatchOutcome::Refused(why) => {
                self.reporter.event(Event::warning("SlurmRefused", why.as_str()));
                self.withdrawn = Some(Some(Cause::new("SlurmRefused", why)));
                return Ok(true);
            }
        };
        let repeated = self.known.record.submission.is_some();
        self.known.record.submission = Some(Submission { at: self.cluster.now(), job, repeated });
        self.forget_jobs();
        Ok(job.is_some())
    }

    /// Takes in the folder's state, and passes the agent's events and spans on.
    fn handle_records(&mut self, record: PodRecords) {
        self.known.began |= matches!(record.owner, Some(Owner::Job(_)));
        if record.owner != self.known.record.owner {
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
                    EventOrSpan::Event(event) => self.reporter.event(event),
                    EventOrSpan::Span(span) => self.reporter.trace_past(span),
                }
            }
            self.last_forwarded = status.events_and_spans.last().map_or(self.last_forwarded, |(number, ..)| *number);
        }
        self.known.record = record;
    }

    /// Takes in the queue's state, and cancels the jobs that do not own the pod.
    async fn handle_jobs(&mut self, mut jobs: Vec<Job>) -> Result<()> {
        let (relay, record) = (&self.cluster.relay, &self.known.record);
        let owner = record.owning_job();
        let expected = owner.or(record.submitted_job());
        // Slurm forgets a job some minutes after its end. Accounting, where there is any, does not.
        if let Some(id) = expected.filter(|id| jobs.iter().all(|job| job.id != *id)) {
            match relay.call::<Option<Job>>(Request::Sacct(self.uid.clone(), id)).await {
                Ok(past) => jobs.extend(past.filter(|job| job.has_ended())),
                Err(_) if self.sacct_failures < MAX_SACCT_FAILURES => {
                    self.sacct_failures += 1;
                    return Ok(());
                }
                Err(error) => tracing::warn!("the end of Slurm job {id} stays unknown: {error}"),
            }
        }
        if jobs.iter().any(|job| job.is_queued() && owner.is_some_and(|id| id != job.id)) {
            relay.call::<()>(Request::Scancel(self.uid.clone(), JobFilter::Queued)).await?;
        }
        self.known.jobs = Some(jobs);
        Ok(())
    }

    fn report(&mut self, report: PodReport) {
        if self.reported.as_ref() != Some(&report) {
            self.reporter.report(self.reported.insert(report).clone());
        }
    }

    fn report_progress(&mut self) {
        match &self.known.record.status {
            Some(status) if status.report.finished => {}
            Some(status) => self.report(status.report.clone()),
            None => self.report_waiting(self.known.waiting_message(self.delay.as_deref())),
        }
    }

    /// Does nothing once a job has started the pod.
    fn report_waiting(&mut self, message: String) {
        if self.known.began || self.known.record.status.is_some() {
            return;
        }
        let pod = self.desired.manifest.parse();
        let containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
        let waiting = ContainerState::Waiting(Some(Cause::new("ContainerCreating", message)));
        let mut report = PodReport::default();
        report.containers = containers.map(|one| ContainerReport::new(one.name.as_str(), waiting.clone())).collect();
        self.report(report);
    }

    /// The pod's last report, or `None` if it turns out that a job has it.
    async fn end(&mut self, next_action: Action) -> Result<Option<PodReport>> {
        let (cluster, folder) = (self.cluster.clone(), self.folder.clone());
        let cancel = Request::Scancel(self.uid.clone(), JobFilter::All);
        let (mut fault, replaces_agent_report) = match next_action {
            Action::Withdraw(fault) => {
                self.handle_records(cluster.relay.call(Request::Withdraw(folder.clone())).await?);
                if let Some(Owner::Job(_)) = self.known.record.owner {
                    self.withdrawn = None;
                    return Ok(None);
                }
                self.withdrawn = Some(fault.clone());
                if self.known.began || self.known.record.submission.is_some() {
                    cluster.relay.call::<()>(cancel).await?;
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
            cluster.relay.call::<()>(Request::Scancel(self.uid.clone(), JobFilter::Queued)).await?;
        }
        if let Some(fault) = fault.as_mut().filter(|fault| &*fault.reason == job_end::JOB_FAILED) {
            let output: String = cluster.relay.call(Request::JobOutput(folder)).await?;
            fault.message =
                format!("{}: {}", fault.message, if output.is_empty() { "no output" } else { &output }).into();
        }
        let prior = self.reported.as_ref().or(self.desired.prior.as_deref()).filter(|_| self.known.began);
        let report =
            self.known.record.status.as_ref().map(|status| &status.report).or(prior).cloned().unwrap_or_default();
        Ok(Some(if replaces_agent_report { job_end::finish_report(report, fault, self.cluster.now()) } else { report }))
    }
}
