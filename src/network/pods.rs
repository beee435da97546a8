//! Gives the node's pods their addresses, and decides where each of their flows goes.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use outrigger_contract::{Error, PodRef, PodUid, Result};
use outrigger_tunnel::{Cluster, DRAIN_TIME, Dial, DialError, Dialed, Flow, Ports, ROUTER};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::member::{Member, MemberState};
use super::protocol::{DNS_PORT, NodeRequest};
use super::services::LocalServices;
use super::table::Table;
use super::{NetworkOptions, Tunnel};
use crate::pods::{Extension, PodHandle};

/// After this the backend is told why the pod still waits, and asks again. The pod keeps its claim on a stand-in.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(25);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a new flow waits for a tunnel that is down.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct PodNetwork {
    options: NetworkOptions,
    upstream: Upstream,
    table: Arc<Mutex<Table>>,
    /// No address is given out until those of adopted pods are known.
    is_synced: watch::Sender<bool>,
}

/// Who answers for Services and their names.
enum Upstream {
    Gateway(Arc<Tunnel>),
    Node(Arc<LocalServices>),
}

impl PodNetwork {
    pub(crate) fn with_gateway(options: NetworkOptions, tunnel: Arc<Tunnel>) -> Arc<Self> {
        Self::new(options, Upstream::Gateway(tunnel), Arc::default())
    }

    /// The node then answers Services and their names itself, with its own pods.
    pub(crate) fn without_gateway(
        options: NetworkOptions,
        client: kube::Client,
        api_server: http::Uri,
        facts: &outrigger_contract::NodeFacts,
    ) -> Arc<Self> {
        let table = Arc::<Mutex<Table>>::default();
        let services = LocalServices::new(client, api_server, facts, table.clone());
        Self::new(options, Upstream::Node(Arc::new(services)), table)
    }

    fn new(options: NetworkOptions, upstream: Upstream, table: Arc<Mutex<Table>>) -> Arc<Self> {
        Arc::new(Self { options, upstream, table, is_synced: watch::Sender::new(false) })
    }

    fn member(&self, uid: &PodUid) -> Option<Arc<Member>> {
        self.table.lock().members.get(uid).cloned()
    }

    /// Opens a flow that has come from the cluster.
    pub(super) async fn dial_in(&self, uid: &PodUid, flow: Flow) -> Dialed {
        self.member(uid).ok_or(DialError::Unreachable)?.dial(flow).await
    }

    /// Looks after a pod until it has ended.
    async fn keep(self: Arc<Self>, member: Arc<Member>) {
        let (uid, mut changes) = (&member.handle.id().uid, member.handle.changes());
        let ended = async {
            while !member.handle.is_terminated() && changes.changed().await.is_ok() {}
            if member.state.borrow().interface.is_some() {
                sleep(DRAIN_TIME).await;
            }
        };
        match &self.upstream {
            Upstream::Gateway(tunnel) if member.needs_stand_in => {
                let moved = |old, new| {
                    let mut table = self.table.lock();
                    table.forget_address(old, uid);
                    table.by_address.insert(new, uid.clone());
                };
                tokio::select! {
                    () = ended => {}
                    never = Box::pin(member.keep_stand_in(tunnel, moved)) => match never {},
                }
                self.forget(&member);
                Box::pin(member.release_stand_in(tunnel)).await;
            }
            _ => {
                ended.await;
                self.forget(&member);
            }
        }
    }

    fn forget(&self, member: &Member) {
        let (mut table, uid) = (self.table.lock(), &member.handle.id().uid);
        table.members.remove(uid);
        table.forget_address(member.address(), uid);
    }

    fn own_address(&self, member: &Member, current: Option<Ipv4Addr>) -> Result<Ipv4Addr> {
        let (mut table, uid, range) = (self.table.lock(), &member.handle.id().uid, self.options.pod_cidr());
        let earlier = member.address().filter(|address| range.contains(address));
        let full = || Error::retry(format!("every address of {range} is in use: give the node a larger --pod-cidr"));
        let address = current.or(earlier).or_else(|| table.free_address(range, uid)).ok_or_else(full)?;
        table.forget_address(member.address(), uid);
        table.by_address.insert(address, uid.clone());
        member.state.send_modify(|state| state.address = Some(address));
        Ok(address)
    }

    async fn lent_address(&self, member: &Member, tunnel: &Tunnel) -> Result<Ipv4Addr> {
        let mut states = member.state.subscribe();
        let lent =
            timeout(ADDRESS_TIMEOUT, states.wait_for(|state| state.is_lent && state.waiting_for.is_none())).await;
        let address = lent.ok().and_then(|state| state.ok()?.address);
        address.ok_or_else(|| {
            let cause = member.wait_cause(tunnel).unwrap_or_else(|| "the gateway does not answer".into());
            Error::retry(format!("the pod waits for an address: {cause}"))
        })
    }

    async fn dial_gateway(&self, tunnel: &Tunnel, pod: &PodRef, mut flow: Flow) -> Dialed {
        let mut states = tunnel.state.subscribe();
        let known = timeout(TUNNEL_TIMEOUT, states.wait_for(|state| state.ranges.is_some())).await;
        let ranges = known.ok().and_then(|state| state.ok()?.ranges.clone()).ok_or(DialError::Unavailable)?;
        if flow.destination == SocketAddrV4::new(ROUTER, DNS_PORT) {
            flow.destination.set_ip(ranges.name_server.ok_or(DialError::Unreachable)?);
        }
        if !ranges.contain(flow) {
            return Err(DialError::OutsideCluster);
        }
        let outcome = match timeout(TUNNEL_TIMEOUT, tunnel.session()).await {
            Ok(session) => session.dial(&NodeRequest::Dial(pod.clone(), flow)).await,
            Err(_) => Err(DialError::Unavailable),
        };
        tunnel.metrics().count_flow("out", &outcome);
        outcome
    }
}

#[async_trait]
impl Cluster for PodNetwork {
    async fn address(&self, uid: &PodUid, current: Option<Ipv4Addr>) -> Result<Ipv4Addr> {
        let _ = self.is_synced.subscribe().wait_for(|is_synced| *is_synced).await;
        let member = self.member(uid).ok_or_else(|| Error::retry("the pod has ended"))?;
        let is_own = current.is_some_and(|address| self.options.pod_cidr().contains(&address));
        let address = match &self.upstream {
            Upstream::Gateway(tunnel) if member.needs_stand_in && !is_own => {
                member.state.send_modify(|state| {
                    state.is_borrowing = true;
                    state.address = state.address.or(current);
                });
                match current {
                    Some(address) => address,
                    None => self.lent_address(&member, tunnel).await?,
                }
            }
            _ => self.own_address(&member, current)?,
        };
        member.state.send_modify(|state| state.interface = Some(address));
        member.show_address();
        Ok(address)
    }

    fn attach(&self, uid: &PodUid, pod: Weak<dyn Dial>) {
        self.member(uid).inspect(|member| *member.pod.lock() = Some(pod));
    }

    async fn publish(&self, uid: &PodUid, ports: Ports) {
        let Some(member) = self.member(uid).filter(|member| member.state.borrow().is_borrowing) else { return };
        member.state.send_modify(|state| (state.ports, state.is_published) = (ports, false));
        let mut states = member.state.subscribe();
        let _ = timeout(PUBLISH_TIMEOUT, states.wait_for(|state| state.is_published)).await;
    }

    async fn dial(&self, uid: &PodUid, mut flow: Flow) -> Dialed {
        let caller = self.member(uid).ok_or(DialError::Unavailable)?;
        caller.address().inspect(|address| flow.source.set_ip(*address));
        let destination = *flow.destination.ip();
        let neighbour = self.table.lock().at(&destination);
        if neighbour.is_some() || self.options.pod_cidr().contains(&destination) {
            return neighbour.ok_or(DialError::Unreachable)?.dial(flow).await;
        }
        match &self.upstream {
            Upstream::Gateway(tunnel) => self.dial_gateway(tunnel, caller.handle.id(), flow).await,
            Upstream::Node(services) => services.dial(flow).await,
        }
    }
}

impl Extension for PodNetwork {
    fn observe(self: Arc<Self>, handle: &PodHandle, pod: &Pod) {
        let uid = &handle.id().uid;
        let Some(spec) = pod.spec.as_ref().filter(|spec| spec.host_network != Some(true)) else { return };
        if self.member(uid).is_some() || handle.is_terminated() {
            return;
        }
        let address = handle.view().report.ips.iter().find_map(|ip| match ip {
            IpAddr::V4(address) => Some(*address),
            IpAddr::V6(_) => None,
        });
        // A pod that has a stand-in keeps it, whatever the flags now say.
        let has_stand_in = address.is_some_and(|address| !self.options.pod_cidr().contains(&address));
        let member = Arc::new(Member {
            handle: handle.clone(),
            needs_stand_in: has_stand_in || self.options.needs_stand_in(spec),
            pod: Mutex::default(),
            state: watch::Sender::new(MemberState { address, ..MemberState::default() }),
        });
        let mut table = self.table.lock();
        table.members.insert(uid.clone(), member.clone());
        table.by_address.extend(address.filter(|_| !has_stand_in).map(|address| (address, uid.clone())));
        drop(table);
        tokio::spawn(self.keep(member));
    }

    fn on_synced(self: Arc<Self>) {
        self.is_synced.send_replace(true);
    }
}
