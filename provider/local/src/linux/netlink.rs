//! Links, addresses and routes of the network namespace in which a [`Netlink`] was opened.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};

/// Large, so that hardly any datagram is fragmented. The link is only memory.
const MTU: u32 = 65_520;
const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;

pub(crate) struct Netlink(OwnedFd);

fn route(table: u8, kind: RouteType, scope: RouteScope, attributes: Vec<RouteAttribute>) -> RouteMessage {
    let mut route = RouteMessage::default();
    let header = &mut route.header;
    (header.address_family, header.protocol) = (AddressFamily::Inet, RouteProtocol::Static);
    (header.table, header.kind, header.scope, route.attributes) = (table, kind, scope, attributes);
    route
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self(net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    fn request(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        message.finalize();
        let mut buffer = vec![0; message.buffer_len()];
        message.serialize(&mut buffer);
        net::send(&self.0, &buffer, SendFlags::empty())?;
        // The kernel has answered by now. A refusal quotes the request.
        buffer.resize(buffer.len() + 1024, 0);
        let (length, _) = net::recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT)?;
        match NetlinkMessage::<RouteNetlinkMessage>::deserialize(&buffer[..length]).map_err(io::Error::other)?.payload {
            NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
            _ => Ok(()),
        }
    }

    /// Makes a veth pair without ARP: `name` here, and the same name in the namespace `peer`.
    pub(crate) fn add_veth(&self, name: &str, mac: [u8; 6], peer: BorrowedFd<'_>) -> io::Result<()> {
        let end = |last: LinkAttribute| {
            let mut link = LinkMessage::default();
            (link.header.flags, link.header.change_mask) = (LinkFlags::Noarp, LinkFlags::Noarp);
            link.attributes = vec![
                LinkAttribute::IfName(name.into()),
                LinkAttribute::Address(mac.into()),
                LinkAttribute::Mtu(MTU),
                // Several datagrams would otherwise cross as one packet.
                LinkAttribute::GsoMaxSegs(1),
                last,
            ];
            link
        };
        let peer = InfoData::Veth(InfoVeth::Peer(end(LinkAttribute::NetNsFd(peer.as_raw_fd()))));
        let info = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(peer)]);
        self.request(RouteNetlinkMessage::NewLink(end(info)), NEW)
    }

    /// Brings a link up, and returns its index.
    pub(crate) fn set_up(&self, name: &str) -> io::Result<u32> {
        let mut link = LinkMessage::default();
        let index = net::netdevice::name_to_index(&self.0, name)?;
        (link.header.index, link.header.flags, link.header.change_mask) = (index, LinkFlags::Up, LinkFlags::Up);
        self.request(RouteNetlinkMessage::SetLink(link), 0).map(|()| index)
    }

    pub(crate) fn add_address(&self, link: u32, address: Ipv4Addr) -> io::Result<()> {
        let mut message = AddressMessage::default();
        (message.header.family, message.header.prefix_len, message.header.index) = (AddressFamily::Inet, 32, link);
        message.attributes.push(AddressAttribute::Local(address.into()));
        self.request(RouteNetlinkMessage::NewAddress(message), NEW)
    }

    pub(crate) fn add_default_route(&self, link: u32, via: Ipv4Addr) -> io::Result<()> {
        let attributes = vec![RouteAttribute::Oif(link), RouteAttribute::Gateway(RouteAddress::Inet(via))];
        let mut route = route(libc::RT_TABLE_MAIN, RouteType::Unicast, RouteScope::Universe, attributes);
        route.header.flags = RouteFlags::Onlink;
        self.request(RouteNetlinkMessage::NewRoute(route), NEW)
    }

    /// Makes every address local, but for `except`, which gets no route.
    pub(crate) fn make_all_local(&self, loopback: u32, except: Ipv4Addr) -> io::Result<()> {
        let all = route(libc::RT_TABLE_LOCAL, RouteType::Local, RouteScope::Host, vec![RouteAttribute::Oif(loopback)]);
        let destination = vec![RouteAttribute::Destination(RouteAddress::Inet(except))];
        let mut one = route(libc::RT_TABLE_LOCAL, RouteType::Unreachable, RouteScope::Universe, destination);
        one.header.destination_prefix_length = 32;
        [all, one].into_iter().try_for_each(|route| self.request(RouteNetlinkMessage::NewRoute(route), NEW))
    }
}
