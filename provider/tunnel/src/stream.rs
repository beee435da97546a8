//! One HTTP/2 stream, as bytes in both directions.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::timeout;

use crate::message;

/// How long a last message is kept for a peer that does not read it.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// A stream of a [`Session`](crate::Session). Each half ends by itself. Dropping it before both have resets it.
pub struct Stream {
    send: SendStream<Bytes>,
    receive: Receive,
    unread: Bytes,
}

pub(crate) enum Receive {
    /// The opener writes without waiting for the response.
    Response(ResponseFuture),
    Body(RecvStream),
}

impl Stream {
    pub(crate) fn new(send: SendStream<Bytes>, receive: Receive) -> Self {
        Self { send, receive, unread: Bytes::new() }
    }

    /// Sends a last message, and waits for the peer to close, since a reset could overtake the message.
    pub async fn reply(mut self, reply: &(impl Serialize + Sync)) {
        let send = async {
            message::send(&mut self, reply).await?;
            self.shutdown().await?;
            tokio::io::copy(&mut self, &mut tokio::io::sink()).await
        };
        let _ = timeout(REPLY_TIMEOUT, send).await;
    }
}

pub(crate) fn broken(error: h2::Error) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, error)
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { receive, unread, .. } = &mut *self;
        loop {
            match receive {
                Receive::Response(response) => {
                    *receive = Receive::Body(ready!(response.poll_unpin(cx)).map_err(broken)?.into_body());
                }
                Receive::Body(body) if unread.is_empty() => match ready!(body.poll_data(cx)) {
                    Some(data) => *unread = data.map_err(broken)?,
                    None => return Poll::Ready(Ok(())),
                },
                Receive::Body(body) => {
                    let length = unread.len().min(buffer.remaining());
                    buffer.put_slice(&unread.split_to(length));
                    if unread.is_empty() {
                        // An empty slice would keep the connection's whole read buffer alive.
                        *unread = Bytes::new();
                    }
                    let _ = body.flow_control().release_capacity(length);
                    return Poll::Ready(Ok(()));
                }
            }
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        self.send.reserve_capacity(bytes.len());
        while self.send.capacity() == 0 {
            ready!(self.send.poll_capacity(cx)).ok_or(io::ErrorKind::BrokenPipe)?.map_err(broken)?;
        }
        let length = self.send.capacity().min(bytes.len());
        self.send.send_data(Bytes::copy_from_slice(&bytes[..length]), false).map_err(broken)?;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.send.send_data(Bytes::new(), true).map_err(broken))
    }
}
