//! A container's root folder, and the mount points in it. All of it blocks.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use outrigger_contract::{Error, Result};
use outrigger_image::blobs::Cache;

use super::overlay::Overlay;
use crate::paths::AtPath;

/// The kernel's limit.
const MAX_LINKS: u32 = 40;

/// The files that a container starts from.
pub(super) enum Base {
    /// None but the compute node's programs, which are mounted.
    Host,
    /// An image in the compute node's cache.
    Cached(PathBuf, Arc<Cache>),
    /// An unpacked image in a site folder.
    Site(PathBuf),
}

pub(super) enum Root {
    /// The container's own folder: empty for `image: host`, and else a copy of its image.
    Own(PathBuf),
    Overlay {
        image: PathBuf,
        overlay: Overlay,
    },
    /// A site's folder that takes no overlay, and is not copied. Apptainer keeps what is written in memory.
    InPlace(PathBuf),
}

impl Root {
    /// Makes what it needs in `folder`.
    pub(super) fn create(folder: &Path, base: &Base, may_overlay: bool) -> Result<Self> {
        if let (Base::Cached(image, _) | Base::Site(image), true) = (base, may_overlay)
            && let Some(overlay) = Overlay::mount(image, folder).at(folder)?
        {
            return Ok(Self::Overlay { image: image.clone(), overlay });
        }
        let own = folder.join("root");
        fs::create_dir_all(&own).at(&own)?;
        match base {
            Base::Host => Ok(Self::Own(own)),
            Base::Cached(image, cache) => cache.copy(image, &own).at(&own).map(|()| Self::Own(own)),
            Base::Site(image) => Ok(Self::InPlace(image.clone())),
        }
    }

    /// What Apptainer is given.
    pub(super) fn path(&self) -> PathBuf {
        match self {
            Self::Own(path) | Self::InPlace(path) => path.clone(),
            Self::Overlay { overlay, .. } => overlay.root(),
        }
    }

    /// The folder that takes the container's writes.
    pub(super) fn writable(&self) -> Option<PathBuf> {
        match self {
            Self::Own(path) => Some(path.clone()),
            Self::Overlay { overlay, .. } => Some(overlay.upper()),
            Self::InPlace(_) => None,
        }
    }

    /// Makes a file or folder at the container's `path` for `source` to be mounted on, unless there is one.
    pub(super) fn make_mount_point(&self, path: &Path, source: &Path) -> Result<()> {
        let (image, upper) = match self {
            Self::Own(root) => return make_mount_point(&locate(root, path)?, source),
            Self::Overlay { image, overlay } => (image, overlay.upper()),
            Self::InPlace(_) => return Ok(()),
        };
        let lower = locate(image, path)?;
        let inside = lower.strip_prefix(image).unwrap_or(Path::new(""));
        // The upper copy of a folder is the one that shows. It also makes `/tmp` of another user's image writable.
        for folder in inside.ancestors().filter(|folder| !folder.as_os_str().is_empty()) {
            if let Some(meta) = image.join(folder).symlink_metadata().ok().filter(|meta| meta.is_dir()) {
                let (copy, mode) = (upper.join(folder), Permissions::from_mode(meta.mode() & 0o1777 | 0o700));
                fs::create_dir_all(&copy).and_then(|()| fs::set_permissions(&copy, mode)).at(&copy)?;
            }
        }
        if lower.exists() { Ok(()) } else { make_mount_point(&upper.join(inside), source) }
    }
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

/// The first `max_bytes` of a regular file in the volume at `root`, if there is one.
///
/// A container that runs may change the links meanwhile, so the check is on the file that was opened.
pub(super) fn read(root: &Path, path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>> {
    let (flags, mut content) = (rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC, Vec::new());
    let handle = rustix::fs::open(locate(root, path)?, flags, rustix::fs::Mode::empty());
    let Some(handle) = outrigger_fs::unless_missing(handle)? else { return Ok(None) };
    let opened = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
    if !opened.metadata()?.is_file() || !fs::read_link(&opened)?.starts_with(fs::canonicalize(root)?) {
        return Ok(None);
    }
    fs::File::open(opened)?.take(max_bytes).read_to_end(&mut content)?;
    Ok(Some(content))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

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
