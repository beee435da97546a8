//! Keeps the probes and port-forwards of a pod on the machine's network from reaching another pod's server.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use outrigger_contract::{Cause, Error, Event, Reporter, Result, SandboxSpec};
use outrigger_fs::blocking;
use parking_lot::Mutex;

use crate::linux::listeners::{self, Listener};

pub(crate) const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// One pod's place on a network that it shares with other pods and with the machine.
pub struct SharedNetwork {
    reporter: Arc<dyn Reporter>,
    /// A pod with `hostNetwork` has asked for the machine's ports, and reaches them all on a kubelet too.
    is_host_network: bool,
    last_port_in_use: AtomicU16,
}

impl SharedNetwork {
    /// For the pod of this sandbox.
    pub fn new(spec: &SandboxSpec) -> Self {
        let is_host_network = spec.manifest.parse().spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
        Self { reporter: spec.reporter.clone(), is_host_network, last_port_in_use: AtomicU16::new(0) }
    }

    /// The loopback addresses at which `port` is the pod's own. Its processes are `root` and all beneath it.
    ///
    /// Fails as a refused connection would if there is none.
    pub async fn own_addresses(&self, root: i32, port: u16) -> Result<Vec<IpAddr>> {
        if self.is_host_network {
            return Ok(LOOPBACK.into());
        }
        let refused = format!("dial tcp 127.0.0.1:{port}: connect: connection refused");
        match blocking(move || classify(root, port)).await {
            Ok(Port::Own(addresses)) => Ok(addresses),
            Ok(Port::NotOnLoopback) => Err(Error::retry(refused)),
            Ok(Port::InUse) => {
                let clash = format!(
                    "port {port} is in use by a process outside this pod, on the network that the node's pods share: \
                     give the pod another port, or give each pod a network of its own with the setting `network`"
                );
                if self.last_port_in_use.swap(port, Ordering::Relaxed) != port {
                    self.reporter.event(Event::warning(Cause::PORT_IN_USE, clash.as_str()));
                }
                Err(Error::retry(format!("{refused} ({clash})")).with_reason(Cause::PORT_IN_USE))
            }
            // Unknown is not foreign: failing the probes would take down a pod that may be well.
            Err(error) => {
                tracing::debug!(%error, port, "cannot tell whether a listener is the pod's own");
                Ok(LOOPBACK.into())
            }
        }
    }
}

impl SharedNetwork {
    /// Where the process `root` and those beneath it listen for TCP, apart from the loopback.
    ///
    /// `owners` remembers whether each socket is theirs, since finding that out reads all their open files.
    pub async fn own_listeners(root: i32, owners: Arc<Mutex<HashMap<u64, bool>>>) -> io::Result<Vec<SocketAddr>> {
        blocking(move || {
            let (mut all, mut owners) = (listeners::all(root)?, owners.lock());
            all.retain(|listener| !listener.address.is_loopback());
            let new: Vec<_> = all.iter().copied().filter(|it| !owners.contains_key(&it.inode)).collect();
            let foreign = listeners::not_seen_held(&new, root)?;
            let is_own = |inode: u64| owners.get(&inode).copied().unwrap_or(!foreign.contains(&inode));
            *owners = all.iter().map(|it| (it.inode, is_own(it.inode))).collect();
            all.retain(|it| owners.get(&it.inode) == Some(&true));
            Ok(all.iter().map(|it| (it.address, it.port).into()).collect())
        })
        .await
    }

    /// Whether one of those processes holds the socket whose own end is `caller`.
    pub async fn is_own_caller(root: i32, caller: SocketAddr) -> io::Result<bool> {
        blocking(move || match listeners::connected_at(caller)? {
            Some(socket) => Ok(listeners::not_seen_held(&[socket], root)?.is_empty()),
            None => Ok(false),
        })
        .await
    }
}

enum Port {
    Own(Vec<IpAddr>),
    /// Nothing listens, or the pod does on another address.
    NotOnLoopback,
    InUse,
}

fn classify(root: i32, port: u16) -> io::Result<Port> {
    let all = listeners::on_port(root, port)?;
    // The kernel's list of a process's children may skip one while another ends, so a miss is looked for again.
    let mut foreign = all.clone();
    for _ in 0..2 {
        let inodes = listeners::not_held(&foreign, root)?;
        foreign.retain(|listener| inodes.contains(&listener.inode));
    }
    let is_own = |address: &IpAddr| {
        let accepting = listeners::accepting(&all, *address);
        !accepting.is_empty() && !accepting.iter().any(|listener| foreign.contains(listener))
    };
    let own: Vec<_> = LOOPBACK.into_iter().filter(is_own).collect();
    let is_own_elsewhere =
        |one: &Listener| !foreign.contains(one) && !one.address.is_unspecified() && !one.address.is_loopback();
    Ok(if !own.is_empty() {
        Port::Own(own)
    } else if foreign.is_empty() || all.iter().any(is_own_elsewhere) {
        Port::NotOnLoopback
    } else {
        Port::InUse
    })
}
