//! A pod's folder on the shared file system. `docs/slurm.md` describes the format.
//!
//! Every call blocks. Each file has one writer and is replaced by a rename. A reader opens the folder and the file anew
//! each time, which is what makes NFS ask its server.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use outrigger_contract::{AttemptId, Error, Result};
use outrigger_fs::{Durability, WriteOptions, write_atomic};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::records::{Owner, PodRecords};
use crate::paths::AtPath;

/// The folder of `workDir` that holds a folder of pods for each node. Its name is the version of their format.
pub(crate) const PODS: &str = "v1";
/// A [`PodRef`](outrigger_contract::PodRef). Stays until the pod is removed.
pub(crate) const POD: &str = "pod.json";
/// A [`DesiredState`](super::records::DesiredState). Deleted when the pod ends, because it holds Secrets.
pub(crate) const DESIRED_STATE: &str = "order.json";
/// The [`JobSettings`](super::job_settings::JobSettings).
pub(crate) const SETTINGS: &str = "settings.json";
/// A [`Submission`](super::records::Submission).
pub(crate) const SUBMISSION: &str = "submission.json";
/// An [`AgentStatus`](super::records::AgentStatus).
pub(crate) const STATUS: &str = "status.json";
/// A list of [`ContainerUsage`](outrigger_contract::ContainerUsage).
pub(crate) const USAGE: &str = "usage.json";
/// A link to the program that the job runs.
pub(crate) const AGENT: &str = "agent";
/// The job's own output.
pub(crate) const OUTPUT: &str = "job.log";
/// An empty file that is made once, before the first `sbatch`. A job may run the pod only if it has deleted this file.
/// So the file proves that the pod has not started, and losing files can never make a pod start again.
pub(crate) const UNSTARTED: &str = "unstarted";
/// A link whose target names the [`Owner`].
const OWNER: &str = "claim";
const WITHDRAWN: &str = "withdrawn";

/// Inode, length and modification time. They change when the file is replaced.
pub(crate) type FileVersion = (u64, u64, i64, i64);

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

    fn open(&self, name: &str) -> Result<Option<(File, FileVersion)>> {
        let path = self.path(name);
        let open = || {
            let file = File::open(&self.0).and_then(|_| File::open(&path))?;
            file.metadata().map(|meta| (file, (meta.ino(), meta.len(), meta.mtime(), meta.mtime_nsec())))
        };
        open().if_present(&path)
    }

    pub(crate) fn version(&self, name: &str) -> Result<Option<FileVersion>> {
        Ok(self.open(name)?.map(|(_, version)| version))
    }

    /// Changes whenever a file is added, replaced or deleted.
    pub(crate) fn own_version(&self) -> Result<Option<FileVersion>> {
        self.version(".")
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some((mut file, _)) = self.open(name)? else { return Ok(None) };
        let (path, mut text) = (self.path(name), Vec::new());
        file.read_to_end(&mut text).at(&path)?;
        // The parser's error is dropped, because it can quote a secret.
        let damaged = |_| Error::retry(format!("{} is damaged", path.display()));
        serde_json::from_slice(&text).map(Some).map_err(damaged)
    }

    pub(crate) fn write(&self, name: &str, record: &impl Serialize) -> Result<()> {
        let path = self.path(name);
        let text = serde_json::to_vec(record).map_err(std::io::Error::from).at(&path)?;
        write_atomic(&path, &text, WriteOptions::private(Durability::Content)).map(drop).at(&path)
    }

    pub(crate) fn delete(&self, name: &str) -> Result<()> {
        fs::remove_file(self.path(name)).if_present(&self.path(name)).map(drop)
    }

    /// Sets the owner if there is none yet, and returns whether it did. A symbolic link is created atomically with its
    /// target, even on file systems that have no locks.
    pub(crate) fn try_set_owner(&self, owner: Owner) -> Result<bool> {
        let text = match owner {
            Owner::Job(id) => id.to_string(),
            Owner::Withdrawn => WITHDRAWN.into(),
        };
        match symlink(text, self.path(OWNER)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            made => made.and_then(|()| File::open(&self.0)).map(|folder| drop(folder.sync_all())).map(|()| true),
        }
        .at(&self.path(OWNER))
    }

    /// Takes the right to start the pod. Only one call ever returns `true`.
    pub(crate) fn take_unstarted(&self) -> Result<bool> {
        let path = self.path(UNSTARTED);
        let take = fs::remove_file(&path).and_then(|()| File::open(&self.0)).map(|folder| drop(folder.sync_all()));
        Ok(take.if_present(&path)?.is_some())
    }

    pub(crate) fn read_records(&self) -> Result<PodRecords> {
        // A job sets the owner before it changes anything else, so the owner is read last.
        let (status, submission) = (self.read(STATUS)?, self.read(SUBMISSION)?);
        let (is_unstarted, has_desired_state) =
            (self.version(UNSTARTED)?.is_some(), self.version(DESIRED_STATE)?.is_some());
        Ok(PodRecords { submission, owner: self.owner()?, status, is_unstarted, has_desired_state })
    }

    pub(crate) fn owner(&self) -> Result<Option<Owner>> {
        let target = fs::read_link(self.path(OWNER)).if_present(&self.path(OWNER))?;
        Ok(target.map(|text| text.to_string_lossy().parse().map_or(Owner::Withdrawn, Owner::Job)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_of_many_becomes_the_owner() {
        let top = tempfile::tempdir().unwrap();
        let folder = &PodFolder(top.path().into());
        let owners = [Owner::Job(1), Owner::Job(2), Owner::Withdrawn, Owner::Job(1)];
        let winners: Vec<_> = std::thread::scope(|scope| {
            let tries = owners.map(|owner| scope.spawn(move || folder.try_set_owner(owner).unwrap().then_some(owner)));
            tries.into_iter().filter_map(|one| one.join().unwrap()).collect()
        });
        assert_eq!(winners, [folder.read_records().unwrap().owner.unwrap()]);
    }

    #[test]
    fn a_record_is_private_and_a_damaged_one_is_neither_absent_nor_quoted() {
        let top = tempfile::tempdir().unwrap();
        let folder = PodFolder(top.path().into());
        assert_eq!(folder.read::<u8>(DESIRED_STATE), Ok(None));
        folder.write(DESIRED_STATE, &"hunter2").unwrap();
        assert_eq!(folder.path(DESIRED_STATE).metadata().unwrap().mode() & 0o777, 0o600);
        assert!(!folder.read::<u8>(DESIRED_STATE).unwrap_err().to_string().contains("hunter2"));
    }
}
