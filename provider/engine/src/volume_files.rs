//! Writes a volume's files as a kubelet does, so that a reader sees all of one version or all of the next.
//!
//! Each version is a folder `..TIME.RANDOM`. The link `..data` names the current one, and each top-level name is a link
//! into `..data`. Programs that reload their configuration watch for exactly this layout.

#![expect(clippy::disallowed_methods, reason = "`write_files` is documented to block")]

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path};

use jiff::Timestamp;
use outrigger_contract::{Error, VolumeFile};

const DATA_LINK: &str = "..data";
const NEW_DATA_LINK: &str = "..data_tmp";
const FOLDER_MODE: u32 = 0o755;
/// What `fsGroup` adds to a read-only file, and to a folder.
const GROUP_FILE_BITS: u32 = 0o440;
const GROUP_FOLDER_BITS: u32 = 0o2550;
const MAX_PATH_LENGTH: usize = 4096;
const MAX_NAME_LENGTH: usize = 255;

/// Atomically replaces the content of the existing folder `dir` with `files`. Does nothing if it is up to date.
///
/// This blocks: call it through `spawn_blocking` from async code.
///
/// With a `group` (the pod's `fsGroup`), that group owns and can read everything. If the process is not allowed to
/// change owners, the files stay its own. Make one call at a time for one folder, and let no container write to it.
pub fn write_files(dir: &Path, files: &[VolumeFile], group: Option<u32>) -> io::Result<()> {
    for file in files {
        check_path(&file.path).map_err(|problem| io::Error::new(ErrorKind::InvalidInput, problem))?;
    }
    let current =
        fs::read_link(dir.join(DATA_LINK)).ok().filter(|version| is_up_to_date(&dir.join(version), files, group));
    let version = match current {
        Some(version) => version,
        None => {
            let version = format!("..{}.{}", Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S"), fastrand::u32(..));
            if let Err(error) = publish(dir, &version, files, group) {
                // The next call removes whatever this leaves.
                let _ = fs::remove_dir_all(dir.join(&version));
                return Err(error);
            }
            version.into()
        }
    };
    link_names(dir, version.as_os_str(), files, group)
}

/// Why `path` cannot name a file of a volume, in the kubelet's words.
pub(crate) fn check_path(path: &Path) -> Result<(), String> {
    let problem = if top_name(path).is_none() {
        "must not be empty"
    } else if path.is_absolute() {
        "must be relative path"
    } else if path.components().any(|part| part == Component::ParentDir) {
        "must not contain '..'"
    } else if top_name(path).is_some_and(|name| name.as_bytes().starts_with(b"..")) {
        "must not start with '..'"
    } else if path.as_os_str().len() > MAX_PATH_LENGTH || path.iter().any(|name| name.len() > MAX_NAME_LENGTH) {
        "must be at most 4096 characters, with names of at most 255"
    } else {
        return Ok(());
    };
    Err(format!("invalid path: {problem}: {}", path.display()))
}

fn top_name(path: &Path) -> Option<&OsStr> {
    path.components().find(|part| *part != Component::CurDir).map(Component::as_os_str)
}

fn with_path<T>(path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| {
        io::Error::new(error.kind(), Error::retry(format!("{}: {error}", path.display())).with_source(error))
    })
}

fn mode_of(file: &VolumeFile, group: Option<u32>) -> u32 {
    file.mode & 0o777 | group.map_or(0, |_| GROUP_FILE_BITS)
}

fn is_up_to_date(version: &Path, files: &[VolumeFile], group: Option<u32>) -> bool {
    let same = |file: &VolumeFile| {
        let path = version.join(&file.path);
        fs::metadata(&path).is_ok_and(|found| found.mode() & 0o777 == mode_of(file, group))
            && fs::read(&path).is_ok_and(|content| content == file.content.0)
    };
    files.iter().all(same) && count_files(version).is_ok_and(|count| count == files.len())
}

fn count_files(root: &Path) -> io::Result<usize> {
    let (mut count, mut folders) = (0, vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() { folders.push(entry.path()) } else { count += 1 }
        }
    }
    Ok(count)
}

fn publish(dir: &Path, version: &str, files: &[VolumeFile], group: Option<u32>) -> io::Result<()> {
    if group.is_some() {
        // The dot makes this follow `dir` if it is a link, such as one in `/proc/self/fd`.
        set_access(
            &dir.join("."),
            None,
            group,
            with_path(dir, fs::metadata(dir))?.mode() & 0o7777 | GROUP_FOLDER_BITS,
        )?;
    }
    let root = dir.join(version);
    let parents = files.iter().flat_map(|file| file.path.ancestors().skip(1)).map(|parent| root.join(parent));
    // A folder sorts before those within it.
    for folder in parents.chain([root.clone()]).collect::<BTreeSet<_>>() {
        with_path(&folder, fs::create_dir(&folder))?;
        set_access(&folder, None, group, FOLDER_MODE | group.map_or(0, |_| GROUP_FOLDER_BITS))?;
    }
    for file in files {
        let path = root.join(&file.path);
        let created = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        with_path(&path, created.and_then(|mut created| created.write_all(&file.content.0)))?;
        set_access(&path, file.owner, group, mode_of(file, group))?;
    }
    let next = dir.join(NEW_DATA_LINK);
    // A crash may have left one; if it stays, the link below fails.
    let _ = fs::remove_file(&next);
    with_path(&next, symlink(version, &next))?;
    chown(&next, None, group)?;
    with_path(&next, fs::rename(&next, dir.join(DATA_LINK)))
}

/// Links the top-level names, and removes old names and versions. Anything else, such as a nested mount point, stays.
fn link_names(dir: &Path, version: &OsStr, files: &[VolumeFile], group: Option<u32>) -> io::Result<()> {
    let mut missing: BTreeSet<&OsStr> = files.iter().filter_map(|file| top_name(&file.path)).collect();
    let mut stale = Vec::new();
    for entry in with_path(dir, fs::read_dir(dir))? {
        let name = with_path(dir, entry)?.file_name();
        if !missing.remove(name.as_os_str()) && name != version && name != DATA_LINK {
            stale.push(name);
        }
    }
    for name in missing {
        let link = dir.join(name);
        with_path(&link, symlink(Path::new(DATA_LINK).join(name), &link))?;
        chown(&link, None, group)?;
    }
    for name in stale {
        let path = dir.join(&name);
        if name.as_bytes().starts_with(b"..") {
            with_path(&path, fs::remove_dir_all(&path))?;
        } else if fs::read_link(&path).is_ok_and(|target| target.starts_with(DATA_LINK)) {
            with_path(&path, fs::remove_file(&path))?;
        }
    }
    Ok(())
}

fn set_access(path: &Path, owner: Option<u32>, group: Option<u32>, mode: u32) -> io::Result<()> {
    chown(path, owner, group)?;
    with_path(path, fs::set_permissions(path, Permissions::from_mode(mode)))
}

fn chown(path: &Path, owner: Option<u32>, group: Option<u32>) -> io::Result<()> {
    if owner.is_none() && group.is_none() {
        return Ok(());
    }
    match lchown(path, owner, group) {
        // Without root, or with an id that this user namespace does not map, containers run as this process's user.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && !rustix::process::geteuid().is_root() => Ok(()),
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        result => with_path(path, result),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn files(pairs: &[(&str, &str)]) -> Vec<VolumeFile> {
        pairs.iter().map(|(path, text)| VolumeFile::new(path, 0o644, text.to_string())).collect()
    }

    fn names(dir: &Path) -> Vec<String> {
        let names = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.map(|name| if name.starts_with("..2") { "..V".into() } else { name }).collect();
        names.sort();
        names
    }

    #[test]
    fn names_link_through_the_current_version() {
        let dir = tempfile::tempdir().unwrap();
        write_files(dir.path(), &files(&[("a", "1"), ("deep/er/b", "2")]), None).unwrap();
        assert_eq!(names(dir.path()), ["..V", "..data", "a", "deep"]);
        assert_eq!(fs::read_link(dir.path().join("deep")).unwrap(), Path::new("..data/deep"));
        assert_eq!(fs::metadata(dir.path().join("deep/er")).unwrap().mode() & 0o7777, 0o755);
    }

    #[test]
    fn the_same_files_make_no_new_version() {
        let dir = tempfile::tempdir().unwrap();
        let version = |files: &[VolumeFile]| {
            write_files(dir.path(), files, None).unwrap();
            fs::read_link(dir.path().join(DATA_LINK)).unwrap()
        };
        let first = version(&files(&[("a", "1")]));
        assert_eq!(version(&files(&[("a", "1")])), first);
        assert_ne!(version(&[VolumeFile::new("a", 0o400, "1")]), first);
    }

    #[test]
    fn leftovers_of_a_crash_are_removed_and_mount_points_stay() {
        let dir = tempfile::tempdir().unwrap();
        write_files(dir.path(), &files(&[("a", "1")]), None).unwrap();
        fs::remove_file(dir.path().join("a")).unwrap();
        fs::create_dir(dir.path().join("..2001_half_written")).unwrap();
        symlink("..2001_half_written", dir.path().join(NEW_DATA_LINK)).unwrap();
        fs::create_dir(dir.path().join("nested")).unwrap();
        write_files(dir.path(), &files(&[("a", "1")]), None).unwrap();
        assert_eq!(names(dir.path()), ["..V", "..data", "a", "nested"]);
    }

    #[test]
    fn the_group_can_read_everything() {
        let dir = tempfile::tempdir().unwrap();
        let token = VolumeFile::new("in/token", 0o600, "t");
        let handle = fs::File::open(dir.path()).unwrap();
        let link = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
        write_files(Path::new(&link), &[token], Some(4321)).unwrap();
        let found = |path| fs::metadata(dir.path().join(path)).unwrap();
        assert_eq!((found("in/token").mode() & 0o7777, found("in").mode() & 0o7777), (0o640, 0o2755));
        let expected = if rustix::process::geteuid().is_root() { 4321 } else { rustix::process::getegid().as_raw() };
        assert_eq!((found("in/token").gid(), found(".").gid()), (expected, expected));
    }

    #[test]
    fn a_bad_version_leaves_the_last_one() {
        let dir = tempfile::tempdir().unwrap();
        write_files(dir.path(), &files(&[("a", "1")]), None).unwrap();
        for bad in ["", ".", "/etc/x", "../x", "b/../../x", "..data", "./..data/x", "a/under-a-file"] {
            assert!(write_files(dir.path(), &files(&[("a", "2"), (bad, "2")]), None).is_err(), "{bad}");
            assert_eq!(names(dir.path()), ["..V", "..data", "a"]);
            assert_eq!(fs::read(dir.path().join("a")).unwrap(), b"1");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32,
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn only_the_last_version_is_left(
            versions in prop::collection::vec(prop::collection::btree_map("([de]/){0,2}[ab]", "[xy]?", 0..5), 1..5),
        ) {
            let dir = tempfile::tempdir().unwrap();
            for version in versions {
                let pairs: Vec<_> = version.iter().map(|(path, text)| (path.as_str(), text.as_str())).collect();
                write_files(dir.path(), &files(&pairs), None).unwrap();
                let tops: BTreeSet<_> = version.keys().map(|path| &path[..1]).chain(["..V", DATA_LINK]).collect();
                prop_assert_eq!(names(dir.path()), Vec::from_iter(tops));
                prop_assert_eq!(count_files(&dir.path().join(DATA_LINK)).unwrap(), pairs.len());
                for (path, text) in pairs {
                    prop_assert_eq!(fs::read_to_string(dir.path().join(path)).unwrap(), text);
                }
            }
        }
    }
}
