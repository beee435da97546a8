//! Pods' cgroups, the one thing of theirs that does not go with the machine's namespaces.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The cgroups of `local` pods, with each one's UID.
pub(crate) fn of_pods() -> Vec<(String, PathBuf)> {
    const UID_LENGTH: usize = 36;
    let with_uid = |path: PathBuf| {
        let name = path.file_name()?.to_str()?.strip_prefix("outrigger-")?;
        Some((name.get(name.len().checked_sub(UID_LENGTH)?..)?.to_owned(), path))
    };
    folders(Path::new("/sys/fs/cgroup"), usize::MAX).into_iter().filter_map(with_uid).collect()
}

/// Removes the cgroups of the pods that have a folder, named by their UID, in a node's root under `scratch`.
pub(super) fn remove_those_of(scratch: &Path) {
    let names: HashSet<_> =
        folders(scratch, 7).iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect();
    for (_, cgroup) in of_pods().into_iter().filter(|(uid, _)| names.contains(uid)) {
        for folder in folders(&cgroup, usize::MAX) {
            if let Err(error) = fs::remove_dir(&folder) {
                eprintln!("cannot remove {}: {error}", folder.display());
            }
        }
    }
}

/// The folders down to `depth` beneath `top`, each after those in it, and `top` itself.
fn folders(top: &Path, depth: usize) -> Vec<PathBuf> {
    let entries = fs::read_dir(top).into_iter().flatten().flatten().filter(|_| depth > 0);
    let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| folders(&child.path(), depth - 1)).chain([top.to_owned()]).collect()
}
