//! A FUSE mount that, like the file systems of HPC sites, refuses `flock`, device files and overlay layers. It needs root.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Result, anyhow};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::hpc::tool;
use super::until;

pub(crate) struct SharedFs {
    path: PathBuf,
    server: Child,
}

impl SharedFs {
    /// Mounts bindfs over the folder `path`, whose files it serves.
    pub(crate) async fn mount(path: &Path) -> Result<Self> {
        // bindfs passes each call on, and so its failure. overlayfs takes no layer whose `statfs` fails.
        let mut calls = vec![libc::SYS_flock, libc::SYS_mknodat, libc::SYS_statfs];
        #[cfg(target_arch = "x86_64")]
        calls.push(libc::SYS_mknod);
        let (rules, refusal) =
            (calls.into_iter().map(|call| (call, Vec::new())), SeccompAction::Errno(libc::EPERM as u32));
        let filter = SeccompFilter::new(
            BTreeMap::from_iter(rules),
            SeccompAction::Allow,
            refusal,
            std::env::consts::ARCH.try_into()?,
        )?;
        let (filter, below, mut command) =
            (BpfProgram::try_from(filter)?, path.metadata()?.dev(), Command::new(tool("bindfs")));
        command.args(["-f", "--multithreaded", "--enable-lock-forwarding"]).args([path, path]);
        // A filter stays with its thread, and passes to that thread's children.
        let start = std::thread::spawn(move || {
            seccompiler::apply_filter(&filter)?;
            anyhow::Ok(command.spawn()?)
        });
        let mounted = Self { path: path.to_owned(), server: start.join().map_err(|_| anyhow!("a panic"))?? };
        until("bindfs to mount", async || Ok(path.metadata()?.dev()), |device| *device != below).await?;
        Ok(mounted)
    }
}

impl Drop for SharedFs {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.path, rustix::mount::UnmountFlags::DETACH);
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
