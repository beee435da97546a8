//! Opens listening sockets.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::net::{TcpListener, TcpSocket};

/// As for Go programs, `net.core.somaxconn` decides. Callers who find the queue full may be reset.
const BACKLOG: u32 = 65535;

/// Takes an address as Go programs do, where `:PORT` is every interface.
pub(crate) async fn listen_at(text: &str) -> io::Result<TcpListener> {
    let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
    listen(tokio::net::lookup_host(format!("{host}{text}")).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?)
}

/// `0.0.0.0` also listens on IPv6, if the machine has it.
pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let open = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        if address.is_ipv6() {
            rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    if address.ip() == Ipv4Addr::UNSPECIFIED
        && let Ok(both_families) = open((Ipv6Addr::UNSPECIFIED, address.port()).into())
    {
        return Ok(both_families);
    }
    open(address)
}
