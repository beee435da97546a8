//! `outrigger stand-in`: a pod that lends its address to a pod of a virtual node.
//!
//! It listens on the ports that the pod listens on, and dials what the pod dials. The gateway connects to it, so it needs
//! no Service, name or credentials of the cluster.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use outrigger_api::Unauthenticated;
use outrigger_tunnel::udp::{self, Queue, Queues};
use outrigger_tunnel::{DialError, Dialed, Flow, Ports, Protocol, Session, Stream, TcpConnection};
use outrigger_tunnel::{answer_dial, copy_both_ways, dial_from_machine, message};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::listeners::{accept, unless_late};
use crate::network::protocol::digest;
use crate::server::listen;

/// Where the gateway connects. It is the one port that a pod cannot offer to the cluster.
pub(super) const CONTROL_PORT: u16 = 10262;
/// Holds what the gateway says first.
pub(crate) const TOKEN_VARIABLE: &str = "OUTRIGGER_STAND_IN_TOKEN";
pub(super) const PING_PERIOD: Duration = Duration::from_secs(5);
/// Connections and UDP flows to the pod. One more is reset or dropped.
const MAX_FLOWS: usize = 4096;

/// From the gateway. A stand-in outlives upgrades of the gateway, so change this only by adding.
///
/// The stand-in's own requests are each a [`Flow`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum StandInRequest {
    /// Answered with those of the ports that it cannot listen on.
    Listen(Ports),
    Dial(Flow),
}

struct StandIn {
    token_digest: String,
    gateway: Mutex<Option<Session>>,
    listeners: tokio::sync::Mutex<HashMap<(Protocol, u16), AbortOnDropHandle<()>>>,
    flows: Arc<Semaphore>,
    queues: Queues,
}

pub(crate) async fn run(token: &str) -> anyhow::Result<Infallible> {
    let control = listen((Ipv4Addr::UNSPECIFIED, CONTROL_PORT).into());
    let control = control.with_context(|| format!("cannot listen on port {CONTROL_PORT}"))?;
    let (flows, (gateway, listeners, queues)) = (Arc::new(Semaphore::new(MAX_FLOWS)), Default::default());
    let stand_in = Arc::new(StandIn { token_digest: digest(token), gateway, listeners, flows, queues });
    let unauthenticated = Arc::new(Unauthenticated::default());
    loop {
        let (mut socket, peer) = accept(&control).await;
        let (share, stand_in) = (unauthenticated.add(peer.ip()).await, stand_in.clone());
        tokio::spawn(async move {
            let token = unless_late(share, message::receive::<String>(&mut socket)).await;
            if token.is_some_and(|token| digest(&token) == stand_in.token_digest)
                && message::send(&mut socket, &()).await.is_ok()
            {
                stand_in.serve_gateway(socket).await;
            }
        });
    }
}

fn flow_to(protocol: Protocol, port: u16, caller: SocketAddr) -> Flow {
    let address = if let IpAddr::V4(address) = caller.ip() { address } else { Ipv4Addr::UNSPECIFIED };
    Flow {
        protocol,
        source: SocketAddrV4::new(address, caller.port()),
        destination: SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port),
    }
}

impl StandIn {
    async fn serve_gateway(self: Arc<Self>, socket: TcpStream) {
        let Ok((session, mut incoming)) = Session::server(socket, PING_PERIOD).await else { return };
        self.gateway.lock().replace(session).inspect(Session::close);
        while let Some(stream) = incoming.next().await {
            tokio::spawn(self.clone().serve_request(stream));
        }
    }

    async fn serve_request(self: Arc<Self>, mut stream: Stream) {
        match message::receive(&mut stream).await {
            Ok(StandInRequest::Listen(ports)) => stream.reply(&self.listen_on(ports.limited()).await).await,
            Ok(StandInRequest::Dial(flow)) => {
                answer_dial(stream, dial_from_machine(flow.protocol, flow.destination).await).await
            }
            Err(_) => {}
        }
    }

    /// Returns the ports that it could not bind.
    async fn listen_on(self: &Arc<Self>, Ports { tcp, udp }: Ports) -> Ports {
        let mut listeners = self.listeners.lock().await;
        let is_unwanted = |(protocol, port): &(Protocol, u16), _: &mut _| {
            !(if *protocol == Protocol::Tcp { &tcp } else { &udp }).contains(port)
        };
        for (_, task) in listeners.extract_if(is_unwanted).collect::<Vec<_>>() {
            // Only then is the port closed.
            task.abort();
            let _ = task.await;
        }
        let mut bind_all = |protocol, mut ports: BTreeSet<u16>| {
            ports.retain(|port| {
                let key = (protocol, *port);
                !listeners.contains_key(&key)
                    && self.bind(protocol, *port).map(|task| listeners.insert(key, task)).is_err()
            });
            ports
        };
        Ports { tcp: bind_all(Protocol::Tcp, tcp), udp: bind_all(Protocol::Udp, udp) }
    }

    fn bind(self: &Arc<Self>, protocol: Protocol, port: u16) -> io::Result<AbortOnDropHandle<()>> {
        let address = (Ipv4Addr::UNSPECIFIED, port).into();
        Ok(AbortOnDropHandle::new(match protocol {
            Protocol::Tcp => tokio::spawn(self.clone().serve_tcp(listen(address)?, port)),
            Protocol::Udp => {
                let socket = std::net::UdpSocket::bind(address)?;
                socket.set_nonblocking(true)?;
                tokio::spawn(self.clone().serve_udp(UdpSocket::from_std(socket)?, port))
            }
        }))
    }

    async fn dial_pod(&self, flow: Flow) -> Dialed {
        let session = self.gateway.lock().clone();
        session.ok_or(DialError::Unavailable)?.dial(&flow).await
    }

    async fn serve_tcp(self: Arc<Self>, listener: TcpListener, port: u16) {
        loop {
            let (socket, caller) = accept(&listener).await;
            let (Ok(socket), Ok(slot)) = (TcpConnection::new(socket), self.flows.clone().try_acquire_owned()) else {
                continue;
            };
            let stand_in = self.clone();
            tokio::spawn(async move {
                if let Ok(pod) = stand_in.dial_pod(flow_to(Protocol::Tcp, port, caller)).await {
                    copy_both_ways(socket, pod).await;
                }
                drop(slot);
            });
        }
    }

    async fn serve_udp(self: Arc<Self>, socket: UdpSocket, port: u16) {
        let (socket, mut callers) = (Arc::new(socket), HashMap::<SocketAddr, Queue>::new());
        loop {
            let Ok((datagram, caller)) = udp::receive(&socket).await else {
                sleep(Duration::from_millis(10)).await;
                continue;
            };
            if let Some(queue) = callers.get(&caller).filter(|queue| !queue.is_closed()) {
                queue.push(&datagram);
                continue;
            }
            let Ok(slot) = self.flows.clone().try_acquire_owned() else { continue };
            if callers.len() == callers.capacity() {
                callers.retain(|_, queue| !queue.is_closed());
            }
            // The port closes with this task, whatever flows remain.
            let ((queue, datagrams), stand_in, socket) = (self.queues.open(), self.clone(), Arc::downgrade(&socket));
            queue.push(&datagram);
            callers.insert(caller, queue);
            tokio::spawn(async move {
                if let Ok(pod) = stand_in.dial_pod(flow_to(Protocol::Udp, port, caller)).await {
                    let send = |reply: &[u8]| drop(socket.upgrade().map(|socket| socket.try_send_to(reply, caller)));
                    udp::relay(pod, datagrams, send, &[port]).await;
                }
                drop(slot);
            });
        }
    }
}
