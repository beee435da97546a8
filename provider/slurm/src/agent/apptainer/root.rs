//! A container's root folder: a copy of its image's layers, since stacking them takes a user namespace. All of it blocks.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use outrigger_contract::{Error, Result};

use crate::paths::AtPath;

/// The kernel's limit.
const MAX_LINKS: u32 = 40;

/// Copies `layers`, which come top first, into the new folder `root`.
pub(super) fn flatten(layers: &[PathBuf], root: &Path) -> Result<()> {
    fs::create_dir_all(root).at(root)?;
    let mut folders: Vec<_> = layers.iter().map(|layer| (layer.clone(), root.to_owned())).collect();
    // A stack, so the bottom layer is finished before the next is begun.
    while let Some((from, to)) = folders.pop() {
        for entry in fs::read_dir(&from).at(&from)? {
            let entry = entry.at(&from)?;
            let (source, target) = (entry.path(), to.join(entry.file_name()));
            if place(&source, &target).at(&source)? {
                folders.push((source, target));
            }
        }
    }
    Ok(())
}

/// Puts one entry over what lower layers have there, and returns whether it is a folder. Follows no link.
fn place(source: &Path, target: &Path) -> io::Result<bool> {
    let meta = fs::symlink_metadata(source)?;
    match fs::symlink_metadata(target) {
        Ok(below) if below.is_dir() && meta.is_dir() => {}
        Ok(below) if below.is_dir() => fs::remove_dir_all(target)?,
        Ok(_) => fs::remove_file(target)?,
        Err(_) => {}
    }
    if meta.is_dir() {
        fs::create_dir_all(target)?;
        fs::set_permissions(target, Permissions::from_mode(meta.mode() & 0o1777 | 0o700))?;
    } else if meta.is_symlink() {
        symlink(fs::read_link(source)?, target)?;
    } else if meta.is_file() {
        fs::copy(source, target)?;
        fs::set_permissions(target, Permissions::from_mode(meta.mode() & 0o777))?;
    }
    // What remains is a whiteout, which has done its work by now, or a pipe.
    Ok(meta.is_dir())
}

/// Where `path` of a container lies in its `root`, with links followed as the container would.
pub(super) fn locate(root: &Path, path: &Path) -> Result<PathBuf> {
    let (mut inside, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut parts = rest.components();
        let (first, mut after) = (parts.next(), parts.as_path().to_owned());
        match first {
            None => return Ok(root.join(inside)),
            Some(Component::RootDir) => inside.clear(),
            Some(Component::ParentDir) => drop(inside.pop()),
            Some(Component::Normal(name)) => match fs::read_link(root.join(&inside).join(name)) {
                Ok(_) if links == MAX_LINKS => {
                    return Err(Error::rejected(format!("{}: too many links", path.display())));
                }
                Ok(target) => (after, links) = (target.join(after), links + 1),
                Err(_) => inside.push(name),
            },
            Some(_) => {}
        }
        rest = after;
    }
}

/// Makes a file or folder for `source` to be mounted on, unless there is one.
pub(super) fn make_mount_point(at: &Path, source: &Path) -> Result<()> {
    match at.parent() {
        _ if at.exists() => Ok(()),
        Some(parent) if !source.is_dir() => fs::create_dir_all(parent).and_then(|()| File::create_new(at)).map(drop),
        _ => fs::create_dir_all(at),
    }
    .at(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upper_layer_replaces_a_link_instead_of_writing_through_it() {
        let top = tempfile::tempdir().unwrap();
        let [lower, upper, outside, root] = ["lower", "upper", "outside", "root"].map(|name| top.path().join(name));
        for folder in [&lower.join("kept"), &upper.join("kept"), &upper.join("etc"), &outside] {
            fs::create_dir_all(folder).unwrap();
        }
        symlink(&outside, lower.join("etc")).unwrap();
        for (path, text) in [(lower.join("kept/a"), "old"), (lower.join("kept/b"), "b"), (upper.join("kept/a"), "new")]
        {
            fs::write(path, text).unwrap();
        }
        fs::write(upper.join("etc/file"), "file").unwrap();
        flatten(&[upper, lower], &root).unwrap();
        let read = |path| fs::read_to_string(root.join(path)).unwrap();
        assert_eq!(["kept/a", "kept/b", "etc/file"].map(read), ["new", "b", "file"]);
        assert!(!outside.join("file").exists());
    }

    #[test]
    fn links_are_followed_within_the_root() {
        let top = tempfile::tempdir().unwrap();
        let root = top.path();
        fs::create_dir(root.join("var")).unwrap();
        for (target, link) in [("/run", "var/run"), ("../../..", "var/up"), ("loop", "loop")] {
            symlink(target, root.join(link)).unwrap();
        }
        assert_eq!(locate(root, Path::new("/var/run/secrets")), Ok(root.join("run/secrets")));
        assert_eq!(locate(root, Path::new("/var/up/etc")), Ok(root.join("etc")));
        assert!(locate(root, Path::new("/loop")).is_err());
    }
}
