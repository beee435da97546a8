//! The flags for the gateway and for pods' addresses.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::PodSpec;

/// The top of the range for carrier-grade NAT, which clusters and sites seldom use.
const DEFAULT_POD_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 127, 0, 0), 16);

#[derive(clap::Args, Clone, Debug)]
pub(crate) struct NetworkOptions {
    /// The namespace of the cluster's gateway. The node then listens on no port, and its pods join the cluster's network.
    #[arg(long, value_name = "NAMESPACE", value_parser = namespace)]
    pub(crate) gateway: Option<String>,
    /// Where the gateway can be dialled by TLS, which is faster than going through the API server.
    #[arg(long, value_name = "HOST:PORT", requires = "gateway", value_parser = host_and_port)]
    pub(crate) gateway_address: Option<String>,
    /// Which pods the gateway lends an address that the cluster can call.
    #[arg(long, value_enum, default_value = "all")]
    pod_addresses: PodAddresses,
    /// The addresses of the other pods, which only this node knows [default: 100.127.0.0/16]
    #[arg(long, value_name = "CIDR", value_parser = pod_cidr)]
    pod_cidr: Option<Ipv4Net>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
enum PodAddresses {
    /// Every pod.
    All,
    /// Those that declare a port or a subdomain.
    Declared,
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let is_label =
        (1..=63).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    is_label.then(|| text.to_owned()).ok_or("give the namespace in which the chart has installed the gateway")
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    let authority = text.parse::<http::uri::Authority>().ok().filter(|authority| authority.port_u16().is_some());
    authority.map(|_| text.to_owned()).ok_or("write HOST:PORT")
}

fn pod_cidr(text: &str) -> Result<Ipv4Net, &'static str> {
    let is_usable = |range: &Ipv4Net| {
        (8..=24).contains(&range.prefix_len())
            && outrigger_tunnel::is_unicast(range.network())
            && !range.network().is_link_local()
    };
    text.parse()
        .ok()
        .filter(is_usable)
        .map(|range| range.trunc())
        .ok_or("write a range of IPv4 addresses, from /8 to /24")
}

impl NetworkOptions {
    /// Whether `network: cluster` is the backend's default.
    pub(crate) fn is_cluster_by_default(&self) -> bool {
        self.gateway.is_some() || self.pod_cidr.is_some()
    }

    pub(crate) fn default_pod_cidr() -> Ipv4Net {
        DEFAULT_POD_CIDR
    }

    pub(super) fn pod_cidr(&self) -> Ipv4Net {
        self.pod_cidr.unwrap_or(DEFAULT_POD_CIDR)
    }

    pub(super) fn needs_stand_in(&self, spec: &PodSpec) -> bool {
        let mut containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let is_declared = spec.subdomain.as_ref().is_some_and(|subdomain| !subdomain.is_empty())
            || containers.any(|container| container.ports.iter().flatten().next().is_some());
        self.gateway.is_some() && (self.pod_addresses == PodAddresses::All || is_declared)
    }
}
