//! The backend's folder, and that of its images. Everything here blocks.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`, or once as the node starts")]

use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use outrigger_contract::Result;
use outrigger_fs::{Context, remove_tree};
use outrigger_image::{Owners, Store};

use crate::linux::ids::IdRange;
use crate::node::settings::Settings;
use crate::protocol::records;

pub(super) const VOLUMES: &str = "volumes";
/// Exists while the node has subordinate ids.
const SUBORDINATE_IDS: &str = "subordinate-ids";
/// In that folder, if the node ran without them before. It was last modified when it got them.
const SINCE: &str = "since";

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

    /// For a claim that pods may have written to without subordinate ids, its [`chown_records`].
    ///
    /// [`chown_records`]: crate::protocol::Bind::chown_records
    pub(super) fn chown_records(&self, claim: &Path) -> Option<PathBuf> {
        let folder = self.root.join(SUBORDINATE_IDS);
        let since = folder.join(SINCE).metadata().and_then(|meta| meta.modified()).ok()?;
        let is_newer = claim.metadata().and_then(|meta| meta.created()).is_ok_and(|created| created > since);
        (!is_newer).then_some(folder)
    }
}
