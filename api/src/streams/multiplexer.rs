//! The channels of one upgraded connection, whichever transport carries them.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::maybe_done;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::limits;

/// The most that one chunk of data holds, in either direction.
pub(super) const CHUNK_BYTES: usize = 32 << 10;
/// Chunks that wait for one channel's reader.
const INPUT_CHUNKS: usize = 4;
/// Messages that wait for the socket.
pub(super) const OUTGOING_MESSAGES: usize = 8;
/// How long input that arrived before the client left may take to reach the pod.
const LAST_INPUT_TIME: Duration = Duration::from_secs(1);
/// How often a client is probed while its socket is not being read. Through the API server it takes some five probes to
/// learn that the client is gone.
const PROBE_PERIOD: Duration = Duration::from_secs(1);

/// What a transport is to send. A transport skips the messages that its protocol lacks.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outgoing {
    Accept(u32),
    Refuse(u32),
    Data(u32, Bytes),
    End(u32),
    Ping(u32),
    /// The server has nothing more to send.
    Close,
}

pub(super) struct Multiplexer {
    outgoing: mpsc::Sender<Outgoing>,
    channels: Mutex<HashMap<u32, Entry>>,
    last_active: Mutex<Instant>,
    closed: CancellationToken,
}

struct Entry {
    /// Gone once the client has ended its half.
    input: Option<mpsc::Sender<Bytes>>,
    was_reset: CancellationToken,
}

impl Multiplexer {
    pub(super) fn new() -> (Arc<Self>, mpsc::Receiver<Outgoing>) {
        let (outgoing, queue) = mpsc::channel(OUTGOING_MESSAGES);
        let last_active = Mutex::new(Instant::now());
        (Arc::new(Self { outgoing, channels: Mutex::default(), last_active, closed: CancellationToken::new() }), queue)
    }

    /// Runs `work` until the client leaves or falls silent.
    ///
    /// When the work is done the client closes first: closing a socket that has unread input resets it, which would
    /// destroy output that a slow reader has yet to get.
    pub(super) async fn run(
        &self,
        transport: impl Future<Output = io::Result<()>>,
        work: impl Future<Output = ()>,
        idle: Duration,
    ) {
        let mut work = pin!(maybe_done(work));
        let close_after_work = async {
            work.as_mut().await;
            self.send(Outgoing::Close).await;
            self.closed.cancelled().await;
        };
        tokio::select! {
            outcome = transport => outcome.unwrap_or_else(|error| debug!(%error, "a stream has broken")),
            () = self.idle_for(idle) => debug!("a stream is closed for being idle"),
            () = close_after_work => {}
        }
        self.close();
        let _ = timeout(LAST_INPUT_TIME, work).await;
    }

    /// Ends the connection without waiting for the client.
    pub(super) fn close(&self) {
        self.closed.cancel();
        self.channels.lock().clear();
    }

    async fn idle_for(&self, idle: Duration) {
        loop {
            let deadline = *self.last_active.lock() + idle;
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline).await;
        }
    }

    pub(super) fn note_activity(&self) {
        *self.last_active.lock() = Instant::now();
    }

    /// A new channel, unless `id` is taken or too many are open.
    pub(super) fn open(self: &Arc<Self>, id: u32) -> Option<Channel> {
        let mut channels = self.channels.lock();
        if channels.len() >= limits::STREAMS || channels.contains_key(&id) {
            return None;
        }
        let (sender, receiver) = mpsc::channel(INPUT_CHUNKS);
        let was_reset = self.closed.child_token();
        channels.insert(id, Entry { input: Some(sender), was_reset: was_reset.clone() });
        Some(Channel { input: Input(receiver), output: Output { id, multiplexer: Arc::clone(self), was_reset } })
    }

    /// Waits until the channel's reader has room for `data`. Data that nobody will read is dropped.
    pub(super) async fn deliver(&self, id: u32, mut data: Bytes) {
        let Some(input) = self.channels.lock().get(&id).and_then(|entry| entry.input.clone()) else { return };
        while !data.is_empty() {
            match timeout(PROBE_PERIOD, input.reserve()).await {
                Ok(Ok(room)) => room.send(data.split_to(data.len().min(CHUNK_BYTES))),
                Ok(Err(_)) => return,
                // The client's leaving is queued behind its data, so only a failed write can reveal it.
                Err(_) => self.ping(2),
            }
        }
    }

    pub(super) fn end_input(&self, id: u32) {
        if let Some(entry) = self.channels.lock().get_mut(&id) {
            entry.input = None;
        }
    }

    pub(super) fn reset(&self, id: u32) {
        if let Some(entry) = self.channels.lock().get_mut(&id) {
            entry.input = None;
            entry.was_reset.cancel();
        }
    }

    /// Sends a ping if there is room. If there is none, data is on its way and serves as well.
    pub(super) fn ping(&self, id: u32) {
        let _ = self.outgoing.try_send(Outgoing::Ping(id));
    }

    /// Whether the message was taken.
    pub(super) async fn send(&self, message: Outgoing) -> bool {
        self.outgoing.send(message).await.is_ok()
    }
}

/// One two-way stream.
pub(super) struct Channel {
    pub(super) input: Input,
    pub(super) output: Output,
}

/// What the client sends on a channel. Drop it if it will not be read, or it may hold up the other channels.
pub(super) struct Input(mpsc::Receiver<Bytes>);

impl Input {
    pub(super) async fn next(&mut self) -> Option<Bytes> {
        self.0.recv().await
    }

    /// Copies until the client ends its half, or `writer` takes no more.
    pub(super) async fn copy_to(mut self, writer: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        while let Some(data) = self.next().await {
            writer.write_all(&data).await?;
            writer.flush().await?;
        }
        Ok(())
    }
}

/// What the server sends on a channel. The channel counts as open while this lives.
pub(super) struct Output {
    id: u32,
    multiplexer: Arc<Multiplexer>,
    was_reset: CancellationToken,
}

impl Output {
    /// Whether the client still listens.
    pub(super) async fn send(&self, data: impl Into<Bytes>) -> bool {
        self.multiplexer.note_activity();
        !self.was_reset.is_cancelled() && self.multiplexer.send(Outgoing::Data(self.id, data.into())).await
    }

    /// Copies until `reader` ends or fails, or the client stops listening.
    pub(super) async fn copy_from(&self, mut reader: impl AsyncRead + Unpin) {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Some(Ok(length @ 1..)) = self.was_reset.run_until_cancelled(reader.read(&mut buffer)).await
            && self.send(Bytes::copy_from_slice(&buffer[..length])).await
        {}
    }

    pub(super) async fn end(&self) {
        if !self.was_reset.is_cancelled() {
            self.multiplexer.send(Outgoing::End(self.id)).await;
        }
    }

    /// Resolves when the client has reset the channel, and its last input has had time to reach the pod.
    pub(super) async fn was_reset(&self) {
        self.was_reset.cancelled().await;
        sleep(LAST_INPUT_TIME).await;
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.multiplexer.channels.lock().remove(&self.id);
    }
}
