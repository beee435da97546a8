//! A TCP connection that never passes a failure off as an end.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// The silence after which TCP asks whether the peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Is reset if it is dropped, or this process is killed, before both halves have ended.
pub struct TcpConnection {
    stream: TcpStream,
    read_ended: bool,
    write_ended: bool,
}

impl TcpConnection {
    /// Takes over a connected socket.
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
        Ok(Self { stream, read_ended: false, write_ended: false })
    }

    /// The kernel then delivers the rest, even after the socket is closed.
    fn linger_if_ended(&self) -> io::Result<()> {
        if self.read_ended && self.write_ended { Ok(sockopt::set_socket_linger(&self.stream, None)?) } else { Ok(()) }
    }
}

impl AsyncRead for TcpConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.read_ended |= room > 0 && buffer.remaining() == room;
        Poll::Ready(self.linger_if_ended())
    }
}

impl AsyncWrite for TcpConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_shutdown(cx))?;
        self.write_ended = true;
        Poll::Ready(self.linger_if_ended())
    }
}
