//! The evictions that are under way, kept in the root folder so that the node's next process finishes them.
//!
//! A record is needed just when the disk may be full. So a spare file is made beforehand, and is overwritten and
//! renamed, which takes no new block or inode. The name alone says that the pod is evicted.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`")]

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use outrigger_contract::PodUid;
use outrigger_fs::{Context, sync_dir, unless_missing};
use serde::{Deserialize, Serialize};

const SUFFIX: &str = ".v1.json";
const SPARE: &str = "spare";
/// Spaces, which JSON allows after a value.
const SPARE_CONTENT: [u8; 4096] = [b' '; 4096];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) message: String,
    pub(super) at: Timestamp,
}

impl Record {
    fn damaged() -> Self {
        Self { message: "The node was low on a resource. ".into(), at: Timestamp::MIN }
    }
}

pub(super) struct Records(PathBuf);

impl Records {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.join("evictions"))
    }

    fn path(&self, uid: &PodUid) -> PathBuf {
        self.0.join(format!("{uid}{SUFFIX}"))
    }

    /// By the pod's UID.
    pub(super) fn read_all(&self) -> io::Result<HashMap<PodUid, Record>> {
        let mut records = HashMap::new();
        for entry in unless_missing(fs::read_dir(&self.0)).context(self.0.display())?.into_iter().flatten() {
            let path = entry.context(self.0.display())?.path();
            let uid = path.file_name().and_then(|name| PodUid::new(name.to_str()?.strip_suffix(SUFFIX)?).ok());
            let Some(uid) = uid else { continue };
            let record = fs::read(&path).ok().and_then(|text| serde_json::from_slice(&text).ok());
            records.insert(uid, record.unwrap_or_else(Record::damaged));
        }
        Ok(records)
    }

    pub(super) fn make_spare(&self) -> io::Result<()> {
        let make = || {
            fs::create_dir_all(&self.0)?;
            self.overwrite_spare(&SPARE_CONTENT)
        };
        make().context(self.0.display())
    }

    fn overwrite_spare(&self, content: &[u8]) -> io::Result<()> {
        let mut file = File::options().write(true).create(true).truncate(false).open(self.0.join(SPARE))?;
        file.write_all(content)?;
        file.set_len(content.len().max(SPARE_CONTENT.len()) as u64)?;
        file.sync_all()
    }

    /// Uses up the spare file, or makes one if there is none.
    pub(super) fn write(&self, uid: &PodUid, record: &Record) -> io::Result<()> {
        let mut content = serde_json::to_vec(record)?;
        content.resize(content.len().max(SPARE_CONTENT.len()), b' ');
        let path = self.path(uid);
        let written = fs::create_dir_all(&self.0).and_then(|()| self.overwrite_spare(&content));
        let renamed = fs::rename(self.0.join(SPARE), &path).and_then(|()| sync_dir(&self.0));
        written.and(renamed).context(path.display())
    }

    pub(super) fn remove(&self, uid: &PodUid) -> io::Result<()> {
        let path = self.path(uid);
        unless_missing(fs::remove_file(&path)).map(drop).context(path.display())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_record_takes_the_spare_file_and_counts_even_if_it_is_damaged() {
        let root = tempfile::tempdir().unwrap();
        let (records, uid) = (Records::new(root.path()), PodUid::new("a").unwrap());
        assert_eq!(records.read_all().unwrap(), HashMap::new());
        records.make_spare().unwrap();
        let file = |path: PathBuf| path.metadata().map(|file| (file.ino(), file.len())).unwrap();
        let spare = file(records.0.join(SPARE));

        let record = Record { message: "low".into(), at: Timestamp::UNIX_EPOCH };
        records.write(&uid, &record).unwrap();
        assert_eq!(file(records.path(&uid)), spare);
        assert_eq!(records.read_all().unwrap(), [(uid.clone(), record)].into());

        fs::write(records.path(&uid), "").unwrap();
        assert_eq!(records.read_all().unwrap()[&uid], Record::damaged());
        records.remove(&uid).unwrap();
        assert_eq!(records.read_all().unwrap(), HashMap::new());
    }
}
