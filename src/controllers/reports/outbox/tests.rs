use serde_json::json;
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use super::post_limits::{MAX_IN_FLIGHT, MAX_SLOW_RETRIES};
use super::*;

const POST_TIMEOUT: Duration = Duration::from_secs(10);
const MINUTE: Duration = Duration::from_secs(60);

const QUEUED_POST: Duration = Duration::from_millis(500);

/// Until it is mended, it hangs for the pods named `hang-…` and refuses those named `fail-…`.
///
/// It works through those named `queue-…` one at a time, whether or not their sender still waits.
#[derive(Default)]
struct Receiver(parking_lot::Mutex<Seen>);

#[derive(Default)]
struct Seen {
    is_mended: bool,
    delivered: Vec<(String, RunState)>,
    posts: usize,
    in_flight: usize,
    most_in_flight: usize,
    busy_until: Option<Instant>,
}

#[async_trait]
impl Post for Receiver {
    async fn post(&self, report: &Report) -> bool {
        let is = |prefix| report.pod.name.starts_with(prefix) && !self.0.lock().is_mended;
        let (fails, now) = (is("fail-"), Instant::now());
        let time = if is("queue-") {
            let mut seen = self.0.lock();
            let done = seen.busy_until.map_or(now, |until| until.max(now)) + QUEUED_POST;
            *seen.busy_until.insert(done) - now
        } else if is("hang-") {
            POST_TIMEOUT
        } else {
            Duration::from_millis(5)
        };
        let hangs = time >= POST_TIMEOUT;
        {
            let mut seen = self.0.lock();
            (seen.posts, seen.in_flight) = (seen.posts + 1, seen.in_flight + 1);
            seen.most_in_flight = seen.most_in_flight.max(seen.in_flight);
        }
        sleep(time.min(POST_TIMEOUT)).await;
        let mut seen = self.0.lock();
        seen.in_flight -= 1;
        if !hangs && !fails {
            seen.delivered.push((report.pod.name.to_string(), report.state));
        }
        !hangs && !fails
    }
}

struct Fixture {
    outbox: Arc<Outbox>,
    receiver: Arc<Receiver>,
    folder: Arc<TempDir>,
}

fn report(pod: &str, state: RunState) -> Report {
    let time = Timestamp::UNIX_EPOCH;
    let report = json!({
        "state": state, "uid": pod, "namespace": "n", "name": pod, "labels": {}, "time": time, "startTime": time,
        "exitCodes": {}, "traceparent": "",
    });
    serde_json::from_value(report).unwrap()
}

impl Fixture {
    async fn new() -> Self {
        Self::on(Arc::new(tempfile::tempdir().unwrap())).await
    }

    async fn on(folder: Arc<TempDir>) -> Self {
        let (receiver, metrics) = (Arc::new(Receiver::default()), Arc::new(Metrics::new().unwrap()));
        let outbox = Outbox::open(folder.path().to_owned(), receiver.clone(), &metrics).await.unwrap();
        Self { outbox, receiver, folder }
    }

    async fn add(&self, pod: &str, states: &[RunState]) -> Arc<PodReports> {
        let reports = self.outbox.create(&PodUid::new(pod).unwrap());
        for &state in states {
            reports.add(|_| Some(report(pod, state))).await;
        }
        reports
    }

    async fn add_many(&self, prefix: &str, count: usize) {
        for number in 0..count {
            self.add(&format!("{prefix}-{number}"), &[RunState::Running]).await;
        }
    }

    /// How long the two reports of a new pod take.
    async fn delay_of(&self, pod: &str) -> Duration {
        let began = Instant::now();
        self.add(pod, &[RunState::Running, RunState::Succeeded]).await.drained().await;
        assert_eq!(self.delivered(pod), [RunState::Running, RunState::Succeeded]);
        began.elapsed()
    }

    fn delivered(&self, pod: &str) -> Vec<RunState> {
        self.receiver.0.lock().delivered.iter().filter(|(name, _)| name == pod).map(|(_, state)| *state).collect()
    }

    async fn is_folder_empty(&self) -> bool {
        tokio::fs::read_dir(self.folder.path()).await.unwrap().next_entry().await.unwrap().is_none()
    }
}

#[tokio::test(start_paused = true)]
async fn posts_that_hang_hold_no_other_pod_s() {
    let fixture = Fixture::new().await;
    fixture.add_many("hang", 20).await;
    for round in 0..10 {
        let delay = fixture.delay_of(&format!("good-{round}")).await;
        assert!(delay < Duration::from_secs(1), "{delay:?} in round {round}");
        sleep(Duration::from_secs(7)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_receiver_catches_up_after_a_burst() {
    let fixture = Fixture::new().await;
    fixture.add_many("queue", 200).await;
    sleep(MINUTE * 10).await;
    assert_eq!(fixture.receiver.0.lock().delivered.len(), 200);
}

#[tokio::test(start_paused = true)]
async fn connections_are_bounded_and_retries_leave_most_of_them_free() {
    let fixture = Fixture::new().await;
    fixture.add_many("hang", MAX_IN_FLIGHT + 20).await;
    sleep(MINUTE).await;
    assert_eq!(std::mem::take(&mut fixture.receiver.0.lock().most_in_flight), MAX_IN_FLIGHT);
    sleep(MINUTE).await;
    assert_eq!(fixture.receiver.0.lock().most_in_flight, MAX_SLOW_RETRIES);
    assert!(fixture.delay_of("good").await < Duration::from_millis(100));
}

#[tokio::test(start_paused = true)]
async fn refused_posts_are_retried_at_a_bounded_rate_and_hold_no_other_pod_s() {
    let fixture = Fixture::new().await;
    fixture.add_many("fail", 200).await;
    sleep(MINUTE).await;
    fixture.receiver.0.lock().posts = 0;
    sleep(MINUTE).await;
    let posts = fixture.receiver.0.lock().posts;
    assert!((200..=16 * 60).contains(&posts), "{posts}");
    assert!(fixture.delay_of("good").await < Duration::from_millis(100));
}

#[tokio::test(start_paused = true)]
async fn each_stage_arrives_once_and_in_order_soon_after_an_outage() {
    use RunState::{Cleanup, Failed, Running, Succeeded};
    let fixture = Fixture::new().await;
    let reports = fixture.add("fail-0", &[Running, Running, Failed, Succeeded, Running]).await;
    reports.close().await;
    sleep(10 * MINUTE).await;
    fixture.receiver.0.lock().is_mended = true;
    tokio::time::timeout(Duration::from_secs(11), reports.drained()).await.unwrap();
    assert_eq!(fixture.delivered("fail-0"), [Running, Failed, Cleanup]);
    assert!(fixture.is_folder_empty().await);
    assert_eq!(fixture.outbox.deleted.load(Ordering::Relaxed), 0);
}

#[tokio::test(start_paused = true)]
async fn the_next_process_delivers_what_waits_and_ends_the_runs_whose_pods_are_gone() {
    use RunState::{Cleanup, Running, Succeeded, Unknown};
    let first = Fixture::new().await;
    first.add("fail-kept", &[Running, Succeeded]).await;
    first.add("gone", &[Running]).await.drained().await;

    // The first never gets a report through, so it writes nothing more.
    let second = Fixture::on(first.folder.clone()).await;
    second.receiver.0.lock().is_mended = true;
    let kept = second.outbox.take_recovered(&PodUid::new("fail-kept").unwrap()).unwrap();
    second.outbox.clone().close_vanished().await;
    kept.add(|_| Some(report("fail-kept", Succeeded))).await;
    sleep(MINUTE).await;
    assert_eq!(second.delivered("fail-kept"), [Running, Succeeded]);
    assert_eq!(second.delivered("gone"), [Unknown, Cleanup]);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_pod_s_reports_are_dropped_when_too_many_wait() {
    let fixture = Fixture::new().await;
    fixture.outbox.deleted.store(MAX_DELETED, Ordering::Relaxed);
    fixture.add("fail-0", &[RunState::Running]).await.close().await;
    fixture.receiver.0.lock().is_mended = true;
    sleep(MINUTE).await;
    assert_eq!((fixture.delivered("fail-0"), fixture.is_folder_empty().await), (Vec::new(), true));
    assert_eq!(fixture.outbox.deleted.load(Ordering::Relaxed), MAX_DELETED);
}
