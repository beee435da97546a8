//! Free ports on loopback.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use tokio::net::TcpSocket;

/// While it lives, the kernel gives its ports to no program that asks for any free one.
pub struct Reservation {
    _sockets: Vec<TcpSocket>,
}

/// The sockets do not listen, so a server that sets `SO_REUSEADDR`, as is usual, can still bind their ports.
pub fn reserve<const N: usize>() -> Result<([u16; N], Reservation)> {
    let bind = |port: &mut u16| {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        *port = socket.local_addr()?.port();
        std::io::Result::Ok(socket)
    };
    let mut ports = [0; N];
    let sockets = ports.iter_mut().map(bind).collect::<Result<_, _>>().context("cannot bind a port on loopback")?;
    Ok((ports, Reservation { _sockets: sockets }))
}
