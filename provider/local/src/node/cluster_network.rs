//! A pod under `network: cluster`: its forwarder, and the watch on the ports that it listens on.

use std::fs::File;
use std::io::{self, Seek};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use outrigger_contract::{Error, PodUid, Result};
use outrigger_fs::blocking;
use outrigger_tunnel::{Cluster, Forwarder, PROBE_DELAY, Ports, RouterSockets};
use tokio::io::Interest;
use tokio::sync::{Mutex, Notify, Semaphore};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::linux::listeners::{self, Listener};
use crate::linux::sys;
use crate::node::pod::{Answer, Pod, sandbox_not_running, unexpected};
use crate::protocol::{Reply, Request};

/// After a container or a command has started, the ports are looked at this soon, and then ever less often.
const FIRST_PERIOD: Duration = Duration::from_millis(10);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);
/// Reading the tables takes the kernel milliseconds. They are read when the number of sockets has changed, or this seldom.
const LOOKS_PER_READ: u32 = 30;
/// Requests for sockets that wait for the shim, whose backlog is shared with all other requests.
const SOCKETS_AT_ONCE: usize = 16;

pub(crate) struct ClusterNetwork {
    _forwarder: Forwarder,
    ports: Arc<PortWatch>,
    _watching: AbortOnDropHandle<()>,
}

struct ShimSockets(Weak<Pod>, Semaphore);

#[async_trait]
impl RouterSockets for ShimSockets {
    async fn tcp(&self) -> io::Result<OwnedFd> {
        let _permit = self.1.acquire().await;
        let pod = self.0.upgrade().ok_or(io::ErrorKind::NotFound)?;
        pod.fetch(Request::RouterSocket).await.map_err(io::Error::other)
    }
}

impl ClusterNetwork {
    /// For a pod whose shim has a router.
    pub(crate) async fn start(pod: &Arc<Pod>, address: Ipv4Addr, cluster: Arc<dyn Cluster>) -> Result<Self> {
        let mut fds = match pod.ask(Request::Router, &[]).await?.ok_or_else(sandbox_not_running)? {
            Answer { reply: Reply::Done, fds, .. } => fds.into_iter(),
            Answer { reply, .. } => return Err(unexpected(&reply)),
        };
        let packets = fds.next().ok_or_else(|| Error::retry("the pod's shim sent no packet socket"))?;
        let packets = sys::register(packets, Interest::READABLE)?;
        let sockets = Box::new(ShimSockets(Arc::downgrade(pod), Semaphore::new(SOCKETS_AT_ONCE)));
        let _forwarder = Forwarder::start(pod.uid.clone(), address, packets, sockets, cluster.clone());
        let (uid, tables) = (pod.uid.clone(), fds.map(File::from).collect());
        let ports = Arc::new(PortWatch { uid, address, cluster, tables, last: Mutex::default(), soon: Notify::new() });
        Ok(Self { _forwarder, _watching: AbortOnDropHandle::new(tokio::spawn(ports.clone().run())), ports })
    }

    /// Something has started that may listen in a moment.
    pub(crate) fn expect_listeners(&self) {
        self.ports.soon.notify_one();
    }

    /// Called when a probe has reached `port`, so that the pod is not Ready before the cluster can call it.
    pub(crate) async fn publish(&self, port: u16) {
        let ports = self.ports.clone();
        let publish = tokio::spawn(async move {
            if !ports.last.lock().await.ports.tcp.contains(&port) {
                ports.look(true).await;
            }
        });
        let _ = timeout(PROBE_DELAY, publish).await;
    }
}

struct PortWatch {
    uid: PodUid,
    address: Ipv4Addr,
    cluster: Arc<dyn Cluster>,
    /// [`listeners::SOCKET_TABLES`], opened in the pod's namespace.
    tables: Arc<[File]>,
    last: Mutex<LastLook>,
    soon: Notify,
}

#[derive(Default)]
struct LastLook {
    counts: Vec<String>,
    ports: Ports,
}

fn from_start(mut table: &File) -> io::Result<&File> {
    table.rewind().map(|()| table)
}

/// How many TCP and UDP sockets the namespace has, as words of `sockstat`.
fn socket_counts(tables: &[File]) -> io::Result<Vec<String>> {
    let mut counts = Vec::new();
    for table in tables.iter().step_by(3) {
        let text = io::read_to_string(from_start(table)?)?;
        let lines = text.lines().filter(|line| line.starts_with("TCP") || line.starts_with("UDP"));
        counts.extend(lines.filter_map(|line| line.split_whitespace().nth(2).map(String::from)));
    }
    Ok(counts)
}

fn read_ports(tables: &[File], address: Ipv4Addr) -> io::Result<Ports> {
    let reachable = |all: Vec<Listener>| {
        let is_reachable = move |it: &Listener| it.address.is_unspecified() || it.address == IpAddr::V4(address);
        all.into_iter().filter(is_reachable).map(|listener| listener.port)
    };
    let mut ports = Ports::default();
    for [_, tcp, udp] in tables.as_chunks().0 {
        ports.tcp.extend(reachable(listeners::in_tcp_table(from_start(tcp)?)?));
        ports.udp.extend(reachable(listeners::in_udp_table(from_start(udp)?)?));
    }
    Ok(ports.limited())
}

impl PortWatch {
    async fn run(self: Arc<Self>) {
        let mut period = FIRST_PERIOD;
        for look in 0.. {
            self.look(look % u64::from(LOOKS_PER_READ) == 0).await;
            let is_expected = timeout(period, self.soon.notified()).await.is_ok();
            period = if is_expected { FIRST_PERIOD } else { LONGEST_PERIOD.min(period * 3 / 2) };
        }
    }

    async fn look(&self, must_read: bool) {
        let mut last = self.last.lock().await;
        let counts = socket_counts(&self.tables).unwrap_or_default();
        if std::mem::replace(&mut last.counts, counts) == last.counts && !must_read {
            return;
        }
        let (tables, address) = (self.tables.clone(), self.address);
        match blocking(move || read_ports(&tables, address)).await {
            Ok(ports) if ports == last.ports => {}
            Ok(ports) => {
                self.cluster.publish(&self.uid, ports.clone()).await;
                last.ports = ports;
            }
            Err(error) => tracing::warn!(k8s.pod.uid = %self.uid, %error, "a pod's listening ports cannot be read"),
        }
    }
}
