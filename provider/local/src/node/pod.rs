//! The node's side of one pod: talking to its shim, reading its records, and cleaning up after both.
//!
//! The node keeps nothing of a pod in memory that it could not find again, so adoption is no special case.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use outrigger_contract::{Attempt, AttemptId, Error, Exit, PodRef, PodUid, Result};
use outrigger_fs::blocking;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use tokio::io::Interest;

use tokio::time::timeout;

use crate::linux::paths;
use crate::linux::procfs::ProcessIdentity;
use crate::linux::sys;
use crate::node::backend::Node;
use crate::node::shared_network::SharedNetwork;
use crate::protocol::records::{self, PodDir, PodRecord};
use crate::protocol::wire::{self, Channel};
use crate::protocol::{Envelope, Hello, Reply, Request, VERSION};

/// How long killed processes may take to end before the attempt to clean up is given up, to be made again.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a shim may take to answer before it is killed, when the pod is to go anyway.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const BACKLOG: i32 = 1024;

/// A reply, its descriptors, and the connection, on which more may follow.
pub(crate) struct Answer {
    pub(crate) reply: Reply,
    pub(crate) fds: Vec<OwnedFd>,
    pub(crate) channel: Channel,
}

pub(crate) struct Pod {
    pub(crate) node: Arc<Node>,
    pub(crate) uid: PodUid,
    pub(crate) dir: PodDir,
    /// Held while a shim is started or killed, so that cleaning up after a dead shim never kills the next one.
    pub(crate) shim_lock: tokio::sync::Mutex<()>,
    /// Set with the sandbox, where the node's pods share the machine's network.
    pub(crate) shared_network: OnceLock<SharedNetwork>,
}

pub(crate) fn unexpected(reply: &Reply) -> Error {
    match reply {
        Reply::Failed(failure) => Error::retry(failure.message.as_str()),
        Reply::Absent => Error::not_found("the container is not running"),
        other => Error::retry(format!("the pod's shim gave an unexpected answer: {other:?}")),
    }
}

pub(crate) fn sandbox_not_running() -> Error {
    Error::not_found("the pod's sandbox is not running")
}

/// Sends a request and waits for the first reply. `None` means that the shim has ended.
pub(crate) async fn round_trip(
    channel: Channel,
    request: Request,
    fds: &[BorrowedFd<'_>],
) -> io::Result<Option<Answer>> {
    match channel.send(&Envelope { version: VERSION, request }, fds).await {
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::PIPE | Errno::CONNRESET)) => return Ok(None),
        other => other?,
    }
    Ok(channel.receive().await?.map(|(reply, fds)| Answer { reply, fds, channel }))
}

impl Pod {
    /// Works on the pod's folder off the async threads.
    pub(crate) async fn with_dir<T: Send + 'static>(
        &self,
        work: impl FnOnce(&PodDir) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let dir = self.dir.clone();
        blocking(move || work(&dir)).await
    }

    /// Whether the attempt was begun, and so may never start again.
    pub(crate) async fn spent(&self, id: &AttemptId) -> io::Result<bool> {
        let id = id.clone();
        self.with_dir(move |dir| dir.spent(&id)).await
    }

    pub(crate) async fn intent(&self, id: &AttemptId) -> io::Result<records::Intent> {
        let dir = self.dir.attempt(id);
        blocking(move || dir.intent()).await
    }

    /// Runs `act` on the socket's address, which goes through a descriptor since a path may have only 107 bytes.
    fn at_socket(&self, act: impl FnOnce(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>) -> io::Result<OwnedFd> {
        let (dir, socket) = (paths::handle(&self.dir.0)?, wire::socket()?);
        act(&socket, &SocketAddrUnix::new(paths::path_of(&dir).join(PodDir::SOCKET))?)?;
        Ok(socket)
    }

    /// The node binds the socket for a shim yet to be forked, so a refused connection means none now or later.
    #[expect(clippy::disallowed_methods, reason = "called through `blocking`")]
    pub(crate) fn listen(&self) -> io::Result<OwnedFd> {
        outrigger_fs::unless_missing(std::fs::remove_file(self.dir.0.join(PodDir::SOCKET)))?;
        self.at_socket(|socket, address| {
            rustix::net::bind(socket, address).and_then(|()| rustix::net::listen(socket, BACKLOG))
        })
    }

    pub(crate) fn connect(&self) -> io::Result<Option<Channel>> {
        match self.at_socket(|socket, address| rustix::net::connect(socket, address)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                Ok(None)
            }
            other => Channel::new(other?).map(Some),
        }
    }

    /// `None` means that there is no shim.
    pub(crate) async fn ask(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<Option<Answer>> {
        let Some(channel) = self.connect()? else { return Ok(None) };
        Ok(round_trip(channel, request, fds).await?)
    }

    /// Asks for a descriptor.
    pub(crate) async fn fetch(&self, request: Request) -> Result<OwnedFd> {
        let mut answer = self.ask(request, &[]).await?.ok_or_else(sandbox_not_running)?;
        answer.fds.pop().ok_or_else(|| unexpected(&answer.reply))
    }

    pub(crate) async fn hello(&self) -> Result<Option<Hello>> {
        match self.ask(Request::Hello, &[]).await?.map(|answer| answer.reply) {
            None => Ok(None),
            Some(Reply::Hello(hello)) => Ok(Some(hello)),
            Some(other) => Err(unexpected(&other)),
        }
    }

    /// The attempt's end. Without `wait`, `None` while it runs.
    pub(crate) async fn exit(&self, id: &AttemptId, wait: bool) -> Result<Option<Exit>> {
        let attempt = id.clone();
        let request = if wait { Request::Wait { attempt } } else { Request::Inspect { attempt } };
        let reply = self.ask(request, &[]).await?.map(|answer| answer.reply);
        let shim_lives = match reply {
            Some(Reply::Running) => return Ok(None),
            Some(Reply::Ended(exit)) => return Ok(Some(exit)),
            Some(Reply::Absent) => true,
            Some(other) => return Err(unexpected(&other)),
            None => false,
        };
        let dir = self.dir.attempt(id);
        let records = dir.clone();
        if let Some(exit) = blocking(move || records.exit()).await? {
            return Ok(Some(exit));
        }
        if !shim_lives {
            // Say that the container is gone only once it is.
            let _guard = self.shim_lock.lock().await;
            match self.ask(Request::Inspect { attempt: id.clone() }, &[]).await?.map(|answer| answer.reply) {
                None => self.kill_processes().await?,
                Some(Reply::Absent) => {}
                Some(_) => return Err(Error::retry("the connection to the pod's shim was broken")),
            }
        }
        let mut unknown =
            Exit::unknown("The container's end was not recorded: its shim was killed, or the machine restarted");
        unknown.started_at =
            blocking(move || dir.begun()?.then(|| dir.intent()).transpose()).await?.map(|intent| intent.at);
        Ok(Some(unknown))
    }

    pub(crate) async fn wait(&self, id: &AttemptId) -> Result<Exit> {
        self.exit(id, true).await?.ok_or_else(|| unexpected(&Reply::Running))
    }

    pub(crate) async fn attempts(&self) -> Result<Vec<Attempt>> {
        let sandbox = self.hello().await?.filter(|hello| hello.ips.is_some()).map(|hello| hello.id);
        let mut attempts = Vec::new();
        for id in self.with_dir(PodDir::attempts_by_age).await?.0 {
            let (exit, intent) = (self.exit(&id, false).await?, self.intent(&id).await?);
            let mut attempt = Attempt::new(id, intent.image, intent.image_id, intent.at);
            attempt.sandbox_gone = exit.is_some() && sandbox != Some(intent.sandbox);
            attempt.exit = exit;
            attempts.push(attempt);
        }
        Ok(attempts)
    }

    /// Kills the shim and all else that runs of the pod, and waits until it is gone. The caller holds `shim_lock`.
    async fn kill_processes(&self) -> Result<()> {
        let read = |dir: &PodDir| {
            Ok((records::read::<ProcessIdentity>(&dir.shim())?, records::read::<PodRecord>(&dir.record())))
        };
        let (shim, record) = self.with_dir(read).await?;
        if let Some(pidfd) = shim.map(|shim| shim.open()).transpose()?.flatten() {
            let _ = rustix::process::pidfd_send_signal(&pidfd, rustix::process::Signal::KILL);
            // The first process of a PID namespace ends only after all the others.
            let pidfd = sys::register(pidfd, Interest::READABLE)?;
            let stuck = |_| Error::retry("the pod's processes were killed and have not ended");
            drop(timeout(KILL_TIMEOUT, pidfd.readable()).await.map_err(stuck)??);
        }
        let recorded = record?.and_then(|record| record.cgroup);
        let Some(cgroup) = recorded.or_else(|| self.node.cgroup_of(&self.uid)) else { return Ok(()) };
        blocking(move || Ok(cgroup.destroy_pod(KILL_TIMEOUT)?)).await
    }

    /// Ends the sandbox, if there is one, and frees its address. The caller holds `shim_lock`.
    pub(crate) async fn tear_down_sandbox(&self) -> Result<()> {
        if !tokio::fs::try_exists(&self.dir.0).await? {
            return Ok(());
        }
        let hello = timeout(SHUTDOWN_TIMEOUT, self.hello()).await.ok().and_then(Result::ok).flatten();
        // Held open, the namespace outlasts the containers, which must be dead before their address is given away.
        let network = hello.as_ref().and_then(|hello| crate::linux::procfs::network_namespace(hello.pid).ok());
        if hello.is_some() {
            let _ = timeout(SHUTDOWN_TIMEOUT, self.ask(Request::Shutdown, &[])).await;
        }
        self.kill_processes().await?;
        if tokio::fs::try_exists(self.dir.network()).await? {
            let path = network.as_ref().map(paths::public_path_of);
            // Plugins know a pod by its UID.
            let pod = PodRef { uid: self.uid.clone(), namespace: "unknown".into(), name: self.uid.as_str().into() };
            let node = self.node.clone();
            blocking(move || node.cni()).await?.del(&pod, &self.dir.network(), path.as_deref()).await?;
        }
        Ok(())
    }

    /// Frees everything but the logs and the records. With `all`, those too.
    pub(crate) async fn destroy(&self, all: bool) -> Result<()> {
        let _guard = self.shim_lock.lock().await;
        self.tear_down_sandbox().await?;
        let (node, uid, dir) = (self.node.clone(), self.uid.clone(), self.dir.clone());
        blocking(move || {
            node.images.release(&uid)?;
            let layers = dir.attempts()?.into_iter().map(|id| dir.attempt(&id).layer());
            let folders: Vec<PathBuf> = layers.chain([dir.scratch()]).chain(all.then(|| dir.0.clone())).collect();
            Ok(folders.iter().try_for_each(|folder| outrigger_fs::remove_tree(folder))?)
        })
        .await
    }
}
