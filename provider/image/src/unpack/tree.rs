//! The folder that a layer is unpacked into.
//!
//! The kernel is given one name at a time, relative to an open folder, and never follows a link. `..` and symbolic links
//! are resolved here as if the folder were `/`, so no entry can reach outside it.
//!
//! An opaque folder becomes a whiteout for each name that it hides. Layers thus carry no overlayfs attribute, and the
//! same ones serve mounts with and without `userxattr`, on file systems that have no extended attributes too.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec};
use rustix::io::Errno;

use super::attributes::{Attributes, Owners, times};
use super::lower_layers::LowerLayers;

/// Counts the folders that entries imply.
const MAX_ENTRIES: u64 = 2_000_000;
const MAX_DEPTH: usize = 256;
/// Leaves room for the store's own path within the kernel's 4,096.
const MAX_PATH_BYTES: usize = 3072;
/// Of the paths of folders and whiteouts, which are held in memory until the end.
const MAX_REMEMBERED_BYTES: usize = 64 << 20;
const MAX_SYMLINKS: usize = 40;

const FOLDER_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

struct Folder {
    fd: OwnedFd,
    /// From the root, with no link or `..` in it.
    path: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
enum Missing {
    Create,
    Stop,
}

pub(super) struct Tree<'a> {
    location: &'a Path,
    root: Rc<Folder>,
    below: &'a [PathBuf],
    owners: Owners,
    /// The last entry's parent as the archive wrote it. Most entries share it.
    last_parent: Option<(PathBuf, Rc<Folder>)>,
    /// Whiteouts hide only what is below, wherever they stand in the archive, so they are applied last.
    hidden: BTreeSet<PathBuf>,
    opaque: BTreeSet<PathBuf>,
    /// Filling a folder changes its time, so that too is set last.
    folder_times: BTreeMap<PathBuf, Timespec>,
    entries: u64,
    remembered_bytes: usize,
}

impl<'a> Tree<'a> {
    pub(super) fn create(location: &'a Path, below: &'a [PathBuf], owners: Owners) -> Result<Self> {
        fs::mkdir(location, Mode::RWXU)?;
        let root = Rc::new(Folder { fd: fs::open(location, FOLDER_FLAGS, Mode::empty())?, path: PathBuf::new() });
        let (hidden, opaque, folder_times, entries, remembered_bytes) = Default::default();
        let mut tree = Self {
            location,
            root: root.clone(),
            below,
            owners,
            last_parent: None,
            hidden,
            opaque,
            folder_times,
            entries,
            remembered_bytes,
        };
        tree.copy_lower_attributes(&root)?;
        Ok(tree)
    }

    pub(super) fn add_folder(&mut self, path: &Path, attributes: &Attributes) -> Result<()> {
        if path.file_name().is_none() {
            let folder = self.parent(path)?;
            return self.set_attributes(&folder, attributes);
        }
        let (parent, name) = self.split(path)?;
        if kind_of(&parent, name)? != Some(FileType::Directory) {
            self.remove_existing(&parent, name)?;
            fs::mkdirat(&parent.fd, name, Mode::RWXU)?;
        }
        self.set_attributes(&descend(&parent, name)?, attributes)
    }

    pub(super) fn add_file(
        &mut self,
        path: &Path,
        attributes: &Attributes,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let (parent, name) = self.split(path)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let create = || fs::openat(&parent.fd, name, flags, PRIVATE);
        let file = File::from(match create() {
            Err(Errno::EXIST) => self.remove_existing(&parent, name).map(|()| create())??,
            created => created?,
        });
        fill(&file)?;
        attributes.set_on_file(file, self.owners)
    }

    pub(super) fn add_symlink(&mut self, path: &Path, target: &Path, attributes: &Attributes) -> Result<()> {
        let (parent, name) = self.split(path)?;
        self.remove_existing(&parent, name)?;
        fs::symlinkat(target, &parent.fd, name)?;
        attributes.set_on_symlink(&parent.fd, name, self.owners)
    }

    pub(super) fn add_fifo(&mut self, path: &Path, attributes: &Attributes) -> Result<()> {
        let (parent, name) = self.split(path)?;
        self.remove_existing(&parent, name)?;
        fs::mknodat(&parent.fd, name, FileType::Fifo, PRIVATE, 0)?;
        let fifo = fs::openat(&parent.fd, name, OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        attributes.set_on_file(fifo, self.owners)
    }

    /// The target keeps its attributes: if it is in a lower layer, other images share it.
    pub(super) fn add_hard_link(&mut self, path: &Path, target: &Path) -> Result<()> {
        let (parent, name) = self.split(path)?;
        let missing = || format!("it is a hard link to {target:?}, which is not in the image");
        let (target_parent, target_name) = target.parent().zip(target.file_name()).with_context(missing)?;
        let (folder, unreached) = self.walk(target_parent, Missing::Stop)?;
        let target = folder.path.join(&unreached).join(target_name);
        if unreached.as_os_str().is_empty() && kind_of(&folder, target_name)?.is_some() {
            if target != parent.path.join(name) {
                self.remove_existing(&parent, name)?;
                fs::linkat(&folder.fd, target_name, &parent.fd, name, AtFlags::empty())?;
            }
            return Ok(());
        }
        let below = LowerLayers::find(self.below, &target)?.with_context(missing)?;
        self.remove_existing(&parent, name)?;
        Ok(fs::linkat(fs::CWD, below.path, &parent.fd, name, AtFlags::empty())?)
    }

    /// Hides `name` of the layers below.
    pub(super) fn hide(&mut self, parent: &Path, name: &OsStr) -> Result<()> {
        let path = self.parent(parent)?.path.join(name);
        self.remember(&path)?;
        self.hidden.insert(path);
        Ok(())
    }

    /// Hides all that the layers below have in a folder.
    pub(super) fn hide_children(&mut self, folder: &Path) -> Result<()> {
        let path = self.parent(folder)?.path.clone();
        self.remember(&path)?;
        self.opaque.insert(path);
        Ok(())
    }

    /// Applies what was put off, and returns the number of entries.
    pub(super) fn finish(self) -> Result<u64> {
        for path in &self.hidden {
            if let Some((parent, name)) = path.parent().zip(path.file_name())
                && let Some(parent) = self.reopen(parent)?
                && let Some(below) = LowerLayers::find(self.below, path)?
            {
                white_out(&parent, name, &below).with_context(|| format!("whiteout {path:?}"))?;
            }
        }
        for path in &self.opaque {
            if let Some(folder) = self.reopen(path)?
                && let Some(below) = LowerLayers::find(self.below, path)?
            {
                white_out_children(&folder, &below).with_context(|| format!("opaque folder {path:?}"))?;
            }
        }
        for (path, modified) in &self.folder_times {
            if let Some(folder) = self.reopen(path)? {
                fs::futimens(&folder.fd, &times(*modified))?;
            }
        }
        Ok(self.entries)
    }

    fn set_attributes(&mut self, folder: &Folder, attributes: &Attributes) -> Result<()> {
        self.remember(&folder.path)?;
        self.folder_times.insert(folder.path.clone(), attributes.modified);
        attributes.set_on_folder(&folder.fd, self.owners)
    }

    /// overlayfs shows a folder's topmost copy, so one that is only implied must not reset its owner or mode.
    fn copy_lower_attributes(&mut self, folder: &Folder) -> Result<()> {
        let below = LowerLayers::find(self.below, &folder.path)?;
        self.set_attributes(folder, &Attributes::of_implied_folder(below.as_ref()))
    }

    fn remember(&mut self, path: &Path) -> Result<()> {
        self.remembered_bytes += path.as_os_str().len() + size_of::<PathBuf>();
        let limit = MAX_REMEMBERED_BYTES;
        ensure!(self.remembered_bytes <= limit, "the names of folders and whiteouts exceed {} MiB", limit >> 20);
        Ok(())
    }

    fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= MAX_ENTRIES, "the layer has more than {MAX_ENTRIES} entries");
        Ok(())
    }

    fn split<'p>(&mut self, path: &'p Path) -> Result<(Rc<Folder>, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
        Ok((self.parent(parent)?, name))
    }

    /// Opens or creates the folder that the next entry goes into.
    fn parent(&mut self, path: &Path) -> Result<Rc<Folder>> {
        self.count_entry()?;
        if let Some((last, folder)) = &self.last_parent
            && last == path
        {
            return Ok(folder.clone());
        }
        let (folder, _) = self.walk(path, Missing::Create)?;
        self.last_parent = Some((path.to_owned(), folder.clone()));
        Ok(folder)
    }

    /// Resolves `path` to a folder. If it stops short, also returns the plain names that are left.
    fn walk(&mut self, path: &Path, missing: Missing) -> Result<(Rc<Folder>, PathBuf)> {
        ensure!(path.as_os_str().len() <= MAX_PATH_BYTES, "a path is longer than {MAX_PATH_BYTES} bytes");
        let mut ahead: Vec<OsString> = path.iter().rev().map(OsStr::to_owned).collect();
        let (mut folder, mut above, mut unreached) = (self.root.clone(), Vec::new(), PathBuf::new());
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            match name.as_encoded_bytes() {
                b"." => {}
                b"/" => (folder, above) = (self.root.clone(), Vec::new()),
                b".." if unreached.pop() => {}
                b".." => folder = above.pop().unwrap_or(folder),
                _ if !unreached.as_os_str().is_empty() => unreached.push(name),
                _ => match kind_of(&folder, &name)? {
                    Some(FileType::Symlink) => {
                        links += 1;
                        ensure!(links <= MAX_SYMLINKS, "its path leads through too many symbolic links");
                        let target = OsString::from_vec(fs::readlinkat(&folder.fd, &name, Vec::new())?.into_bytes());
                        ahead.extend(Path::new(&target).iter().rev().map(OsStr::to_owned));
                    }
                    None if missing == Missing::Stop => unreached.push(name),
                    kind @ (None | Some(FileType::Directory)) => {
                        let child = if kind.is_none() {
                            self.create_implied_folder(&folder, &name)?
                        } else {
                            descend(&folder, &name)?
                        };
                        above.push(std::mem::replace(&mut folder, Rc::new(child)));
                    }
                    Some(_) => bail!("{name:?} is not a folder"),
                },
            }
        }
        Ok((folder, unreached))
    }

    fn create_implied_folder(&mut self, parent: &Folder, name: &OsStr) -> Result<Folder> {
        self.count_entry()?;
        fs::mkdirat(&parent.fd, name, Mode::RWXU)?;
        let folder = descend(parent, name)?;
        self.copy_lower_attributes(&folder)?;
        Ok(folder)
    }

    /// Opens a folder that was seen before, unless a later entry has replaced it.
    fn reopen(&self, path: &Path) -> Result<Option<Rc<Folder>>> {
        let mut folder = self.root.clone();
        for name in path {
            if kind_of(&folder, name)? != Some(FileType::Directory) {
                return Ok(None);
            }
            folder = Rc::new(descend(&folder, name)?);
        }
        Ok(Some(folder))
    }

    /// Removes what an earlier entry of the same name left.
    fn remove_existing(&mut self, parent: &Folder, name: &OsStr) -> Result<()> {
        match fs::unlinkat(&parent.fd, name, AtFlags::empty()) {
            Err(Errno::NOENT) => return Ok(()),
            Err(Errno::ISDIR) => std::fs::remove_dir_all(self.location.join(&parent.path).join(name))?,
            unlinked => unlinked?,
        }
        self.last_parent = None;
        Ok(())
    }
}

fn kind_of(folder: &Folder, name: &OsStr) -> Result<Option<FileType>> {
    match fs::statat(&folder.fd, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        status => Ok(Some(FileType::from_raw_mode(status?.st_mode))),
    }
}

fn descend(parent: &Folder, name: &OsStr) -> Result<Folder> {
    let path = parent.path.join(name);
    ensure!(
        path.as_os_str().len() <= MAX_PATH_BYTES && path.iter().count() <= MAX_DEPTH,
        "a folder lies deeper than {MAX_DEPTH} levels or {MAX_PATH_BYTES} bytes"
    );
    Ok(Folder { fd: fs::openat(&parent.fd, name, FOLDER_FLAGS, Mode::empty())?, path })
}

/// Makes sure that nothing of `below` shows through at `name`.
fn white_out(parent: &Folder, name: &OsStr, below: &LowerLayers) -> Result<()> {
    match kind_of(parent, name)? {
        None => fs::mknodat(&parent.fd, name, FileType::CharacterDevice, Mode::empty(), 0)
            .context("cannot make a whiteout, which without root takes Linux 5.8 and a local file system"),
        Some(FileType::Directory) => white_out_children(&descend(parent, name)?, below),
        Some(_) => Ok(()),
    }
}

fn white_out_children(folder: &Folder, below: &LowerLayers) -> Result<()> {
    for name in below.names()? {
        if let Some(child) = below.child(&name)? {
            white_out(folder, &name, &child)?;
        }
    }
    Ok(())
}
