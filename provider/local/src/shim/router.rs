//! The network namespace at the other end of a pod's link, under `network: cluster`.
//!
//! `outrigger_tunnel::Forwarder` says how the node uses it. The shim holds it, so the pod's address outlasts the node.

use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};

use outrigger_fs::{Context, unless_missing};
use outrigger_tunnel::{MAC, ROUTER};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::linux::listeners::SOCKET_TABLES;
use crate::linux::netlink::Netlink;
use crate::linux::{packet_socket, sys};

const LINK: &str = "eth0";
const OWN_NAMESPACE: &str = "/proc/self/ns/net";

const SYSCTLS: [(&str, &str); 4] = [
    // No route leads back to the pod, which is no reason to drop its packets.
    ("conf/all/rp_filter", "0"),
    ("conf/eth0/rp_filter", "0"),
    // The link loses nothing, and a socket in TIME_WAIT would keep the pod from using its port again.
    ("tcp_max_tw_buckets", "0"),
    ("ip_unprivileged_port_start", "0"),
];

pub(super) struct Router {
    pod: File,
    namespace: File,
    link: u32,
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Containers are born in the shim's namespace, so a shim that cannot return to the pod's must end.
fn return_to(pod: &File) {
    if enter(pod).is_err() {
        sys::exit(1);
    }
}

impl Router {
    /// Gives the pod, in whose namespace this process is, its link and `address`.
    pub(super) fn new(address: Ipv4Addr) -> io::Result<Self> {
        let (pod, in_pod) = (File::open(OWN_NAMESPACE)?, Netlink::open()?);
        sys::unshare(UnshareFlags::NEWNET).context("cannot make a network namespace")?;
        let set_up = || {
            let netlink = Netlink::open()?;
            netlink.add_veth(LINK, MAC, pod.as_fd()).context("cannot make a veth pair (load the module veth)")?;
            for (name, value) in SYSCTLS {
                fs::write(format!("/proc/sys/net/ipv4/{name}"), value).context(name)?;
            }
            netlink.make_all_local(netlink.set_up("lo")?, address)?;
            io::Result::Ok((File::open(OWN_NAMESPACE)?, netlink.set_up(LINK)?))
        };
        let made = set_up();
        return_to(&pod);
        let ((namespace, link), own_link) = (made?, in_pod.set_up(LINK)?);
        in_pod.add_address(own_link, address)?;
        in_pod.add_default_route(own_link, ROUTER)?;
        Ok(Self { pod, namespace, link })
    }

    fn socket(&self, open: fn(u32) -> io::Result<OwnedFd>) -> io::Result<OwnedFd> {
        enter(&self.namespace)?;
        let socket = open(self.link);
        return_to(&self.pod);
        socket
    }

    pub(super) fn tcp_socket(&self) -> io::Result<OwnedFd> {
        self.socket(packet_socket::tcp)
    }

    /// A packet socket, and then the pod's [`SOCKET_TABLES`], as far as the kernel has them.
    pub(super) fn descriptors(&self) -> io::Result<Vec<OwnedFd>> {
        let mut all = vec![self.socket(packet_socket::packets).context("cannot open a packet socket")?];
        for table in SOCKET_TABLES {
            all.extend(unless_missing(File::open(format!("/proc/self/net/{table}")))?.map(OwnedFd::from));
        }
        Ok(all)
    }
}
