//! A pod's task in the node: it sends orders down, submits the job, and passes reports up.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, OptionFuture};
use outrigger_contract::{
    Cause, ContainerReport, ContainerState, DesiredPod, Event, PastSpan, PodReport, PodUid, Reporter, Result, Timestamp,
};
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::course::{self, Knowledge, Step};
use super::poll::Listener;
use super::{Cluster, Gate};
use crate::folder::{Claim, Note, Order, PodFolder, Record, Submission};
use crate::inputs::Answers;
use crate::queue::{End, Job, Submitted};
use crate::relay::{Batch, Jobs, Request};
use crate::{job, wire};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(15);
/// How soon an input that could not be fetched is asked for again.
const INPUT_RETRY: Duration = Duration::from_secs(5);

/// How long a verdict waits for accounting that is out.
const PERIODS_FOR_ACCOUNTING: u32 = 12;

/// What the task is told. `None` dismisses it.
pub(super) type Wish = Option<DesiredPod>;

pub(super) struct Task {
    cluster: Arc<Cluster>,
    uid: PodUid,
    folder: PodFolder,
    reporter: Arc<dyn Reporter>,
    wishes: watch::Receiver<Wish>,
    desired: DesiredPod,
    queue: Listener,
    known: Knowledge,
    /// What the cluster has been told.
    shown: Option<PodReport>,
    /// The number of the agent's last note that has been passed on.
    noted: u64,
    /// Notes from before this were for an earlier process of the node.
    adopted_at: Option<Timestamp>,
    /// The fault for which the pod was withdrawn.
    withdrawn: Option<Option<Cause>>,
    /// Why the last `sbatch` made no job.
    delay: Option<String>,
    /// Kept, so that its pause outlasts a turn.
    gate: Option<Arc<Gate>>,
    /// The inputs that were sent last.
    inputs: Option<Answers>,
    /// How often accounting has failed to answer.
    unanswered: u32,
}

async fn until(at: Option<Timestamp>) {
    match at {
        Some(at) => sleep(at.duration_since(Timestamp::now()).try_into().unwrap_or_default()).await,
        None => pending().await,
    }
}

impl Task {
    pub(super) fn new(
        cluster: Arc<Cluster>,
        folder: PodFolder,
        desired: DesiredPod,
        wishes: watch::Receiver<Wish>,
    ) -> Self {
        let ran = |one: &ContainerReport| one.last.is_some() || !matches!(one.state, ContainerState::Waiting(_));
        let began = desired.prior.as_ref().is_some_and(|prior| prior.containers.iter().any(ran));
        let uid = desired.manifest.id().uid.clone();
        Self {
            queue: cluster.poll.listen(&uid),
            reporter: desired.reporter.clone(),
            known: Knowledge { began, ..Knowledge::default() },
            shown: None,
            noted: 0,
            adopted_at: desired.prior.is_some().then_some(cluster.opened),
            withdrawn: None,
            delay: None,
            gate: None,
            inputs: None,
            unanswered: 0,
            cluster,
            uid,
            folder,
            wishes,
            desired,
        }
    }

    /// Returns whether the pod has ended with no job left to wait for. It is dismissed only between two requests, so
    /// that none of them can undo the pod's removal.
    pub(super) async fn run(mut self) -> bool {
        let (mut pause, mut complaint) = (RETRY_PAUSE, None);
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
            pause =
                if began.elapsed() > LONGEST_RETRY_PAUSE { RETRY_PAUSE } else { LONGEST_RETRY_PAUSE.min(pause * 2) };
            // A connection that is made again at once is not worth an event.
            if complaint.replace(error.clone()).as_ref() == Some(&error) && pause > RETRY_PAUSE {
                self.reporter.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
                self.show_waiting(error.to_string());
            }
            if tokio::time::timeout(pause, self.wishes.wait_for(Option::is_none)).await.is_ok() {
                return false;
            }
        }
    }

    /// Takes the pod up from its folder and follows it to its last report, or to the task's dismissal.
    async fn follow(&mut self) -> Result<Option<PodReport>> {
        let cluster = self.cluster.clone();
        let (record, mut records) = cluster.link.begin(Request::Watch(self.folder.clone())).await?;
        self.learn(record);
        self.forget_jobs();
        let (mut changes, mut turn) = (self.desired.inputs.changes(), None);
        let (mut sent, mut resend_at, mut deadline) = (None, Some(Timestamp::MIN), None);
        loop {
            if resend_at.is_some_and(|at| at <= Timestamp::now()) {
                let Some(desired) = self.wishes.borrow_and_update().clone() else { return Ok(None) };
                self.desired = desired;
                changes.mark_unchanged();
                deadline = self.active_deadline();
                resend_at = self.send_order(&mut sent).await?.then(|| Timestamp::now() + INPUT_RETRY);
            }
            self.known.stopping = self.desired.stop.is_some();
            self.known.overdue = deadline.is_some_and(|at| at <= Timestamp::now());
            let step = self.withdrawn.clone().map_or_else(|| self.known.step(), Step::Withdraw);
            let submits = step == Step::Submit;
            if matches!(step, Step::Submit | Step::Wait) {
                self.show_progress();
            } else if turn.take().is_some() {
                continue;
            } else if let Some(report) = self.end(step).await? {
                cluster.link.call::<()>(Request::Close(self.folder.clone())).await?;
                return Ok(Some(report));
            } else {
                continue;
            }
            // It keeps its place in the line while other things happen.
            if submits != turn.is_some() {
                turn = submits.then(|| self.take_place());
            }
            tokio::select! {
                biased;
                wish = self.wishes.changed() => match wish {
                    Ok(()) => resend_at = Some(Timestamp::MIN),
                    Err(_) => return Ok(None),
                },
                Ok(()) = changes.changed() => resend_at = Some(Timestamp::MIN),
                record = wire::answer(&mut records) => self.learn(record?),
                jobs = self.queue.next(), if !submits => self.see(jobs).await?,
                () = until(resend_at) => {}
                () = until(deadline), if !self.known.overdue => {}
                Some((mut own, mut all)) = OptionFuture::from(turn.as_mut()) => {
                    turn = None;
                    *all = Instant::now() + Duration::from_secs_f64(1.0 / cluster.settings.submissions_per_second);
                    if !self.submit().await? {
                        *own = Instant::now() + cluster.period;
                    }
                }
            }
        }
    }

    /// Waits behind the pods that share this one's limits, and then behind all. A limit so holds up only its own pods.
    fn take_place(&mut self) -> BoxFuture<'static, (OwnedMutexGuard<Instant>, OwnedMutexGuard<Instant>)> {
        async fn pass(gate: Arc<Gate>) -> OwnedMutexGuard<Instant> {
            let next = gate.lock_owned().await;
            sleep_until(*next).await;
            next
        }
        let mut options = job::options(&self.desired.manifest.parse(), &self.cluster.settings).unwrap_or_default();
        options.retain(|option| ["--partition=", "--account=", "--qos="].iter().any(|name| option.starts_with(name)));
        let (own, all) = (self.gate.insert(self.cluster.gate_of(options)).clone(), self.cluster.gate.clone());
        Box::pin(async move { (pass(own).await, pass(all).await) })
    }

    fn active_deadline(&self) -> Option<Timestamp> {
        let seconds = self.desired.manifest.parse().spec.as_ref()?.active_deadline_seconds?;
        self.desired.start_time.checked_add(Duration::from_secs(seconds.unsigned_abs())).ok()
    }

    /// Writes the order unless it is the one `sent`, and returns whether an input was missing from it.
    async fn send_order(&mut self, sent: &mut Option<Box<Order>>) -> Result<bool> {
        let DesiredPod { manifest, start_time, stop, inputs, traceparent, .. } = &self.desired;
        let order = Box::new(Order {
            // A stop must not wait for an API server that is slow to answer.
            inputs: match self.inputs.as_ref().filter(|_| stop.is_some()) {
                Some(last) => last.clone(),
                None => Answers::gather(&manifest.parse(), &**inputs).await,
            },
            manifest: manifest.clone(),
            start_time: *start_time,
            stop_by: stop.as_ref().map(|stop| stop.deadline),
            traceparent: sent.as_ref().map_or(traceparent, |sent| &sent.traceparent).clone(),
        });
        let incomplete = self.inputs.insert(order.inputs.clone()).has_failures();
        if sent.as_ref() != Some(&order) {
            self.cluster.link.call::<()>(Request::Put(self.folder.clone(), order.clone())).await?;
            *sent = Some(order);
        }
        Ok(incomplete)
    }

    fn forget_jobs(&mut self) {
        self.queue.renew();
        self.known.jobs = None;
    }

    /// Returns `false` if Slurm should be left in peace for a while.
    async fn submit(&mut self) -> Result<bool> {
        let Cluster { link, settings, for_jobs, .. } = &*self.cluster;
        let submitted = match job::options(&self.desired.manifest.parse(), settings) {
            Ok(options) => {
                let (uid, setup) = (self.uid.clone(), settings.job_setup.clone());
                let batch = Batch { uid, options, setup, settings: for_jobs.clone() };
                link.call(Request::Submit(self.folder.clone(), Box::new(batch))).await?
            }
            Err(error) => Submitted::Refused(error.to_string()),
        };
        let job = match submitted {
            Submitted::Job(id) => {
                self.delay = None;
                Some(id)
            }
            Submitted::Unsure(why) => {
                self.delay = Some(why);
                None
            }
            Submitted::Later(why) => {
                self.delay = Some(why);
                return Ok(false);
            }
            Submitted::Refused(why) => {
                self.reporter.event(Event::warning("SlurmRefused", why.as_str()));
                self.withdrawn = Some(Some(Cause::new("SlurmRefused", why)));
                return Ok(true);
            }
        };
        let repeated = self.known.record.submission.is_some();
        self.known.record.submission = Some(Submission { at: Timestamp::now(), job, repeated });
        self.forget_jobs();
        Ok(job.is_some())
    }

    /// Takes in the folder's state, and passes the agent's notes on.
    fn learn(&mut self, record: Record) {
        self.known.began |= matches!(record.claim, Some(Claim::Job(_)));
        if record.claim != self.known.record.claim {
            self.forget_jobs();
        }
        let is_news = |at: Timestamp| self.adopted_at.is_none_or(|adopted| adopted <= at);
        if let (Some(status), Some(Claim::Job(id))) = (&record.status, record.claim) {
            if let (None, Some(submission), true) =
                (&self.known.record.status, &record.submission, is_news(status.started))
            {
                let mut span = PastSpan::new("slurm.queue", submission.at, status.started.max(submission.at));
                span.attributes.push(("slurm.job.id".into(), id.to_string()));
                self.reporter.trace_past(span);
            }
            for (_, _, note) in status.notes.iter().filter(|(number, at, _)| *number > self.noted && is_news(*at)) {
                match note.clone() {
                    Note::Event(event) => self.reporter.event(event),
                    Note::Span(span) => self.reporter.trace_past(span),
                }
            }
            self.noted = status.notes.last().map_or(self.noted, |(number, ..)| *number);
        }
        self.known.record = record;
    }

    /// Takes in the queue's state, and cancels the jobs that came too late for the claim.
    async fn see(&mut self, mut jobs: Vec<Job>) -> Result<()> {
        let (link, record) = (&self.cluster.link, &self.known.record);
        let claimant = if let Some(Claim::Job(id)) = record.claim { Some(id) } else { None };
        let expected = claimant.or(record.submission.as_ref().and_then(|submission| submission.job));
        // Slurm forgets a job some minutes after its end. Accounting, where there is any, does not.
        if let Some(id) = expected.filter(|id| jobs.iter().all(|job| job.id != *id)) {
            match link.call::<Option<Job>>(Request::History(self.uid.clone(), id)).await {
                Ok(past) => jobs.extend(past.filter(|job| job.end().is_some())),
                Err(_) if self.unanswered < PERIODS_FOR_ACCOUNTING => {
                    self.unanswered += 1;
                    return Ok(());
                }
                Err(error) => tracing::warn!("the end of Slurm job {id} stays unknown: {error}"),
            }
        }
        if jobs.iter().any(|job| job.is_queued() && claimant.is_some_and(|id| id != job.id)) {
            link.call::<()>(Request::Cancel(self.uid.clone(), Jobs::Queued)).await?;
        }
        self.known.jobs = Some(jobs);
        Ok(())
    }

    fn show(&mut self, report: PodReport) {
        if self.shown.as_ref() != Some(&report) {
            self.reporter.report(self.shown.insert(report).clone());
        }
    }

    fn show_progress(&mut self) {
        let Knowledge { record, jobs, .. } = &self.known;
        let live = jobs.iter().flatten().find(|job| job.end().is_none());
        match (&record.status, live, record.submission.as_ref().and_then(|submission| submission.job), &self.delay) {
            (Some(status), ..) if status.report.finished => {}
            (Some(status), ..) => self.show(status.report.clone()),
            (_, Some(job), ..) => self.show_waiting(job.describe()),
            (.., Some(why)) => self.show_waiting(format!("Waiting to submit the Slurm job: {why}")),
            (_, _, Some(id), _) => self.show_waiting(format!("Slurm job {id} has been submitted")),
            _ => self.show_waiting("Waiting to submit the Slurm job".into()),
        }
    }

    /// Unless the agent has spoken.
    fn show_waiting(&mut self, message: String) {
        if self.known.began || self.known.record.status.is_some() {
            return;
        }
        let pod = self.desired.manifest.parse();
        let containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
        let waiting = ContainerState::Waiting(Some(Cause::new("ContainerCreating", message)));
        let mut report = PodReport::default();
        report.containers = containers.map(|one| ContainerReport::new(one.name.as_str(), waiting.clone())).collect();
        self.show(report);
    }

    /// The pod's last report, or `None` if it turns out that a job has it.
    async fn end(&mut self, step: Step) -> Result<Option<PodReport>> {
        let (cluster, folder) = (self.cluster.clone(), self.folder.clone());
        let cancel = Request::Cancel(self.uid.clone(), Jobs::All);
        let (mut fault, overruled) = match step {
            Step::Withdraw(fault) => {
                self.learn(cluster.link.call(Request::Withdraw(folder.clone())).await?);
                if let Some(Claim::Job(_)) = self.known.record.claim {
                    self.withdrawn = None;
                    return Ok(None);
                }
                self.withdrawn = Some(fault.clone());
                if self.known.began || self.known.record.submission.is_some() {
                    cluster.link.call::<()>(cancel).await?;
                }
                (fault, true)
            }
            Step::Conclude(end) => {
                // The agent's last word may not have come by yet.
                let jobs = self.known.jobs.clone().unwrap_or_default();
                self.learn(cluster.link.call(Request::Watch(folder.clone())).await?);
                if jobs.iter().any(|job| job.end().is_none()) {
                    cluster.link.call::<()>(cancel).await?;
                }
                let fault = self.verdict(end, &jobs);
                (fault.clone(), fault.is_some())
            }
            _ => (None, false),
        };
        if self.known.record.submission.as_ref().is_some_and(|submission| submission.repeated) {
            cluster.link.call::<()>(Request::Cancel(self.uid.clone(), Jobs::Queued)).await?;
        }
        if let Some(fault) = fault.as_mut().filter(|fault| &*fault.reason == course::JOB_FAILED) {
            let output: String = cluster.link.call(Request::Output(folder)).await?;
            fault.message =
                format!("{}: {}", fault.message, if output.is_empty() { "no output" } else { &output }).into();
        }
        let prior = self.shown.as_ref().or(self.desired.prior.as_deref()).filter(|_| self.known.began);
        let report =
            self.known.record.status.as_ref().map(|status| &status.report).or(prior).cloned().unwrap_or_default();
        Ok(Some(if overruled { course::close(report, fault, Timestamp::now()) } else { report }))
    }

    /// What overrules the agent, now that its job is over.
    fn verdict(&self, end: End, jobs: &[Job]) -> Option<Cause> {
        let Record { claim: Some(Claim::Job(id)), status, .. } = &self.known.record else { return None };
        match end {
            End::Imposed(cause) => Some(cause),
            End::ByItself if status.as_ref().is_some_and(|status| status.report.finished && !status.signalled) => None,
            End::ByItself if jobs.iter().all(|job| job.id != *id) => {
                Some(course::lost(format!("Slurm job {id} ended before its pod, and Slurm no longer knows why")))
            }
            End::ByItself => Some(course::failed(*id)),
        }
    }
}
