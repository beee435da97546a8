//! Finds the folder in which the account's jobs share unpacked images on this compute node.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::process::{getegid, geteuid};

/// Beside the job's `scratch` folder. Others can write there, so a folder that is not the account's alone is passed
/// over, and the job unpacks for itself. Blocks.
pub(super) fn folder(scratch: &Path) -> PathBuf {
    // In a user namespace, overlayfs cannot change files of another group than the job's.
    let shared = scratch.with_file_name(format!("outrigger-images-{}-{}", geteuid().as_raw(), getegid().as_raw()));
    if DirBuilder::new().mode(0o700).create(&shared).is_ok() {
        // It may have inherited the set-group-ID bit.
        let _ = fs::set_permissions(&shared, Permissions::from_mode(0o700));
    }
    let is_private = |meta: fs::Metadata| meta.is_dir() && meta.uid() == geteuid().as_raw() && meta.mode() & 0o077 == 0;
    if shared.symlink_metadata().is_ok_and(is_private) {
        return shared;
    }
    tracing::warn!("{} is not this account's private folder, so the job keeps its images to itself", shared.display());
    scratch.join("images")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_others_could_have_filled_is_not_used() {
        let top = tempfile::tempdir().unwrap();
        let (first, second) = (top.path().join("first"), top.path().join("second"));
        let shared = folder(&first);
        assert!(folder(&second) == shared && !shared.starts_with(&first));
        fs::set_permissions(&shared, Permissions::from_mode(0o777)).unwrap();
        assert!(folder(&first).starts_with(&first));
        fs::remove_dir(&shared).unwrap();
        DirBuilder::new().mode(0o700).create(&second).unwrap();
        std::os::unix::fs::symlink(&second, &shared).unwrap();
        assert!(folder(&first).starts_with(&first));
    }
}
