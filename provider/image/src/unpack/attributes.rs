//! Owners, modes, times and extended attributes.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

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
    uid: u32,
    gid: u32,
    mode: u32,
    pub(super) modified: i64,
    extended: Vec<(String, Vec<u8>)>,
}

impl Attributes {
    /// Some writers leave numeric fields blank, which means 0.
    pub(super) fn of_entry(entry: &mut tar::Entry<'_, impl Read>) -> Result<Self> {
        let header = entry.header();
        let id = |id: u64| u32::try_from(id).ok().filter(|id| *id != u32::MAX).context("its owner is out of range");
        let mut attributes = Self {
            uid: id(header.uid().unwrap_or_default())?,
            gid: id(header.gid().unwrap_or_default())?,
            mode: header.mode().unwrap_or_default(),
            modified: header.mtime().ok().and_then(|time| time.try_into().ok()).unwrap_or_default(),
            extended: Vec::new(),
        };
        for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if let Some(name) = extension.key().ok().and_then(|key| key.strip_prefix("SCHILY.xattr."))
                && is_kept(name)
            {
                attributes.extended.push((name.to_owned(), extension.value_bytes().to_vec()));
            }
        }
        Ok(attributes)
    }

    /// For a folder that the archive does not list: as the layers below have it, or else root's and open to all.
    pub(super) fn of_implied_folder(below: Option<&Metadata>) -> Self {
        match below.filter(|below| below.is_dir()) {
            Some(below) => {
                let (uid, gid, mode, modified) = (below.uid(), below.gid(), below.mode(), below.mtime());
                Self { uid, gid, mode, modified, extended: Vec::new() }
            }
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
        for (name, value) in &self.extended {
            match fs::fsetxattr(file, name, value, XattrFlags::empty()) {
                // The file system has none, or this user may not grant capabilities.
                Err(Errno::NOTSUP | Errno::PERM) => {}
                result => result.with_context(|| format!("cannot set attribute {name:?}"))?,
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
fn is_kept(name: &str) -> bool {
    name == "security.capability" || name.starts_with("user.") && !name.starts_with("user.overlay.")
}

pub(super) fn times(seconds: i64) -> Timestamps {
    let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
    Timestamps { last_access: time, last_modification: time }
}
