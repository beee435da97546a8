//! `network: cluster` for a pod that must share the compute node's network.
//!
//! Its packets cannot be caught. Calls to its TCP ports still arrive, and it reaches the API server on a loopback port.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use outrigger_contract::{ContainerSpec, PodUid, Result};
use outrigger_local::SharedNetwork;
use outrigger_tunnel::{
    Cluster, Dial, DialError, Dialed, Flow, PROBE_DELAY, Ports, Protocol, TcpConnection, copy_both_ways,
};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

const PORTS_PERIOD: Duration = Duration::from_secs(1);
const ROUNDS_PER_SEARCH: u64 = 30;
/// Every API server's certificate has this name.
const API_NAME: &str = "kubernetes.default.svc";
const API_HOST: &str = "KUBERNETES_SERVICE_HOST";
const API_PORT: &str = "KUBERNETES_SERVICE_PORT";

pub(super) const LIMITS: &str = "The pod shares the compute node's network, as this job can make no network namespace. \
    The cluster reaches its TCP ports, and it reaches the API server through KUBERNETES_SERVICE_HOST and _PORT. It cannot \
    call Services, pods or the cluster's DNS, take UDP, or bind its own pod IP";

/// Lasts as long as the agent, which runs one pod.
pub(super) struct SharedMember {
    uid: PodUid,
    cluster: Arc<dyn Cluster>,
    pub(super) address: Ipv4Addr,
    listeners: Mutex<Vec<SocketAddr>>,
    owners: Arc<Mutex<HashMap<u64, bool>>>,
    api_port: u16,
    /// The address of the API server's Service, from the first container's variables.
    api_service: OnceLock<SocketAddrV4>,
}

/// All processes beneath the agent are its pod's.
fn agent() -> i32 {
    std::process::id().cast_signed()
}

impl SharedMember {
    pub(super) async fn join(uid: PodUid, cluster: Arc<dyn Cluster>) -> Result<Arc<Self>> {
        let address = cluster.address(&uid, None).await?;
        let api = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (api_port, (listeners, owners, api_service)) = (api.local_addr()?.port(), Default::default());
        let member = Arc::new(Self { uid, cluster, address, listeners, owners, api_port, api_service });
        member.cluster.attach(&member.uid, Arc::downgrade(&member) as Weak<dyn Dial>);
        tokio::spawn(member.clone().serve_api(api));
        let watched = member.clone();
        tokio::spawn(async move {
            for round in 0.. {
                // A search can miss a process, so what it has found is not kept for long.
                if round % ROUNDS_PER_SEARCH == 0 {
                    watched.owners.lock().clear();
                }
                watched.publish_ports().await;
                sleep(PORTS_PERIOD).await;
            }
        });
        Ok(member)
    }

    async fn publish_ports(&self) {
        let Ok(listeners) = SharedNetwork::own_listeners(agent(), self.owners.clone()).await else { return };
        let ports = Ports { tcp: listeners.iter().map(SocketAddr::port).collect(), ..Ports::default() };
        if std::mem::replace(&mut *self.listeners.lock(), listeners.clone()) != listeners {
            self.cluster.publish(&self.uid, ports.limited()).await;
        }
    }

    /// Called when a probe has reached `port`, so that the pod is not Ready before the cluster can call it.
    pub(super) async fn publish(self: Arc<Self>, port: u16) {
        if self.listeners.lock().iter().all(|listener| listener.port() != port) {
            let _ = timeout(PROBE_DELAY, tokio::spawn(async move { self.publish_ports().await })).await;
        }
    }

    /// Points the container's clients of the API server at the loopback port.
    pub(super) fn edit(&self, spec: &mut ContainerSpec) {
        let value = |wanted: &str| spec.env.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str());
        let service =
            value(API_HOST).zip(value(API_PORT)).and_then(|(host, port)| format!("{host}:{port}").parse().ok());
        if service.is_none_or(|service| *self.api_service.get_or_init(|| service) != service) {
            return;
        }
        for (name, value) in &mut spec.env {
            match name.as_str() {
                API_HOST => *value = API_NAME.into(),
                API_PORT | "KUBERNETES_SERVICE_PORT_HTTPS" => *value = self.api_port.to_string(),
                _ => {}
            }
        }
        spec.hosts.push_str(&format!("\n{}\t{API_NAME}\n", Ipv4Addr::LOCALHOST));
    }

    async fn serve_api(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((socket, caller)) = listener.accept().await else {
                sleep(PORTS_PERIOD).await;
                continue;
            };
            // Other people's jobs share this loopback.
            let is_own = SharedNetwork::is_own_caller(agent(), caller).await.unwrap_or(false);
            let (true, Some(&destination), Ok(socket)) = (is_own, self.api_service.get(), TcpConnection::new(socket))
            else {
                continue;
            };
            let (member, source) = (self.clone(), SocketAddrV4::new(self.address, caller.port()));
            tokio::spawn(async move {
                if let Ok(api) =
                    member.cluster.dial(&member.uid, Flow { protocol: Protocol::Tcp, source, destination }).await
                {
                    copy_both_ways(socket, api).await;
                }
            });
        }
    }
}

#[async_trait]
impl Dial for SharedMember {
    async fn dial(&self, flow: Flow) -> Dialed {
        // Looked up anew, since the port may have passed to another job.
        let own = SharedNetwork::own_listeners(agent(), self.owners.clone()).await?;
        let found = own.into_iter().find(|it| it.port() == flow.destination.port() && flow.protocol == Protocol::Tcp);
        let mut address = found.ok_or(DialError::Refused)?;
        match address.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let socket = match TcpStream::connect(address).await {
            // Programs listen on `[::]` even where the site has turned IPv6 off.
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable && address.ip() == Ipv6Addr::LOCALHOST => {
                TcpStream::connect((Ipv4Addr::LOCALHOST, address.port())).await
            }
            outcome => outcome,
        };
        Ok(Box::new(TcpConnection::new(socket?)?))
    }
}
