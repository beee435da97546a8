//! The backend's folder, and that of its images. Everything here blocks.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`, or once as the node starts")]

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use outrigger_contract::Result;
use outrigger_fs::{Context, remove_tree};
use outrigger_image::{Owners, Store};

use crate::linux::ids::IdRange;
use crate::node::settings::Settings;
use crate::protocol::records;

pub(super) const VOLUMES: &str = "volumes";
/// Exists while the node has subordinate ids.
pub(super) const SUBORDINATE_IDS: &str = "subordinate-ids";
/// In that folder, if the node ran without them before. It was last modified when it got them.
const SINCE: &str = "since";

#[derive(Clone)]
pub(super) enum Migration {
    /// For a volume that the node has made: its [`chown_records`](crate::protocol::Bind::chown_records).
    Chown(PathBuf),
    /// Any other folder is someone's own, and keeps its owners.
    RunAsAccount,
}

pub(super) struct Folders {
    pub(super) root: PathBuf,
    pub(super) images: PathBuf,
    ids: IdRange,
}

/// Containers leave files of any owner and mode here, set-user-id programs too.
pub(super) fn private_folder(path: &Path) -> io::Result<PathBuf> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.and_then(|()| fs::canonicalize(path)).context(path.display())
}

impl Folders {
    /// Makes those that are missing.
    pub(super) fn open(root: &Path, settings: &Settings, ids: IdRange) -> io::Result<Self> {
        let root = private_folder(root)?;
        if records::check_format(&root)? && ids.is_subordinate() {
            private_folder(&root.join(SUBORDINATE_IDS))?;
        }
        let images = private_folder(&settings.image_dir.clone().unwrap_or_else(|| root.join("images")))?;
        Ok(Self { root, images, ids })
    }

    pub(super) fn open_store(&self, settings: &Settings) -> Result<Store> {
        let owners = match self.ids {
            IdRange::ALL => Owners::AsArchived,
            IdRange::SINGLE => Owners::ThisUser,
            _ => Owners::Subordinate,
        };
        Store::open(&self.images, settings.images.clone(), owners)
    }

    pub(super) fn had_subordinate_ids(&self) -> bool {
        self.root.join(SUBORDINATE_IDS).exists()
    }

    /// Records whether pods have subordinate ids from now on.
    pub(super) fn record_ids(&self) -> io::Result<()> {
        let folder = self.root.join(SUBORDINATE_IDS);
        if !self.ids.is_subordinate() {
            return remove_tree(&folder);
        }
        if !folder.try_exists()? {
            let unfinished = private_folder(&folder.with_extension("new"))?;
            fs::write(unfinished.join(SINCE), "")
                .and_then(|()| fs::rename(unfinished, &folder))
                .context(folder.display())?;
        }
        Ok(())
    }

    /// How a claim stays usable that pods may have written to without subordinate ids.
    pub(super) fn migration(&self, claim: &Path) -> Option<Migration> {
        let folder = self.root.join(SUBORDINATE_IDS);
        let since = folder.join(SINCE).metadata().and_then(|meta| meta.modified()).ok()?;
        let meta = claim.metadata().ok()?;
        match claim.starts_with(self.root.join(VOLUMES)) {
            _ if meta.created().is_ok_and(|created| created > since) => None,
            true => Some(Migration::Chown(folder)),
            false => (meta.uid() == 0).then_some(Migration::RunAsAccount),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nodes_own_older_volumes_are_chowned_even_after_a_reset() {
        let top = tempfile::tempdir().unwrap();
        let open = |ids| {
            let folders = Folders::open(&top.path().join("local"), &Settings::default(), ids).unwrap();
            folders.record_ids().map(|()| folders).unwrap()
        };
        let own = private_folder(&open(IdRange::SINGLE).root.join("volumes/claim")).unwrap();
        crate::remove_all_but_volumes(&top.path().join("local")).unwrap();
        let folders = open(IdRange { users: 65536, groups: 65536 });
        assert!(matches!(folders.migration(&own), Some(Migration::Chown(_))));
        assert!(!matches!(folders.migration(top.path()), Some(Migration::Chown(_))));
    }
}
