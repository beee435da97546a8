//! One pod of the cluster's network, and the task that keeps its stand-in's address and ports.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Weak;
use std::time::Duration;

use outrigger_contract::Event;
use outrigger_tunnel::{Dial, DialError, Dialed, Flow, Ports, Session, message};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::Span;

use super::Tunnel;
use super::protocol::{AddressState, NodeRequest};
use crate::pods::PodHandle;
use crate::telemetry::pod_span;

/// A shorter wait for an address is not worth an event.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);
/// Nor is one for a stand-in that is starting, unless it takes this much longer. A kubelet is silent about a slow CNI too.
const STAND_IN_START_TIME: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The gateway finds a stand-in that was not released in this time by itself.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Member {
    pub(super) handle: PodHandle,
    pub(super) needs_stand_in: bool,
    /// The way in, once the backend has made the pod's sandbox.
    pub(super) pod: Mutex<Option<Weak<dyn Dial>>>,
    pub(super) state: watch::Sender<MemberState>,
}

#[derive(Default)]
pub(super) struct MemberState {
    /// The pod's address in the cluster. It stays while the tunnel is down.
    pub(super) address: Option<Ipv4Addr>,
    /// That of its interface, which differs once its stand-in has been replaced.
    pub(super) interface: Option<Ipv4Addr>,
    /// Whether the backend has asked for a stand-in. A pod that is queued needs none yet.
    pub(super) is_borrowing: bool,
    /// Whether the gateway has named `address` through this session.
    pub(super) is_lent: bool,
    pub(super) waiting_for: Option<String>,
    pub(super) is_stand_in_starting: bool,
    pub(super) ports: Ports,
    /// Whether the stand-in listens on `ports`.
    pub(super) is_published: bool,
}

impl Member {
    pub(super) fn address(&self) -> Option<Ipv4Addr> {
        self.state.borrow().address
    }

    pub(super) async fn dial(&self, flow: Flow) -> Dialed {
        let pod = self.pod.lock().as_ref().and_then(Weak::upgrade);
        pod.ok_or(DialError::Unavailable)?.dial(flow).await
    }

    /// Gives the pod's status the cluster's address, where the backend knows only the interface's.
    pub(super) fn show_address(&self) {
        let (address, interface) = {
            let state = self.state.borrow();
            (state.address, state.interface)
        };
        let other = address.filter(|_| interface.is_some() && address != interface);
        self.handle.set_overrides(|overrides| overrides.pod_ip = other.map(IpAddr::V4));
    }

    /// Keeps a stand-in for the pod from when the backend asks for one. `moved` is told of each new address.
    pub(super) async fn keep_stand_in(
        &self,
        tunnel: &Tunnel,
        moved: impl Fn(Option<Ipv4Addr>, Ipv4Addr),
    ) -> Infallible {
        let _ = self.state.subscribe().wait_for(|state| state.is_borrowing).await;
        let borrow = async {
            let mut span = self.address().is_none().then(|| self.handle.start_span(pod_span!("address.wait")));
            loop {
                let session = tunnel.session().await;
                self.state.send_modify(|state| state.is_lent = false);
                tokio::select! {
                    _ = self.follow_address(&session, &mut span, &moved) => {}
                    _ = self.publish_ports(&session) => {}
                }
                let _ = timeout(RETRY_PAUSE, session.closed()).await;
            }
        };
        tokio::select! {
            never = borrow => never,
            never = self.explain_waits(tunnel) => never,
        }
    }

    async fn follow_address(
        &self,
        session: &Session,
        span: &mut Option<Span>,
        moved: &impl Fn(Option<Ipv4Addr>, Ipv4Addr),
    ) -> io::Result<Infallible> {
        let mut stream = session.open(&NodeRequest::Address(self.handle.id().clone())).await?;
        loop {
            match message::receive(&mut stream).await? {
                AddressState::Starting => self.state.send_modify(|state| {
                    (state.waiting_for, state.is_stand_in_starting) = (Some("a stand-in is starting".into()), true);
                }),
                AddressState::Waiting(cause) => {
                    self.state
                        .send_modify(|state| (state.waiting_for, state.is_stand_in_starting) = (Some(cause), false));
                }
                AddressState::Lent(address) => {
                    let old = self.address();
                    moved(old, address);
                    self.state.send_modify(|state| {
                        (state.address, state.waiting_for, state.is_stand_in_starting) = (Some(address), None, false);
                        (state.is_lent, state.is_published) = (true, false);
                    });
                    span.take();
                    self.show_address();
                    if let Some(old) = old.filter(|old| *old != address && self.state.borrow().interface.is_some()) {
                        let message = format!(
                            "The stand-in that lent the pod {old} is gone, so the pod's address is now {address}. Its \
                             interface and variables keep the address that it started with"
                        );
                        self.handle.event(Event::warning("AddressChanged", message));
                    }
                }
            }
        }
    }

    async fn publish_ports(&self, session: &Session) -> io::Result<Infallible> {
        let mut states = self.state.subscribe();
        loop {
            let is_due = |state: &MemberState| state.is_lent && !state.is_published && state.waiting_for.is_none();
            let due = states.wait_for(is_due).await.map(|state| (state.ports.clone(), state.address));
            let (ports, address) = due.map_err(io::Error::other)?;
            let request = NodeRequest::Publish(self.handle.id().uid.clone(), ports.clone());
            let Ok(refused) = session.call::<Ports>(&request).await else {
                sleep(RETRY_PAUSE).await;
                continue;
            };
            self.state.send_modify(|state| state.is_published = (&state.ports, state.address) == (&ports, address));
            if refused != Ports::default() {
                let Ports { tcp, udp } = refused;
                let message =
                    format!("The pod's stand-in cannot listen on TCP ports {tcp:?} and UDP ports {udp:?}: use others");
                self.handle.event(Event::warning("PortNotPublished", message));
            }
        }
    }

    /// Why the pod has no address that the cluster can call, if so.
    pub(super) fn wait_cause(&self, tunnel: &Tunnel) -> Option<String> {
        let (state, tunnel) = (self.state.borrow(), tunnel.state.borrow());
        let down = tunnel.session.as_ref().err().filter(|_| state.address.is_none());
        down.map(|cause| format!("the tunnel to the gateway is down: {cause}")).or_else(|| state.waiting_for.clone())
    }

    async fn explain_waits(&self, tunnel: &Tunnel) -> Infallible {
        let (mut states, mut said) = (self.state.subscribe(), None);
        loop {
            let _ = states.wait_for(|state| state.address.is_none() || state.waiting_for.is_some()).await;
            sleep(EXPLAIN_AFTER).await;
            let _ = timeout(STAND_IN_START_TIME, states.wait_for(|state| !state.is_stand_in_starting)).await;
            let cause = self.wait_cause(tunnel);
            if let Some(cause) = cause.as_ref().filter(|_| cause != said) {
                self.handle
                    .event(Event::warning("WaitingForAddress", format!("The pod waits for an address: {cause}")));
            }
            said = cause;
        }
    }

    pub(super) async fn release_stand_in(&self, tunnel: &Tunnel) {
        if self.state.borrow().is_borrowing {
            let request = NodeRequest::Release(self.handle.id().uid.clone());
            let _ = timeout(RELEASE_TIMEOUT, async { tunnel.session().await.call::<()>(&request).await }).await;
        }
    }
}
