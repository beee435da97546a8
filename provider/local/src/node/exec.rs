//! Exec and attach. The shim hands over descriptors, so the node talks to the process itself.

mod paced;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use outrigger_contract::{AttemptId, Error, Process, Result, Streams, TerminalSize};
use rustix::io::Errno;
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};

use self::paced::Paced;
use crate::linux::cpu_budget;
use crate::linux::sys::register;
use crate::node::pod::{Answer, Pod, sandbox_not_running, unexpected};
use crate::protocol::records::attempt_name;
use crate::protocol::wire;
use crate::protocol::{Reply, Request, StdioFds};

/// How long after a command's end its output stays open for the background processes that it has left.
const LINGER: Duration = Duration::from_secs(1);
/// After that their output is discarded, for so many streams on the node and at this pace.
const MAX_DISCARDED_STREAMS: usize = 256;
const DISCARD_BYTES: usize = 1 << 16;
const DISCARD_PAUSE: Duration = Duration::from_millis(20);

pub(crate) async fn exec(pod: &Pod, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
    let request = Request::Exec { attempt: attempt.clone(), streams };
    let mut process = join(pod.ask(request, &[wire::pack(&command)?.as_fd()]).await?, streams, true)?;
    let cgroup = pod.node.cgroup_of(&pod.uid).map(|cgroup| cgroup.child(&attempt_name(attempt)));
    if let Some(millis) = cgroup.as_ref().and_then(cpu_budget::limit_of) {
        for stream in [&mut process.stdout, &mut process.stderr] {
            *stream = stream.take().map(|inner| Box::new(Paced::new(inner, millis)) as _);
        }
    }
    Ok(process)
}

pub(crate) async fn attach(pod: &Pod, attempt: &AttemptId, streams: Streams) -> Result<Process> {
    join(pod.ask(Request::Attach { attempt: attempt.clone(), streams }, &[]).await?, streams, false)
}

/// An attach has no process of its own, and the shim counts it as a client for as long as its output is open.
fn join(answer: Option<Answer>, streams: Streams, is_exec: bool) -> Result<Process> {
    let Answer { reply, fds, channel } = answer.ok_or_else(sandbox_not_running)?;
    let Reply::Joined(present) = reply else { return Err(unexpected(&reply)) };
    let StdioFds { stdin, mut stdout, stderr, terminal } = StdioFds::take(present, &mut fds.into_iter());
    if streams.stdout && stdout.is_none() {
        stdout = terminal.as_ref().map(OwnedFd::try_clone).transpose()?;
    }
    let (running, ended) = watch::channel(());
    // Closing a command's terminal would hang it up, so that is held until its end whatever the caller drops.
    let held = terminal.as_ref().map(OwnedFd::try_clone).transpose()?;
    let mut process = Process::new(async move {
        let _held = (running, held);
        match channel.receive().await?.map(|(reply, _)| reply) {
            Some(Reply::Exited(code)) => Ok(code),
            Some(Reply::Ended(exit)) => Ok(exit.code),
            Some(other) => Err(unexpected(&other)),
            None => Err(Error::retry("the pod's sandbox ended while the command ran")),
        }
    });
    let reader = |fd| Ok::<_, io::Error>(Box::new(Output::new(fd, ended.clone(), is_exec)?) as _);
    process.stdout = stdout.map(reader).transpose()?;
    process.stderr = stderr.map(reader).transpose()?;
    process.stdin =
        stdin.map(|fd| register(fd, Interest::WRITABLE)).transpose()?.map(|fd| Box::new(Input(Some(fd))) as _);
    process.resize = terminal.map(|terminal| {
        Box::new(move |size: TerminalSize| {
            let _ = tcsetwinsize(
                &terminal,
                Winsize { ws_row: size.height, ws_col: size.width, ws_xpixel: 0, ws_ypixel: 0 },
            );
        }) as _
    });
    Ok(process)
}

/// A pipe or a terminal.
struct Output {
    fd: AsyncFd<OwnedFd>,
    must_discard: bool,
    lingered: Fuse<BoxFuture<'static, ()>>,
    late_bytes: usize,
}

impl Output {
    fn new(fd: OwnedFd, mut ended: watch::Receiver<()>, must_discard: bool) -> io::Result<Self> {
        let lingered = async move {
            let _ = ended.changed().await;
            tokio::time::sleep(LINGER).await;
        };
        Ok(Self {
            fd: register(fd, Interest::READABLE)?,
            must_discard,
            lingered: lingered.boxed().fuse(),
            late_bytes: 0,
        })
    }
}

impl AsyncRead for Output {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let last_call = self.lingered.is_terminated() || self.lingered.poll_unpin(cx).is_ready();
        // The command itself cannot have left more than a full pipe. The rest is from children that outlive it.
        const LARGEST_PIPE: usize = 1 << 20;
        let Self { fd, late_bytes, must_discard, .. } = &mut *self;
        if *late_bytes >= LARGEST_PIPE {
            return Poll::Ready(Ok(()));
        }
        loop {
            let readiness = if last_call { None } else { Some(ready!(fd.poll_read_ready(cx))?) };
            match (rustix::io::read(&*fd, buffer.initialize_unfilled()), readiness) {
                (Ok(length), _) => {
                    *late_bytes += if last_call { length } else { 0 };
                    *must_discard &= length > 0 || buffer.remaining() == 0;
                    buffer.advance(length);
                }
                (Err(Errno::AGAIN), Some(mut readiness)) => {
                    readiness.clear_ready();
                    continue;
                }
                // A terminal ends with EIO.
                (Err(Errno::AGAIN | Errno::IO), _) => {}
                (Err(error), _) => return Poll::Ready(Err(error.into())),
            }
            return Poll::Ready(Ok(()));
        }
    }
}

impl Drop for Output {
    /// A process that the command has left in the background would die of SIGPIPE once nobody reads its output.
    fn drop(&mut self) {
        static DISCARDING: Semaphore = Semaphore::const_new(MAX_DISCARDED_STREAMS);
        if self.must_discard
            && !rustix::termios::isatty(&self.fd)
            && let (Ok(runtime), Ok(permit), Ok(fd)) =
                (Handle::try_current(), DISCARDING.try_acquire(), self.fd.get_ref().try_clone())
        {
            runtime.spawn(discard(fd).map(|_| drop(permit)));
        }
    }
}

async fn discard(fd: OwnedFd) -> io::Result<()> {
    let fd = register(fd, Interest::READABLE)?;
    let read = |fd: &OwnedFd| Ok(rustix::io::read(fd, &mut [0; DISCARD_BYTES])?);
    while fd.async_io(Interest::READABLE, read).await? > 0 {
        tokio::time::sleep(DISCARD_PAUSE).await;
    }
    Ok(())
}

struct Input(Option<AsyncFd<OwnedFd>>);

impl AsyncWrite for Input {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let fd = self.0.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        loop {
            let mut readiness = ready!(fd.poll_write_ready(cx))?;
            // A terminal that has been hung up stays ready for ever, and takes nothing.
            if readiness.ready().is_write_closed() {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            if let Ok(written) = readiness.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                return Poll::Ready(written);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0 = None;
        Poll::Ready(Ok(()))
    }
}
