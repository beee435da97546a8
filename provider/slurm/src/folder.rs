//! A pod's folder on the shared file system, and the records in it. `docs/slurm.md` describes the format.
//!
//! Every call blocks. Each file has one writer and is replaced by a rename. A reader opens the folder and the file anew
//! each time, which is what makes NFS ask its server.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use outrigger_contract::{AttemptId, Error, Event, Manifest, PastSpan, PodReport, Result, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::AtPath;
use crate::inputs::Answers;

/// The folder of `workDir` that holds a folder of pods for each node. Its name is the version of their format.
pub(crate) const PODS: &str = "v1";
/// A [`PodRef`](outrigger_contract::PodRef). Stays until the pod is removed.
pub(crate) const POD: &str = "pod.json";
/// An [`Order`]. Goes when the pod ends, as it holds the secrets.
pub(crate) const ORDER: &str = "order.json";
/// The [`JobSettings`](crate::settings::JobSettings).
pub(crate) const SETTINGS: &str = "settings.json";
/// A [`Submission`].
pub(crate) const SUBMISSION: &str = "submission.json";
/// A [`Status`].
pub(crate) const STATUS: &str = "status.json";
/// A list of [`ContainerUsage`](outrigger_contract::ContainerUsage).
pub(crate) const USAGE: &str = "usage.json";
/// A link to the program that the job runs.
pub(crate) const AGENT: &str = "agent";
/// The job's own output.
pub(crate) const OUTPUT: &str = "job.log";
const CLAIM: &str = "claim";
const WITHDRAWN: &str = "withdrawn";

/// What the node wants.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Order {
    pub(crate) manifest: Manifest,
    pub(crate) start_time: Timestamp,
    pub(crate) stop_by: Option<Timestamp>,
    pub(crate) traceparent: Option<Arc<str>>,
    pub(crate) inputs: Answers,
}

/// Written before `sbatch` is called, and again with the id that it printed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Submission {
    pub(crate) at: Timestamp,
    pub(crate) job: Option<u64>,
    /// An earlier call may have made a job too.
    pub(crate) repeated: bool,
}

/// Who has the pod. It is taken once and never given back, so at most one job ever runs the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Claim {
    Job(u64),
    /// The node, so that no job may run it.
    Withdrawn,
}

/// What the agent says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub(crate) started: Timestamp,
    /// The job's folder on its compute node.
    pub(crate) scratch: PathBuf,
    pub(crate) report: PodReport,
    /// The job was sent a signal to end.
    pub(crate) signalled: bool,
    /// The latest notes, numbered from 1.
    pub(crate) notes: Vec<(u64, Timestamp, Note)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Note {
    Event(Event),
    Span(PastSpan),
}

/// How far a pod has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) submission: Option<Submission>,
    pub(crate) claim: Option<Claim>,
    pub(crate) status: Option<Status>,
}

/// Tells one version of a file from another.
pub(crate) type Stamp = (u64, u64, i64, i64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PodFolder(pub(crate) PathBuf);

pub(crate) fn make_private(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
}

impl PodFolder {
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// An API server allows only DNS labels as names, but a manifest may come from a file.
    pub(crate) fn log(&self, attempt: &AttemptId) -> PathBuf {
        self.0.join(format!("log-{}.{}", attempt.container.replace('/', "_"), attempt.number))
    }

    fn open(&self, name: &str) -> Result<Option<(File, Stamp)>> {
        let path = self.path(name);
        let open = || {
            let file = File::open(&self.0).and_then(|_| File::open(&path))?;
            file.metadata().map(|meta| (file, (meta.ino(), meta.len(), meta.mtime(), meta.mtime_nsec())))
        };
        open().if_present(&path)
    }

    pub(crate) fn stamp(&self, name: &str) -> Result<Option<Stamp>> {
        Ok(self.open(name)?.map(|(_, stamp)| stamp))
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some((mut file, _)) = self.open(name)? else { return Ok(None) };
        let (path, mut text) = (self.path(name), Vec::new());
        file.read_to_end(&mut text).at(&path)?;
        // The parser's own message can quote a secret.
        let damaged = |_| Error::retry(format!("{} is damaged", path.display()));
        serde_json::from_slice(&text).map(Some).map_err(damaged)
    }

    pub(crate) fn write(&self, name: &str, record: &impl Serialize) -> Result<()> {
        // A relay that has lost its connection may still be writing beside its successor.
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let sibling = self.path(&format!(".{}-{}", std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed)));
        let replace = || {
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&sibling)?;
            file.write_all(&serde_json::to_vec(record)?)?;
            file.sync_data()?;
            fs::rename(&sibling, self.path(name))
        };
        replace().inspect_err(|_| drop(fs::remove_file(&sibling))).at(&self.path(name))
    }

    pub(crate) fn delete(&self, name: &str) -> Result<()> {
        fs::remove_file(self.path(name)).if_present(&self.path(name)).map(drop)
    }

    /// Takes the claim if it is free, and returns whether it was. A link is made with its content in one step, also on
    /// file systems that have no locks.
    pub(crate) fn take(&self, claim: Claim) -> Result<bool> {
        let text = match claim {
            Claim::Job(id) => id.to_string(),
            Claim::Withdrawn => WITHDRAWN.into(),
        };
        match symlink(text, self.path(CLAIM)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            made => made.and_then(|()| File::open(&self.0)).map(|folder| drop(folder.sync_all())).map(|()| true),
        }
        .at(&self.path(CLAIM))
    }

    pub(crate) fn record(&self) -> Result<Record> {
        // The status first: whoever wrote it had the claim by then.
        let (status, submission) = (self.read(STATUS)?, self.read(SUBMISSION)?);
        let claim = fs::read_link(self.path(CLAIM)).if_present(&self.path(CLAIM))?;
        let claim = claim.map(|text| text.to_string_lossy().parse().map_or(Claim::Withdrawn, Claim::Job));
        Ok(Record { submission, claim, status })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_many_claimants_one_wins() {
        let top = tempfile::tempdir().unwrap();
        let folder = &PodFolder(top.path().into());
        let claims = [Claim::Job(1), Claim::Job(2), Claim::Withdrawn, Claim::Job(1)];
        let winners: Vec<_> = std::thread::scope(|scope| {
            let tries = claims.map(|claim| scope.spawn(move || folder.take(claim).unwrap().then_some(claim)));
            tries.into_iter().filter_map(|one| one.join().unwrap()).collect()
        });
        assert_eq!(winners, [folder.record().unwrap().claim.unwrap()]);
    }

    #[test]
    fn a_record_is_private_and_a_damaged_one_is_neither_absent_nor_quoted() {
        let top = tempfile::tempdir().unwrap();
        let folder = PodFolder(top.path().into());
        assert_eq!(folder.read::<u8>(ORDER), Ok(None));
        folder.write(ORDER, &"hunter2").unwrap();
        assert_eq!(folder.path(ORDER).metadata().unwrap().mode() & 0o777, 0o600);
        assert!(!folder.read::<u8>(ORDER).unwrap_err().to_string().contains("hunter2"));
    }
}
