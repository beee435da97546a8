//! Serves the node's calls: exec, attach, forwarded connections, and the tunnel that carries them.

use std::sync::Arc;
use std::time::Duration;

use futures::SinkExt;
use outrigger_contract::Connection;
use outrigger_tunnel::{Cluster, DRAIN_TIME, Protocol, Session, Stream, answer_dial, message};
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::{Agent, POLL_PERIOD};
use crate::protocol::frames::{self, Channel, PIPE_BYTES};
use crate::protocol::session::{self, Call};
use crate::protocol::tunnel::{PING_PERIOD, ToAgent};

/// The job's end would cut off what srun has not delivered yet.
const SRUN_DELIVERY: Duration = Duration::from_secs(1);

impl Agent {
    /// The pod's end waits for `calls`, which the tunnel itself is not among.
    pub(super) async fn serve(self: &Arc<Self>, listener: UnixListener, calls: &TaskTracker) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(POLL_PERIOD).await;
                continue;
            };
            let (agent, calls, mut channel) = (self.clone(), calls.clone(), frames::channel(stream));
            tokio::spawn(async move {
                match frames::receive(&mut channel).await {
                    Ok(Call::Tunnel) => {
                        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
                        tokio::spawn(agent.serve_tunnel(ours, calls));
                        let _ = session::serve(&mut channel, Ok(session::as_process(theirs))).await;
                    }
                    Ok(call) => calls.track_future(agent.serve_call(channel, call)).await,
                    Err(_) => {}
                }
            });
        }
    }

    /// Waits until what the pod has sent last is delivered.
    pub(super) async fn drain_connections(&self) {
        let connections = self.tunnel.connections();
        connections.close();
        let _ = timeout(DRAIN_TIME, connections.wait()).await;
        if self.settings.joins_cluster() {
            sleep(SRUN_DELIVERY).await;
        }
    }

    async fn serve_call(&self, mut channel: Channel, call: Call) {
        // The caller has been told, or has gone.
        let _ = session::serve(&mut channel, session::start_call(&self.engine, &self.uid, call).await).await;
        // A stream that is dropped before its end is reset, which could overtake the exit code.
        let _ = channel.close().await;
        sleep(SRUN_DELIVERY).await;
    }

    async fn serve_tunnel(self: Arc<Self>, step: impl Connection + 'static, calls: TaskTracker) {
        let Ok((session, mut incoming)) = Session::server(step, PING_PERIOD).await else { return };
        let accept = async {
            while let Some(stream) = incoming.next().await {
                tokio::spawn(self.clone().serve_stream(stream, calls.clone()));
            }
        };
        tokio::join!(self.tunnel.replace_session(session), accept);
    }

    async fn serve_stream(self: Arc<Self>, mut stream: Stream, calls: TaskTracker) {
        match message::receive(&mut stream).await {
            Ok(ToAgent::Call) => {
                let mut channel = frames::channel(stream);
                if let Ok(call) = frames::receive(&mut channel).await {
                    calls.track_future(self.serve_call(channel, call)).await;
                }
            }
            Ok(ToAgent::Dial(flow)) => {
                let _open = (flow.protocol == Protocol::Tcp).then(|| self.tunnel.connections().token());
                answer_dial(stream, self.tunnel.dial_in(flow).await).await;
            }
            Err(_) => {}
        }
    }
}
