//! Status reports for a backend that has to be polled.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{DesiredPod, PodReport, PodUid, Reporter, Result};
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use crate::guard::catch_panic;

const MIN_PERIOD: Duration = Duration::from_millis(10);
const MAX_PERIOD: Duration = Duration::from_secs(3600);
/// A poll times out after this long, or after one period if that is longer.
const POLL_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls a backend for all its unfinished pods, in one call per period, and reports what has changed.
///
/// A [`Provider`](outrigger_contract::Provider) holds one, calls [`watch`](Self::watch) at the end of `apply` and
/// [`forget`](Self::forget) in `remove`. Dropping it ends the polling.
pub struct Poller {
    pods: Arc<Mutex<HashMap<PodUid, Watched>>>,
    task: AbortHandle,
}

enum Watched {
    Live { reporter: Arc<dyn Reporter>, last: Option<PodReport> },
    Finished,
}

impl Poller {
    /// Starts polling, at a `period` between 10 ms and an hour. Call it inside tokio.
    ///
    /// If a poll fails, panics or leaves a pod out, the pod keeps its last status. Report a pod that is known to be lost with
    /// [`Exit::unknown`](outrigger_contract::Exit::unknown). `poll` is not called while there are no unfinished pods.
    pub fn start<F>(period: Duration, mut poll: impl FnMut(Vec<PodUid>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Vec<(PodUid, PodReport)>>> + Send,
    {
        let period = period.clamp(MIN_PERIOD, MAX_PERIOD);
        let pods = Arc::<Mutex<HashMap<PodUid, Watched>>>::default();
        let watched = pods.clone();
        let task = tokio::spawn(async move {
            let mut ticks = interval_at(Instant::now() + period, period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let is_live = |(_, pod): &(_, &Watched)| matches!(pod, Watched::Live { .. });
                let live: Vec<_> = watched.lock().iter().filter(is_live).map(|(uid, _)| uid.clone()).collect();
                if live.is_empty() {
                    continue;
                }
                match timeout(period.max(POLL_TIMEOUT), catch_panic("a poll", || poll(live))).await {
                    Ok(Ok(reports)) => deliver(&watched, reports),
                    Ok(Err(error)) => tracing::warn!(%error, "cannot poll the backend; pods keep their last status"),
                    Err(_) => tracing::warn!("the backend did not answer a poll; pods keep their last status"),
                }
            }
        });
        Self { pods, task: task.abort_handle() }
    }

    /// Polls `pod` until it has finished. Idempotent: a finished pod is not polled again.
    pub fn watch(&self, pod: &DesiredPod) {
        self.pods.lock().entry(pod.manifest.id().uid.clone()).or_insert_with(|| match &pod.prior {
            Some(prior) if prior.finished => Watched::Finished,
            _ => Watched::Live { reporter: pod.reporter.clone(), last: None },
        });
    }

    /// Stops polling a pod that has been removed.
    pub fn forget(&self, uid: &PodUid) {
        self.pods.lock().remove(uid);
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn deliver(pods: &Mutex<HashMap<PodUid, Watched>>, reports: Vec<(PodUid, PodReport)>) {
    for (uid, report) in reports {
        let mut pods = pods.lock();
        let Some(Watched::Live { reporter, last }) = pods.get_mut(&uid) else { continue };
        if last.as_ref() != Some(&report) {
            let reporter = reporter.clone();
            *last = Some(report.clone());
            if report.finished {
                pods.insert(uid, Watched::Finished);
            }
            drop(pods);
            reporter.report(report);
        }
    }
}

#[cfg(test)]
mod tests {
    use outrigger_contract::{Error, Event};
    use tokio::sync::{mpsc, oneshot};

    use super::*;
    use crate::kit::Kit;

    const PERIOD: Duration = Duration::from_secs(5);

    type Call = (Vec<PodUid>, oneshot::Sender<Result<Vec<(PodUid, PodReport)>>>);

    #[derive(Default)]
    struct Reports(Mutex<Vec<PodReport>>);

    impl Reporter for Reports {
        fn report(&self, report: PodReport) {
            self.0.lock().push(report);
        }

        fn event(&self, _: Event) {}
    }

    fn poller() -> (Poller, mpsc::UnboundedReceiver<Call>) {
        let (sender, calls) = mpsc::unbounded_channel();
        let poll = move |uids| {
            let (answer, answered) = oneshot::channel();
            sender.send((uids, answer)).unwrap();
            async { answered.await.unwrap() }
        };
        (Poller::start(PERIOD, poll), calls)
    }

    fn watched(poller: &Poller) -> (DesiredPod, PodUid, Arc<Reports>) {
        let (mut pod, reports) = (Kit::new("image").pod(None).unwrap().desired, Arc::new(Reports::default()));
        pod.reporter = reports.clone();
        poller.watch(&pod);
        let uid = pod.manifest.id().uid.clone();
        (pod, uid, reports)
    }

    fn report(finished: bool) -> PodReport {
        let mut report = PodReport::default();
        report.finished = finished;
        report
    }

    #[tokio::test(start_paused = true)]
    async fn one_call_a_period_serves_every_unfinished_pod() {
        let (poller, mut calls) = poller();
        let begun = Instant::now();
        let ((_, running, reports), (job, done, job_reports)) = (watched(&poller), watched(&poller));
        for (round, asked) in [(1, 2), (2, 1), (3, 1)] {
            let (uids, answer) = calls.recv().await.unwrap();
            assert_eq!((uids.len(), begun.elapsed()), (asked, PERIOD * round));
            poller.watch(&job);
            answer.send(Ok(vec![(running.clone(), report(false)), (done.clone(), report(round == 1))])).unwrap();
        }
        calls.recv().await.unwrap().1.send(Ok(Vec::new())).unwrap();
        assert_eq!((&*reports.0.lock(), &*job_reports.0.lock()), (&vec![report(false)], &vec![report(true)]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_panicking_silent_or_empty_poll_changes_nothing() {
        let (poller, mut calls) = poller();
        let (_, uid, reports) = watched(&poller);
        calls.recv().await.unwrap().1.send(Err(Error::retry("down"))).unwrap();
        // With its answer dropped, the poll panics.
        drop(calls.recv().await.unwrap());
        let _never_answered = calls.recv().await.unwrap();
        calls.recv().await.unwrap().1.send(Ok(Vec::new())).unwrap();
        assert_eq!(calls.recv().await.unwrap().0, [uid]);
        assert_eq!(*reports.0.lock(), []);
    }

    #[tokio::test(start_paused = true)]
    async fn a_forgotten_pod_is_neither_reported_nor_polled() {
        let (poller, mut calls) = poller();
        let (mut pod, uid, reports) = watched(&poller);
        let (_, answer) = calls.recv().await.unwrap();
        poller.forget(&uid);
        pod.prior = Some(report(true).into());
        poller.watch(&pod);
        answer.send(Ok(vec![(uid, report(false))])).unwrap();
        assert!(timeout(PERIOD * 100, calls.recv()).await.is_err());
        assert_eq!(*reports.0.lock(), []);
        drop(poller);
        assert!(calls.recv().await.is_none());
    }
}
