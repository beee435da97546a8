//! Ending a pod's sandbox, and freeing all that it holds.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use outrigger_contract::{Error, PodRef, Result};
use outrigger_fs::blocking;
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::Interest;
use tokio::time::{sleep, timeout};

use crate::linux::{paths, procfs, sys};
use crate::node::pod::{Pod, unexpected};
use crate::protocol::records::PodDir;
use crate::protocol::{Reply, Request};

/// How long killed processes may take to end before the attempt to clean up is given up, to be made again.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a shim may take to answer before it is killed, when the pod is to go anyway. A stopped one is continued first.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a pod's end waits for the CNI plugins to release its address.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RELEASE_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RELEASE_RETRY: Duration = Duration::from_secs(300);

/// What becomes of the containers that still run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shutdown {
    /// The shim kills them and records that.
    Orderly,
    /// They die with the shim, and their outcomes are unknown.
    Lost,
    /// As `Orderly`, but the pod's records are about to go, so an exit that cannot be recorded is no obstacle.
    ForRemoval,
}

impl Pod {
    /// Whether anything may be left of an earlier sandbox. Blocks.
    #[expect(clippy::disallowed_methods, reason = "called through `blocking`")]
    pub(crate) fn has_traces(&self) -> io::Result<bool> {
        let cgroup = self.node.cgroup_of(&self.uid);
        let has_cgroup = || cgroup.iter().flat_map(|cgroup| &cgroup.0).any(|hierarchy| hierarchy.dir.exists());
        Ok(self.dir.0.try_exists()? || self.dir.backup().try_exists()? || has_cgroup())
    }

    /// Kills the shim and all else that runs of the pod, and waits until it is gone. The caller holds `shim_lock`.
    pub(super) async fn kill_processes(&self) -> Result<()> {
        let (shims, record) = self.with_dir(|dir| Ok((dir.open_shims()?, dir.read_record()))).await?;
        for pidfd in shims {
            let _ = pidfd_send_signal(&pidfd, Signal::KILL);
            // The first process of a PID namespace ends only after all the others.
            let pidfd = sys::register(pidfd, Interest::READABLE)?;
            let stuck = |_| Error::retry("the pod's processes were killed and have not ended");
            drop(timeout(KILL_TIMEOUT, pidfd.readable()).await.map_err(stuck)??);
        }
        let recorded = record?.and_then(|record| record.cgroup);
        let Some(cgroup) = recorded.or_else(|| self.node.cgroup_of(&self.uid)) else { return Ok(()) };
        blocking(move || Ok(cgroup.destroy_pod(KILL_TIMEOUT)?)).await
    }

    /// Records the exits that only the shim knows, as a shim of release 0.1 does on a full disk.
    ///
    /// If that fails, the shim must live on, so the containers that still run are killed one by one.
    #[expect(clippy::disallowed_methods, reason = "`with_dir` runs it on a blocking thread")]
    async fn save_exits(&self) -> Result<()> {
        let (mut running, mut saved) = (Vec::new(), Ok(()));
        for id in self.with_dir(PodDir::attempts_without_exit).await? {
            let inspect = self.ask(Request::Inspect { attempt: id.clone() }, &[]);
            let Ok(answer) = timeout(SHUTDOWN_TIMEOUT, inspect).await else { break };
            match answer?.map(|answer| answer.reply) {
                Some(Reply::Ended(exit)) => {
                    saved = saved.and(self.with_dir(move |dir| dir.attempt(&id).end(&exit)?.sync_all()).await);
                }
                Some(Reply::Running) => running.push(id),
                Some(Reply::Absent) | None => {}
                Some(other) => return Err(unexpected(&other)),
            }
        }
        let Err(error) = saved else { return Ok(()) };
        for attempt in running {
            self.ask(Request::Signal { attempt, kill: true }, &[]).await?;
        }
        Err(Error::retry(format!("the pod's shim is kept, since it alone knows an exit: {error}")).with_source(error))
    }

    /// Ends the sandbox's processes, and returns its network namespace if it had any. The caller holds `shim_lock`.
    ///
    /// Held open, the namespace outlasts the containers, which must be dead before their address is given away.
    pub(super) async fn shut_down(&self, how: Shutdown) -> Result<Option<File>> {
        let hello = timeout(SHUTDOWN_TIMEOUT, self.hello()).await.ok().and_then(Result::ok).flatten();
        let network = hello.as_ref().and_then(|hello| procfs::network_namespace(hello.pid).ok());
        if hello.is_some() && how != Shutdown::ForRemoval {
            self.save_exits().await?;
        }
        if hello.is_some() && how != Shutdown::Lost {
            let _ = timeout(SHUTDOWN_TIMEOUT, self.ask(Request::Shutdown, &[])).await;
        }
        self.kill_processes().await?;
        self.cluster_network.lock().take();
        Ok(network)
    }

    /// Frees the address of a sandbox that has been shut down, if it has one. The caller holds `shim_lock`.
    pub(super) async fn release_address(&self, network: Option<File>) -> Result<()> {
        let Some(record) = self.with_dir(PodDir::find_network).await? else { return Ok(()) };
        let path = network.as_ref().map(paths::public_path_of);
        // Plugins know a pod by its UID.
        let pod = PodRef { uid: self.uid.clone(), namespace: "unknown".into(), name: self.uid.as_str().into() };
        let node = self.node.clone();
        blocking(move || node.cni()).await?.del(&pod, &record, path.as_deref()).await?;
        Ok(self.with_dir(PodDir::forget_network).await?)
    }

    /// Ends a sandbox that has lost some of its files, and returns the error that makes the engine ask for another.
    pub(super) async fn abandon_sandbox(&self) -> Error {
        tracing::warn!(path = %self.dir.0.display(), "files of a pod have been deleted, so its sandbox is given up");
        let _guard = self.shim_lock.lock().await;
        self.shut_down(Shutdown::Lost).await.err().unwrap_or_else(|| Error::not_found("the pod's folder was deleted"))
    }

    /// Frees everything but the logs and the records. With `all`, those too.
    pub(crate) async fn destroy(self: &Arc<Self>, all: bool) -> Result<()> {
        self.destroying.notify_waiters();
        let _guard = self.shim_lock.lock().await;
        let network = self.shut_down(if all { Shutdown::ForRemoval } else { Shutdown::Orderly }).await?;
        let late =
            |_| Err(Error::retry(format!("the CNI plugins took over {RELEASE_TIMEOUT:?} to release the address")));
        let released = timeout(RELEASE_TIMEOUT, self.release_address(network)).await.unwrap_or_else(late);
        let pod = self.clone();
        blocking(move || -> Result<()> {
            let Self { node, uid, dir, .. } = &*pod;
            node.devices.release(uid);
            node.images.release(uid)?;
            let layers = dir.attempts()?.into_iter().map(|id| dir.attempt(&id).layer());
            let folders: Vec<PathBuf> = layers.chain([dir.scratch()]).collect();
            folders.iter().try_for_each(|folder| outrigger_fs::remove_tree(folder))?;
            if all { Ok(dir.remove_all_but_network()?) } else { Ok(()) }
        })
        .await?;
        if released.is_err() && !self.is_releasing.swap(true, Ordering::Relaxed) {
            tokio::spawn(self.clone().keep_releasing_address());
        }
        if all { Ok(()) } else { released }
    }

    /// Goes on after the pod has ended. If the node restarts first, the record is found when the pod is removed.
    async fn keep_releasing_address(self: Arc<Self>) {
        let mut delay = FIRST_RELEASE_RETRY;
        loop {
            sleep(delay).await;
            let destroying = self.destroying.notified();
            let _guard = self.shim_lock.lock().await;
            let release = async {
                // A pod with a new sandbox has released its old address, and the record is about its new one.
                if self.hello().await?.is_none() {
                    self.release_address(None).await?;
                    if self.with_dir(PodDir::read_record).await?.is_none() {
                        self.with_dir(PodDir::remove_all_but_network).await?;
                    }
                }
                Ok::<_, Error>(())
            };
            let released = tokio::select! {
                released = release => released,
                () = destroying => continue,
            };
            let Err(error) = released else { return self.is_releasing.store(false, Ordering::Relaxed) };
            tracing::warn!(k8s.pod.uid = %self.uid, %error, "an ended pod's address is not released yet");
            delay = LONGEST_RELEASE_RETRY.min(delay * 2);
        }
    }
}
