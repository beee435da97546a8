//! What the pod's end, the node and the gateway ask of each other.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Weak;
use std::time::Duration;

use async_trait::async_trait;
use outrigger_contract::{Connection, PodUid};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::{Stream, TcpConnection, copy_both_ways, message, udp};

/// After this a dial is given up. A caller that still waits sends its SYN again, which begins another.
pub(crate) const DIAL_TIMEOUT: Duration = Duration::from_secs(30);

/// The transport protocol of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Protocol {
    /// The stream holds the connection's bytes.
    Tcp,
    /// The stream holds each datagram after its length, in two bytes.
    Udp,
}

/// One TCP connection, or the datagrams between two UDP sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flow {
    /// TCP or UDP.
    pub protocol: Protocol,
    /// Who has begun it.
    pub source: SocketAddrV4,
    /// Where it goes.
    pub destination: SocketAddrV4,
}

/// The ports on which a pod listens, apart from those bound to its loopback.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    /// Its TCP listeners.
    pub tcp: BTreeSet<u16>,
    /// Its UDP sockets that are not connected.
    pub udp: BTreeSet<u16>,
}

impl Ports {
    /// The most ports of each protocol that a pod offers to the cluster.
    pub const MAX: usize = 1024;

    /// Keeps the lowest [`Self::MAX`] of each protocol.
    #[must_use]
    pub fn limited(self) -> Self {
        let lowest = |ports: BTreeSet<u16>| ports.into_iter().take(Self::MAX).collect();
        Self { tcp: lowest(self.tcp), udp: lowest(self.udp) }
    }
}

/// Why a flow was not opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DialError {
    /// Nothing listens there.
    Refused,
    /// There is no way there, or none is allowed.
    Unreachable,
    /// A part of the way is down. The caller is told nothing, and so tries again by itself.
    Unavailable,
    /// The destination is not the cluster's, so the pod's machine dials it.
    OutsideCluster,
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, PermissionDenied};
        match error.kind() {
            ConnectionRefused => Self::Refused,
            HostUnreachable | NetworkUnreachable | PermissionDenied => Self::Unreachable,
            _ => Self::Unavailable,
        }
    }
}

/// A flow's stream. Dropping it before both halves have ended resets the connection.
pub type Dialed = Result<Box<dyn Connection>, DialError>;

/// The way into one pod.
#[async_trait]
pub trait Dial: Send + Sync {
    /// Opens a flow to the pod's port, whichever address `flow` names.
    async fn dial(&self, flow: Flow) -> Dialed;
}

/// The cluster's network, as a backend sees it. The node frees a pod's address when the pod has ended.
#[async_trait]
pub trait Cluster: Send + Sync {
    /// The address for the pod's interface. One that it has already is passed as `current`, and comes back at once.
    async fn address(&self, uid: &PodUid, current: Option<Ipv4Addr>) -> outrigger_contract::Result<Ipv4Addr>;

    /// Sends the flows for the pod's address to `pod`.
    fn attach(&self, uid: &PodUid, pod: Weak<dyn Dial>);

    /// Returns once the cluster can call these ports, or after a second.
    async fn publish(&self, uid: &PodUid, ports: Ports);

    /// Opens a flow that the pod has begun.
    async fn dial(&self, uid: &PodUid, flow: Flow) -> Dialed;

    /// Counts the TCP connections that pods have begun, for a process that must wait for them before it ends.
    fn connections(&self) -> TaskTracker {
        TaskTracker::new()
    }
}

/// Whether `address` names one other host. That leaves out the loopback, under each of its names.
pub fn is_unicast(address: Ipv4Addr) -> bool {
    !(address.octets()[0] == 0 || address.is_loopback() || address.is_multicast() || address.is_broadcast())
}

/// Opens a flow from this process's own network, to any address.
pub async fn dial_from_machine(protocol: Protocol, destination: SocketAddrV4) -> Dialed {
    match protocol {
        Protocol::Tcp => {
            let connected = timeout(DIAL_TIMEOUT, TcpStream::connect(destination)).await;
            Ok(Box::new(TcpConnection::new(connected.map_err(|_| DialError::Unavailable)??)?))
        }
        Protocol::Udp => Ok(udp::connect(destination).await?),
    }
}

/// The other end of [`Session::dial`](crate::Session::dial): tells the outcome, and carries the flow to its end.
pub async fn answer_dial(mut stream: Stream, outcome: Dialed) {
    match outcome {
        Ok(connection) => {
            if message::send(&mut stream, &Ok::<(), DialError>(())).await.is_ok() {
                copy_both_ways(stream, connection).await;
            }
        }
        Err(error) => stream.reply(&Err::<(), _>(error)).await,
    }
}
