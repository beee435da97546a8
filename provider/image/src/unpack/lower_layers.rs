//! What the lower layers show when they are stacked, worked out without a mount.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use outrigger_fs::unless_missing;

/// A file or folder of the stack. Only real folders are descended into, so no symbolic link is ever followed.
pub(super) struct LowerLayers {
    /// The topmost layer's copy.
    pub(super) path: PathBuf,
    pub(super) metadata: Metadata,
    /// For a folder, its copies in all the layers that overlayfs merges, top first.
    merged: Vec<PathBuf>,
}

impl LowerLayers {
    /// What `layers`, top first, show at `path`, which holds plain names only.
    pub(super) fn find(layers: &[PathBuf], path: &Path) -> io::Result<Option<Self>> {
        let root = Self::stack(layers.iter().cloned())?;
        path.iter().try_fold(root, |parent, name| parent.map_or(Ok(None), |parent| parent.child(name)))
    }

    pub(super) fn child(&self, name: &OsStr) -> io::Result<Option<Self>> {
        Self::stack(self.merged.iter().map(|folder| folder.join(name)))
    }

    /// The names in any of the merged folders, whiteouts too.
    pub(super) fn names(&self) -> io::Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for folder in &self.merged {
            for entry in folder.read_dir()? {
                names.insert(entry?.file_name());
            }
        }
        Ok(names)
    }

    fn stack(copies: impl Iterator<Item = PathBuf>) -> io::Result<Option<Self>> {
        let mut found = None;
        for path in copies {
            let Some(metadata) = unless_missing(path.symlink_metadata())? else { continue };
            if metadata.file_type().is_char_device() && metadata.rdev() == 0 {
                break;
            }
            let is_folder = metadata.is_dir();
            let top = found.get_or_insert_with(|| Self { path: path.clone(), metadata, merged: Vec::new() });
            if !is_folder {
                break;
            }
            top.merged.push(path);
        }
        Ok(found)
    }
}
