//! Reports wait here, in one file for each pod, until the receiver has them.

mod post_limits;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use async_trait::async_trait;
use jiff::Timestamp;
use outrigger_contract::PodUid;
use outrigger_fs::{Durability, WriteOptions, blocking, write_atomic};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use self::post_limits::{Failure, PostLimits};
use super::report::{Report, RunState};
use crate::client::retry::Backoff;
use crate::telemetry::metrics::Metrics;

const FORMAT: u32 = 1;
/// Reports of deleted pods wait for so many pods at most. Those of the others are bounded by the node's capacity.
const MAX_DELETED: usize = 10_000;

/// Where reports go.
#[async_trait]
pub(super) trait Post: Send + Sync {
    /// Tries once, within a deadline. Says whether the receiver has the report now.
    async fn post(&self, report: &Report) -> bool;
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    latest: Report,
    undelivered: VecDeque<Report>,
}

pub(super) struct Outbox {
    folder: PathBuf,
    poster: Arc<dyn Post>,
    metrics: Arc<Metrics>,
    limits: PostLimits,
    deleted: AtomicUsize,
    /// What an earlier process left, until each pod is seen again or is known to be gone.
    recovered: parking_lot::Mutex<HashMap<PodUid, Arc<PodReports>>>,
}

/// One pod's reports.
pub(super) struct PodReports {
    outbox: Arc<Outbox>,
    path: PathBuf,
    record: Mutex<Option<Record>>,
    is_drained: watch::Sender<bool>,
}

impl Outbox {
    /// Opens `folder` and takes up the deliveries that wait in it.
    pub(super) async fn open(
        folder: PathBuf,
        poster: Arc<dyn Post>,
        metrics: &Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        let path = folder.clone();
        let records =
            blocking(move || load(&path)).await.with_context(|| format!("the reports in {}", folder.display()))?;
        let outbox = Arc::new(Self {
            folder,
            poster,
            metrics: metrics.clone(),
            limits: PostLimits::new(),
            deleted: records.iter().filter(|record| record.latest.state == RunState::Cleanup).count().into(),
            recovered: Default::default(),
        });
        for record in records {
            let (uid, must_deliver) = (record.latest.pod.uid.clone(), !record.undelivered.is_empty());
            let reports = outbox.new_pod_reports(&uid, Some(record));
            if must_deliver {
                // As retries, so that new reports do not wait behind a backlog.
                reports.start_delivery(Some(Failure::Quick));
            }
            outbox.recovered.lock().insert(uid, reports);
        }
        Ok(outbox)
    }

    fn new_pod_reports(self: &Arc<Self>, uid: &PodUid, record: Option<Record>) -> Arc<PodReports> {
        let path = self.folder.join(format!("{uid}.json"));
        Arc::new(PodReports {
            outbox: self.clone(),
            path,
            record: Mutex::new(record),
            is_drained: watch::Sender::new(true),
        })
    }

    /// The reports of a pod that an earlier process has reported on.
    pub(super) fn take_recovered(&self, uid: &PodUid) -> Option<Arc<PodReports>> {
        self.recovered.lock().remove(uid)
    }

    pub(super) fn create(self: &Arc<Self>, uid: &PodUid) -> Arc<PodReports> {
        self.new_pod_reports(uid, None)
    }

    /// Ends the reports of the pods that the first list did not have.
    pub(super) async fn close_vanished(self: Arc<Self>) {
        let vanished = std::mem::take(&mut *self.recovered.lock());
        for reports in vanished.into_values() {
            reports.add(|latest| Some(latest?.vanished(Timestamp::now()))).await;
            reports.close().await;
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "it is called through `blocking`")]
fn load(folder: &Path) -> anyhow::Result<Vec<Record>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    std::fs::create_dir_all(folder)?;
    let mut records = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        let bytes = std::fs::read(&path).with_context(|| path.display().to_string())?;
        if let Ok(Versioned { version }) = serde_json::from_slice(&bytes) {
            ensure!(version == FORMAT, "they have format {version}, from a newer release; run that release");
        }
        match serde_json::from_slice(&bytes) {
            Ok(record) if path.extension().is_some_and(|extension| extension == "json") => records.push(record),
            _ => {
                tracing::warn!("{} is damaged or was never completed, and is deleted", path.display());
                std::fs::remove_file(&path)?;
            }
        }
    }
    Ok(records)
}

impl PodReports {
    /// Stores the report that `make` gives, unless one of its stage has been stored, and delivers it in the background.
    pub(super) async fn add(self: &Arc<Self>, make: impl FnOnce(Option<&Report>) -> Option<Report>) {
        let mut slot = self.record.lock().await;
        let latest = slot.as_ref().map(|record| &record.latest);
        let is_later_stage = |report: &Report| latest.is_none_or(|latest| latest.state.stage() < report.state.stage());
        let Some(report) = make(latest).filter(is_later_stage) else { return };
        let mut undelivered = slot.take().map(|record| record.undelivered).unwrap_or_default();
        let is_idle = undelivered.is_empty();
        undelivered.push_back(report.clone());
        if report.state == RunState::Cleanup && self.outbox.deleted.fetch_add(1, Ordering::Relaxed) >= MAX_DELETED {
            tracing::error!(
                "the reports of pod {} are dropped: those of {MAX_DELETED} deleted pods wait already",
                report.pod.name
            );
            self.outbox.metrics.count_error("report_dropped");
            undelivered.clear();
        }
        self.save(slot.insert(Record { version: FORMAT, latest: report, undelivered })).await;
        if is_idle {
            self.start_delivery(None);
        }
    }

    /// Adds the last report.
    pub(super) async fn close(self: &Arc<Self>) {
        self.add(|latest| Some(latest?.cleaned_up(Timestamp::now()))).await;
    }

    /// Waits until the receiver has all that was added.
    pub(super) async fn drained(&self) {
        let _ = self.is_drained.subscribe().wait_for(|is_drained| *is_drained).await;
    }

    /// A record that cannot be saved is still delivered from memory.
    async fn save(&self, record: &Record) {
        let is_over = record.latest.state == RunState::Cleanup && record.undelivered.is_empty();
        if is_over {
            self.outbox.deleted.fetch_sub(1, Ordering::Relaxed);
        }
        let (path, bytes) = (self.path.clone(), serde_json::to_vec(record));
        let outcome = match is_over {
            true => tokio::fs::remove_file(path).await,
            false => {
                blocking(move || write_atomic(&path, &bytes?, WriteOptions::private(Durability::Full)).map(drop)).await
            }
        };
        if let Err(error) = outcome {
            self.outbox.metrics.count_error("report_store");
            tracing::error!(
                "cannot write {}, so a restart could lose or repeat a report: {error}",
                self.path.display()
            );
        }
    }

    fn start_delivery(self: &Arc<Self>, last_failure: Option<Failure>) {
        self.is_drained.send_replace(false);
        tokio::spawn(self.clone().deliver(last_failure));
    }

    /// Says whether the receiver has it now, or it has been dropped meanwhile.
    async fn post_oldest(&self) -> bool {
        let oldest = self.record.lock().await.as_ref().and_then(|record| record.undelivered.front().cloned());
        let Some(report) = oldest else { return true };
        self.outbox.poster.post(&report).await
    }

    async fn deliver(self: Arc<Self>, mut last_failure: Option<Failure>) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
        loop {
            last_failure = self.outbox.limits.run(last_failure, || self.post_oldest()).await.err();
            if last_failure.is_some() {
                backoff.pause().await;
                continue;
            }
            backoff.reset();
            let mut slot = self.record.lock().await;
            let Some(record) = slot.as_mut().filter(|record| !record.undelivered.is_empty()) else { return };
            record.undelivered.pop_front();
            self.save(record).await;
            if record.undelivered.is_empty() {
                self.is_drained.send_replace(true);
                return;
            }
        }
    }
}
