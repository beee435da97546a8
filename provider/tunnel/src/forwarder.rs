//! A pod's end of the network: turns its packets into flows, and flows into its packets. It needs no root or TUN device.
//!
//! The pod's one link leads to a second, private network namespace: the router. Every address is local there, and no
//! route leads back. So the router's kernel answers nothing by itself, and only a socket that is bound to the link can
//! reach the pod.
//!
//! A packet socket shows each SYN. Once the far end has accepted, a socket of the router binds the address that the pod
//! has dialled, and connects to the pod's waiting socket. TCP calls that a simultaneous open. From there on, both ends are
//! the kernel's own TCP. If the far end refuses, the pod gets a reset.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use outrigger_contract::PodUid;
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::flow::DIAL_TIMEOUT;
use crate::packet::{self, Packet};
use crate::udp::{self, Queue, Queues};
use crate::{
    Cluster, Dial, DialError, Dialed, Flow, Protocol, TcpConnection, copy_both_ways, dial_from_machine, is_unicast,
};

/// The pod's default gateway and name server, and the source of the flows that it has begun to itself.
pub const ROUTER: Ipv4Addr = Ipv4Addr::new(169, 254, 1, 1);
/// How long what a pod has sent is still delivered after its end.
pub const DRAIN_TIME: Duration = Duration::from_secs(10);
/// How long a probe waits for its port to be published. A tunnel that is down must fail no probe.
pub const PROBE_DELAY: Duration = Duration::from_millis(300);
/// The TCP connections that one pod has begun. Past that, its SYNs are dropped.
const MAX_CONNECTIONS: usize = 4096;
/// From and to one pod. One more ends the one that the pod has not used for longest.
const MAX_UDP_FLOWS: usize = 1024;
const MAX_FRAME_BYTES: usize = 66 << 10;

/// Makes sockets in a pod's router.
#[async_trait]
pub trait RouterSockets: Send + Sync {
    /// A TCP socket that does not block, bound to the pod's link.
    async fn tcp(&self) -> io::Result<OwnedFd>;
}

/// Serves one pod until [`DRAIN_TIME`] after it is dropped.
pub struct Forwarder(Arc<Inbound>);

struct Link {
    uid: PodUid,
    /// That of the pod's interface.
    address: Ipv4Addr,
    packets: AsyncFd<OwnedFd>,
    sockets: Box<dyn RouterSockets>,
    cluster: Arc<dyn Cluster>,
    /// The sequence number of each connection's SYN, which tells a repeated SYN from a new connection.
    connections: Mutex<HashMap<Flow, u32>>,
    /// By the flow as the pod would begin it.
    udp_flows: Mutex<HashMap<Flow, UdpFlow>>,
    queues: Queues,
    permits: Arc<Semaphore>,
    ended: CancellationToken,
}

struct UdpFlow {
    queue: Queue,
    last_used: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Forwarder {
    /// `packets` is a packet socket of the router that is bound to the link, and does not block.
    pub fn start(
        uid: PodUid,
        address: Ipv4Addr,
        packets: AsyncFd<OwnedFd>,
        sockets: Box<dyn RouterSockets>,
        cluster: Arc<dyn Cluster>,
    ) -> Self {
        let (connections, udp_flows, queues, ended) = Default::default();
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let link =
            Arc::new(Link { uid, address, packets, sockets, cluster, connections, udp_flows, queues, permits, ended });
        link.spawn(link.clone().read_packets());
        let inbound = Arc::new(Inbound(link.clone()));
        link.cluster.attach(&link.uid, Arc::downgrade(&inbound) as Weak<dyn Dial>);
        Self(inbound)
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        let ended = self.0.0.ended.clone();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                sleep(DRAIN_TIME).await;
                ended.cancel();
            });
        }
    }
}

impl Link {
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(task));
    }

    fn send(&self, frame: Option<Vec<u8>>) {
        if let Some(frame) = frame {
            let _ = rustix::net::send(&self.packets, &frame, SendFlags::DONTWAIT);
        }
    }

    async fn read_packets(self: Arc<Self>) {
        loop {
            // The buffer lives only while there are packets, which for most pods is seldom.
            let receive = |socket: &OwnedFd| {
                let mut frame = Vec::with_capacity(MAX_FRAME_BYTES);
                rustix::net::recv(socket, spare_capacity(&mut frame), RecvFlags::DONTWAIT)?;
                Ok(frame)
            };
            match self.packets.async_io(Interest::READABLE, receive).await {
                Ok(frame) => self.handle_frame(&frame),
                // The pod has taken its link down, and may bring it up again.
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn handle_frame(self: &Arc<Self>, frame: &[u8]) {
        // A pod with `NET_RAW` can write any addresses.
        let is_allowed = |flow: Flow| *flow.source.ip() == self.address && is_unicast(*flow.destination.ip());
        match packet::parse(frame) {
            Some(Packet::Syn { flow, sequence }) if is_allowed(flow) => {
                let Ok(permit) = self.permits.clone().try_acquire_owned() else { return };
                if self.connections.lock().insert(flow, sequence) != Some(sequence) {
                    let forward = self.clone().forward_tcp(flow, sequence, packet::unreachable(flow, frame), permit);
                    self.spawn(self.cluster.connections().track_future(forward));
                }
            }
            Some(Packet::Datagram { flow, payload }) if is_allowed(flow) => {
                let mut flows = self.udp_flows.lock();
                if flows.get(&flow).is_none_or(|known| known.queue.is_closed()) {
                    let link = self.clone();
                    self.forward_udp(&mut flows, flow, async move { link.dial_out(flow).await });
                }
                if let Some(known) = flows.get_mut(&flow) {
                    known.last_used = Instant::now();
                    known.queue.push(payload);
                }
            }
            _ => {}
        }
    }

    async fn dial_out(&self, flow: Flow) -> Dialed {
        match self.cluster.dial(&self.uid, flow).await {
            Err(DialError::OutsideCluster) => dial_from_machine(flow.protocol, flow.destination).await,
            outcome => outcome,
        }
    }

    async fn connect(&self, from: SocketAddrV4, port: u16) -> io::Result<TcpConnection> {
        let connect = async {
            let socket = TcpSocket::from_std_stream(self.sockets.tcp().await?.into());
            socket.set_reuseaddr(true)?;
            socket.bind(from.into())?;
            TcpConnection::new(socket.connect((self.address, port).into()).await?)
        };
        timeout(DIAL_TIMEOUT, connect).await?
    }

    async fn forward_tcp(
        self: Arc<Self>,
        flow: Flow,
        sequence: u32,
        unreachable: Option<Vec<u8>>,
        _permit: OwnedSemaphorePermit,
    ) {
        match Box::pin(self.dial_out(flow)).await {
            Ok(far) => match Box::pin(self.connect(flow.destination, flow.source.port())).await {
                Ok(near) => copy_both_ways(near, far).await,
                Err(error) => tracing::debug!(k8s.pod.uid = %self.uid, %error, "a pod has not taken its connection"),
            },
            Err(DialError::Refused) => self.send(packet::reset(flow, sequence)),
            Err(DialError::Unreachable) => self.send(unreachable),
            Err(DialError::Unavailable | DialError::OutsideCluster) => {}
        }
        let mut connections = self.connections.lock();
        if connections.get(&flow) == Some(&sequence) {
            connections.remove(&flow);
        }
    }

    fn forward_udp(
        self: &Arc<Self>,
        flows: &mut HashMap<Flow, UdpFlow>,
        flow: Flow,
        far: impl Future<Output = Dialed> + Send + 'static,
    ) {
        if flows.len() >= MAX_UDP_FLOWS
            && let Some((&oldest, _)) = flows.iter().min_by_key(|(_, known)| known.last_used)
        {
            flows.remove(&oldest);
        }
        let ((queue, datagrams), link) = (self.queues.open(), self.clone());
        let forward = async move {
            let send = |payload: &[u8]| link.send(packet::reply(flow, payload));
            match far.await {
                Ok(far) => udp::relay(far, datagrams, send, &[flow.source.port(), flow.destination.port()]).await,
                Err(_) => drop(datagrams),
            }
            let mut flows = link.udp_flows.lock();
            if flows.get(&flow).is_some_and(|known| known.queue.is_closed()) {
                flows.remove(&flow);
            }
        };
        let task = tokio::spawn(self.ended.clone().run_until_cancelled_owned(forward).map(drop));
        flows.insert(flow, UdpFlow { queue, last_used: Instant::now(), _task: AbortOnDropHandle::new(task) });
    }
}

/// The way into the pod, which its [`Forwarder`] keeps.
struct Inbound(Arc<Link>);

#[async_trait]
impl Dial for Inbound {
    async fn dial(&self, flow: Flow) -> Dialed {
        let link = &self.0;
        let caller = Some(*flow.source.ip()).filter(|ip| *ip != link.address && is_unicast(*ip)).unwrap_or(ROUTER);
        let port = flow.destination.port();
        if flow.protocol == Protocol::Tcp {
            return Ok(Box::new(link.connect(SocketAddrV4::new(caller, 0), port).await?));
        }
        let (source, destination) =
            (SocketAddrV4::new(link.address, port), SocketAddrV4::new(caller, flow.source.port()));
        let (flow, (ours, theirs)) = (Flow { source, destination, ..flow }, udp::pipe());
        link.forward_udp(&mut link.udp_flows.lock(), flow, async { Ok(Box::new(ours) as _) });
        Ok(Box::new(theirs))
    }
}
