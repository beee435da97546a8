//! A pod's folder and the records in it. `docs/local.md` describes the format.
//!
//! Someone may delete a pod's folder, so each record that decides a result has a copy in the pod's backup folder.
//! Either copy is enough.

#![expect(
    clippy::disallowed_methods,
    reason = "the shim has no async threads, and the node calls these through `blocking`"
)]

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use outrigger_contract::{AttemptId, Cause, Exit, PodRef, PodUid};
use outrigger_fs::{Context, Durability, WriteOptions, remove_tree, unless_missing, write_atomic};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::linux::cgroup::Cgroup;
use crate::linux::procfs::ProcessIdentity;
use crate::protocol::reserved::ReservedFile;

/// The folder of the pods' folders, in the backend's.
pub(crate) const PODS: &str = "pods";
const FORMAT: &str = "1";
const MESSAGE_BYTES: u64 = 4096;
/// So much of a message fits in the room reserved for an exit, even if JSON has to escape every character.
const SHORT_MESSAGE_CHARS: usize = 1024;
const SHIM: &str = "shim.json";
const NETWORK: &str = "network.json";
pub(crate) const VERSION_FILE: &str = "version";

/// Marks a new folder with the format's version, and refuses one of another version. Returns whether it is new.
pub(crate) fn check_format(root: &Path) -> io::Result<bool> {
    let path = root.join(VERSION_FILE);
    match unless_missing(fs::read_to_string(&path)).context(path.display())?.as_deref().map(str::trim) {
        None | Some("") => fs::write(&path, format!("{FORMAT}\n")).map(|()| true).context(path.display()),
        Some(FORMAT) => Ok(false),
        Some(other) => Err(io::Error::other(format!(
            "{} has format {other:?}, and this version reads only {FORMAT}: upgrade, or use another --root-dir",
            root.display()
        ))),
    }
}

/// Replaces a record atomically, and returns its file for those who must sync it.
fn write(path: &Path, record: &impl Serialize) -> io::Result<File> {
    let options = WriteOptions { mode: 0o666, durability: Durability::Unsynced, temp_dir: None };
    write_atomic(path, &serde_json::to_vec(record)?, options).context(format_args!("cannot write {}", path.display()))
}

/// A record, or `None` if it is missing or torn. Any other failure says nothing about the record, so it is an error.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(text) = unless_missing(fs::read(path)).context(path.display())? else { return Ok(None) };
    let record = serde_json::from_slice(&text);
    Ok(record.inspect_err(|error| tracing::warn!(path = %path.display(), %error, "a state file is damaged")).ok())
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PodRecord {
    pub(crate) pod: PodRef,
    /// Kept because the node's next process may be in another cgroup.
    pub(crate) cgroup: Option<Cgroup>,
}

/// Synced before a launch. An attempt has begun once this file exists, even if it is damaged.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Intent {
    pub(crate) image: Arc<str>,
    pub(crate) image_id: Arc<str>,
    pub(crate) at: Timestamp,
    /// The id of the sandbox that it ran in.
    pub(crate) sandbox: u64,
}

/// Where the backup folders are, for the pods' folders in `pods`.
pub(crate) fn backups(pods: &Path) -> PathBuf {
    pods.with_file_name("backups")
}

fn backup_of(pod: &Path) -> PathBuf {
    backups(pod.parent().unwrap_or(pod)).join(pod.file_name().unwrap_or_default())
}

/// The entries of a folder that may be missing.
fn entries(folder: &Path) -> io::Result<Vec<fs::DirEntry>> {
    let all = fs::read_dir(folder).and_then(Iterator::collect);
    Ok(unless_missing(all).context(folder.display())?.unwrap_or_default())
}

/// The pods that have a folder in `pods`, or a backup.
pub(crate) fn uids(pods: &Path) -> io::Result<Vec<PodUid>> {
    let mut all: Vec<_> = fs::read_dir(pods).and_then(Iterator::collect).context(pods.display())?;
    all.extend(entries(&backups(pods))?);
    let names: BTreeSet<_> = all.iter().filter(|entry| entry.path().is_dir()).map(fs::DirEntry::file_name).collect();
    Ok(names.iter().filter_map(|name| PodUid::new(name.to_str()?).ok()).collect())
}

#[derive(Clone, Debug)]
pub(crate) struct PodDir(pub(crate) PathBuf);

impl PodDir {
    pub(crate) const SOCKET: &str = "shim.sock";

    pub(crate) fn backup(&self) -> PathBuf {
        backup_of(&self.0)
    }

    /// The backup folder and the pod's own. Release 0.1 has only the second.
    pub(crate) fn both(&self) -> [PathBuf; 2] {
        [self.backup(), self.0.clone()]
    }

    fn record(&self) -> PathBuf {
        self.0.join("pod.json")
    }

    /// The [`PodRecord`], and then the cause of an eviction.
    fn backup_record(&self) -> ReservedFile {
        ReservedFile(self.backup().join("pod"))
    }

    /// Makes both folders, for a new sandbox.
    pub(crate) fn create(&self, record: &PodRecord) -> io::Result<()> {
        if self.eviction()?.is_none() {
            self.backup_record().create(record)?;
        }
        fs::create_dir_all(&self.0).context(self.0.display())?;
        write(&self.record(), record).map(drop)
    }

    pub(crate) fn read_record(&self) -> io::Result<Option<PodRecord>> {
        read(&self.record())?.map_or_else(|| self.backup_record().first(), |record| Ok(Some(record)))
    }

    /// A pod whose record cannot be read is still there to be adopted or removed: names are only for people.
    pub(crate) fn names(&self, uid: PodUid) -> PodRef {
        match self.read_record() {
            Ok(Some(record)) => PodRef { uid, ..record.pod },
            _ => PodRef { namespace: "unknown".into(), name: uid.as_str().into(), uid },
        }
    }

    /// Records why the pod is evicted, on a full disk too, so that the node's next process does not run it again.
    pub(crate) fn record_eviction(&self, cause: &Cause) -> io::Result<()> {
        self.back_up()?;
        self.backup_record().complete(cause)?.sync_all()
    }

    pub(crate) fn eviction(&self) -> io::Result<Option<Cause>> {
        self.backup_record().second()
    }

    pub(crate) fn write_shim(&self, shim: &ProcessIdentity) -> io::Result<()> {
        self.both().iter().try_for_each(|folder| write(&folder.join(SHIM), shim).map(drop))
    }

    pub(crate) fn shim(&self) -> io::Result<Option<ProcessIdentity>> {
        self.both().iter().find_map(|folder| read(&folder.join(SHIM)).transpose()).transpose()
    }

    /// A pidfd for each record of the shim that names a living process.
    pub(crate) fn open_shims(&self) -> io::Result<Vec<OwnedFd>> {
        let open = |folder: &PathBuf| read::<ProcessIdentity>(&folder.join(SHIM))?.map_or(Ok(None), |shim| shim.open());
        self.both().iter().filter_map(|folder| open(folder).transpose()).collect()
    }

    /// Where a new CNI attachment is recorded.
    pub(crate) fn network(&self) -> PathBuf {
        self.backup().join(NETWORK)
    }

    pub(crate) fn link_network(&self) -> io::Result<()> {
        fs::hard_link(self.network(), self.0.join(NETWORK))
    }

    /// The record of a CNI attachment, if there is one.
    pub(crate) fn find_network(&self) -> io::Result<Option<PathBuf>> {
        for path in self.both().map(|folder| folder.join(NETWORK)) {
            if path.try_exists().context(path.display())? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    pub(crate) fn forget_network(&self) -> io::Result<()> {
        let remove = |path: PathBuf| unless_missing(fs::remove_file(&path)).map(drop).context(path.display());
        self.both().iter().try_for_each(|folder| remove(folder.join(NETWORK)))
    }

    /// Adds to the backup folder what it lacks, as it does for a pod of release 0.1.
    pub(crate) fn back_up(&self) -> io::Result<()> {
        let backup = self.backup();
        fs::create_dir_all(&backup).context(backup.display())?;
        // Links need no room, so they come first.
        for name in [SHIM, NETWORK, Self::SOCKET] {
            let _ = fs::hard_link(self.0.join(name), backup.join(name));
        }
        self.attempts()?.iter().try_for_each(|id| self.attempt(id).back_up())?;
        match read::<PodRecord>(&self.record())? {
            Some(record) if !self.backup_record().exists()? => self.backup_record().create(&record),
            _ => Ok(()),
        }
    }

    /// Makes nothing for a pod that has been removed.
    pub(crate) fn back_up_if_present(&self) -> io::Result<()> {
        if self.0.try_exists().context(self.0.display())? { self.back_up() } else { Ok(()) }
    }

    /// Deletes both folders, but for the record of an address that has not been released.
    pub(crate) fn remove_all_but_network(&self) -> io::Result<()> {
        let (backup, network) = (self.backup(), self.find_network()?);
        if let Some(record) = network.as_ref().filter(|record| !record.starts_with(&backup)) {
            fs::create_dir_all(&backup).and_then(|()| fs::copy(record, self.network())).context(backup.display())?;
        }
        remove_tree(&self.0)?;
        if network.is_none() {
            return remove_tree(&backup);
        }
        let mut others = entries(&backup)?.into_iter().filter(|entry| entry.file_name() != NETWORK);
        others.try_for_each(|entry| fs::remove_file(entry.path()).context(backup.display()))
    }

    /// Whether the shim still has its tmpfs, as the node can tell.
    ///
    /// Deleting a mount point unmounts it in other namespaces. The node sees only the empty mount point, so whatever it
    /// finds in [`memory`](Self::memory) has been made on the disk since.
    pub(crate) fn has_memory(&self) -> io::Result<bool> {
        let memory = self.memory();
        match unless_missing(fs::read_dir(&memory)).context(memory.display())? {
            Some(mut entries) => Ok(entries.next().is_none()),
            // If the folder of all pods is away, its disk may come back.
            None => self.0.parent().map_or(Ok(false), |pods| pods.metadata().map(|_| false).context(pods.display())),
        }
    }

    /// The volumes on disk.
    pub(crate) fn scratch(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// A tmpfs that only the shim's mount namespace has.
    pub(crate) fn memory(&self) -> PathBuf {
        self.0.join("memory")
    }

    pub(crate) fn memory_volume(&self, name: &str) -> PathBuf {
        self.memory().join("volumes").join(name)
    }

    pub(crate) fn attempt(&self, id: &AttemptId) -> AttemptDir {
        AttemptDir(self.0.join(attempt_name(id)))
    }

    /// The attempts that were begun, in order.
    pub(crate) fn attempts(&self) -> io::Result<Vec<AttemptId>> {
        let mut found = Vec::new();
        for entry in entries(&self.0)?.into_iter().chain(entries(&self.backup())?) {
            let name = entry.file_name();
            let Some((container, number)) = name.to_str().and_then(|name| name.split_once('.')) else { continue };
            let Ok(number) = number.parse() else { continue };
            let id = AttemptId { container: container.into(), number };
            if self.attempt(&id).begun()? {
                found.push(id);
            }
        }
        found.sort();
        found.dedup();
        Ok(found)
    }

    pub(crate) fn attempts_without_exit(&self) -> io::Result<Vec<AttemptId>> {
        let without_exit = |id| Ok(self.attempt(&id).exit()?.is_none().then_some(id));
        self.attempts()?.into_iter().filter_map(|id| without_exit(id).transpose()).collect()
    }

    /// Whether the attempt was begun. One that a later attempt has followed counts, since its records may be gone.
    pub(crate) fn spent(&self, id: &AttemptId) -> io::Result<bool> {
        Ok(self.attempts()?.iter().any(|other| other.container == id.container && other.number >= id.number))
    }

    /// Each container's last two attempts, and the older ones.
    pub(crate) fn attempts_by_age(&self) -> io::Result<(Vec<AttemptId>, Vec<AttemptId>)> {
        let (mut recent, mut old) = (Vec::new(), Vec::new());
        for all in self.attempts()?.chunk_by(|a, b| a.container == b.container) {
            let (earlier, last) = all.split_at(all.len().saturating_sub(2));
            old.extend_from_slice(earlier);
            recent.extend_from_slice(last);
        }
        Ok((recent, old))
    }

    /// Deletes the container's older attempts, and what those before `current` wrote to their root.
    pub(crate) fn prune(&self, current: &AttemptId) -> io::Result<()> {
        let (recent, old) = self.attempts_by_age()?;
        let earlier = |id: &&AttemptId| id.container == current.container && id.number < current.number;
        for attempt in old.iter().filter(earlier).map(|id| self.attempt(id)) {
            remove_tree(&attempt.0).and_then(|()| attempt.backup().remove())?;
        }
        recent.iter().filter(earlier).try_for_each(|id| remove_tree(&self.attempt(id).layer()))
    }
}

/// Names an attempt's folder and its cgroup.
pub(crate) fn attempt_name(id: &AttemptId) -> String {
    format!("{}.{}", id.container, id.number)
}

#[derive(Clone, Debug)]
pub(crate) struct AttemptDir(pub(crate) PathBuf);

impl AttemptDir {
    fn intent_path(&self) -> PathBuf {
        self.0.join("intent.json")
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.0.join("output.log")
    }

    pub(crate) fn termination_log(&self) -> PathBuf {
        self.0.join("termination-log")
    }

    /// What the container writes to its root file system.
    pub(crate) fn layer(&self) -> PathBuf {
        self.0.join("layer")
    }

    /// The [`Intent`], and then the exit.
    fn backup(&self) -> ReservedFile {
        ReservedFile(backup_of(self.0.parent().unwrap_or(&self.0)).join(self.0.file_name().unwrap_or_default()))
    }

    pub(crate) fn begun(&self) -> io::Result<bool> {
        Ok(self.intent_path().try_exists().context(self.0.display())? || self.backup().exists()?)
    }

    /// Whether what a launch has made here is still there.
    pub(crate) fn is_whole(&self) -> bool {
        self.intent_path().exists() && self.layer().join("upper").exists()
    }

    /// Reserves room for the exit, and writes the intent so that it survives a power cut.
    ///
    /// The program has not started yet, so a failure takes both back.
    pub(crate) fn begin(&self, intent: &Intent) -> io::Result<()> {
        let begin = || {
            self.backup().create(intent)?;
            write(&self.intent_path(), intent)?.sync_all().context("cannot sync the intent")?;
            // The attempt's folder, the pod's, and the one that holds the pod's.
            self.0.ancestors().take(3).try_for_each(|dir| File::open(dir)?.sync_all().context(dir.display()))
        };
        begin().inspect_err(|_| drop((fs::remove_file(self.intent_path()), self.backup().remove())))
    }

    /// Brings the backup up to date for an attempt of a shim of release 0.1, which makes none.
    pub(crate) fn back_up(&self) -> io::Result<()> {
        if !self.begun()? {
            return Ok(());
        }
        if !self.backup().exists()? {
            self.backup().create(&self.intent()?)?;
        }
        match read::<Exit>(&self.0.join("exit.json"))? {
            Some(exit) if self.backup().second::<Exit>()?.is_none() => self.backup().complete(&exit).map(drop),
            _ => Ok(()),
        }
    }

    /// The intent, or a blank one if it is torn.
    pub(crate) fn intent(&self) -> io::Result<Intent> {
        let intent = read(&self.intent_path())?.map_or_else(|| self.backup().first(), |intent| Ok(Some(intent)))?;
        Ok(intent.unwrap_or_else(|| Intent { at: Timestamp::now(), ..Intent::default() }))
    }

    /// Records the exit, on a full disk too. Returns a file that holds it, for the caller to sync.
    pub(crate) fn end(&self, exit: &Exit) -> io::Result<File> {
        let backup = self.backup().complete(exit).or_else(|_| {
            let mut short = exit.clone();
            let excess = exit.message.chars().count().saturating_sub(SHORT_MESSAGE_CHARS);
            short.message = exit.message.chars().skip(excess).collect();
            self.backup().complete(&short)
        });
        write(&self.0.join("exit.json"), exit).or_else(|error| backup.map_err(|_| error))
    }

    pub(crate) fn exit(&self) -> io::Result<Option<Exit>> {
        read(&self.0.join("exit.json"))?.map_or_else(|| self.backup().second(), |exit| Ok(Some(exit)))
    }

    /// The end of what the container wrote to its termination log.
    pub(crate) fn message(&self) -> io::Result<Box<str>> {
        let file = File::open(self.termination_log())?;
        let mut text = vec![0; MESSAGE_BYTES as usize];
        let length = file.read_at(&mut text, file.metadata()?.len().saturating_sub(MESSAGE_BYTES))?;
        Ok(String::from_utf8_lossy(&text[..length]).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(container: &str, number: u32) -> AttemptId {
        AttemptId { container: container.into(), number }
    }

    fn pod_with(attempts: &[AttemptId]) -> (tempfile::TempDir, PodDir) {
        let folder = tempfile::tempdir().unwrap();
        let pod = PodDir(folder.path().join("pods/pod"));
        for attempt in attempts {
            fs::create_dir_all(pod.attempt(attempt).0).unwrap();
            pod.attempt(attempt).begin(&Intent::default()).unwrap();
        }
        (folder, pod)
    }

    #[test]
    fn a_folder_without_an_intent_was_never_begun() {
        let (_folder, pod) = pod_with(&[id("a", 0)]);
        fs::create_dir(pod.attempt(&id("a", 1)).0).unwrap();
        assert_eq!(pod.attempts().unwrap(), [id("a", 0)]);
        assert!(!pod.spent(&id("a", 1)).unwrap());
    }

    #[test]
    fn a_torn_intent_still_counts_and_a_torn_exit_does_not() {
        let (_folder, pod) = pod_with(&[id("a", 0)]);
        let attempt = pod.attempt(&id("a", 0));
        fs::write(attempt.intent_path(), "{\"ima").unwrap();
        fs::write(attempt.0.join("exit.json"), "").unwrap();
        fs::write(attempt.backup().0, "{\"ima").unwrap();
        assert!(pod.spent(&id("a", 0)).unwrap());
        assert_eq!(&*attempt.intent().unwrap().image, "");
        assert_eq!(attempt.exit().unwrap(), None);
    }

    #[test]
    fn either_folder_tells_of_an_attempt_and_its_exit() {
        for is_backup_deleted in [false, true] {
            let (_folder, pod) = pod_with(&[id("a", 0), id("b", 0)]);
            let exit = Exit::new(7, Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH);
            pod.attempt(&id("a", 0)).end(&exit).unwrap();
            fs::remove_dir_all(if is_backup_deleted { pod.backup() } else { pod.0.clone() }).unwrap();
            assert_eq!(pod.attempts().unwrap(), [id("a", 0), id("b", 0)]);
            assert_eq!(pod.attempt(&id("a", 0)).exit().unwrap(), Some(exit.clone()));
            assert_eq!(pod.attempts_without_exit().unwrap(), [id("b", 0)]);
            pod.attempt(&id("b", 0)).end(&exit).unwrap();
            assert_eq!(pod.attempt(&id("b", 0)).exit().unwrap(), Some(exit));
        }
    }

    #[test]
    fn a_folder_of_release_0_1_gets_a_backup() {
        let (_folder, pod) = pod_with(&[id("a", 0)]);
        let exit = Exit::new(7, Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH);
        pod.attempt(&id("a", 0)).end(&exit).unwrap();
        fs::write(pod.0.join(NETWORK), "").unwrap();
        fs::remove_dir_all(pod.backup()).unwrap();
        pod.back_up().unwrap();
        fs::remove_dir_all(&pod.0).unwrap();
        assert_eq!(pod.attempt(&id("a", 0)).exit().unwrap(), Some(exit));
        assert_eq!(pod.find_network().unwrap(), Some(pod.network()));
    }

    #[test]
    fn a_removed_pod_gets_no_backup() {
        let (_folder, pod) = pod_with(&[id("a", 0)]);
        pod.remove_all_but_network().and_then(|()| pod.back_up_if_present()).unwrap();
        assert!(!pod.backup().exists());
    }

    #[test]
    fn an_intent_that_cannot_be_written_leaves_the_attempt_free() {
        let (_folder, pod) = pod_with(&[]);
        assert!(pod.attempt(&id("a", 0)).begin(&Intent::default()).is_err());
        assert!(!pod.spent(&id("a", 0)).unwrap());
    }

    #[test]
    fn a_pruned_attempt_stays_spent() {
        let (_folder, pod) = pod_with(&[id("a", 8), id("a", 9), id("a", 10), id("b", 0)]);
        pod.prune(&id("a", 10)).unwrap();
        assert_eq!(pod.attempts().unwrap(), [id("a", 9), id("a", 10), id("b", 0)]);
        assert!(pod.spent(&id("a", 8)).unwrap());
        assert!(!pod.spent(&id("b", 1)).unwrap());
    }

    #[test]
    fn a_long_termination_message_keeps_its_end() {
        let (_folder, pod) = pod_with(&[id("a", 0)]);
        let attempt = pod.attempt(&id("a", 0));
        fs::write(attempt.termination_log(), "x".repeat(9000) + "end").unwrap();
        assert_eq!(*attempt.message().unwrap(), "x".repeat(4093) + "end");
    }

    #[test]
    fn another_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        check_format(folder.path()).unwrap();
        check_format(folder.path()).unwrap();
        fs::write(folder.path().join("version"), "2\n").unwrap();
        assert!(check_format(folder.path()).unwrap_err().to_string().contains("format \"2\""));
    }
}
