//! The sockets through which the node reaches a pod's link.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET, sock_filter,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The kernel caps it at `net.core.rmem_max`.
const RECEIVE_BUFFER_BYTES: usize = 2 << 20;

const fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

/// Passes UDP, and TCP with SYN alone among SYN, RST and ACK. Offsets count from the Ethernet header.
const FILTER: [sock_filter; 9] = [
    instruction(BPF_LD | BPF_B | BPF_ABS, 23, 0, 0),
    instruction(BPF_JMP | BPF_JEQ, libc::IPPROTO_UDP as u32, 5, 0),
    instruction(BPF_JMP | BPF_JEQ, libc::IPPROTO_TCP as u32, 0, 5),
    instruction(BPF_LDX | BPF_B | BPF_MSH, 14, 0, 0),
    instruction(BPF_LD | BPF_B | BPF_IND, 27, 0, 0),
    instruction(BPF_ALU | BPF_AND, 0x16, 0, 0),
    instruction(BPF_JMP | BPF_JEQ, 0x02, 0, 1),
    instruction(BPF_RET, u32::MAX, 0, 0),
    instruction(BPF_RET, 0, 0, 0),
];

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn set_option<T>(socket: &OwnedFd, option: libc::c_int, value: &T) -> io::Result<()> {
    let (value, length) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the pointer and the length are those of one live value.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, value, length) })
}

/// Receives the link's datagrams and first SYNs, and sends frames on it.
pub(crate) fn packets(link: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, FLAGS, None)?;
    let program = libc::sock_fprog { len: FILTER.len() as u16, filter: FILTER.as_ptr().cast_mut() };
    set_option(&socket, libc::SO_ATTACH_FILTER, &program)?;
    sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER_BYTES)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_IP as u16).to_be(),
        sll_ifindex: link.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the length are those of one live address.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) }).map(|()| socket)
}

/// A TCP socket that sends on the link whatever the routes say.
pub(crate) fn tcp(link: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::INET, SocketType::STREAM, FLAGS, None)?;
    set_option(&socket, libc::SO_BINDTOIFINDEX, &link).map(|()| socket)
}
