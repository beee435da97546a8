//! An overlay that takes a container's writes, mounted in namespaces that Apptainer then starts in.
//!
//! Apptainer's own `--overlay` lacks `userxattr`, so a container could not delete a folder of its image.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use outrigger_fs::blocking;
use rustix::fs::{Mode, OFlags};
use rustix::mount::MountFlags;
use rustix::process::{getegid, geteuid};
use rustix::thread::move_into_link_name_space;

use super::program;

/// The paths are relative, because these options cannot hold every character. `volatile` spares a sync at the end.
const OPTIONS: &CStr = c"lowerdir=lower,upperdir=upper,workdir=work,userxattr,index=off,volatile";

pub(super) struct Overlay {
    folder: PathBuf,
    /// User, then mount. They must outlast Apptainer's stay in them, or one that is not on `/` cannot find its files.
    namespaces: Arc<[File; 2]>,
}

impl Overlay {
    /// Makes its folders in `folder`. `None` if the kernel refuses it, as for a `lower` on Lustre. Blocks.
    pub(super) fn mount(lower: &Path, folder: &Path) -> io::Result<Option<Self>> {
        ["upper", "work", "root"].iter().try_for_each(|name| fs::create_dir_all(folder.join(name)))?;
        std::os::unix::fs::symlink(lower, folder.join("lower"))?;
        let mut command = Command::new("/bin/sh");
        mount_before_exec(command.args(["-c", "read line"]).stdin(Stdio::piped()), folder)?;
        let Ok(mut holder) = command.spawn() else { return Ok(None) };
        let [user, mount] = ["user", "mnt"].map(|kind| File::open(format!("/proc/{}/ns/{kind}", holder.id())));
        // This closes its input.
        holder.wait()?;
        Ok(Some(Self { folder: folder.to_owned(), namespaces: Arc::new([user?, mount?]) }))
    }

    /// Whether this compute node mounts one, and its Apptainer runs in it. Uses the new folder `trial`.
    pub(super) async fn is_usable(trial: PathBuf) -> bool {
        let prepare = move || {
            fs::create_dir_all(trial.join("empty"))?;
            let present = program::HOST_PATHS.split(' ').filter(|path| Path::new(path).exists());
            let binds: Vec<_> = present.map(|path| format!("--bind={path}")).collect();
            Self::mount(&trial.join("empty"), &trial).map(|overlay| (overlay, binds))
        };
        let Ok((Some(overlay), binds)) = blocking(prepare).await else { return false };
        let mut command = program::command("exec");
        command.args(program::ISOLATION).args(["--pid", "--home=/", "--userns"]).args(binds).arg(overlay.root());
        overlay.show_to(command.args(["/bin/sh", "-c", ":"]));
        program::output(command).await.is_some()
    }

    /// What has been written.
    pub(super) fn upper(&self) -> PathBuf {
        self.folder.join("upper")
    }

    /// Where a command of [`Self::show_to`] sees it.
    pub(super) fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    /// Starts `command` in the namespaces, where it keeps the account's ids and gains no rights.
    pub(super) fn show_to(&self, command: &mut Command) {
        let namespaces = self.namespaces.clone();
        let enter = move || Ok(namespaces.iter().try_for_each(|it| move_into_link_name_space(it.as_fd(), None))?);
        #[expect(unsafe_code)]
        // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
        unsafe {
            command.pre_exec(enter);
        }
    }
}

fn mount_before_exec(command: &mut Command, folder: &Path) -> io::Result<()> {
    let folder = CString::new(folder.as_os_str().as_encoded_bytes())?;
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
