//! An overlay that takes a container's writes, mounted in namespaces that Apptainer then starts in.
//!
//! Apptainer's own `--overlay` lacks `userxattr`, so a container could not delete a folder of its image.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::ffi::{CStr, CString};
use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use outrigger_fs::{blocking, remove_tree};
use rustix::fs::{Mode, OFlags};
use rustix::mount::MountFlags;
use rustix::process::{getegid, geteuid};

use super::program;

/// The paths are relative, because these options cannot hold every character. `volatile` spares a sync at the end.
const OPTIONS: &CStr = c"lowerdir=lower,upperdir=upper,workdir=work,userxattr,index=off,volatile";

pub(super) struct Overlay {
    folder: PathBuf,
}

impl Overlay {
    /// Makes its folders in `folder`. Blocks.
    fn create(folder: &Path, lower: &Path) -> io::Result<Self> {
        ["upper", "work", "root"].iter().try_for_each(|name| fs::create_dir_all(folder.join(name)))?;
        std::os::unix::fs::symlink(lower, folder.join("lower"))?;
        Ok(Self { folder: folder.to_owned() })
    }

    /// `None` if the kernel refuses it, as for a `lower` on Lustre. Blocks.
    pub(super) fn over(lower: &Path, folder: &Path) -> io::Result<Option<Self>> {
        let (trial, mut command) = (folder.join("trial"), Command::new("/bin/sh"));
        Self::create(&trial, lower)?.mount_for(command.args(["-c", ":"]))?;
        let is_mounted = command.status().is_ok();
        remove_tree(&trial)?;
        is_mounted.then(|| Self::create(folder, lower)).transpose()
    }

    /// Whether this compute node mounts one, and its Apptainer runs in it. Uses the new folder `trial`.
    pub(super) async fn is_usable(trial: PathBuf) -> bool {
        let prepare = move || {
            fs::create_dir_all(trial.join("empty"))?;
            let (overlay, mut command) = (Self::create(&trial, &trial.join("empty"))?, program::command("exec"));
            overlay.mount_for(command.args(program::ISOLATION).args(["--pid", "--home=/"]))?;
            let present = program::HOST_PATHS.split(' ').filter(|path| Path::new(path).exists());
            command.args(present.map(|path| format!("--bind={path}"))).arg("--userns").arg(overlay.root());
            command.args(["/bin/sh", "-c", ":"]);
            io::Result::Ok(command)
        };
        let Ok(command) = blocking(prepare).await else { return false };
        program::output(command).await.is_some()
    }

    /// What has been written.
    pub(super) fn upper(&self) -> PathBuf {
        self.folder.join("upper")
    }

    /// Where a command of [`Self::mount_for`] sees it.
    pub(super) fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    /// Mounts it for one command, which keeps the account's ids and gains no rights. It can be mounted only once.
    pub(super) fn mount_for(&self, command: &mut Command) -> io::Result<()> {
        let folder = CString::new(self.folder.as_os_str().as_encoded_bytes())?;
        let [users, groups] = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"));
        let mount = move || {
            #[expect(unsafe_code)]
            // SAFETY: the call takes no pointer, and the table of open files is not among what it unshares.
            if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) } != 0 {
                return Err(io::Error::last_os_error());
            }
            for (file, text) in
                [(c"/proc/self/setgroups", "deny"), (c"/proc/self/uid_map", &users), (c"/proc/self/gid_map", &groups)]
            {
                let file = rustix::fs::open(file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
                rustix::io::write(file, text.as_bytes())?;
            }
            rustix::process::chdir(folder.as_c_str())?;
            Ok(rustix::mount::mount(c"overlay", c"root", c"overlay", MountFlags::empty(), OPTIONS)?)
        };
        #[expect(unsafe_code)]
        // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
        unsafe {
            command.pre_exec(mount);
        }
        Ok(())
    }
}
