//! Carries a command's streams, or a TCP connection, between the node and an agent.
//!
//! The node sends a [`Call`] and is answered with the streams that are open. Then it sends input and terminal sizes,
//! and receives output and at last the exit code.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Sink, SinkExt, Stream, StreamExt};
use outrigger_contract::{
    Access, AttemptId, Connection, Error, PodUid, Process, Reader, Result, Streams, TerminalSize, Writer,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::frames::{self, Channel, Frame, PIPE_BYTES, kind};

/// What the bridge prints once it has connected to the agent. The session begins after that line.
pub(crate) const BRIDGE_GREETING: &str = "outrigger-bridge";

/// What a session is for.
#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Exec {
        attempt: AttemptId,
        command: Vec<String>,
        streams: Streams,
    },
    Attach {
        attempt: AttemptId,
        streams: Streams,
    },
    Dial {
        host: Option<String>,
        port: u16,
    },
    /// A connection that carries the job's [`tunnel`](super::tunnel).
    Tunnel,
}

/// How long the last input of an attach has to reach the agent.
const INPUT_DELIVERY: Duration = Duration::from_secs(10);

/// What `reader` gives, and then the empty frame that closes the stream.
fn read_frames(kind: u8, reader: Option<Reader>) -> BoxStream<'static, Result<Frame>> {
    let step = move |reader: Option<Reader>| async move {
        let (mut reader, mut buffer) = (reader?, BytesMut::with_capacity(PIPE_BYTES));
        let is_open = reader.read_buf(&mut buffer).await.is_ok_and(|count| count > 0);
        Some((Ok((kind, buffer.freeze())), is_open.then_some(reader)))
    };
    stream::unfold(reader, step).boxed()
}

/// Passes a frame's payload on. What nobody reads any more is dropped.
async fn write_payload(writer: &mut Option<Writer>, payload: Bytes) {
    let Some(open) = writer else { return };
    if payload.is_empty() || open.write_all(&payload).await.is_err() || open.flush().await.is_err() {
        let _ = open.shutdown().await;
        *writer = None;
    }
}

fn pipe(wanted: bool) -> (Option<Reader>, Option<Writer>) {
    let ends = wanted.then(|| tokio::io::duplex(PIPE_BYTES));
    ends.map(|(reader, writer)| (Box::new(reader) as Reader, Box::new(writer) as Writer)).unzip()
}

/// The node's side: sends `call`, and returns the process that the agent runs for it.
pub(crate) async fn open(mut channel: Channel, call: &Call) -> Result<Process> {
    frames::send(&mut channel, call).await?;
    let streams: Streams = frames::receive_result(&mut channel).await?;
    let ((input, stdin), (stdout, mut output), (stderr, mut errors)) =
        (pipe(streams.stdin), pipe(streams.stdout), pipe(streams.stderr));
    let (resize, sizes) = watch::channel(None::<TerminalSize>);
    let sizes = stream::unfold(sizes, async |mut sizes| {
        sizes.changed().await.ok()?;
        let size = (*sizes.borrow_and_update())?;
        Some((frames::message(&size), sizes))
    });
    let (mut sink, mut incoming) = channel.split();
    let send_input = async move {
        // If the connection breaks, the receiving half returns the error.
        let _ = send_all(&mut sink, stream::select(read_frames(kind::STDIN, input), sizes.boxed())).await;
        std::future::pending().await
    };
    // An attach is dropped as soon as its input has ended, and that input must still arrive.
    let send_input =
        if matches!(call, Call::Attach { .. }) { outlasting_drop(send_input).boxed() } else { send_input.boxed() };
    let forward_output = async move {
        loop {
            match frames::next(&mut incoming).await? {
                (kind::STDOUT, payload) => write_payload(&mut output, payload).await,
                (kind::STDERR, payload) => write_payload(&mut errors, payload).await,
                (_, exit) => return frames::parse::<Result<i32>>(&exit)?,
            }
        }
    };
    let mut process = Process::new(async move {
        tokio::select! {
            exit = forward_output => exit,
            never = send_input => never,
        }
    });
    (process.stdin, process.stdout, process.stderr) = (stdin, stdout, stderr);
    process.resize = streams.tty.then(|| Box::new(move |size| _ = resize.send(Some(size))) as _);
    Ok(process)
}

/// Starts `work`, which goes on for [`INPUT_DELIVERY`] after the returned future is dropped.
fn outlasting_drop(work: impl Future<Output = Result<i32>> + Send + 'static) -> impl Future<Output = Result<i32>> {
    let (mut sender, outcome) = oneshot::channel();
    tokio::spawn(async move {
        tokio::select! {
            outcome = work => drop(sender.send(outcome)),
            () = sender.closed().then(|()| sleep(INPUT_DELIVERY)) => {}
        }
    });
    outcome.map(|outcome| outcome.map_err(frames::connection_error)?)
}

async fn send_all(
    sink: &mut (impl Sink<Frame, Error = io::Error> + Unpin),
    mut frames: impl Stream<Item = Result<Frame>> + Unpin,
) -> Result<()> {
    while let Some(frame) = frames.next().await {
        sink.send(frame?).await.map_err(frames::connection_error)?;
    }
    Ok(())
}

/// The reading half of a connection, which ends the session when it is dropped.
struct SessionReader {
    reader: Reader,
    _session: AbortOnDropHandle<Result<i32>>,
}

impl AsyncRead for SessionReader {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, buffer)
    }
}

/// The connection behind the session of a [`Call::Dial`] or a [`Call::Tunnel`].
pub(crate) fn connection(process: Process) -> Result<Box<dyn Connection>> {
    let (reader, writer) =
        process.stdout.zip(process.stdin).ok_or_else(|| frames::connection_error("the agent opened nothing"))?;
    let reader = SessionReader { reader, _session: AbortOnDropHandle::new(tokio::spawn(process.exit)) };
    Ok(Box::new(tokio::io::join(reader, writer)))
}

/// The agent's side of such a session.
pub(crate) fn as_process(connection: impl Connection + 'static) -> Process {
    let (reader, writer) = tokio::io::split(connection);
    // A half-closed connection lives on, so it is the node that ends this session.
    let mut process = Process::new(std::future::pending());
    process.stdout = Some(Box::new(reader));
    process.stdin = Some(Box::new(writer));
    process
}

pub(crate) async fn start_call(access: &dyn Access, uid: &PodUid, call: Call) -> Result<Process> {
    match call {
        Call::Exec { attempt, command, streams } => access.exec(uid, &attempt, &command, streams).await,
        Call::Attach { attempt, streams } => access.attach(uid, &attempt, streams).await,
        Call::Dial { host, port } => access.dial(uid, host.as_deref(), port).await.map(as_process),
        Call::Tunnel => Err(Error::unsupported("a tunnel within a tunnel")),
    }
}

/// The agent's side: answers a call with what it has `started`, and serves that until it ends.
pub(crate) async fn serve(channel: &mut Channel, started: Result<Process>) -> Result<()> {
    let streams = started.as_ref().map(|process| Streams {
        stdin: process.stdin.is_some(),
        stdout: process.stdout.is_some(),
        stderr: process.stderr.is_some(),
        tty: process.resize.is_some(),
    });
    frames::send(channel, &streams).await?;
    let Process { mut stdin, stdout, stderr, resize, exit, .. } = started?;
    let (mut sink, mut incoming) = channel.split();
    let forward_input = async move {
        loop {
            match frames::next(&mut incoming).await? {
                (kind::STDIN, payload) => write_payload(&mut stdin, payload).await,
                (_, size) => resize.iter().zip(frames::parse(&size)).for_each(|(resize, size)| resize(size)),
            }
        }
    };
    let forward_output = async move {
        let output = stream::select(read_frames(kind::STDOUT, stdout), read_frames(kind::STDERR, stderr));
        let ((), exit) = tokio::try_join!(send_all(&mut sink, output), async { Ok(exit.await) })?;
        sink.send(frames::message(&exit)?).await.map_err(frames::connection_error)
    };
    tokio::select! {
        ended = forward_output => ended,
        ended = forward_input => ended,
    }
}
