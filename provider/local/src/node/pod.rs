//! The node's side of one pod: talking to its shim, and reading its records.
//!
//! The node keeps nothing of a pod in memory that it could not find again, so adoption is no special case.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use outrigger_contract::{Attempt, AttemptId, Error, Exit, PodUid, Result};
use outrigger_fs::blocking;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use rustix::process::{Signal, pidfd_send_signal};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::linux::paths;
use crate::node::backend::Node;
use crate::node::cluster_network::ClusterNetwork;
use crate::node::shared_network::SharedNetwork;
use crate::protocol::records::PodDir;
use crate::protocol::wire::{self, Channel};
use crate::protocol::{Envelope, Hello, Reply, Request, VERSION};

/// A shim that takes longer than this to answer gets SIGCONT, in case it has been stopped.
const CONTINUE_AFTER: Duration = Duration::from_secs(5);
/// The shim itself gives up on a launch after 120 s.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(130);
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
    /// Interrupts those who hold `shim_lock` while they wait for a CNI plugin or for an old shim.
    pub(crate) destroying: Notify,
    /// Whether a task is trying to release the address of this pod, which has ended.
    pub(crate) is_releasing: AtomicBool,
    /// Set with the sandbox, where the node's pods share the machine's network.
    pub(crate) shared_network: OnceLock<SharedNetwork>,
    /// Set while it has a sandbox under `network: cluster`.
    pub(super) cluster_network: parking_lot::Mutex<Option<Arc<ClusterNetwork>>>,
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

/// Continues a pod's shim, in case it has been stopped. Blocks.
pub(crate) fn continue_shim(dir: &PodDir) -> io::Result<()> {
    dir.open_shims()?.iter().try_for_each(|pidfd| Ok(pidfd_send_signal(pidfd, Signal::CONT)?))
}

/// Runs `act` on the address of the socket in `folder`. That goes through a descriptor, since it may have only 107 bytes.
fn at_socket(
    folder: &Path,
    act: impl FnOnce(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<OwnedFd> {
    let (folder, socket) = (paths::handle(folder)?, wire::socket()?);
    act(&socket, &SocketAddrUnix::new(paths::path_of(&folder).join(PodDir::SOCKET))?)?;
    Ok(socket)
}

impl Pod {
    pub(crate) fn new(node: Arc<Node>, uid: PodUid, dir: PodDir) -> Self {
        let (shim_lock, destroying, is_releasing, shared_network, cluster_network) = Default::default();
        Self { node, uid, dir, shim_lock, destroying, is_releasing, shared_network, cluster_network }
    }

    pub(crate) fn expect_listeners(&self) {
        self.cluster_network.lock().iter().for_each(|network| network.expect_listeners());
    }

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

    /// The node binds the socket for a shim yet to be forked, so a refused connection means none now or later.
    #[expect(clippy::disallowed_methods, reason = "called through `blocking`")]
    pub(crate) fn listen(&self) -> io::Result<OwnedFd> {
        for folder in self.dir.both() {
            outrigger_fs::unless_missing(std::fs::remove_file(folder.join(PodDir::SOCKET)))?;
        }
        let listener = at_socket(&self.dir.backup(), |socket, address| {
            rustix::net::bind(socket, address).and_then(|()| rustix::net::listen(socket, BACKLOG))
        })?;
        // The first name is enough.
        let _ = std::fs::hard_link(self.dir.backup().join(PodDir::SOCKET), self.dir.0.join(PodDir::SOCKET));
        Ok(listener)
    }

    pub(crate) fn connect(&self) -> io::Result<Option<Channel>> {
        for folder in self.dir.both() {
            match at_socket(&folder, |socket, address| rustix::net::connect(socket, address)) {
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {}
                other => return Channel::new(other?).map(Some),
            }
        }
        Ok(None)
    }

    /// `None` means that there is no shim. Only `Wait` has no deadline.
    pub(crate) async fn ask(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<Option<Answer>> {
        let Some(channel) = self.connect()? else { return Ok(None) };
        if matches!(request, Request::Wait { .. }) {
            return Ok(round_trip(channel, request, fds).await?);
        }
        // Boxed, so that the timer takes no room in the `Wait` of every running container.
        Box::pin(async {
            tokio::select! {
                biased;
                answer = round_trip(channel, request, fds) => Ok(answer?),
                error = self.watch_slow_shim() => Err(error),
            }
        })
        .await
    }

    /// Continues a shim that does not answer, since killing it would lose its containers. Returns at the deadline.
    async fn watch_slow_shim(&self) -> Error {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        while Instant::now() < deadline {
            sleep(CONTINUE_AFTER).await;
            let _ = self.with_dir(continue_shim).await;
        }
        Error::retry(format!("the pod's shim gave no answer within {ANSWER_TIMEOUT:?}: delete the pod if this lasts"))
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
                None => Box::pin(self.kill_processes()).await?,
                Some(Reply::Absent) => {}
                Some(_) => return Err(Error::retry("the connection to the pod's shim was broken")),
            }
        }
        blocking(move || {
            // A shim without its socket may have recorded the end meanwhile.
            if let Some(exit) = dir.exit()? {
                return Ok(Some(exit));
            }
            let mut unknown = Exit::unknown(
                "The container's end was not recorded: its shim was killed, its files were deleted, or the machine restarted",
            );
            unknown.started_at = dir.begun()?.then(|| dir.intent()).transpose()?.map(|intent| intent.at);
            Ok(Some(unknown))
        })
        .await
    }

    pub(crate) async fn wait(&self, id: &AttemptId) -> Result<Exit> {
        self.exit(id, true).await?.ok_or_else(|| unexpected(&Reply::Running))
    }

    pub(crate) async fn attempts(&self) -> Result<Vec<Attempt>> {
        let sandbox = self.hello().await?.filter(|hello| hello.ips.is_some()).map(|hello| hello.id);
        let mut attempts = Vec::new();
        for id in self.with_dir(PodDir::attempts_by_age).await?.0 {
            let (exit, dir) = (self.exit(&id, false).await?, self.dir.attempt(&id));
            // A launch that was under way may have taken its intent back.
            let Some(intent) = blocking(move || dir.begun()?.then(|| dir.intent()).transpose()).await? else {
                continue;
            };
            let mut attempt = Attempt::new(id, intent.image, intent.image_id, intent.at);
            attempt.sandbox_gone = exit.is_some() && sandbox != Some(intent.sandbox);
            attempt.exit = exit;
            attempts.push(attempt);
        }
        Ok(attempts)
    }
}
