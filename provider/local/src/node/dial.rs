//! TCP connections into a pod's network, for probes and port forwarding.

use std::net::{IpAddr, SocketAddr};

use outrigger_contract::{Cause, Error, Result};
use tokio::net::{TcpSocket, TcpStream};

use crate::node::pod::{Pod, sandbox_not_running};
use crate::node::settings::Network;
use crate::node::shared_network::LOOPBACK;
use crate::protocol::Request;

/// Names are resolved by the node, as a kubelet's probes are.
pub(crate) async fn dial(pod: &Pod, host: Option<&str>, port: u16) -> Result<TcpStream> {
    let addresses: Vec<SocketAddr> = match host {
        Some(host) => {
            let found = tokio::net::lookup_host((host, port)).await;
            found
                .map_err(|error| Error::retry(format!("dial tcp: lookup {host}: {error}")).with_source(error))?
                .collect()
        }
        None => loopback_addresses(pod, port).await?.into_iter().map(|ip| (ip, port).into()).collect(),
    };
    let mut first_failure = None;
    for address in addresses {
        let connect = async {
            let socket = pod.fetch(Request::Socket { v6: address.is_ipv6() }).await;
            let socket = socket.map_err(|error| error.with_reason(Cause::PROVIDER_FAILED))?;
            let stream = TcpSocket::from_std_stream(socket.into()).connect(address).await;
            stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream)).map_err(|error| {
                Error::retry(format!("dial tcp {address}: connect: {}", error.kind())).with_source(error)
            })
        };
        match connect.await {
            Ok(stream) => return Ok(stream),
            Err(error) => first_failure = first_failure.or(Some(error)),
        }
    }
    Err(first_failure.unwrap_or_else(|| Error::retry("dial tcp: the host has no address")))
}

async fn loopback_addresses(pod: &Pod, port: u16) -> Result<Vec<IpAddr>> {
    if pod.node.settings.network() != Network::Host {
        return Ok(LOOPBACK.into());
    }
    let found = pod.hello().await.and_then(|shim| shim.zip(pod.shared_network.get()).ok_or_else(sandbox_not_running));
    let (shim, network) = found.map_err(|error| error.with_reason(Cause::PROVIDER_FAILED))?;
    network.own_addresses(shim.pid, port).await
}
