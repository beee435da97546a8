//! Finds the ranges of the cluster's Services and pods.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use ipnet::Ipv4Net;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::api::ListParams;
use kube::{Api, Client};

use crate::client::with_deadline;
use crate::network::first_name_server;
use crate::network::protocol::Ranges;

/// No API names the pods' range, and a Node's `podCIDR` is its own to choose. Most clusters have a range of this size.
const USUAL_POD_PREFIX: u8 = 16;
/// They must fit in one message.
const MAX_RANGES: usize = 1024;

#[derive(clap::Args)]
pub(crate) struct RangeOptions {
    /// The ranges of the cluster's Services [default: its ServiceCIDR objects]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    service_cidr: Vec<Ipv4Net>,
    /// The ranges of the cluster's pods [default: the /16 around the gateway's own address]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    cluster_cidr: Vec<Ipv4Net>,
}

impl RangeOptions {
    pub(super) async fn resolve(&self, client: &Client, own_address: Ipv4Addr) -> Result<Ranges> {
        let (mut services, mut pods) = (self.service_cidr.clone(), self.cluster_cidr.clone());
        if services.is_empty() {
            let listed = with_deadline(Api::<ServiceCIDR>::all(client.clone()).list(&ListParams::default())).await;
            let listed = listed.context("cannot list the cluster's ServiceCIDRs; pass --service-cidr")?;
            let texts = listed.into_iter().filter_map(|object| object.spec?.cidrs).flatten();
            services = texts.filter_map(|text| text.parse().ok()).collect();
        }
        let are_pods_guessed = pods.is_empty();
        if are_pods_guessed {
            tracing::warn!("the pods' range is guessed from the gateway's address: set gateway.podCIDRs");
            pods.push(Ipv4Net::new(own_address, USUAL_POD_PREFIX)?.trunc());
        }
        ensure!(
            services.len() + pods.len() <= MAX_RANGES,
            "there are over {MAX_RANGES} ranges; pass fewer, larger ones"
        );
        let resolv_conf = tokio::fs::read_to_string("/etc/resolv.conf").await.unwrap_or_default();
        Ok(Ranges { services, pods, are_pods_guessed, name_server: first_name_server(&resolv_conf) })
    }
}
