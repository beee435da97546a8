//! What a pod keeps on the node's disk, for eviction.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`")]

use std::io;
use std::path::Path;

use outrigger_contract::DiskUsage;
use outrigger_fs::{Context, tree_size, unless_missing};

use crate::protocol::records::PodDir;

/// As on a kubelet, a container counts while it runs.
pub(crate) fn measure(dir: &PodDir) -> io::Result<DiskUsage> {
    let (mut usage, mut inodes) = (DiskUsage::default(), 0);
    let mut bytes_of = |path: &Path| tree_size(path).inspect(|size| inodes += size.inodes).map(|size| size.bytes);
    for id in dir.attempts()? {
        let attempt = dir.attempt(&id);
        if attempt.exit()?.is_none() {
            usage.containers.insert(id.container.to_string(), bytes_of(&attempt.0)?);
        }
    }
    for volume in unless_missing(std::fs::read_dir(dir.scratch())).context(dir.0.display())?.into_iter().flatten() {
        let volume = volume?;
        usage.volumes.insert(volume.file_name().to_string_lossy().into_owned(), bytes_of(&volume.path())?);
    }
    usage.inodes = inodes;
    Ok(usage)
}
