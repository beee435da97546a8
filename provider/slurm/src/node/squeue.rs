//! One `squeue` a period for all pods, and none while no pod listens.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Error, PodUid};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::relay_client::RelayClient;
use crate::protocol::job::{self, Job};
use crate::protocol::requests::Request;

struct Snapshot {
    asked: Instant,
    by_name: HashMap<String, Vec<Job>>,
}

#[derive(Default)]
pub(super) struct SqueuePoller {
    latest: watch::Sender<Option<Snapshot>>,
    /// Why the last `squeue` failed, if it did.
    pub(super) failure: Mutex<Option<Error>>,
}

impl SqueuePoller {
    pub(super) async fn run(self: Arc<Self>, relay: RelayClient, period: Duration) {
        loop {
            let asked = Instant::now();
            let wanted = self.watchers() > 0;
            let answer = if wanted { Some(relay.call::<Vec<Job>>(Request::Squeue).await) } else { None };
            *self.failure.lock() = answer.as_ref().and_then(|answer| answer.as_ref().err().cloned());
            if let Some(Ok(jobs)) = answer {
                let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
                jobs.into_iter().for_each(|job| by_name.entry(job.name.clone()).or_default().push(job));
                self.latest.send_replace(Some(Snapshot { asked, by_name }));
            }
            tokio::time::sleep(period).await;
        }
    }

    /// How many pods are being followed.
    pub(super) fn watchers(&self) -> usize {
        self.latest.receiver_count()
    }

    pub(super) fn watch_pod(&self, uid: &PodUid) -> JobWatch {
        JobWatch { latest: self.latest.subscribe(), name: job::name(uid), since: Instant::now() }
    }
}

/// One pod's view of the queue.
pub(super) struct JobWatch {
    latest: watch::Receiver<Option<Snapshot>>,
    name: String,
    since: Instant,
}

impl JobWatch {
    /// Ignores every `squeue` that has been started so far: it may not show what has just happened.
    pub(super) fn ignore_earlier_polls(&mut self) {
        self.since = Instant::now();
    }

    /// Waits until an `squeue` that starts from now on shows no job of the pod that may still run.
    pub(super) async fn ended(&mut self) {
        self.ignore_earlier_polls();
        while self.next().await.iter().any(|job| !job.has_ended()) {}
    }

    /// The pod's jobs in the next answer.
    pub(super) async fn next(&mut self) -> Vec<Job> {
        while self.latest.changed().await.is_ok() {
            if let Some(snapshot) = self.latest.borrow().as_ref().filter(|snapshot| snapshot.asked > self.since) {
                return snapshot.by_name.get(&self.name).cloned().unwrap_or_default();
            }
        }
        std::future::pending().await
    }
}
