//! Streams that either end may open, over one HTTP/2 connection.
//!
//! Only a client can open an HTTP/2 stream. So it keeps some spare ones open, and the server takes one by responding.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use h2::client::SendRequest;
use h2::server::SendResponse;
use h2::{Ping, RecvStream};
use http::{Request, Response};
use outrigger_contract::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::io::InspectReader;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::flow::DIAL_TIMEOUT;
use crate::stream::{Receive, broken};
use crate::{DialError, Dialed, Stream, message};

/// One more waits for another to end.
const MAX_STREAMS: u32 = 32_768;
/// What a stream may hold unread. The connection's window is the largest there is, so none can stall the others.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = u32::MAX >> 1;
const FRAME_BYTES: u32 = 128 << 10;
const HEADER_BYTES: u32 = 1 << 10;
/// How many streams the server can open in one round trip.
const SPARE_STREAMS: usize = 32;
/// A connection ends after so many ping periods without a byte.
const SILENT_PERIODS: u32 = 4;
const OPEN: &str = "http://tunnel/open";
const SPARE: &str = "http://tunnel/spare";
/// Sent each period, since the next ping waits for a pong, which may be queued behind megabytes.
const HEARTBEAT: &str = "http://tunnel/heartbeat";

/// Opens streams to the other end.
#[derive(Clone)]
pub struct Session {
    role: Role,
    closed: CancellationToken,
}

#[derive(Clone)]
enum Role {
    Client(SendRequest<Bytes>),
    Server(Arc<Mutex<mpsc::Receiver<SpareStream>>>),
}

type SpareStream = (RecvStream, SendResponse<Bytes>);

/// The streams that the other end opens. Dropping this ends the session.
pub struct Incoming {
    streams: mpsc::Receiver<Stream>,
    _close: DropGuard,
}

impl Incoming {
    /// `None` once the session has ended.
    pub async fn next(&mut self) -> Option<Stream> {
        self.streams.recv().await
    }
}

/// Returns `io`, and a future that ends when nothing has been read from it for long.
///
/// It counts periods, not time, so that a stall of this process does not pass for the other's silence.
fn watch_silence(io: impl Connection, period: Duration) -> (impl Connection, impl Future<Output = ()>) {
    let has_read = Arc::new(AtomicBool::new(false));
    let flag = has_read.clone();
    let silence = async move {
        let mut silent = 0;
        while silent < SILENT_PERIODS {
            sleep(period).await;
            silent = if has_read.swap(false, Ordering::Relaxed) { 0 } else { silent + 1 };
        }
    };
    (InspectReader::new(io, move |_| flag.store(true, Ordering::Relaxed)), silence)
}

async fn send_request(
    sender: &SendRequest<Bytes>,
    uri: &str,
) -> io::Result<(h2::client::ResponseFuture, h2::SendStream<Bytes>)> {
    let request = Request::post(uri).body(()).map_err(io::Error::other)?;
    sender.clone().ready().await.and_then(|mut sender| sender.send_request(request, false)).map_err(broken)
}

fn respond(body: RecvStream, mut response: SendResponse<Bytes>) -> io::Result<Stream> {
    Ok(Stream::new(response.send_response(Response::new(()), false).map_err(broken)?, Receive::Body(body)))
}

impl Session {
    /// One end of a session, which pings the other every `period`. Both ends must be given the same one.
    pub async fn client(io: impl Connection + 'static, period: Duration) -> io::Result<(Self, Incoming)> {
        let (io, silence) = watch_silence(io, period);
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        builder.max_frame_size(FRAME_BYTES).max_header_list_size(HEADER_BYTES).enable_push(false);
        builder.max_local_error_reset_streams(None);
        let handshake = timeout(period * SILENT_PERIODS, builder.handshake(io)).await?;
        let (sender, mut connection) = handshake.map_err(broken)?;
        let (mut pings, spares) = (connection.ping_pong(), sender.clone());
        Ok(Self::start(Role::Client(sender), move |accepted| async move {
            let ping = async {
                while let Some(pings) = &mut pings {
                    sleep(period).await;
                    pings.ping(Ping::opaque()).await?;
                }
                Ok::<_, h2::Error>(())
            };
            let heartbeat = async {
                while let Ok(_open) = send_request(&spares, HEARTBEAT).await {
                    sleep(period).await;
                }
            };
            let offer = |()| async {
                let (response, send) = send_request(&spares, SPARE).await?;
                io::Result::Ok(Stream::new(send, Receive::Body(response.await.map_err(broken)?.into_body())))
            };
            let accept = async {
                let mut taken = futures::stream::repeat(()).map(offer).buffer_unordered(SPARE_STREAMS);
                while let Some(stream) = taken.next().await {
                    match stream {
                        Ok(stream) => drop(accepted.send(stream).await),
                        // The server has reset it at once, or the connection is ending.
                        Err(_) => sleep(Duration::from_millis(1)).await,
                    }
                }
            };
            tokio::select! {
                _ = connection => {}
                _ = ping => {}
                () = heartbeat => {}
                () = accept => {}
                () = silence => {}
            }
        }))
    }

    /// The other end.
    pub async fn server(io: impl Connection + 'static, period: Duration) -> io::Result<(Self, Incoming)> {
        let (io, silence) = watch_silence(io, period);
        let mut builder = h2::server::Builder::new();
        builder.initial_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        builder.max_frame_size(FRAME_BYTES).max_header_list_size(HEADER_BYTES).max_concurrent_streams(MAX_STREAMS);
        builder.max_pending_accept_reset_streams(MAX_STREAMS as usize).max_local_error_reset_streams(None);
        let handshake = timeout(period * SILENT_PERIODS, builder.handshake(io)).await?;
        let mut connection = handshake.map_err(broken)?;
        let (offered, spares) = mpsc::channel(SPARE_STREAMS);
        Ok(Self::start(Role::Server(Arc::new(Mutex::new(spares))), move |accepted| async move {
            // Nothing in here waits, since this loop also drives the connection. What finds no room is reset.
            let accept = async {
                while let Some(Ok((request, response))) = connection.accept().await {
                    if request.uri() == SPARE {
                        let _ = offered.try_send((request.into_body(), response));
                    } else if request.uri() == OPEN
                        && let Ok(stream) = respond(request.into_body(), response)
                    {
                        let _ = accepted.try_send(stream);
                    }
                }
            };
            tokio::select! {
                () = accept => {}
                () = silence => {}
            }
        }))
    }

    fn start<F>(role: Role, drive: impl FnOnce(mpsc::Sender<Stream>) -> F) -> (Self, Incoming)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let ((accepted, streams), closed) = (mpsc::channel(MAX_STREAMS as usize), CancellationToken::new());
        let (driver, token) = (drive(accepted), closed.clone());
        tokio::spawn(async move {
            let _close = token.clone().drop_guard();
            token.run_until_cancelled(driver).await
        });
        (Self { role, closed: closed.clone() }, Incoming { streams, _close: closed.drop_guard() })
    }

    /// Opens a stream whose first message is `request`.
    pub async fn open(&self, request: &(impl Serialize + Sync)) -> io::Result<Stream> {
        let open = async {
            let mut stream = match &self.role {
                Role::Client(sender) => {
                    let (response, send) = send_request(sender, OPEN).await?;
                    Stream::new(send, Receive::Response(response))
                }
                Role::Server(spares) => {
                    let (body, response) = spares.lock().await.recv().await.ok_or(io::ErrorKind::ConnectionReset)?;
                    respond(body, response)?
                }
            };
            message::send(&mut stream, request).await.map(|()| stream)
        };
        timeout(DIAL_TIMEOUT, open).await?
    }

    /// Sends a request, and returns the other end's [`Stream::reply`].
    pub async fn call<T: DeserializeOwned>(&self, request: &(impl Serialize + Sync)) -> io::Result<T> {
        Ok(self.begin(request).await?.0)
    }

    /// Asks the other end for a flow, which it gives with [`answer_dial`](crate::answer_dial).
    pub async fn dial(&self, request: &(impl Serialize + Sync)) -> Dialed {
        let (outcome, stream): (Result<(), DialError>, _) =
            self.begin(request).await.map_err(|_| DialError::Unavailable)?;
        outcome.map(|()| Box::new(stream) as _)
    }

    async fn begin<T: DeserializeOwned>(&self, request: &(impl Serialize + Sync)) -> io::Result<(T, Stream)> {
        let mut stream = self.open(request).await?;
        Ok((timeout(DIAL_TIMEOUT, message::receive(&mut stream)).await??, stream))
    }

    /// Resets every stream, and closes the connection.
    pub fn close(&self) {
        self.closed.cancel();
    }

    /// Whether the session has ended.
    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    /// Waits until the session has ended.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }
}

#[cfg(test)]
mod tests;
