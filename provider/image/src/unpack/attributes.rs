//! Owners, modes, times and extended attributes.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::lower_layers::LowerLayers;

/// The most that Linux allows for an extended attribute.
const MAX_EXTENDED_BYTES: usize = 64 << 10;
const ACCESS_LIST_PREFIX: &[u8] = b"system.posix_acl_";

/// Who owns what is unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owners {
    /// The users that the archive names.
    AsArchived,
    /// The same, in a user namespace of subordinate ids. Such layers are kept apart from the account's others.
    Subordinate,
    /// The user of this process, who also keeps full rights to every folder in order to fill and delete it.
    ThisUser,
}

impl Owners {
    /// The archive's for root, and this user for anyone else.
    pub fn for_this_process() -> Self {
        if rustix::process::geteuid().is_root() { Self::AsArchived } else { Self::ThisUser }
    }
}

#[derive(Default)]
pub(super) struct Attributes {
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) mode: u32,
    pub(super) modified: Timespec,
    /// Names and values.
    pub(super) extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Attributes {
    /// For a folder that the archive does not list: as the layers below have it, or else root's and open to all.
    pub(super) fn of_implied_folder(below: Option<&LowerLayers>) -> Self {
        match below.filter(|below| below.metadata.is_dir()) {
            Some(LowerLayers { path, metadata, .. }) => Self {
                uid: metadata.uid(),
                gid: metadata.gid(),
                mode: metadata.mode(),
                modified: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
                extended: extended_attributes(path),
            },
            None => Self { mode: 0o755, ..Self::default() },
        }
    }

    pub(super) fn set_on_folder(&self, folder: impl AsFd, owners: Owners) -> Result<()> {
        self.set(folder.as_fd(), owners, if owners == Owners::ThisUser { 0o700 } else { 0 })
    }

    pub(super) fn set_on_file(&self, file: impl AsFd, owners: Owners) -> Result<()> {
        self.set(file.as_fd(), owners, 0)?;
        Ok(fs::futimens(file, &times(self.modified))?)
    }

    pub(super) fn set_on_symlink(&self, folder: impl AsFd, name: &OsStr, owners: Owners) -> Result<()> {
        self.chown(owners, |uid, gid| fs::chownat(&folder, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW))?;
        Ok(fs::utimensat(folder, name, &times(self.modified), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// The owner comes first, because changing it clears capabilities and the set-user-ID bit.
    fn set(&self, file: BorrowedFd<'_>, owners: Owners, extra_mode: u32) -> Result<()> {
        self.chown(owners, |uid, gid| fs::fchown(file, uid, gid))?;
        for (name, value) in self.extended.iter().filter(|(name, _)| is_kept(name, owners)) {
            match fs::fsetxattr(file, name.as_slice(), value, XattrFlags::empty()) {
                // The file system has none, or this user may not grant capabilities.
                Err(Errno::NOTSUP | Errno::PERM) => {}
                // The list names a user that this user namespace lacks.
                Err(Errno::INVAL) if name.starts_with(ACCESS_LIST_PREFIX) => {}
                result => result.with_context(|| format!("cannot set attribute \"{}\"", name.escape_ascii()))?,
            }
        }
        Ok(fs::fchmod(file, Mode::from_raw_mode(self.mode & 0o7777 | extra_mode))?)
    }

    fn chown(&self, owners: Owners, call: impl Fn(Option<Uid>, Option<Gid>) -> rustix::io::Result<()>) -> Result<()> {
        if owners == Owners::ThisUser {
            return Ok(());
        }
        match call(Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid))) {
            // This process is root only in a user namespace, which has no such user.
            Err(Errno::INVAL) => Ok(()),
            result => result.context("cannot set its owner"),
        }
    }
}

/// An image must not steer overlayfs or the machine's security modules.
fn is_kept(name: &[u8], owners: Owners) -> bool {
    name == b"security.capability"
        || name.starts_with(ACCESS_LIST_PREFIX) && owners != Owners::ThisUser
        || name.starts_with(b"user.") && !name.starts_with(b"user.overlay.")
}

/// None where the file system has none.
fn extended_attributes(path: &Path) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut names = vec![0; fs::llistxattr_query(path).unwrap_or_default()];
    let length = fs::llistxattr(path, &mut names[..]).unwrap_or_default();
    let read = |name: &[u8]| {
        let mut value = vec![0; MAX_EXTENDED_BYTES];
        let length = fs::lgetxattr(path, name, &mut value[..]).ok()?;
        Some((name.to_vec(), value[..length].to_vec()))
    };
    names.truncate(length);
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).filter_map(read).collect()
}

pub(super) fn times(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}
