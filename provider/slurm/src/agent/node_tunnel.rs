//! The agent's end of the job's tunnel, through which its pod joins the cluster's network.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use outrigger_contract::{Error, PodUid, Result};
use outrigger_tunnel::{Cluster, Dial, DialError, Dialed, Flow, Ports, Session};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::protocol::frames;
use crate::protocol::tunnel::ToNode;

/// After this the pod is told why it still waits for its address.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(25);
/// How long a new flow waits for a node that is away.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_OUTSIDE: usize = 4096;
/// After this the node is asked again about such a destination.
const OUTSIDE_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct NodeTunnel {
    /// The latest one whose node knows the pod's address and ports.
    session: watch::Sender<Option<Session>>,
    address: Mutex<Option<Ipv4Addr>>,
    /// Locked while they are sent, so that the last to arrive are the latest.
    ports: Arc<tokio::sync::Mutex<Ports>>,
    pod: Mutex<Option<Weak<dyn Dial>>>,
    /// When the node has called each destination not the cluster's. They stay in reach while the node is away.
    outside: Mutex<HashMap<SocketAddrV4, Instant>>,
    connections: TaskTracker,
}

impl NodeTunnel {
    /// Tells a node that may have restarted what the pod has, and then uses `session`.
    pub(super) async fn replace_session(&self, session: Session) {
        self.session.send_replace(None).inspect(Session::close);
        let (ports, address) = (self.ports.lock().await, *self.address.lock());
        if address.is_some() {
            let known = session.call::<Result<Ipv4Addr>>(&ToNode::Address(address)).await;
            if known.is_err() || session.call::<()>(&ToNode::Publish(ports.clone())).await.is_err() {
                return session.close();
            }
        }
        self.session.send_replace(Some(session)).inspect(Session::close);
    }

    async fn session(&self, limit: Duration) -> Option<Session> {
        let mut sessions = self.session.subscribe();
        let open = sessions.wait_for(|session| session.as_ref().is_some_and(|session| !session.is_closed()));
        timeout(limit, open).await.ok()?.ok()?.clone()
    }

    pub(super) async fn dial_in(&self, flow: Flow) -> Dialed {
        let pod = self.pod.lock().as_ref().and_then(Weak::upgrade);
        pod.ok_or(DialError::Unavailable)?.dial(flow).await
    }
}

#[async_trait]
impl Cluster for NodeTunnel {
    async fn address(&self, _: &PodUid, current: Option<Ipv4Addr>) -> Result<Ipv4Addr> {
        if let Some(address) = current {
            return Ok(address);
        }
        let away = || Error::retry("the pod waits for an address: its node has not connected to the job");
        let session = self.session(ADDRESS_TIMEOUT).await.ok_or_else(away)?;
        let address =
            session.call::<Result<Ipv4Addr>>(&ToNode::Address(None)).await.map_err(frames::connection_error)??;
        *self.address.lock() = Some(address);
        Ok(address)
    }

    fn attach(&self, _: &PodUid, pod: Weak<dyn Dial>) {
        *self.pod.lock() = Some(pod);
    }

    async fn publish(&self, _: &PodUid, ports: Ports) {
        let (last, sessions) = (self.ports.clone(), self.session.subscribe());
        // It outlasts the wait, since nothing else tells a busy node of these ports.
        let publish = tokio::spawn(async move {
            let mut last = last.lock().await;
            last.clone_from(&ports);
            let (Some(session), request) = (sessions.borrow().clone(), ToNode::Publish(ports)) else { return };
            while session.call::<()>(&request).await.is_err() && !session.is_closed() {
                sleep(PUBLISH_TIMEOUT).await;
            }
        });
        let _ = timeout(PUBLISH_TIMEOUT, publish).await;
    }

    async fn dial(&self, _: &PodUid, flow: Flow) -> Dialed {
        let ask =
            async { self.session(DIAL_TIMEOUT).await.ok_or(DialError::Unavailable)?.dial(&ToNode::Dial(flow)).await };
        let known = self.outside.lock().get(&flow.destination).copied();
        let outcome = match known {
            Some(since) if since.elapsed() < OUTSIDE_TIME => return Err(DialError::OutsideCluster),
            Some(_) => match timeout(PUBLISH_TIMEOUT, ask).await {
                Ok(Err(DialError::Unavailable)) | Err(_) => Err(DialError::OutsideCluster),
                Ok(outcome) => outcome,
            },
            None => ask.await,
        };
        let mut outside = self.outside.lock();
        if matches!(outcome, Err(DialError::OutsideCluster)) {
            if outside.len() == MAX_OUTSIDE {
                outside.clear();
            }
            outside.insert(flow.destination, Instant::now());
        } else {
            outside.remove(&flow.destination);
        }
        outcome
    }

    fn connections(&self) -> TaskTracker {
        self.connections.clone()
    }
}
