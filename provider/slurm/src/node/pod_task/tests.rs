//! The pod's task on simulated time, against a site that exists only in memory.

use async_trait::async_trait;
use outrigger_contract::{Exit, Manifest, NodeFacts, Stop};
use outrigger_engine::kit::MemoryInputs;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::node::relay_client::Transport;
use crate::protocol::images::{ImageAnswer, ImageCall, ImageOutcome, ImageQuery};
use crate::protocol::job;
use crate::protocol::records::{AgentStatus, DesiredState, Submission};
use crate::protocol::requests::SbatchOutcome;

/// Longer than any wait of the task.
const LONG: Duration = Duration::from_secs(90);
const GRACE: Duration = Duration::from_secs(600);

/// One pod's folder and jobs, and what the node has said about the pod.
#[derive(Default)]
struct Site {
    folder: PodRecords,
    has_folder: bool,
    desired: Option<Box<DesiredState>>,
    /// The state of each job that was ever submitted. Ids count from 1.
    jobs: Vec<&'static str>,
    is_forgotten_by_squeue: bool,
    has_accounting: bool,
    sacct_fails: bool,
    is_unwritable: bool,
    is_down: bool,
    /// Every write to the folder waits for ever.
    hangs: bool,
    /// The next `sbatch` gives no answer, and makes a job or not.
    unanswered: Option<bool>,
    panics: bool,
    signals: u32,
    wakes: u32,
    registry_fails: bool,
    pulls: u32,
    image_answer: Option<ImageAnswer>,
    clock_step: Duration,
    report: Option<PodReport>,
    events: Vec<Event>,
}

fn uid() -> PodUid {
    PodUid::new("uid").unwrap()
}

impl Site {
    fn job(&self, id: u64) -> Job {
        Job { id, name: job::name(&uid()), state: self.jobs[id as usize - 1].into(), ..Job::default() }
    }

    fn writable(&self) -> Result<()> {
        if self.is_unwritable || !self.has_folder { Err(Error::retry("cannot write")) } else { Ok(()) }
    }

    fn answer(&mut self, request: &Request) -> Result<Value> {
        Ok(match request {
            _ if self.is_down => return Err(Error::retry("the login host is down")),
            Request::Watch(_) => json!(self.folder),
            Request::Squeue if self.is_forgotten_by_squeue => json!([]),
            Request::Squeue => json!((1..=self.jobs.len() as u64).map(|id| self.job(id)).collect::<Vec<_>>()),
            Request::Sacct(..) | Request::SacctByName(..) if self.sacct_fails => return Err(Error::retry("no sacct")),
            Request::Sacct(_, id) => json!(self.has_accounting.then(|| self.job(*id))),
            Request::SacctByName(..) => json!(self.has_accounting && !self.jobs.is_empty()),
            Request::CreatePodFolder(..) => {
                self.has_folder |= !self.is_unwritable;
                self.writable()?;
                self.folder.is_unstarted = true;
                json!(())
            }
            Request::WriteDesiredState(_, state) => {
                assert!(!std::mem::take(&mut self.panics), "a panic that the test has asked for");
                let write = |()| (self.desired, self.folder.has_desired_state) = (Some(state.clone()), true);
                let writable = if self.is_unwritable || !self.has_folder { Err(Error::retry("full")) } else { Ok(()) };
                json!(writable.map(write))
            }
            Request::DeleteDesiredState(_) => json!(self.writable().map(|()| self.folder.has_desired_state = false)),
            Request::Sbatch(..) => {
                self.writable()?;
                let (unanswered, repeated) = (self.unanswered.take(), self.folder.submission.is_some());
                self.jobs.extend((unanswered != Some(false)).then_some("PENDING"));
                let job = unanswered.is_none().then_some(self.jobs.len() as u64);
                self.folder.submission = Some(Submission { at: Timestamp::UNIX_EPOCH, job, repeated, gang: None });
                json!(SbatchOutcome::Job(job.ok_or_else(|| Error::retry("the connection broke"))?))
            }
            Request::Withdraw(_) => {
                self.folder.owner = self.folder.owner.or(self.writable().ok().map(|()| Owner::Withdrawn));
                json!(self.folder)
            }
            Request::Scancel(_, filter) => {
                let is_hit = |state: &str| state == "PENDING" || (state == "RUNNING" && *filter == JobFilter::All);
                self.jobs.iter_mut().filter(|state| is_hit(state)).for_each(|state| *state = "CANCELLED");
                json!(())
            }
            Request::WakeAgent(_) => {
                self.wakes += 1;
                json!(())
            }
            Request::SignalJob(_) => {
                self.signals += 1;
                json!(())
            }
            Request::JobOutput(_) => json!(""),
            Request::Images(_, ImageCall::Find(_)) => json!({"Ok": null}),
            Request::Images(_, ImageCall::Pull(..)) => {
                self.pulls += 1;
                let image = json!({"id": "id", "process": {}, "blobs": [], "size": 1, "origin": "Pulled",
                    "diffIds": [format!("sha256:{:064}", 0)]});
                json!(if self.registry_fails { Err(Error::retry("denied")) } else { Ok(image) })
            }
            Request::Images(_, ImageCall::Answer(_, _, answer)) => {
                json!(self.writable().map(|()| self.image_answer = Some(answer.clone())))
            }
            _ => return Err(Error::unsupported("this request")),
        })
    }

    fn write_status(&mut self, state: ContainerState) {
        let mut status = AgentStatus { signalled: self.signals > 0, ..AgentStatus::default() };
        status.report.finished = matches!(state, ContainerState::Terminated(_));
        status.report.containers.push(ContainerReport::new("main", state));
        self.folder.status = Some(status);
    }

    fn start_job(&mut self) {
        assert!(std::mem::take(&mut self.folder.is_unstarted) && self.folder.has_desired_state);
        (self.jobs[0], self.folder.owner) = ("RUNNING", Some(Owner::Job(1)));
        self.write_status(ContainerState::Running { since: Timestamp::UNIX_EPOCH });
    }

    fn end_job(&mut self, code: i32) {
        let exit = Exit::new(code, Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH);
        self.write_status(ContainerState::Terminated(Box::new(exit)));
        self.jobs[0] = "COMPLETED";
    }

    fn purge(&mut self) {
        (self.folder, self.has_folder) = Default::default();
    }

    /// The pod's fault, or else its exit code, once it has finished.
    fn outcome(&self) -> String {
        let Some(report) = self.report.as_ref().filter(|report| report.finished) else { return "unfinished".into() };
        match (&report.fault, report.containers.first().map(|one| &one.state)) {
            (Some(fault), _) => fault.reason.to_string(),
            (_, Some(ContainerState::Terminated(exit))) => exit.code.to_string(),
            _ => "never ran".into(),
        }
    }
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Site>>);

#[async_trait]
impl Transport for Shared {
    async fn open(&self, request: &Request) -> Result<Channel> {
        if self.0.lock().hangs && matches!(request, Request::CreatePodFolder(..) | Request::WriteDesiredState(..)) {
            return pending().await;
        }
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let (mut channel, mut answer) = (frames::channel(theirs), self.0.lock().answer(request));
        let (site, mut sent) = (self.clone(), None);
        let watch = if let Request::Watch(folder) = request { Some(Request::Watch(folder.clone())) } else { None };
        tokio::spawn(async move {
            while sent.as_ref() == Some(&answer) || frames::send(&mut channel, &answer).await.is_ok() {
                let Some(watch) = &watch else { return };
                sleep(Duration::from_secs(3)).await;
                sent = Some(std::mem::replace(&mut answer, site.0.lock().answer(watch)));
            }
        });
        Ok(frames::channel(ours))
    }
}

impl Reporter for Shared {
    fn report(&self, report: PodReport) {
        self.0.lock().report = Some(report);
    }

    fn event(&self, event: Event) {
        self.0.lock().events.push(event);
    }
}

/// A site, and a node that can be killed and started again.
struct World {
    site: Shared,
    root: tempfile::TempDir,
    began: Instant,
    node: Option<RunningNode>,
}

type RunningNode = (Arc<Cluster>, watch::Sender<Option<Update>>, AbortOnDropHandle<()>);

impl World {
    /// The node has had the pod for long.
    async fn new(prepare: impl FnOnce(&mut Site)) -> Self {
        let root = tempfile::tempdir().unwrap();
        let mut world = Self { site: Shared::default(), root, began: Instant::now(), node: None };
        prepare(&mut world.site.0.lock());
        world.start_node().await;
        world
    }

    async fn start_node(&mut self) {
        let (site, began, settings) = (self.site.clone(), self.began, Arc::new(Settings::for_test(json!({}))));
        let clock = Box::new(move || Timestamp::UNIX_EPOCH + began.elapsed() + site.0.lock().clock_step);
        let (relay, period, opened) = (RelayClient::new(Arc::new(self.site.clone())), Duration::from_secs(5), clock());
        let (for_jobs, squeue, limiter) = (JobSettings::default(), Arc::default(), SubmitLimiter::new());
        let images = ImageStore::new(relay.clone(), JobSettings::default(), self.root.path().into());
        let gangs = Gangs::default();
        let cluster =
            Arc::new(Cluster { settings, for_jobs, relay, images, squeue, period, limiter, gangs, clock, opened });
        let submitted = SubmittedPods::open(self.root.path().join("record"), opened).await.unwrap();

        let metadata = json!({"uid": uid(), "namespace": "n", "name": "p", "creationTimestamp": Timestamp::UNIX_EPOCH});
        let pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "app:1"}]}});
        let manifest = Manifest::new(serde_json::from_value(pod).unwrap()).unwrap();
        let inputs = Arc::new(MemoryInputs::new(NodeFacts::default()));
        let mut pod = DesiredPod::new(manifest, Timestamp::UNIX_EPOCH, inputs, Arc::new(self.site.clone()));
        pod.prior = self.site.0.lock().report.clone().map(Arc::new);
        let first = Update::new(pod, None, opened);
        let (sender, updates) = watch::channel(Some(first.clone()));
        let task = PodTask::new(
            cluster.clone(),
            submitted,
            PodFolder("/pod".into()),
            first,
            updates,
            watch::Sender::default(),
        );
        let polling = cluster.squeue.clone().run(cluster.relay.clone(), period);
        let running = tokio::spawn(futures::future::join(task.run(), polling).map(drop));
        self.node = Some((cluster, sender, AbortOnDropHandle::new(running)));
        sleep(LONG).await;
    }

    /// Changes the site, and lets a long time pass.
    async fn then(&self, change: impl FnOnce(&mut Site)) {
        change(&mut self.site.0.lock());
        sleep(LONG).await;
    }

    /// A second call repeats the first one's deadline.
    async fn delete(&self) {
        let (cluster, sender, _) = self.node.as_ref().unwrap();
        let previous = sender.borrow().clone().unwrap();
        let mut pod = previous.pod.clone();
        pod.stop.get_or_insert(Stop::by(cluster.now() + GRACE));
        sender.send_replace(Some(Update::new(pod, Some(&previous), cluster.now())));
        sleep(LONG).await;
    }

    #[track_caller]
    fn expect(&self, outcome: &str, jobs: &[&str]) {
        let site = self.site.0.lock();
        assert_eq!((site.outcome().as_str(), site.jobs.as_slice()), (outcome, jobs), "{:?}", site.report);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_submission_is_repeated_only_if_it_made_no_job() {
    for made_a_job in [true, false] {
        let world = World::new(|site| site.unanswered = Some(made_a_job)).await;
        world.expect("unfinished", &["PENDING"]);
        world.then(Site::start_job).await;
        world.then(|site| site.end_job(7)).await;
        world.expect("7", &["COMPLETED"]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_loss_of_files_makes_a_second_job_for_a_pod_that_has_started() {
    // Each bit is one thing that happens while the node is down.
    for case in 0..1u32 << 9 {
        let [claim, status, submission, desired, root, prior, ended, forgotten, accounting] =
            std::array::from_fn(|bit| case >> bit & 1 == 1);
        // With no record, no status, no file of the job and no trace in Slurm, it is a new pod to any observer.
        let is_traceless = claim && status && submission && root && prior && forgotten && !accounting;
        if is_traceless || (forgotten && !ended) || (accounting && !forgotten) {
            continue;
        }
        let mut world = World::new(|_| {}).await;
        world.node = None;
        {
            let site = &mut *world.site.0.lock();
            site.start_job();
            ended.then(|| site.end_job(7));
            site.folder.owner.take_if(|_| claim);
            site.folder.status.take_if(|_| status);
            site.folder.submission.take_if(|_| submission);
            site.folder.has_desired_state = !desired;
            site.report.take_if(|_| prior);
            (site.is_forgotten_by_squeue, site.has_accounting) = (forgotten, accounting);
        }
        if root {
            world.root = tempfile::tempdir().unwrap();
        }
        world.start_node().await;
        let site = world.site.0.lock();
        let (outcome, is_running) = (site.outcome(), site.jobs == ["RUNNING"]);
        assert!(site.jobs.len() == 1 && !site.folder.is_unstarted, "case {case:09b}: {:?}", site.jobs);
        let expected = match (is_running, ended && !status) {
            (true, _) => "unfinished",
            (_, true) => "7",
            _ => "SlurmJobLost",
        };
        assert_eq!(outcome, expected, "case {case:09b}");
        assert!(!(is_running && claim && desired), "case {case:09b}: the job runs on unowned");
    }
}

#[tokio::test(start_paused = true)]
async fn a_purge_under_a_running_node_fails_the_pod_and_cancels_its_job() {
    for runs in [false, true] {
        let world = World::new(|_| {}).await;
        world.then(|site| _ = runs.then(|| site.start_job())).await;
        world.then(Site::purge).await;
        world.expect("SlurmJobLost", &["CANCELLED"]);
        assert!(!world.site.0.lock().has_folder);
    }
}

#[tokio::test(start_paused = true)]
async fn a_desired_state_that_is_deleted_is_written_again() {
    let world = World::new(|_| {}).await;
    world.then(Site::start_job).await;
    world.then(|site| site.folder.has_desired_state = false).await;
    assert!(world.site.0.lock().folder.has_desired_state);
    world.then(|site| site.end_job(0)).await;
    world.expect("0", &["COMPLETED"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_was_never_submitted_outlasts_a_full_disk_or_an_outage_and_a_restart() {
    for is_down in [false, true] {
        let mut world = World::new(|site| (site.is_down, site.is_unwritable) = (is_down, true)).await;
        world.expect("unfinished", &[]);
        assert!(!world.site.0.lock().events.is_empty());
        world.node = None;
        world.start_node().await;
        world.then(|site| (site.is_down, site.is_unwritable) = (false, false)).await;
        world.expect("unfinished", &["PENDING"]);
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_record_a_waiting_pod_is_submitted_only_if_accounting_does_not_fail() {
    for (sacct_fails, outcome, jobs) in [(false, "unfinished", &["PENDING"][..]), (true, "SlurmJobLost", &[])] {
        // As release 0.1 leaves a pod that waits for its turn.
        let mut world = World::new(|site| site.is_down = true).await;
        (world.node, world.root) = (None, tempfile::tempdir().unwrap());
        let waiting = Cause::new("ContainerCreating", PodState::default().waiting_message(None));
        let change = |site: &mut Site| {
            (site.is_down, site.sacct_fails, site.has_folder) = (false, sacct_fails, true);
            site.folder.has_desired_state = true;
            site.report.as_mut().unwrap().containers[0].state = ContainerState::Waiting(Some(waiting));
        };
        world.then(change).await;
        world.start_node().await;
        world.expect(outcome, jobs);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_changes_no_pod_and_loses_no_exit_code() {
    let world = World::new(|_| {}).await;
    world.then(Site::start_job).await;
    world.then(|site| site.is_down = true).await;
    world.then(|site| site.end_job(7)).await;
    world.expect("unfinished", &["COMPLETED"]);
    world.then(|site| (site.is_down, site.is_forgotten_by_squeue, site.is_unwritable) = (false, true, true)).await;
    world.expect("7", &["COMPLETED"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_deleted_before_it_starts_leaves_no_job() {
    let world = World::new(|site| site.is_unwritable = true).await;
    world.delete().await;
    world.expect("never ran", &[]);
    for is_unwritable in [false, true] {
        let world = World::new(|_| {}).await;
        world.then(|site| site.is_unwritable = is_unwritable).await;
        world.delete().await;
        world.expect("never ran", &["CANCELLED"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_pod_is_stopped_through_its_folder_or_else_by_a_signal() {
    for is_unwritable in [false, true] {
        let world = World::new(|_| {}).await;
        world.then(Site::start_job).await;
        world.then(|site| site.is_unwritable = is_unwritable).await;
        world.delete().await;
        world.expect("unfinished", &["RUNNING"]);
        let check = |site: &mut Site| {
            let stop_within = site.desired.as_ref().unwrap().stop_within;
            assert_eq!((site.signals, stop_within), if is_unwritable { (1, None) } else { (0, Some(GRACE)) });
            assert_eq!(site.wakes, u32::from(!is_unwritable));
            site.end_job(3);
        };
        world.then(check).await;
        world.expect("3", &["COMPLETED"]);
    }
}

#[tokio::test(start_paused = true)]
async fn with_an_unwritable_folder_the_job_is_cancelled_at_the_deadline_whatever_the_wall_clock_does() {
    let world = World::new(|_| {}).await;
    world.then(Site::start_job).await;
    world.then(|site| site.is_unwritable = true).await;
    world.delete().await;
    world.then(|site| site.clock_step = GRACE * 2).await;
    world.delete().await;
    sleep(GRACE - LONG * 3 - Duration::from_secs(1)).await;
    world.expect("unfinished", &["RUNNING"]);
    sleep(LONG).await;
    world.expect("SlurmCancelled", &["CANCELLED"]);
}

#[tokio::test(start_paused = true)]
async fn a_folder_that_hangs_is_named_and_holds_no_stop() {
    let waiting = World::new(|site| site.hangs = true).await;
    waiting.then(|_| {}).await;
    assert!(waiting.site.0.lock().events.iter().any(|event| event.cause.message.contains("workDir")));

    let running = World::new(|_| {}).await;
    running.then(Site::start_job).await;
    running.then(|site| site.hangs = true).await;
    running.delete().await;
    assert_eq!(running.site.0.lock().signals, 1);
}

#[tokio::test(start_paused = true)]
async fn a_panic_neither_freezes_the_pod_nor_submits_it_again() {
    let world = World::new(|_| {}).await;
    world.then(Site::start_job).await;
    world.then(|site| site.panics = true).await;
    world.delete().await;
    world.then(|site| assert!(!site.panics && site.desired.as_ref().unwrap().stop_by.is_some())).await;
    world.then(|site| site.end_job(3)).await;
    world.expect("3", &["COMPLETED"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_whose_pull_fails_backs_off_and_has_no_job_until_it_succeeds() {
    let world = World::new(|site| site.registry_fails = true).await;
    world.expect("unfinished", &[]);
    let check = |site: &mut Site| {
        assert_eq!(site.pulls, 4, "at 0, 10, 30 and 70 s");
        let state = &site.report.as_ref().unwrap().containers[0].state;
        assert!(matches!(state, ContainerState::Waiting(Some(cause)) if &*cause.reason == "ImagePullBackOff"));
        site.registry_fails = false;
    };
    world.then(check).await;
    world.expect("unfinished", &["PENDING"]);

    let deleted = World::new(|site| site.registry_fails = true).await;
    deleted.delete().await;
    deleted.expect("never ran", &[]);
    assert_eq!(deleted.site.0.lock().pulls, 4);
}

#[tokio::test(start_paused = true)]
async fn an_agents_query_is_answered_once_though_the_node_was_down_when_it_was_made() {
    let mut world = World::new(|_| {}).await;
    world.node = None;
    let query = |site: &mut Site| {
        site.start_job();
        site.folder.status.as_mut().unwrap().image_queries.insert("other".into(), ImageQuery { serial: 3, pull: true });
    };
    world.then(query).await;
    world.start_node().await;
    world.then(|site| site.folder.status.as_mut().unwrap().started = Timestamp::MAX).await;
    let site = world.site.0.lock();
    assert!(matches!(site.image_answer, Some(ImageAnswer { serial: 3, outcome: ImageOutcome::Stored(_) })));
    assert_eq!(site.pulls, 2);
}
