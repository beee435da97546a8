//! A file or folder that is being written, and is deleted unless it has been renamed.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads")]

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use outrigger_fs::{Context, remove_tree};

use crate::disk::list;

/// Its writer may be on another machine, so only its age tells that it is abandoned.
pub(super) const MAX_SILENCE: Duration = Duration::from_secs(6 * 3600);

pub(super) struct Partial(pub(super) PathBuf);

pub(super) fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).context(folder.display())
}

fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| remove_tree(path));
}

impl Partial {
    /// Names a new entry of `folder`, and deletes what crashes have left there. Blocks.
    pub(super) fn new(folder: &Path) -> io::Result<Self> {
        make_private(folder)?;
        Self::remove_idle(folder, MAX_SILENCE, SystemTime::now())?;
        Ok(Self(folder.join(format!("{:032x}", fastrand::u128(..)))))
    }

    /// Deletes the entries of `folder` that have not been written to for `time`. Blocks.
    pub(super) fn remove_idle(folder: &Path, time: Duration, now: SystemTime) -> io::Result<()> {
        let is_abandoned = |path: &Path| super::gc::idle(path, now).is_some_and(|idle| idle > time);
        list(folder)?.iter().filter(|(_, path)| is_abandoned(path)).for_each(|(_, path)| remove(path));
        Ok(())
    }

    /// For a process that may end before a drop has taken effect. Blocks.
    pub(super) fn remove(&self) {
        remove(&self.0);
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(move || remove(&path))),
            Err(_) => remove(&path),
        }
    }
}
