//! Carries datagrams over a stream, each after its length in two bytes. That is also how DNS travels over TCP.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, stream};
use outrigger_contract::Connection;
use tokio::io::{DuplexStream, Interest};
use tokio::net::UdpSocket;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

/// A flow ends after this long without a datagram. The next one begins another.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A resolver has given up by then.
const DNS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const DNS_PORT: u16 = 53;
const MAX_DATAGRAM_BYTES: usize = u16::MAX as usize;
/// What may wait in all the queues of one pod. Datagrams past it are dropped.
const QUEUED_BYTES: usize = 4 << 20;
/// What a datagram in a queue costs beside its content.
const OVERHEAD_BYTES: usize = 128;

/// The datagrams of a flow's stream.
pub fn datagrams<S: Connection>(stream: S) -> Framed<S, LengthDelimitedCodec> {
    Framed::with_capacity(stream, LengthDelimitedCodec::builder().length_field_type::<u16>().new_codec(), 512)
}

/// Two ends of a flow's stream within this process.
pub fn pipe() -> (DuplexStream, DuplexStream) {
    tokio::io::duplex(MAX_DATAGRAM_BYTES)
}

/// Makes queues that share one limit.
pub struct Queues(Arc<Semaphore>);

/// The datagrams that wait for one flow.
pub struct Queue(Arc<Semaphore>, mpsc::UnboundedSender<(Bytes, OwnedSemaphorePermit)>);

impl Default for Queues {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(QUEUED_BYTES)))
    }
}

impl Queues {
    /// A queue, and the datagrams that come out of it.
    pub fn open(&self) -> (Queue, impl futures::Stream<Item = Bytes> + use<>) {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        (Queue(self.0.clone(), sender), stream::poll_fn(move |cx| receiver.poll_recv(cx)).map(|(bytes, _)| bytes))
    }
}

impl Queue {
    /// Drops the datagram if there is no room.
    pub fn push(&self, datagram: &[u8]) {
        let cost = u32::try_from(datagram.len() + OVERHEAD_BYTES).unwrap_or(u32::MAX);
        if let Ok(permit) = self.0.clone().try_acquire_many_owned(cost) {
            let _ = self.1.send((Bytes::copy_from_slice(datagram), permit));
        }
    }

    /// Whether its flow has ended.
    pub fn is_closed(&self) -> bool {
        self.1.is_closed()
    }
}

/// Writes `received` to `stream`, and gives what that holds to `send`, until either ends or the flow is idle.
///
/// If one of its `ports` is that of DNS, it also ends once every query has its answer, since each lookup is a flow of its own.
pub async fn relay(
    stream: impl Connection,
    received: impl futures::Stream<Item = Bytes>,
    send: impl Fn(&[u8]),
    ports: &[u16],
) {
    let is_dns = ports.contains(&DNS_PORT);
    let ((mut sink, mut source), mut received) = (datagrams(stream).split(), pin!(received));
    let (activity, unanswered) = (Notify::new(), AtomicI32::new(0));
    let count = |change: i32| {
        unanswered.fetch_add(change, Ordering::Relaxed);
        activity.notify_one();
    };
    let write = async {
        while let Some(datagram) = received.next().await {
            count(1);
            sink.send(datagram).await?;
        }
        io::Result::Ok(())
    };
    let read = async {
        while let Some(Ok(datagram)) = source.next().await {
            send(&datagram);
            count(-1);
        }
    };
    let idle = async {
        let limit = || match (is_dns, unanswered.load(Ordering::Relaxed)) {
            (false, _) => IDLE_TIMEOUT,
            (true, 0) => Duration::from_secs(1),
            (true, _) => DNS_IDLE_TIMEOUT,
        };
        while timeout(limit(), activity.notified()).await.is_ok() {}
    };
    tokio::select! {
        _ = write => {}
        () = read => {}
        () = idle => {}
    }
}

/// The next datagram of a socket, and its sender. No buffer is held while it waits.
pub async fn receive(socket: &UdpSocket) -> io::Result<(Bytes, SocketAddr)> {
    loop {
        socket.ready(Interest::READABLE).await?;
        let mut buffer = Vec::with_capacity(MAX_DATAGRAM_BYTES);
        match socket.try_recv_buf_from(&mut buffer) {
            Ok((_, sender)) => return Ok((Bytes::copy_from_slice(&buffer), sender)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}

pub(crate) async fn connect(destination: SocketAddrV4) -> io::Result<Box<dyn Connection>> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
    socket.connect(destination).await?;
    socket.writable().await?;
    let (ours, theirs) = pipe();
    tokio::spawn(async move {
        let received = stream::unfold((), |()| async { Some((receive(&socket).await.ok()?.0, ())) });
        relay(ours, received, |datagram| drop(socket.try_send(datagram)), &[]).await;
    });
    Ok(Box::new(theirs))
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::Instant;

    use super::*;

    #[test]
    fn the_queues_of_a_pod_share_one_limit() {
        let queues = Queues::default();
        let ((full, mut first), (other, mut second)) = (queues.open(), queues.open());
        (0..100).for_each(|_| full.push(&[0; 60_000]));
        other.push(&[1; 60_000]);
        assert!(second.next().now_or_never().is_none());
        assert_eq!(std::iter::from_fn(|| first.next().now_or_never()).count(), QUEUED_BYTES / 60_128);
        other.push(&[]);
        assert_eq!(second.next().now_or_never(), Some(Some(Bytes::new())));
    }

    #[tokio::test(start_paused = true)]
    async fn a_flow_ends_when_it_is_idle_and_a_lookup_soon_after_its_answer() {
        for (port, is_answered, seconds) in [(9, true, 120), (DNS_PORT, false, 10), (DNS_PORT, true, 1)] {
            let ((ours, theirs), began) = (pipe(), Instant::now());
            let mut peer = datagrams(theirs);
            let answer = async {
                let query = peer.next().await.unwrap().unwrap().freeze();
                if is_answered {
                    peer.send(query).await.unwrap();
                }
            };
            let query = stream::iter([Bytes::from("query")]).chain(stream::pending());
            let ports = [port];
            tokio::join!(relay(ours, query, |answer| assert_eq!(answer, b"query"), &ports), answer);
            assert_eq!(began.elapsed().as_secs(), seconds);
        }
    }
}
