//! The pods for which `sbatch` has been called, in one file of the node's root folder.
//!
//! It outlives a purge of `workDir`. It is one file, so that the loss of an entry is also the loss of `since`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use outrigger_contract::{Error, PodRef, PodUid, Result, Timestamp};
use outrigger_fs::{Durability, WriteOptions, blocking, write_atomic};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::gang_records::{GangRecords, Membership};
use crate::paths::AtPath;
use crate::protocol::pod_folder::make_private;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// The record is complete for the pods that have started since this time.
    since: Timestamp,
    /// Each pod's namespace, by its UID.
    pods: BTreeMap<PodUid, Arc<str>>,
    #[serde(default, skip_serializing_if = "GangRecords::is_empty")]
    gangs: GangRecords,
    #[serde(skip)]
    is_unsaved: bool,
}

pub(super) struct SubmittedPods {
    path: PathBuf,
    record: Mutex<Record>,
    /// Held during a write. Those who wait for it share the next one.
    writing: Mutex<()>,
}

impl SubmittedPods {
    /// Begins a new record if there is none that this version can read.
    pub(super) async fn open(path: PathBuf, now: Timestamp) -> Result<Arc<Self>> {
        let text = tokio::fs::read(&path).await.if_present(&path)?;
        let stored = text.and_then(|text| serde_json::from_slice(&text).ok());
        // A pod's start time is stored in whole seconds.
        let since = Timestamp::from_second(now.as_second()).unwrap_or(now);
        let new =
            Record { version: VERSION, since, pods: BTreeMap::new(), gangs: GangRecords::default(), is_unsaved: true };
        let record = Mutex::new(stored.filter(|record: &Record| record.version == VERSION).unwrap_or(new));
        let submitted = Arc::new(Self { path, record, writing: Mutex::default() });
        submitted.save_or_warn().await;
        Ok(submitted)
    }

    pub(super) fn contains(&self, uid: &PodUid) -> bool {
        self.record.lock().pods.contains_key(uid)
    }

    /// Whether every submission from `time` on has been recorded.
    pub(super) fn covers(&self, time: Timestamp) -> bool {
        self.record.lock().since <= time
    }

    pub(super) fn cover_only_from(&self, time: Timestamp) {
        let mut record = self.record.lock();
        (record.since, record.is_unsaved) = (Timestamp::from_second(time.as_second()).unwrap_or(time), true);
        // The other replica may have submitted a member again, in another job. The pod's folder names that.
        record.gangs.0.retain(|_, membership| membership.has_ended());
    }

    pub(super) fn list(&self) -> Vec<PodRef> {
        let pod = |(uid, namespace): (&PodUid, &Arc<str>)| PodRef {
            uid: uid.clone(),
            namespace: namespace.clone(),
            name: uid.as_str().into(),
        };
        self.record.lock().pods.iter().map(pod).collect()
    }

    /// Returns once the entry is on the disk.
    pub(super) async fn insert(self: &Arc<Self>, pod: &PodRef) -> Result<()> {
        self.insert_unsaved(pod);
        self.save().await
    }

    pub(super) fn insert_unsaved(&self, pod: &PodRef) {
        self.change(|pods| pods.insert(pod.uid.clone(), pod.namespace.clone()).is_none());
    }

    pub(super) fn membership(&self, uid: &PodUid) -> Option<Membership> {
        self.read_gangs(|gangs| gangs.0.get(uid).cloned())
    }

    pub(super) fn read_gangs<T>(&self, read: impl FnOnce(&GangRecords) -> T) -> T {
        read(&self.record.lock().gangs)
    }

    /// Call it before the job of the pod's gang is cancelled, so that the others know why.
    pub(super) async fn abandon_gang(self: &Arc<Self>, uid: &PodUid) {
        if let Some(membership) = self.membership(uid) {
            self.change_gangs(|gangs| gangs.abandon(&membership.job));
            self.save_or_warn().await;
        }
    }

    /// The next save writes it.
    pub(super) fn change_gangs(&self, change: impl FnOnce(&mut GangRecords)) {
        let mut record = self.record.lock();
        change(&mut record.gangs);
        record.is_unsaved = true;
    }

    pub(super) async fn remove(self: &Arc<Self>, uid: &PodUid) {
        self.record.lock().gangs.remove(uid, Timestamp::now());
        self.change(|pods| pods.remove(uid).is_some());
        // An entry that stays is listed after the next start, and removed then.
        self.save_or_warn().await;
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<PodUid, Arc<str>>) -> bool) {
        let mut record = self.record.lock();
        let is_changed = change(&mut record.pods);
        record.is_unsaved |= is_changed;
    }

    pub(super) async fn save_or_warn(self: &Arc<Self>) {
        if let Err(error) = self.save().await {
            tracing::warn!("{error}");
        }
    }

    pub(super) async fn save(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        blocking(move || this.write()).await.map_err(|error| {
            Error::retry(format!("cannot record submissions: {error}; --root-dir must be writable")).with_source(error)
        })
    }

    fn write(&self) -> Result<()> {
        let _writing = self.writing.lock();
        let text = {
            let mut record = self.record.lock();
            if !std::mem::take(&mut record.is_unsaved) {
                return Ok(());
            }
            serde_json::to_vec(&*record).map_err(std::io::Error::from)
        };
        let write = || {
            self.path.parent().map(make_private).transpose()?;
            write_atomic(&self.path, &text?, WriteOptions::private(Durability::Full)).map(drop).at(&self.path)
        };
        write().inspect_err(|_| self.record.lock().is_unsaved = true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_record_is_read_back_and_a_damaged_one_covers_no_earlier_pod() {
        let top = tempfile::tempdir().unwrap();
        let (path, at) = (top.path().join("record.json"), |second| Timestamp::from_second(second).unwrap());
        let stored = r#"{"version":1,"since":"1970-01-01T00:00:10Z","pods":{"a":"space"}}"#;
        let pod = PodRef { uid: PodUid::new("a").unwrap(), namespace: "space".into(), name: "a".into() };
        SubmittedPods::open(path.clone(), at(10)).await.unwrap().insert(&pod).await.unwrap();
        assert_eq!(tokio::fs::read_to_string(&path).await.unwrap(), stored);
        let again = SubmittedPods::open(path.clone(), at(20)).await.unwrap();
        assert_eq!((again.list(), again.covers(at(10)), again.covers(at(9))), (vec![pod], true, false));
        for unreadable in [&stored[..20], &stored.replace(":1,", ":2,")] {
            tokio::fs::write(&path, unreadable).await.unwrap();
            assert!(!SubmittedPods::open(path.clone(), at(20)).await.unwrap().covers(at(10)));
        }
    }
}
