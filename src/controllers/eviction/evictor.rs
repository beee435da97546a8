//! Carries an eviction through, also one that an earlier process began, and keeps new pods out under pressure.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use outrigger_contract::{Cause, PodUid, Pressure};
use outrigger_fs::blocking;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::records::{Record, Records};
use super::{EVICTED, pressure};
use crate::pods::{Extension, PodHandle, PodView};

/// The pod goes on using the resource while its eviction is recorded.
const RECORD_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Evictor {
    /// `None` for a node without a root folder. The lock lets one call at a time use the spare file.
    records: Option<Arc<Mutex<Records>>>,
    /// The evictions of an earlier process whose pods have not been seen yet.
    unfinished: Mutex<HashMap<PodUid, Record>>,
    /// The conditions that hold because of a threshold.
    pub(super) conditions: Mutex<Vec<Pressure>>,
}

impl Evictor {
    pub(crate) async fn open(root: Option<&Path>) -> anyhow::Result<Arc<Self>> {
        let records = root.map(|root| Arc::new(Mutex::new(Records::new(root))));
        let unfinished = match records.clone() {
            Some(records) => blocking(move || records.lock().read_all()).await,
            None => Ok(HashMap::new()),
        };
        let unfinished = Mutex::new(unfinished.context("cannot read which pods have been evicted")?);
        Ok(Arc::new(Self { records, unfinished, conditions: Mutex::default() }))
    }

    /// Returns whether it worked. A failure holds no eviction up: the disk may be full until the pod is gone.
    async fn change_records(&self, change: impl FnOnce(&Records) -> io::Result<()> + Send + 'static) -> bool {
        let Some(records) = self.records.clone() else { return true };
        let outcome = timeout(RECORD_TIMEOUT, blocking(move || change(&records.lock()))).await;
        let outcome = outcome.unwrap_or_else(|elapsed| Err(elapsed.into()));
        outcome.inspect_err(|error| tracing::warn!("cannot update the record of evictions: {error}")).is_ok()
    }

    pub(super) async fn prepare(&self) {
        self.change_records(Records::make_spare).await;
    }

    async fn record(&self, uid: &PodUid, record: &Record) -> bool {
        let (uid, record) = (uid.clone(), record.clone());
        self.change_records(move |records| records.write(&uid, &record)).await
    }

    /// Returns once the pod has been told to stop.
    pub(super) async fn evict(self: &Arc<Self>, handle: &PodHandle, message: String) {
        let record = Record { message, at: Timestamp::now() };
        let is_recorded = self.record(&handle.id().uid, &record).await;
        self.clone().stop(handle.clone(), record, is_recorded);
    }

    fn stop(self: Arc<Self>, handle: PodHandle, record: Record, is_recorded: bool) {
        let cause = Cause::new(EVICTED, record.message.as_str());
        handle.set_overrides(|overrides| {
            (overrides.fail, overrides.evict) = (Some((cause, record.at)), true);
        });
        tokio::spawn(async move {
            let uid = handle.id().uid.clone();
            wait_for(&handle, |view| view.report.finished).await;
            if !is_recorded {
                self.record(&uid, &record).await;
            }
            self.prepare().await;
            // A pod that had ended by itself is not failed, and stays in the backend.
            let is_over = |view: &PodView| !(view.is_evicted && view.is_in_backend);
            wait_for(&handle, |view| view.is_torn_down || (view.is_final_status_written && is_over(view))).await;
            self.change_records(move |records| records.remove(&uid)).await;
        });
    }
}

pub(super) async fn wait_for(handle: &PodHandle, accept: impl Fn(&PodView) -> bool) {
    let mut changes = handle.changes();
    while !accept(&handle.view()) && changes.changed().await.is_ok() {}
}

impl Extension for Evictor {
    fn admit(&self, spec: &PodSpec) -> Result<(), Cause> {
        pressure::admit(&self.conditions.lock(), spec)
    }

    fn observe(self: Arc<Self>, handle: &PodHandle, _: &Pod) {
        let record = self.unfinished.lock().remove(&handle.id().uid);
        if let Some(record) = record {
            self.stop(handle.clone(), record, true);
        }
    }

    fn on_synced(self: Arc<Self>) {
        let gone = std::mem::take(&mut *self.unfinished.lock());
        if !gone.is_empty() {
            let remove = move |records: &Records| gone.keys().try_for_each(|uid| records.remove(uid));
            tokio::spawn(async move { self.change_records(remove).await });
        }
    }
}
