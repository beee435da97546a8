//! A pod's folder and the records in it. `docs/local.md` describes the format.

#![expect(
    clippy::disallowed_methods,
    reason = "the shim has no async threads, and the node calls these through `blocking`"
)]

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use outrigger_contract::{AttemptId, Exit, PodRef};
use outrigger_fs::Context;
use outrigger_fs::{Durability, WriteOptions, write_atomic};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::linux::cgroup::Cgroup;

const FORMAT: &str = "1";
const MESSAGE_BYTES: u64 = 4096;

/// Marks a new folder with the format's version, and refuses one of another version.
pub(crate) fn check_format(root: &Path) -> io::Result<()> {
    let path = root.join("version");
    match outrigger_fs::unless_missing(fs::read_to_string(&path)).context(path.display())?.as_deref().map(str::trim) {
        None | Some("") => fs::write(&path, format!("{FORMAT}\n")).context(path.display()),
        Some(FORMAT) => Ok(()),
        Some(other) => Err(io::Error::other(format!(
            "{} has format {other:?}, and this version reads only {FORMAT}: upgrade, or use another --root-dir",
            root.display()
        ))),
    }
}

/// Replaces a record atomically, and returns its file for those who must sync it.
pub(crate) fn write(path: &Path, record: &impl Serialize) -> io::Result<File> {
    let options = WriteOptions { mode: 0o666, durability: Durability::Unsynced, temp_dir: None };
    write_atomic(path, &serde_json::to_vec(record)?, options).context(format_args!("cannot write {}", path.display()))
}

/// A record, or `None` if it is missing or torn. Any other failure says nothing about the record, so it is an error.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(text) = outrigger_fs::unless_missing(fs::read(path)).context(path.display())? else { return Ok(None) };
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

#[derive(Clone, Debug)]
pub(crate) struct PodDir(pub(crate) PathBuf);

impl PodDir {
    pub(crate) const SOCKET: &str = "shim.sock";

    pub(crate) fn record(&self) -> PathBuf {
        self.0.join("pod.json")
    }

    pub(crate) fn shim(&self) -> PathBuf {
        self.0.join("shim.json")
    }

    pub(crate) fn network(&self) -> PathBuf {
        self.0.join("network.json")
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
        for entry in
            outrigger_fs::unless_missing(fs::read_dir(&self.0)).context(self.0.display())?.into_iter().flatten()
        {
            let name = entry?.file_name();
            let Some((container, number)) = name.to_str().and_then(|name| name.split_once('.')) else { continue };
            let Ok(number) = number.parse() else { continue };
            let id = AttemptId { container: container.into(), number };
            if self.attempt(&id).begun()? {
                found.push(id);
            }
        }
        found.sort();
        Ok(found)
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
        old.iter().filter(earlier).try_for_each(|id| outrigger_fs::remove_tree(&self.attempt(id).0))?;
        recent.iter().filter(earlier).try_for_each(|id| outrigger_fs::remove_tree(&self.attempt(id).layer()))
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

    pub(crate) fn begun(&self) -> io::Result<bool> {
        self.intent_path().try_exists().context(self.0.display())
    }

    /// Writes the intent so that it survives a power cut.
    pub(crate) fn begin(&self, intent: &Intent) -> io::Result<()> {
        write(&self.intent_path(), intent)?.sync_all().context("cannot sync the intent")?;
        // The attempt's folder, the pod's, and the one that holds the pod's.
        self.0.ancestors().take(3).try_for_each(|dir| File::open(dir)?.sync_all().context(dir.display()))
    }

    /// The intent, or a blank one if it is torn.
    pub(crate) fn intent(&self) -> io::Result<Intent> {
        let blank = || Intent { at: Timestamp::now(), ..Intent::default() };
        Ok(read(&self.intent_path())?.unwrap_or_else(blank))
    }

    pub(crate) fn end(&self, exit: &Exit) -> io::Result<File> {
        write(&self.0.join("exit.json"), exit)
    }

    pub(crate) fn exit(&self) -> io::Result<Option<Exit>> {
        read(&self.0.join("exit.json"))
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
        let pod = PodDir(folder.path().join("pod"));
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
        assert!(pod.spent(&id("a", 0)).unwrap());
        assert_eq!(&*attempt.intent().unwrap().image, "");
        assert_eq!(attempt.exit().unwrap(), None);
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
