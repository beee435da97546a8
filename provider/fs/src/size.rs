//! Measuring a folder whose content a pod controls.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::Context;

/// How many folders deep a walk goes. Each level costs a descriptor and a stack frame.
const MAX_DEPTH: usize = 256;
const BLOCK_BYTES: u64 = 512;

/// What a folder takes of its file system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TreeSize {
    /// The bytes of the blocks that are allocated, so not the holes of a sparse file.
    pub bytes: u64,
    /// Files and folders. A file with several names counts once.
    pub inodes: u64,
}

/// Measures a folder as `du` does. It follows no symbolic link, and leaves out what is missing or may not be read.
pub fn tree_size(path: &Path) -> io::Result<TreeSize> {
    let mut walk = Walk::default();
    walk.add(CWD, path, 0).context(format_args!("cannot measure {}", path.display()))?;
    Ok(walk.size)
}

#[derive(Default)]
struct Walk {
    size: TreeSize,
    hard_linked: HashSet<u64>,
}

impl Walk {
    fn add(&mut self, parent: BorrowedFd<'_>, name: impl rustix::path::Arg + Copy, depth: usize) -> Result<(), Errno> {
        match self.try_add(parent, name, depth) {
            // The pod goes on changing its files, and without root the node cannot read those that it has closed.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => Ok(()),
            other => other,
        }
    }

    fn try_add(
        &mut self,
        parent: BorrowedFd<'_>,
        name: impl rustix::path::Arg + Copy,
        depth: usize,
    ) -> Result<(), Errno> {
        let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let is_folder = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
        if is_folder || stat.st_nlink == 1 || self.hard_linked.insert(stat.st_ino) {
            self.size.bytes += u64::try_from(stat.st_blocks).unwrap_or_default() * BLOCK_BYTES;
            self.size.inodes += 1;
        }
        if is_folder && depth < MAX_DEPTH {
            let folder =
                fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
            for entry in Dir::read_from(&folder)? {
                let entry = entry?;
                if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
                    self.add(folder.as_fd(), entry.file_name(), depth + 1)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_counts_once_and_holes_and_links_not_at_all() {
        let top = tempfile::tempdir().unwrap();
        let (volume, outside) = (top.path().join("volume"), top.path().join("outside"));
        std::fs::create_dir_all(volume.join("deep")).unwrap();
        let noise: Vec<u8> = (0..1u32 << 18).flat_map(|n| n.wrapping_mul(0x9e37_79b9).to_le_bytes()).collect();
        for file in [volume.join("deep/data"), outside.clone()] {
            std::fs::write(file, &noise).unwrap();
        }
        std::fs::hard_link(volume.join("deep/data"), volume.join("again")).unwrap();
        std::os::unix::fs::symlink(outside, volume.join("link")).unwrap();
        std::fs::File::create(volume.join("sparse")).unwrap().set_len(1 << 30).unwrap();
        let size = tree_size(&volume).unwrap();
        assert!((1 << 20..3 << 19).contains(&size.bytes) && size.inodes == 5, "{size:?}");
        assert_eq!(tree_size(&top.path().join("missing")).unwrap(), TreeSize::default());
    }
}
