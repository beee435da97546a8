//! A small file system that a test can fill. It needs root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{FallocateFlags, fallocate};

use super::output;

pub(crate) struct Disk {
    pub(crate) path: PathBuf,
}

impl Disk {
    /// Mounts a tmpfs on the folder `path`, with that folder's owner.
    pub(crate) async fn mount(path: &Path, mebibytes: u32) -> Result<Self> {
        let owner = std::os::unix::fs::MetadataExt::uid(&path.metadata()?);
        let options = format!("size={mebibytes}m,mode=755,uid={owner}");
        output("mount", &["-t", "tmpfs", "-o", &options, "tmpfs", &path.to_string_lossy()]).await?;
        Ok(Self { path: path.to_owned() })
    }

    /// Takes all the space that is free now.
    pub(crate) fn fill(&self) -> Result<()> {
        let filler = File::options().create(true).append(true).open(self.path.join("filler"))?;
        for step in [16 << 20, 256 << 10, 4 << 10] {
            while fallocate(&filler, FallocateFlags::empty(), filler.metadata()?.len(), step).is_ok() {}
        }
        Ok(())
    }

    /// Gives back what [`Disk::fill`] has taken.
    pub(crate) fn free(&self) -> Result<()> {
        Ok(fs::remove_file(self.path.join("filler"))?)
    }
}

/// A tmpfs is memory, so it is not left until all tests have ended.
impl Drop for Disk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.path, rustix::mount::UnmountFlags::DETACH);
    }
}
