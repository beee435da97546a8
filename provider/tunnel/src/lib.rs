//! Streams over one connection, and a pod's end of the cluster's network. See `docs/network.md`.
//!
//! Every TCP connection and UDP exchange of a pod is a [`Flow`], and is carried as one byte stream. The [`Forwarder`]
//! turns a pod's packets into flows, the node's [`Cluster`] decides where they go, and a [`Session`] carries them between
//! processes.

mod copy;
mod flow;
mod forwarder;
pub mod message;
mod packet;
mod session;
mod stream;
mod tcp;
pub mod udp;

pub use copy::copy_both_ways;
pub use flow::{Cluster, Dial, DialError, Dialed, Flow, Ports, Protocol, answer_dial, dial_from_machine, is_unicast};
pub use forwarder::{DRAIN_TIME, Forwarder, PROBE_DELAY, ROUTER, RouterSockets};
pub use packet::MAC;
pub use session::{Incoming, Session};
pub use stream::Stream;
pub use tcp::TcpConnection;

#[doc(hidden)]
pub mod fuzzing {
    use crate::packet::{self, Packet};

    /// What the forwarder could send in answer to a pod's frame.
    pub fn answer_frame(frame: &[u8]) -> Option<Vec<u8>> {
        match packet::parse(frame)? {
            Packet::Syn { flow, sequence } => packet::reset(flow, sequence).and(packet::unreachable(flow, frame)),
            Packet::Datagram { flow, payload } => packet::reply(flow, payload),
        }
    }
}
