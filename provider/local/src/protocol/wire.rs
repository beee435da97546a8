//! JSON messages with descriptors, one to a packet of a Unix socket.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(8));

/// A message and its descriptors, or `None` once the peer has closed.
pub(crate) type Received<T> = Option<(T, Vec<OwnedFd>)>;

pub(crate) fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let text = serde_json::to_vec(message)?;
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(&text)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

pub(crate) fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Received<T>> {
    let length = match retry_on_intr(|| net::recv(&socket, &mut [0u8; 0], RecvFlags::PEEK | RecvFlags::TRUNC)) {
        Ok((_, 0)) | Err(Errno::CONNRESET) => return Ok(None),
        other => other?.1,
    };
    let mut text = vec![0; length];
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let packet = net::recvmsg(&socket, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if packet.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    Ok(Some((serde_json::from_slice(&text)?, fds)))
}

/// A file in memory that holds `value`: for what is secret, or too large for a packet.
pub(crate) fn pack(value: &impl Serialize) -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create("outrigger", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all(&serde_json::to_vec(value)?)?;
    Ok(file.into())
}

pub(crate) fn unpack<T: DeserializeOwned>(file: impl AsFd) -> io::Result<T> {
    let file = File::from(file.as_fd().try_clone_to_owned()?);
    let mut text = vec![0; usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?];
    file.read_exact_at(&mut text, 0)?;
    Ok(serde_json::from_slice(&text)?)
}

/// The node's end of a socket.
pub(crate) struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    pub(crate) fn new(socket: OwnedFd) -> io::Result<Self> {
        crate::linux::sys::register(socket, Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    pub(crate) async fn send(&self, message: &(impl Serialize + Sync), fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| send(socket, message, fds)).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&self) -> io::Result<Received<T>> {
        self.0.async_io(Interest::READABLE, |socket| receive(socket)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_keep_their_bounds_and_descriptors() {
        let (ours, theirs) = pair().unwrap();
        let large = "x".repeat(1 << 20);
        send(&ours, &"first", &[pack(&large).unwrap().as_fd()]).unwrap();
        send(&ours, &"second", &[]).unwrap();
        drop(ours);
        let (text, fds) = receive::<String>(&theirs).unwrap().unwrap();
        assert_eq!((text.as_str(), fds.len()), ("first", 1));
        for _ in 0..2 {
            assert_eq!(unpack::<String>(&fds[0]).unwrap(), large);
        }
        assert_eq!(receive::<String>(&theirs).unwrap().unwrap().0, "second");
        assert!(receive::<String>(&theirs).unwrap().is_none());
    }
}
