//! The few packets that the forwarder reads and writes itself. The kernel handles all others.

use std::net::SocketAddrV4;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice};

use crate::{Flow, Protocol};

/// Of both ends of a pod's link, so that neither needs ARP.
pub const MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x01];
const ETHERNET_BYTES: usize = 14;
/// An ICMP error quotes this much of its cause: the IP header and the ports, at least.
const QUOTED_BYTES: usize = 68;
const TTL: u8 = 64;

#[derive(Debug, PartialEq)]
pub(crate) enum Packet<'a> {
    Syn { flow: Flow, sequence: u32 },
    Datagram { flow: Flow, payload: &'a [u8] },
}

/// `None` for any other frame, and for a fragment.
pub(crate) fn parse(frame: &[u8]) -> Option<Packet<'_>> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let NetSlice::Ipv4(ip) = packet.net? else { return None };
    let flow = |protocol, source, destination| Flow {
        protocol,
        source: SocketAddrV4::new(ip.header().source_addr(), source),
        destination: SocketAddrV4::new(ip.header().destination_addr(), destination),
    };
    match packet.transport? {
        TransportSlice::Tcp(tcp) if tcp.syn() && !tcp.ack() && !tcp.rst() => {
            let flow = flow(Protocol::Tcp, tcp.source_port(), tcp.destination_port());
            Some(Packet::Syn { flow, sequence: tcp.sequence_number() })
        }
        TransportSlice::Udp(udp) => {
            let flow = flow(Protocol::Udp, udp.source_port(), udp.destination_port());
            Some(Packet::Datagram { flow, payload: udp.payload() })
        }
        _ => None,
    }
}

fn towards_source(flow: Flow) -> PacketBuilderStep<IpHeaders> {
    PacketBuilder::ethernet2(MAC, MAC).ipv4(flow.destination.ip().octets(), flow.source.ip().octets(), TTL)
}

/// A datagram for the flow's source. `None` if it is too large.
pub(crate) fn reply(flow: Flow, payload: &[u8]) -> Option<Vec<u8>> {
    let (builder, mut frame) = (towards_source(flow).udp(flow.destination.port(), flow.source.port()), Vec::new());
    builder.write(&mut frame, payload).ok().map(|()| frame)
}

/// What a closed port answers to a SYN.
pub(crate) fn reset(flow: Flow, sequence: u32) -> Option<Vec<u8>> {
    let (builder, mut frame) =
        (towards_source(flow).tcp(flow.destination.port(), flow.source.port(), 0, 0), Vec::new());
    builder.rst().ack(sequence.wrapping_add(1)).write(&mut frame, &[]).ok().map(|()| frame)
}

/// What a router answers to `cause` when it has no way on.
pub(crate) fn unreachable(flow: Flow, cause: &[u8]) -> Option<Vec<u8>> {
    let quoted: Vec<u8> = cause.iter().skip(ETHERNET_BYTES).take(QUOTED_BYTES).copied().collect();
    let builder = towards_source(flow).icmpv4(Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Host));
    let mut frame = Vec::new();
    builder.write(&mut frame, &quoted).ok().map(|()| frame)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_reply_is_a_datagram_of_the_opposite_flow(ends: [([u8; 4], u16); 2], payload: Vec<u8>) {
            let [source, destination] = ends.map(|(ip, port)| SocketAddrV4::new(ip.into(), port));
            let frame = reply(Flow { protocol: Protocol::Udp, source, destination }, &payload).unwrap();
            let flow = Flow { protocol: Protocol::Udp, source: destination, destination: source };
            assert_eq!(parse(&frame), Some(Packet::Datagram { flow, payload: &payload }));
        }

        #[test]
        fn only_a_first_syn_begins_a_connection_and_no_damage_panics(sequence: u32, at: prop::sample::Index, byte: u8) {
            let (source, destination) = ("10.0.0.1:1".parse().unwrap(), "10.0.0.2:2".parse().unwrap());
            let (flow, mut syn) = (Flow { protocol: Protocol::Tcp, source, destination }, Vec::new());
            let opposite = Flow { source: destination, destination: source, ..flow };
            towards_source(opposite).tcp(1, 2, sequence, 0).syn().write(&mut syn, &[]).unwrap();
            assert_eq!(parse(&syn), Some(Packet::Syn { flow, sequence }));
            assert_eq!(parse(&reset(flow, sequence).unwrap()), None);
            assert_eq!(parse(&unreachable(flow, &syn).unwrap()), None);
            let at = at.index(syn.len());
            assert_eq!(parse(&syn[..at]), None);
            syn[at] = byte;
            parse(&syn);
        }
    }
}
