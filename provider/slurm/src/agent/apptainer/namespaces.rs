//! Starts a command in the namespaces of a running container, as `nsenter` does.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::sync::Arc;

use rustix::process::{self, DumpableBehavior, Pid, WaitOptions};
use rustix::thread::{move_into_link_name_space, set_no_new_privs};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;

use super::invocation::become_session_leader;
use crate::agent::processes;

/// How a command gets into a container.
#[derive(Clone)]
pub(super) enum Entry {
    Join(Arc<Namespaces>),
    /// The namespaces belong to root, as under setuid Apptainer. The command gets a container of its own.
    Separate,
}

pub(super) struct Namespaces {
    /// The user namespace comes first, because it gives the right to join the others.
    files: Vec<File>,
    root: File,
}

impl Entry {
    /// For the container beneath the process `apptainer`. `None` while Apptainer is still setting it up. Blocks.
    pub(super) fn find(apptainer: Pid) -> Option<Self> {
        let own_depth = name_and_depth("self")?.1;
        let mut entry = None;
        for (pid, _) in processes::descendants(apptainer) {
            let pid = pid.as_raw_nonzero().to_string();
            // Apptainer's `starter` changes its name, or becomes the container's program, once the mounts are made.
            if name_and_depth(&pid).is_some_and(|(name, depth)| depth > own_depth && !name.starts_with("starter")) {
                match Self::of(&pid) {
                    Ok(Some(found)) => return Some(found),
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => entry = Some(Self::Separate),
                    _ => {}
                }
            }
        }
        entry
    }

    #[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
    fn of(pid: &str) -> io::Result<Option<Self>> {
        let open_unless_shared = |name: &str| {
            let file = File::open(format!("/proc/{pid}/{name}"))?;
            let (theirs, ours) = (file.metadata()?, fs::metadata(format!("/proc/self/{name}"))?);
            Ok::<_, io::Error>(((theirs.dev(), theirs.ino()) != (ours.dev(), ours.ino())).then_some(file))
        };
        let Some(root) = open_unless_shared("root")? else { return Ok(None) };
        let mut files = Vec::from_iter(open_unless_shared("ns/user")?);
        if files.is_empty() && !process::geteuid().is_root() {
            return Ok(Some(Self::Separate));
        }
        for name in ["ns/ipc", "ns/uts", "ns/pid", "ns/mnt"] {
            files.extend(open_unless_shared(name)?);
        }
        Ok(Some(Self::Join(Arc::new(Namespaces { files, root }))))
    }
}

/// A process's name, and in how many PID namespaces it has a number.
#[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
fn name_and_depth(pid: &str) -> Option<(String, usize)> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    Some((field("Name:")?.trim().into(), field("NSpid:")?.split_whitespace().count()))
}

/// A command that has joined a container.
pub(super) struct Joined {
    /// Has ended. It holds the pipes.
    pub(super) launcher: tokio::process::Child,
    pub(super) pid: Pid,
    /// Reaps the command even if it is dropped: a zombie would keep the container from ending.
    pub(super) exit: JoinHandle<io::Result<i32>>,
}

impl Namespaces {
    /// Only a new process can enter a PID namespace. So a launcher joins, makes the command as its sibling, and ends.
    pub(super) fn spawn(
        self: Arc<Self>,
        mut command: std::process::Command,
        working_dir: CString,
        tty: bool,
    ) -> io::Result<Joined> {
        let ((mut from_launcher, to_agent), child_signals) = (io::pipe()?, signal(SignalKind::child())?);
        let enter = move || {
            for file in &self.files {
                move_into_link_name_space(file.as_fd(), None)?;
            }
            process::fchdir(&self.root)?;
            process::chroot(c".")?;
            process::chdir(working_dir.as_c_str())?;
            set_no_new_privs(true)?;
            // Until its exec the command has the agent's memory and files, which the container must not open.
            process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            let (flags, null) = (libc::c_long::from(libc::CLONE_PARENT | libc::SIGCHLD), std::ptr::null_mut::<u8>());
            #[expect(unsafe_code)]
            // SAFETY: with no stack and no shared memory, clone is a fork, and this process has one thread. The write
            // is of a live array to an open pipe.
            unsafe {
                match libc::syscall(libc::SYS_clone, flags, null, null, null, null) {
                    -1 => Err(io::Error::last_os_error()),
                    0 => become_session_leader(tty),
                    pid => {
                        let bytes = (pid as i32).to_ne_bytes();
                        libc::write(to_agent.as_raw_fd(), bytes.as_ptr().cast(), bytes.len());
                        libc::_exit(0)
                    }
                }
            }
        };
        #[expect(unsafe_code)]
        // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
        unsafe {
            command.pre_exec(enter);
        }
        // The command is dropped here, and with it this process's end of the pipe, so the read cannot wait.
        let launcher = tokio::process::Command::from(command).spawn();
        let mut bytes = [0; 4];
        let pid = from_launcher.read_exact(&mut bytes).ok().and_then(|()| Pid::from_raw(i32::from_ne_bytes(bytes)));
        let reaped = pid.map(|pid| (pid, tokio::spawn(reap(pid, child_signals))));
        let (launcher, (pid, exit)) = (launcher?, reaped.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(Joined { launcher, pid, exit })
    }
}

async fn reap(pid: Pid, mut child_signals: tokio::signal::unix::Signal) -> io::Result<i32> {
    loop {
        if let Some((_, status)) = process::waitpid(Some(pid), WaitOptions::NOHANG)? {
            return Ok(status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or_default()));
        }
        child_signals.recv().await.ok_or(io::ErrorKind::Interrupted)?;
    }
}
