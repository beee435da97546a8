//! Serves what a node asks through its tunnel, for its own pods alone.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use outrigger_contract::{Connection, PodRef};
use outrigger_tunnel::{DialError, Dialed, Flow, Session, Stream, answer_dial, dial_from_machine, message};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::nodes::KnownNode;
use super::pool::{Borrower, needs_address};
use super::stand_in::StandInRequest;
use super::{Gateway, is_name};
use crate::client::retry::Backoff;
use crate::client::{self, with_deadline};
use crate::network::protocol::{AddressState, HELLO_TIMEOUT, NodeRequest, PING_PERIOD};

/// For each node. Past that, its pods are checked anew.
const MAX_CHECKED_PODS: usize = 8192;

impl Gateway {
    pub(super) async fn serve_node(self: Arc<Self>, node: Arc<KnownNode>, connection: Box<dyn Connection>) {
        let (connection, _open) = self.nodes.metrics.measure(connection);
        let Ok((session, mut incoming)) = Session::server(connection, PING_PERIOD).await else { return };
        node.replace_session(Some(session));
        tracing::info!("node {} has opened its tunnel, and its kubelet API is at {}", node.name, node.kubelet);
        while let Some(stream) = incoming.next().await {
            tokio::spawn(self.clone().serve_request(node.clone(), stream));
        }
        tracing::info!("a tunnel of node {} has ended", node.name);
    }

    async fn serve_request(self: Arc<Self>, node: Arc<KnownNode>, mut stream: Stream) {
        let Ok(Ok(request)) = timeout(HELLO_TIMEOUT, message::receive(&mut stream)).await else { return };
        match request {
            NodeRequest::Address(pod) => {
                let (mut from_node, to_node) = tokio::io::split(stream);
                tokio::select! {
                    _ = Box::pin(self.lend(Borrower { pod, node: node.name.clone() }, to_node)) => {}
                    _ = from_node.read_u8() => {}
                }
            }
            NodeRequest::Publish(uid, ports) => {
                if let Some(refused) = self.pool.publish(&node.name, &uid, ports.limited()).await {
                    stream.reply(&refused).await;
                }
            }
            NodeRequest::Release(uid) => {
                self.pool.release(&node.name, &uid);
                stream.reply(&()).await;
            }
            NodeRequest::Dial(pod, flow) => {
                let outcome = Box::pin(self.dial(&node, pod, flow)).await;
                self.nodes.metrics.count_flow("out", &outcome);
                answer_dial(stream, outcome).await;
            }
        }
    }

    /// A pod's stand-in dials for it, so that the far end sees the pod's own address.
    async fn dial(&self, node: &KnownNode, pod: PodRef, flow: Flow) -> Dialed {
        if !self.ranges.contain(flow) {
            return Err(DialError::Unreachable);
        }
        if let Some(stand_in) = self.pool.session_of(&node.name, &pod.uid) {
            return stand_in.dial(&StandInRequest::Dial(flow)).await;
        }
        if !node.checked_pods.lock().contains(&pod.uid) {
            let borrower = Borrower { pod, node: node.name.clone() };
            self.check_pod(&borrower).await.map_err(|_| DialError::Unavailable)?;
            let mut checked = node.checked_pods.lock();
            if checked.len() == MAX_CHECKED_PODS {
                checked.clear();
            }
            checked.insert(borrower.pod.uid);
        }
        dial_from_machine(flow.protocol, flow.destination).await
    }

    /// Tells the node of the pod's address until the node stops listening.
    async fn lend(
        &self,
        borrower: Borrower,
        mut to_node: impl tokio::io::AsyncWrite + Unpin,
    ) -> io::Result<Infallible> {
        let mut said = None;
        let mut say = async |state: AddressState| match said.replace(state.clone()) {
            Some(last) if last == state => Ok(()),
            _ => message::send(&mut to_node, &state).await,
        };
        let mut backoff = Backoff::api();
        while !self.pool.has_lent_to(&borrower) {
            let Err(cause) = self.check_pod(&borrower).await else { break };
            say(AddressState::Waiting(cause)).await?;
            backoff.pause().await;
        }
        let mut claim = self.pool.claim(borrower);
        loop {
            say(claim.state().await).await?;
            claim.changed().await;
        }
    }

    async fn check_pod(&self, borrower: &Borrower) -> Result<(), String> {
        let PodRef { namespace, name, .. } = &borrower.pod;
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let found = if is_name(namespace) && is_name(name) { with_deadline(api.get_opt(name)).await } else { Ok(None) };
        match found.map_err(|error| format!("the gateway cannot read the pod: {}", client::explain(&error)))? {
            Some(pod) if needs_address(&pod, borrower) => Ok(()),
            _ => Err(format!("the gateway finds no such pod running on node {}", borrower.node)),
        }
    }
}
