//! A TCP connection to a remote pod's port, through its API server.

use async_trait::async_trait;
use hyper_util::rt::TokioIo;
use kube::Client;
use kube::client::Body;
use outrigger_contract::{Connection, Error, Result};
use outrigger_tunnel::{Dial, DialError, Dialed, Flow, Protocol};

use crate::cluster::within_deadline;

pub(crate) struct PodPorts {
    pub(crate) client: Client,
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl PodPorts {
    /// By SPDY, since a WebSocket has no half-close.
    pub(crate) async fn connect(&self, port: u16) -> Result<Box<dyn Connection>> {
        let request = outrigger_api::port_forward_request(&self.namespace, &self.name).body(Body::empty());
        let send = async { self.client.send(request.map_err(kube::Error::HttpError)?).await };
        let response = within_deadline("forward a port", send).await?;
        let status = response.status();
        let refused = |_| Error::retry(format!("the remote cluster has answered a port-forward with {status}"));
        let upgraded = hyper::upgrade::on(response).await.map_err(refused)?;
        Ok(Box::new(outrigger_api::forward_port_with_half_close(TokioIo::new(upgraded), port)))
    }
}

#[async_trait]
impl Dial for PodPorts {
    async fn dial(&self, flow: Flow) -> Dialed {
        match flow.protocol {
            Protocol::Tcp => self.connect(flow.destination.port()).await.map_err(|_| DialError::Unavailable),
            Protocol::Udp => Err(DialError::Refused),
        }
    }
}
