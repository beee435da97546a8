//! The gateway: a pod in the cluster that nodes dial out to. See `docs/network.md`.
//!
//! It offers each node's kubelet API on a port of its own, and lends pods the addresses of stand-ins. It stores nothing:
//! which stand-in serves which pod is written on the stand-in.

mod listeners;
mod nodes;
mod pool;
mod ranges;
mod requests;
pub(crate) mod stand_in;
mod stand_in_pod;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};

pub(crate) use self::listeners::Listeners;
use self::nodes::Nodes;
use self::pool::Pool;
pub(crate) use self::pool::PoolOptions;
pub(crate) use self::ranges::RangeOptions;
use crate::client::with_deadline;
use crate::network::protocol::{GATEWAY_POD, Ranges};
use crate::telemetry::metrics::Metrics;

pub(crate) struct Gateway {
    client: Client,
    ranges: Ranges,
    nodes: Arc<Nodes>,
    pool: Arc<Pool>,
}

/// Whether a caller's text may go into the path of a request as an object's name.
fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

impl Gateway {
    /// Returns once it knows its stand-ins. `client` has the gateway's namespace as its default.
    pub(crate) async fn start(
        client: Client,
        address: Ipv4Addr,
        ranges: &RangeOptions,
        pool: PoolOptions,
        metrics: &Metrics,
    ) -> Result<Arc<Self>> {
        let own = with_deadline(Api::<Pod>::default_namespaced(client.clone()).get(GATEWAY_POD)).await;
        let own = own.with_context(|| format!("cannot read its own pod, which must be named {GATEWAY_POD}"))?;
        let ranges = ranges.resolve(&client, address).await?;
        let nodes = Nodes::start(client.clone(), address, metrics.add_tunnel()?);
        let pool = Pool::start(client.clone(), &own, pool, nodes.clone(), metrics.add_stand_ins()?).await?;
        tracing::info!(
            "serving nodes at {address}, for Services in {:?} and pods in {:?}",
            ranges.services,
            ranges.pods
        );
        Ok(Arc::new(Self { client, ranges, nodes, pool }))
    }
}
