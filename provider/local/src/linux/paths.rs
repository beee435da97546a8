//! Working in folders whose content a pod controls. No link in them is followed out.

use std::ffi::CString;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use outrigger_fs::{Context, unless_missing};
use rustix::fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, Uid};
use rustix::io::Errno;

/// How many folders deep a walk goes, each with a descriptor and a stack frame.
const DEPTH: usize = 128;

/// A short path to what a descriptor of this process refers to.
pub(crate) fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// The same for other processes.
pub(crate) fn public_path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), fd.as_fd().as_raw_fd()).into()
}

/// A descriptor that only names `path`.
pub(crate) fn handle(path: &Path) -> io::Result<OwnedFd> {
    fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).context(path.display())
}

fn resolve(root: BorrowedFd<'_>, path: &Path, how: ResolveFlags) -> io::Result<OwnedFd> {
    let open =
        || fs::openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), how | ResolveFlags::NO_MAGICLINKS);
    // The kernel asks for another try when any rename or mount of the machine races with a `..`.
    match (0..64).map(|_| open()).find(|result| !matches!(result, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN)) {
        Err(Errno::XDEV) => Err(io::Error::other("it leads out of its volume")),
        other => Ok(other?),
    }
}

/// Resolves `path` as if `root` were `/`.
pub(crate) fn in_root(root: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    resolve(root, path, ResolveFlags::IN_ROOT)
}

/// The first `max_bytes` of the file that `handle` names, unless it is of a special kind: a pipe would block for ever.
pub(crate) fn read_if_regular(handle: &OwnedFd, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    let mut content = Vec::new();
    if kind(handle)? != FileType::RegularFile {
        return Ok(None);
    }
    std::fs::File::open(path_of(handle))?.take(max_bytes).read_to_end(&mut content).map(|_| Some(content))
}

/// Where `path` leads if `root` is `/`, whether or not anything is there. Links in places that are `covered` don't count.
///
/// Nothing else may be changing `root`.
pub(crate) fn follow(root: &Path, path: &Path, covered: impl Fn(&Path) -> bool) -> io::Result<PathBuf> {
    const MAX_LINKS: usize = 40;
    let (mut reached, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
    loop {
        if reached.as_os_str().len() + rest.as_os_str().len() > libc::PATH_MAX as usize {
            return Err(Errno::NAMETOOLONG.into());
        }
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(reached) };
        let mut after = parts.as_path().to_owned();
        match part {
            Component::Normal(name) => {
                let next = reached.join(name);
                let real = root.join(next.strip_prefix("/").unwrap_or(&next));
                match if covered(&next) { None } else { std::fs::read_link(real).ok() } {
                    Some(_) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                    Some(target) => (after, links) = (target.join(after), links + 1),
                    None => reached = next,
                }
            }
            Component::ParentDir => drop(reached.pop()),
            Component::RootDir => reached = "/".into(),
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
}

/// Resolves `path` beneath `root`, and makes what is missing: folders with the mode of `root`, and last a `file`.
pub(crate) fn make_beneath(root: BorrowedFd<'_>, path: &Path, file: bool) -> io::Result<OwnedFd> {
    let mode = Mode::from_raw_mode(fs::fstat(root)?.st_mode);
    let (mut reached, mut current) = (PathBuf::new(), root.try_clone_to_owned()?);
    for name in path.components() {
        reached.push(name);
        let open = || resolve(root, &reached, ResolveFlags::BENEATH);
        if let Some(found) = unless_missing(open())? {
            current = found;
            continue;
        }
        let made = if file && reached == path {
            fs::mknodat(&current, name.as_os_str(), FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
        } else {
            // The umask has cut the mode.
            fs::mkdirat(&current, name.as_os_str(), mode)
                .and_then(|()| fs::fchmod(folder(&current, name.as_os_str())?, mode))
        };
        made.or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
        current = open()?;
    }
    Ok(current)
}

pub(crate) fn kind(fd: impl AsFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fs::fstat(fd)?.st_mode))
}

fn folder(parent: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn names(folder: impl AsFd) -> io::Result<impl Iterator<Item = rustix::io::Result<CString>>> {
    let all = Dir::read_from(folder)?.map(|entry| entry.map(|entry| entry.file_name().to_owned()));
    Ok(all.filter(|name| !name.as_ref().is_ok_and(|name| matches!(name.as_bytes(), b"." | b".."))))
}

/// Lets `group` read and write all that is in a folder, now and later.
pub(crate) fn share(root: BorrowedFd<'_>, group: u32) -> io::Result<()> {
    walk(root, 0, &|node, found| {
        let more = match FileType::from_raw_mode(found.st_mode) {
            FileType::Symlink => return Ok(()),
            FileType::Directory => 0o2770,
            _ => 0o660,
        };
        fs::chownat(node, "", None, Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
        fs::chmod(path_of(node), Mode::from_raw_mode(found.st_mode | more))
    })
}

/// Gives `user` all that root owns in a folder.
pub(crate) fn chown_from_root(root: BorrowedFd<'_>, user: u32) -> io::Result<()> {
    walk(root, 0, &|node, found| match found.st_uid {
        0 => fs::chownat(node, "", Some(Uid::from_raw(user)), None, AtFlags::EMPTY_PATH),
        _ => Ok(()),
    })
}

/// Changes all that is in a folder, and then the folder.
fn walk(
    node: BorrowedFd<'_>,
    depth: usize,
    change: &impl Fn(BorrowedFd<'_>, &Stat) -> rustix::io::Result<()>,
) -> io::Result<()> {
    if kind(node)? == FileType::Directory {
        if depth > DEPTH {
            return Err(io::Error::other(format!("it is over {DEPTH} folders deep")));
        }
        for name in names(folder(node, ".")?)? {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            if let Some(inner) = unless_missing(fs::openat(node, name?, flags, Mode::empty()))? {
                walk(inner.as_fd(), depth + 1, change)?;
            }
        }
    }
    Ok(change(node, &fs::fstat(node)?)?)
}

#[cfg(test)]
mod tests {
    use std::fs::{Permissions, create_dir, metadata, read_link, set_permissions, write};
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    /// A volume, and beside it a folder with a file that must stay as it is.
    fn scene() -> (tempfile::TempDir, PathBuf, PathBuf) {
        let top = tempfile::tempdir().unwrap();
        let (volume, outside) = (top.path().join("volume"), top.path().join("outside"));
        create_dir(&volume).unwrap();
        create_dir(&outside).unwrap();
        write(outside.join("file"), "").unwrap();
        chmod(&outside.join("file"), 0o600);
        symlink(&outside, volume.join("absolute")).unwrap();
        symlink("../outside", volume.join("relative")).unwrap();
        (top, volume, outside)
    }

    fn chmod(path: &Path, mode: u32) {
        set_permissions(path, <Permissions as std::os::unix::fs::PermissionsExt>::from_mode(mode)).unwrap();
    }

    #[test]
    fn a_sub_path_cannot_leave_its_volume() {
        let (_top, volume, outside) = scene();
        let root = handle(&volume).unwrap();
        for path in ["absolute", "relative", "absolute/new", "relative/new", "../outside/new", "/etc"] {
            let error = make_beneath(root.as_fd(), Path::new(path), false).unwrap_err();
            assert_eq!(error.to_string(), "it leads out of its volume", "{path}");
        }
        assert!(!outside.join("new").exists());
    }

    #[test]
    fn a_sub_path_follows_inner_links_and_is_made_with_the_volumes_mode() {
        let (_top, volume, _) = scene();
        chmod(&volume, 0o777);
        create_dir(volume.join("real")).unwrap();
        symlink("real", volume.join("link")).unwrap();
        let made = make_beneath(handle(&volume).unwrap().as_fd(), Path::new("link/a/b"), false).unwrap();
        assert!(read_link(path_of(&made)).unwrap().ends_with("volume/real/a/b"));
        assert_eq!(metadata(volume.join("real/a")).unwrap().mode() & 0o777, 0o777);
    }

    #[test]
    fn a_path_is_followed_within_its_root_to_where_nothing_is_yet() {
        let (_top, volume, outside) = scene();
        symlink("loop", volume.join("loop")).unwrap();
        let follow = |path: &str| follow(&volume, Path::new(path), |path| path.starts_with("/covered"));
        assert_eq!(follow("/absolute/file").unwrap(), outside.join("file"));
        assert_eq!(follow("/relative/../../a").unwrap(), Path::new("/a"));
        assert!(follow("/loop").is_err() && follow(&"/a".repeat(1 << 20)).is_err());
        symlink("elsewhere", volume.join("covered")).unwrap();
        assert_eq!(follow("/covered/a").unwrap(), Path::new("/covered/a"));
    }

    #[test]
    fn sharing_reaches_every_file_and_follows_no_link() {
        let (_top, volume, outside) = scene();
        create_dir(volume.join("d")).unwrap();
        write(volume.join("d/f"), "").unwrap();
        chmod(&volume.join("d/f"), 0o400);
        share(handle(&volume).unwrap().as_fd(), rustix::process::getegid().as_raw()).unwrap();
        let mode = |path: PathBuf| metadata(path).unwrap().mode() & 0o7777;
        assert_eq!(mode(volume.join("d")) & 0o2770, 0o2770);
        assert_eq!((mode(volume.join("d/f")), mode(outside.join("file"))), (0o660, 0o600));
    }
}
