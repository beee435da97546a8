//! Preparing a volume's folder. Everything here blocks.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`, or once as the node starts")]

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use outrigger_contract::VolumeFile;
use outrigger_fs::Context;
use parking_lot::Mutex;

use crate::linux::paths;

/// Opens a new scratch folder to all users, as the kubelet does. One that is in use stays as the pod has left it.
pub(crate) fn scratch(path: &Path, group: Option<u32>) -> io::Result<()> {
    if !path.try_exists()? {
        // Only a finished folder gets the name, so a crash leaves none that is closed to the pod.
        let sibling = path.with_extension("new");
        fs::create_dir_all(&sibling).context(sibling.display())?;
        fs::set_permissions(&sibling, Permissions::from_mode(0o777))?;
        share(&sibling, group, ChangePolicy::Always)?;
        fs::rename(&sibling, path)?;
    }
    Ok(())
}

pub(crate) fn files(path: &Path, files: &[VolumeFile], group: Option<u32>, sticky: bool) -> io::Result<()> {
    if fs::metadata(path)?.mode() & 0o777 != 0o777 {
        fs::set_permissions(path, Permissions::from_mode(if sticky { 0o1777 } else { 0o777 }))?;
    }
    outrigger_engine::write_files(path, files, group)
}

/// The claims' folders that pods are using.
#[derive(Default)]
pub(crate) struct Claims(Mutex<HashSet<Arc<Path>>>);

impl Claims {
    /// The folder is in use while the result lives. Also tells whether it was so before.
    pub(crate) fn hold(&self, path: &Path) -> (Arc<Path>, bool) {
        let mut held = self.0.lock();
        held.retain(|path| Arc::strong_count(path) > 1);
        let known = held.get(path).cloned();
        let hold = known.clone().unwrap_or_else(|| path.into());
        held.insert(hold.clone());
        (hold, known.is_some())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ChangePolicy {
    Always,
    /// The top is changed last, so one that is right there has been walked to its end.
    OnMismatch,
}

/// Gives a folder to the pod's `fsGroup`.
pub(crate) fn share(path: &Path, group: Option<u32>, walk: ChangePolicy) -> io::Result<()> {
    let top = fs::metadata(path).context(path.display())?;
    match group.filter(|group| walk == ChangePolicy::Always || top.gid() != *group || top.mode() & 0o2770 != 0o2770) {
        Some(group) => paths::share(paths::handle(path)?.as_fd(), group).context("cannot apply fsGroup"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_top_of_a_volume_of_files_has_the_kubelets_mode() {
        let group = Some(rustix::process::getegid().as_raw());
        for (group, sticky, mode) in [(None, false, 0o777), (None, true, 0o1777), (group, true, 0o3777)] {
            let top = tempfile::tempdir().unwrap();
            for version in ["1", "2"] {
                files(top.path(), &[VolumeFile::new("f", 0o644, version)], group, sticky).unwrap();
                assert_eq!(top.path().metadata().unwrap().mode() & 0o7777, mode);
            }
        }
    }

    #[test]
    fn scratch_is_open_to_all_at_first_and_then_left_alone() {
        let top = tempfile::tempdir().unwrap();
        let path = top.path().join("v");
        scratch(&path, None).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o777);
        fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
        scratch(&path, None).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o700);
    }
}
