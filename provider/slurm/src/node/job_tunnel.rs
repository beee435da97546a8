//! The node's end of a job's one lasting step, which carries all its streams.
//!
//! Slurm allows a job 40,000 steps by default, and each takes two `srun` processes on the login host.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use outrigger_contract::{Error, PodUid, Process, Result};
use outrigger_tunnel::{Cluster, Dial, DialError, Dialed, Flow, Incoming, Session, Stream, answer_dial, message};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::relay_client::RelayClient;
use crate::protocol::frames;
use crate::protocol::pod_folder::PodFolder;
use crate::protocol::requests::Request;
use crate::protocol::session::{self, Call};
use crate::protocol::tunnel::{PING_PERIOD, ToAgent, ToNode, TunnelUse};

const MIN_BACKOFF: Duration = Duration::from_millis(500);
/// Each try may use up a step.
const MAX_BACKOFF: Duration = Duration::from_secs(15);

pub(super) struct JobTunnel {
    uid: PodUid,
    folder: PodFolder,
    relay: RelayClient,
    cluster: Option<Arc<dyn Cluster>>,
    /// What the running agent has said. `None` before that, and after the pod's end.
    pub(super) wanted: watch::Sender<Option<TunnelUse>>,
    /// With the task that serves the agent's requests.
    open: Mutex<Option<(Session, AbortOnDropHandle<()>)>>,
}

impl JobTunnel {
    pub(super) fn new(
        uid: PodUid,
        folder: PodFolder,
        relay: RelayClient,
        cluster: Option<Arc<dyn Cluster>>,
    ) -> Arc<Self> {
        Arc::new(Self { uid, folder, relay, cluster, wanted: watch::Sender::new(None), open: Mutex::default() })
    }

    /// Runs `call` in the job.
    pub(super) async fn call(self: &Arc<Self>, call: &Call) -> Result<Process> {
        if self.wanted.borrow().is_none() {
            return self.call_in_new_step(call).await;
        }
        let stream = self.session().await?.open(&ToAgent::Call).await.map_err(frames::connection_error)?;
        session::open(frames::channel(stream), call).await
    }

    async fn call_in_new_step(&self, call: &Call) -> Result<Process> {
        let ((), channel) = self.relay.begin(Request::ConnectToAgent(self.folder.clone())).await?;
        session::open(channel, call).await
    }

    async fn session(self: &Arc<Self>) -> Result<Session> {
        let mut open = self.open.lock().await;
        if let Some((session, _)) = open.as_ref().filter(|(session, _)| !session.is_closed()) {
            return Ok(session.clone());
        }
        let step = session::connection(self.call_in_new_step(&Call::Tunnel).await?)?;
        let (session, incoming) = Session::client(step, PING_PERIOD).await.map_err(frames::connection_error)?;
        *open =
            Some((session.clone(), AbortOnDropHandle::new(tokio::spawn(serve_agent(Arc::downgrade(self), incoming)))));
        Ok(session)
    }

    /// Keeps the step open for as long as the pod's network needs it. `warn` gets each failure that repeats.
    pub(super) async fn keep_open(self: &Arc<Self>, warn: impl Fn(String)) -> std::convert::Infallible {
        let (mut wanted, mut backoff) = (self.wanted.subscribe(), MIN_BACKOFF);
        loop {
            let _ = wanted.wait_for(|wanted| *wanted == Some(TunnelUse::Always)).await;
            let began = Instant::now();
            match Box::pin(self.session()).await {
                Ok(session) => session.closed().await,
                Err(error) if backoff == MAX_BACKOFF => warn(format!("The pod's network is down: {error}")),
                Err(_) => {}
            }
            backoff = if began.elapsed() > MAX_BACKOFF { MIN_BACKOFF } else { MAX_BACKOFF.min(backoff * 2) };
            sleep(backoff).await;
        }
    }

    /// The job's pod is the only one that its agent can speak for.
    async fn serve_request(self: Arc<Self>, mut stream: Stream) {
        let Ok(request) = message::receive(&mut stream).await else { return };
        // The settings have changed since the job began. Its step must still last, for exec.
        let Some(cluster) = self.cluster.clone() else {
            let no_network = Error::retry("the node no longer has network: cluster; delete the pod");
            return match request {
                ToNode::Address(_) => stream.reply(&Err::<(), _>(no_network)).await,
                ToNode::Publish(_) => stream.reply(&()).await,
                ToNode::Dial(_) => answer_dial(stream, Err(DialError::OutsideCluster)).await,
            };
        };
        let (uid, this) = (self.uid.clone(), Arc::downgrade(&self));
        drop(self);
        match request {
            ToNode::Address(current) => {
                cluster.attach(&uid, this);
                stream.reply(&cluster.address(&uid, current).await).await;
            }
            ToNode::Publish(ports) => {
                cluster.publish(&uid, ports.limited()).await;
                stream.reply(&()).await;
            }
            ToNode::Dial(flow) => answer_dial(stream, cluster.dial(&uid, flow).await).await,
        }
    }
}

async fn serve_agent(tunnel: Weak<JobTunnel>, mut incoming: Incoming) {
    while let Some((stream, tunnel)) = incoming.next().await.and_then(|stream| Some((stream, tunnel.upgrade()?))) {
        tokio::spawn(tunnel.serve_request(stream));
    }
}

#[async_trait]
impl Dial for JobTunnel {
    async fn dial(&self, flow: Flow) -> Dialed {
        let session = self.open.lock().await.as_ref().map(|(session, _)| session.clone());
        session.ok_or(DialError::Unavailable)?.dial(&ToAgent::Dial(flow)).await
    }
}
