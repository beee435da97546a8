//! The node's handle on the process that shims are forked from.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Error, Result};
use outrigger_fs::Context;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::Child;
use tokio::time::timeout;

use crate::node::pod::{round_trip, unexpected};
use crate::protocol::wire::{self, Channel};
use crate::protocol::{Hello, OWN_PROGRAM, Reply, Request, SPAWNER_NAME, SandboxConfig};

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

fn start() -> io::Result<SpawnerProcess> {
    let (ours, theirs) = wire::pair()?;
    let mut command = tokio::process::Command::new(OWN_PROGRAM);
    command.arg0(SPAWNER_NAME).env_clear().current_dir("/").stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    Ok(SpawnerProcess { orders: Channel::new(ours)?, child: command.spawn()? })
}
