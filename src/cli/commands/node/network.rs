//! Assembles the node's part of the cluster's network from its flags.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use outrigger_contract::NodeFacts;
use tokio::sync::watch;

use crate::client::ApiServer;
use crate::network::{Connector, NetworkOptions, PodNetwork, Tunnel};
use crate::node::{Endpoint, Tasks, infallible};
use crate::server::Callers;
use crate::telemetry::metrics::Metrics;

pub(super) struct Network {
    pub(super) pods: Arc<PodNetwork>,
    tunnel: Option<Arc<Tunnel>>,
}

impl Network {
    /// Nothing is dialled yet. With a gateway, it also returns the callers of the kubelet API.
    pub(super) fn new(
        options: &NetworkOptions,
        node: &str,
        server: &ApiServer,
        facts: &NodeFacts,
        metrics: &Metrics,
    ) -> anyhow::Result<(Self, Option<Callers>)> {
        let Some(namespace) = options.gateway.clone() else {
            let pods = PodNetwork::without_gateway(options.clone(), server.client.clone(), server.url(), facts);
            return Ok((Self { pods, tunnel: None }, None));
        };
        let connector = Connector { client: server.client.clone(), namespace };
        let (tunnel, connections) =
            Tunnel::new(connector, options.gateway_address.clone(), node.into(), metrics.add_tunnel()?)?;
        let callers = Callers::Gateway(connections, tunnel.endpoint.subscribe());
        Ok((
            Self { pods: PodNetwork::with_gateway(options.clone(), tunnel.clone()), tunnel: Some(tunnel) },
            Some(callers),
        ))
    }

    /// The gateway's address for the node, or else the node's own.
    pub(super) fn endpoint(&self, ips: &[IpAddr], port: u16) -> watch::Receiver<Option<Endpoint>> {
        let own = || watch::channel(Some(Endpoint { ips: ips.into(), port })).1;
        self.tunnel.as_ref().map_or_else(own, |tunnel| tunnel.endpoint.subscribe())
    }

    pub(super) fn annotations(&self) -> BTreeMap<String, String> {
        self.tunnel.iter().map(|tunnel| tunnel.annotation()).map(|(key, value)| (key.to_owned(), value)).collect()
    }

    pub(super) fn outage(&self) -> Option<watch::Receiver<Option<String>>> {
        self.tunnel.as_ref().map(|tunnel| tunnel.outage.subscribe())
    }

    /// Call it once the Node has its annotations.
    pub(super) fn open_tunnel(&self, tasks: &mut Tasks) {
        if let Some(tunnel) = &self.tunnel {
            tasks.spawn(infallible(tunnel.clone().run(self.pods.clone())));
        }
    }
}
