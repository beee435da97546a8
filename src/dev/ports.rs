//! Free ports on loopback. The benchmark includes this module by its path.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result};

/// All are bound at once, so that they differ.
pub(crate) fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let listeners: [_; N] = std::array::from_fn(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let mut ports = [0; N];
    for (port, listener) in ports.iter_mut().zip(listeners) {
        *port = listener.and_then(|listener| listener.local_addr()).context("cannot listen on loopback")?.port();
    }
    Ok(ports)
}
