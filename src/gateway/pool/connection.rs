//! The gateway's connection to one stand-in.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use outrigger_tunnel::{DialError, Incoming, Ports, Session, Stream, answer_dial, message};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::{Pool, Stage};
use crate::client::retry::Backoff;
use crate::gateway::stand_in::{CONTROL_PORT, PING_PERIOD, StandInRequest};
use crate::network::protocol::{GatewayRequest, HELLO_TIMEOUT};

/// A stand-in is replaced if it gives no answer for this long and its Pod is not Ready. Its node is down, most likely.
const LOST_AFTER: Duration = Duration::from_secs(60);
const EXPLAIN_AFTER: Duration = Duration::from_secs(10);

async fn connect(address: Ipv4Addr, token: &str) -> io::Result<(Session, Incoming)> {
    let mut socket = TcpStream::connect((address, CONTROL_PORT)).await?;
    socket.set_nodelay(true)?;
    message::send(&mut socket, &token).await?;
    message::receive::<()>(&mut socket).await?;
    Session::client(socket, PING_PERIOD).await
}

impl Pool {
    pub(super) async fn keep_connected(self: Arc<Self>, name: Arc<str>, address: Ipv4Addr, token: String) {
        let (mut backoff, mut last_seen) =
            (Backoff::new(Duration::from_millis(20), Duration::from_secs(1)), Instant::now());
        loop {
            match timeout(HELLO_TIMEOUT, connect(address, &token)).await.map_err(io::Error::from).flatten() {
                Ok((session, incoming)) => {
                    self.serve_stand_in(&name, session, incoming).await;
                    last_seen = Instant::now();
                    backoff.reset();
                }
                // One that says why it does not start would be replaced by another like it.
                Err(error) if last_seen.elapsed() > LOST_AFTER && self.may_replace(&name) => {
                    tracing::warn!(
                        "the stand-in {name} is replaced, since {address}:{CONTROL_PORT} gives no answer: {error}"
                    );
                    return self.change_one(&name, |stand_in| stand_in.stage = Stage::Unwanted);
                }
                Err(error) if last_seen.elapsed() > EXPLAIN_AFTER => {
                    let silence =
                        format!("{address}:{CONTROL_PORT} gives no answer ({error}); does a policy block it?");
                    self.change_one(&name, |stand_in| stand_in.silence = Some(silence));
                }
                Err(_) => {}
            }
            backoff.pause().await;
        }
    }

    fn may_replace(&self, name: &str) -> bool {
        // If it is Ready, the gateway may be the one that is cut off.
        let state = self.state.borrow();
        state
            .stand_ins
            .get(name)
            .is_some_and(|it| !it.is_pod_ready && (it.problem.is_none() || it.borrower().is_some()))
    }

    async fn serve_stand_in(self: &Arc<Self>, name: &Arc<str>, session: Session, mut incoming: Incoming) {
        let mut ports = None;
        self.change_one(name, |stand_in| (stand_in.session, ports) = (Some(session.clone()), stand_in.ports.clone()));
        // Its container may have been restarted.
        if let Some(ports) = ports {
            let _ = session.call::<Ports>(&StandInRequest::Listen(ports)).await;
        }
        while let Some(stream) = incoming.next().await {
            tokio::spawn(self.clone().dial_pod(name.clone(), stream));
        }
        self.change_one(name, |stand_in| (stand_in.session, stand_in.silence) = (None, None));
    }

    async fn dial_pod(self: Arc<Self>, name: Arc<str>, mut stream: Stream) {
        let Ok(Ok(flow)) = timeout(HELLO_TIMEOUT, message::receive(&mut stream)).await else { return };
        let borrower = self.state.borrow().stand_ins.get(&*name).and_then(|stand_in| stand_in.borrower().cloned());
        let outcome = match borrower.and_then(|borrower| Some((self.nodes.session(&borrower.node)?, borrower.pod.uid)))
        {
            Some((node, uid)) => node.dial(&GatewayRequest::Dial(uid, flow)).await,
            None => Err(DialError::Unavailable),
        };
        self.nodes.metrics.count_flow("in", &outcome);
        answer_dial(stream, outcome).await;
    }
}
