//! Counts, merges, copies and mends unpacked folders. Every call blocks, and none follows a link.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads")]

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use outrigger_fs::{Context, unless_missing};

use super::lock;

/// A copy holds its lock only to open one file.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(10);

/// Calls `visit` for each entry below `root`, a folder before what is in it.
fn walk(root: &Path, mut visit: impl FnMut(&fs::DirEntry) -> io::Result<()>) -> io::Result<()> {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().context(folder.display())? {
            let entry = entry?;
            visit(&entry).map_err(|error| io::Error::new(error.kind(), format!("{:?}: {error}", entry.path())))?;
            if entry.file_type()?.is_dir() {
                folders.push(entry.path());
            }
        }
    }
    Ok(())
}

/// Reads only the folders, which is quick enough for every start.
pub(super) fn count_entries(root: &Path) -> io::Result<u64> {
    let mut count = 0;
    let add = |_: &fs::DirEntry| {
        count += 1;
        Ok(())
    };
    walk(root, add).map(|()| count)
}

/// Gives the owner full rights to every folder, as unpacked layers have them.
pub(super) fn open_folders(root: &Path) -> io::Result<()> {
    let open = |path: &Path| fs::set_permissions(path, Permissions::from_mode(path.metadata()?.mode() | 0o700));
    open(root)?;
    walk(root, |entry| if entry.file_type()?.is_dir() { open(&entry.path()) } else { Ok(()) })
}

/// Moves what `damaged` lacks over from `fresh`. Running containers keep the files that they stand on.
pub(super) fn restore(fresh: &Path, damaged: &Path) -> io::Result<()> {
    let mut pairs = vec![(fresh.to_owned(), damaged.to_owned())];
    while let Some((from, to)) = pairs.pop() {
        match unless_missing(to.symlink_metadata())? {
            None => fs::rename(from, to)?,
            Some(there) if there.is_dir() && from.symlink_metadata()?.is_dir() => {
                for entry in from.read_dir()? {
                    pairs.push(entry.map(|entry| (entry.path(), to.join(entry.file_name())))?);
                }
            }
            Some(_) => {}
        }
    }
    Ok(())
}

/// Not even its owner can read a file of mode 000, such as `/etc/shadow` of RHEL, unless the mode is changed meanwhile.
pub(super) fn open_whatever_its_mode(path: &Path, meta: &Metadata) -> io::Result<File> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            fs::set_permissions(path, Permissions::from_mode(meta.mode() | 0o400))?;
            let file = File::open(path);
            fs::set_permissions(path, meta.permissions()).and(file)
        }
        opened => opened,
    }
}

/// Makes the new folder `root` show what `layers`, top first, show when they are stacked. Its files are hard links.
pub(super) fn flatten(layers: &[PathBuf], root: &Path) -> io::Result<()> {
    layers.iter().rev().try_for_each(|layer| lay_over(layer, root, |from, to, _| fs::hard_link(from, to)))
}

/// Copies the folder `from`, with its modes, times and hard links, but not its pipes.
///
/// `modes` is locked exclusively while a file's mode is changed to read it, so that no other copy sees that mode.
pub(super) fn copy_tree(from: &Path, to: &Path, modes: &File) -> io::Result<()> {
    let locked = |take, open: fn(&Path, &Metadata) -> io::Result<File>, path: &Path| {
        lock::wait(modes, take, |waited| waited > MAX_LOCK_WAIT);
        let opened = path.symlink_metadata().and_then(|meta| Ok((open(path, &meta)?, meta)));
        let _ = modes.unlock();
        opened
    };
    let mut linked = HashMap::new();
    lay_over(from, to, |from, to, meta| match linked.get(&meta.ino()) {
        Some(first) => fs::hard_link(first, to),
        None if meta.is_symlink() => symlink(from.read_link()?, to),
        None if meta.is_file() => {
            let (mut source, meta) = locked(File::try_lock_shared, |path, _| File::open(path), from)
                .or_else(|_| locked(File::try_lock, open_whatever_its_mode, from))?;
            let mut copy = File::create_new(to)?;
            io::copy(&mut source, &mut copy)?;
            linked.extend((meta.nlink() > 1).then(|| (meta.ino(), to.to_owned())));
            copy.set_modified(meta.modified()?)?;
            copy.set_permissions(meta.permissions())
        }
        None => Ok(()),
    })
}

/// Puts `layer` over what `root` holds, with `place` for all but folders and whiteouts.
fn lay_over(
    layer: &Path,
    root: &Path,
    mut place: impl FnMut(&Path, &Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    fs::create_dir_all(root)?;
    let mut folders = vec![(root.to_owned(), layer.metadata()?)];
    walk(layer, |entry| {
        let (source, meta) = (entry.path(), entry.metadata()?);
        let target = root.join(source.strip_prefix(layer).map_err(io::Error::other)?);
        match unless_missing(target.symlink_metadata())? {
            Some(below) if below.is_dir() && !meta.is_dir() => fs::remove_dir_all(&target)?,
            Some(below) if !below.is_dir() => fs::remove_file(&target)?,
            _ => {}
        }
        if meta.is_dir() {
            fs::create_dir_all(&target)?;
            folders.push((target, meta));
        } else if !meta.file_type().is_char_device() {
            place(&source, &target, &meta)?;
        }
        Ok(())
    })?;
    // Filling a folder changes its time.
    folders.iter().try_for_each(|(path, meta)| {
        let folder = File::open(path)?;
        folder.set_modified(meta.modified()?)?;
        folder.set_permissions(Permissions::from_mode(meta.mode() | 0o700))
    })
}
