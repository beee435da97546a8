//! Pods' cgroups, the one thing of theirs that does not go with the machine's namespaces.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The cgroups, in every hierarchy, that have a name among `names`.
pub(crate) fn named(names: &[String]) -> Vec<PathBuf> {
    let all = folders(Path::new("/sys/fs/cgroup"), usize::MAX);
    all.into_iter().filter(|path| names.iter().any(|name| path.ends_with(name))).collect()
}

/// Removes the cgroups of the `local` nodes that have their root under `scratch`.
pub(super) fn remove_those_of(scratch: &Path) {
    // A node names the parent of its pods' cgroups after the device and inode of this folder.
    let pods = folders(scratch, 6).into_iter().filter(|path| path.ends_with("local/pods"));
    let name = |folder: fs::Metadata| format!("outrigger-{:x}.{:x}", folder.dev(), folder.ino());
    let names: Vec<_> = pods.filter_map(|path| path.metadata().ok()).map(name).collect();
    for cgroup in named(&names).iter().flat_map(|parent| folders(parent, usize::MAX)) {
        if let Err(error) = fs::remove_dir(&cgroup) {
            eprintln!("cannot remove {}: {error}", cgroup.display());
        }
    }
}

/// The folders down to `depth` beneath `top`, each after those in it, and `top` itself.
fn folders(top: &Path, depth: usize) -> Vec<PathBuf> {
    let entries = fs::read_dir(top).into_iter().flatten().flatten().filter(|_| depth > 0);
    let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| folders(&child.path(), depth - 1)).chain([top.to_owned()]).collect()
}
