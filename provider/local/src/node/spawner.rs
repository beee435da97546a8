//! The node's handle on the process that shims are forked from.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Error, Result};
use outrigger_fs::Context;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::Child;
use tokio::time::timeout;

use crate::linux::sys;
use crate::node::pod::{round_trip, unexpected};
use crate::protocol::wire::{self, Channel};
use crate::protocol::{Hello, Reply, Request, SPAWNER_NAME, SandboxConfig};

const OWN_PROGRAM: &str = "/proc/self/exe";
/// How long a new shim may take to answer.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The node's handle on the spawner, which is started at first need, and again if it has died or hangs.
#[derive(Default)]
pub(crate) struct Spawner(Mutex<Option<Arc<SpawnerProcess>>>);

struct SpawnerProcess {
    orders: Channel,
    /// Never waited for, so its pid names no other process or group until this is dropped.
    child: Child,
}

impl Spawner {
    /// Has a shim serve `listener`, and returns its answer to `Hello` on `channel`, which is connected to that.
    pub(crate) async fn spawn(&self, config: &SandboxConfig, listener: OwnedFd, channel: Channel) -> Result<Hello> {
        let mut spawner = self.running()?;
        let spawn = async {
            if spawner.orders.send(config, &[listener.as_fd()]).await.is_err() {
                self.kill(&spawner);
                spawner = self.running()?;
                spawner.orders.send(config, &[listener.as_fd()]).await?;
            }
            drop(listener);
            round_trip(channel, Request::Hello, &[]).await
        };
        let Ok(answer) = timeout(TIMEOUT, spawn).await else {
            self.kill(&spawner);
            return Err(Error::retry(format!(
                "the pod's shim did not start within {TIMEOUT:?}, so the spawner of shims is replaced"
            )));
        };
        match answer?.map(|answer| answer.reply) {
            Some(Reply::Hello(hello)) => Ok(hello),
            Some(other) => Err(unexpected(&other)),
            None => Err(Error::retry("the pod's shim ended as it started")),
        }
    }

    fn running(&self) -> io::Result<Arc<SpawnerProcess>> {
        let mut current = self.0.lock();
        match &*current {
            Some(spawner) => Ok(spawner.clone()),
            None => Ok(current.insert(Arc::new(start().context("cannot start the spawner of shims")?)).clone()),
        }
    }

    /// Kills a spawner, so that no order that it has taken is carried out later.
    ///
    /// A shim leaves the spawner's process group only after it has recorded its pid, by which its pod can kill it.
    fn kill(&self, spawner: &Arc<SpawnerProcess>) {
        self.0.lock().take_if(|current| Arc::ptr_eq(current, spawner));
        if let Some(pid) = spawner.child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            let _ = (kill_process(pid, Signal::KILL), kill_process_group(pid, Signal::KILL));
        }
    }
}

/// This program on a read-only mount, and that mount. A container can get at the file that it was forked from through
/// `/proc`, and could otherwise change it. Fails without root, and for a program that has been replaced.
#[expect(clippy::disallowed_methods, reason = "reading a link in /proc cannot block")]
fn read_only_program() -> io::Result<(OwnedFd, OwnedFd)> {
    let path = std::fs::read_link(OWN_PROGRAM)?;
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::NotFound)?;
    // Of the folder, not the file, so that process lists still show the program's name.
    let mount = open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    sys::restrict_mount(mount.as_fd(), libc::MOUNT_ATTR_RDONLY, false)?;
    let program = rustix::fs::openat(&mount, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let (found, own) = (rustix::fs::fstat(&program)?, rustix::fs::stat(OWN_PROGRAM)?);
    let is_own = (found.st_dev, found.st_ino) == (own.st_dev, own.st_ino);
    is_own.then_some((program, mount)).ok_or(io::ErrorKind::NotFound.into())
}

fn start() -> io::Result<SpawnerProcess> {
    let (ours, theirs) = wire::pair()?;
    let guarded = read_only_program();
    let program = guarded.as_ref().map_or(OWN_PROGRAM.into(), |(fd, _)| format!("/proc/self/fd/{}", fd.as_raw_fd()));
    let mut command = tokio::process::Command::new(program);
    command.arg0(SPAWNER_NAME).env_clear().current_dir("/").stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    Ok(SpawnerProcess { orders: Channel::new(ours)?, child: command.spawn()? })
}
