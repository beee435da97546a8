//! Finds the folder in which the account's jobs share unpacked images on this compute node.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use outrigger_contract::{Event, Reporter};
use rustix::process::{getegid, geteuid};

use crate::protocol::job_settings::JobSettings;

const IN_MEMORY: &str = "The job's temporary folder is a tmpfs, so its images take up its memory and are unpacked \
    again for each job. Set scratchDir to a folder on a local disk";

/// Beside the job's `scratch` folder, or inside it if the job must unpack for itself. Blocks.
pub(super) fn folder(scratch: &Path, settings: &JobSettings, reporter: &dyn Reporter) -> PathBuf {
    // A shared folder would hold the compute node's memory long after the job.
    if settings.scratch_dir.is_none() && rustix::fs::statfs(scratch).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC) {
        reporter.event(Event::warning("ScratchInMemory", IN_MEMORY));
        return scratch.join("images");
    }
    shared_folder(scratch, &rustix::system::uname().nodename().to_string_lossy())
}

/// Others can write around it, so a folder that is not the account's alone is passed over.
fn shared_folder(scratch: &Path, host: &str) -> PathBuf {
    // In a user namespace, overlayfs cannot change files of another group than the job's. And hosts may share the
    // file system without seeing each other's locks.
    let (user, group, host) = (geteuid().as_raw(), getegid().as_raw(), host.replace('/', "_"));
    let shared = scratch.with_file_name(format!("outrigger-images-{user}-{group}-{host}"));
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
    use outrigger_contract::PodReport;
    use parking_lot::Mutex;

    use super::*;

    #[derive(Default)]
    struct Events(Mutex<Vec<Event>>);

    impl Reporter for Events {
        fn report(&self, _: PodReport) {}

        fn event(&self, event: Event) {
            self.0.lock().push(event);
        }
    }

    #[test]
    fn images_outlast_a_job_in_memory_only_if_scratch_dir_says_so() {
        let (top, events) = (tempfile::tempdir_in("/dev/shm").unwrap(), Events::default());
        let (scratch, mut settings) = (top.path().join("job"), JobSettings::default());
        fs::create_dir(&scratch).unwrap();
        assert!(folder(&scratch, &settings, &events).starts_with(&scratch));
        settings.scratch_dir = Some(top.path().into());
        assert!(!folder(&scratch, &settings, &events).starts_with(&scratch));
        assert_eq!(events.0.lock().len(), 1);
    }

    #[test]
    fn a_folder_that_others_could_have_filled_is_not_used() {
        let top = tempfile::tempdir().unwrap();
        let (first, second) = (top.path().join("first"), top.path().join("second"));
        let folder = |scratch| shared_folder(scratch, "n1");
        let shared = folder(&first);
        assert_ne!(shared_folder(&first, "n2"), shared);
        assert!(folder(&second) == shared && !shared.starts_with(&first));
        fs::set_permissions(&shared, Permissions::from_mode(0o777)).unwrap();
        assert!(folder(&first).starts_with(&first));
        fs::remove_dir(&shared).unwrap();
        DirBuilder::new().mode(0o700).create(&second).unwrap();
        std::os::unix::fs::symlink(&second, &shared).unwrap();
        assert!(folder(&first).starts_with(&first));
    }
}
