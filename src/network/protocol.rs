//! What a node and the gateway say to each other. The two are upgraded apart, so change it only by adding.
//!
//! A connection begins with a [`Hello`] and its answer. For a node, a [`Session`](outrigger_tunnel::Session) follows, in
//! which each stream begins with a request.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use ipnet::Ipv4Net;
use k8s_openapi::ByteString;
use outrigger_contract::{PodRef, PodUid};
use outrigger_tunnel::{Flow, Ports};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) const VERSION: u32 = 1;
/// The name is fixed, so that the right to forward a port can be granted for this pod alone.
pub(crate) const GATEWAY_POD: &str = "outrigger-gateway-0";
/// On the gateway's loopback, which only the API server's port-forward reaches.
pub(crate) const FORWARDED_PORT: u16 = 10261;
/// The name in the gateway's certificate.
pub(crate) const TLS_NAME: &str = "outrigger-gateway";
/// Holds the [`digest`] of a node's secret. Only that node may change its Node, so the secret proves who it is.
pub(crate) const SECRET_ANNOTATION: &str = "outrigger/gateway-secret-sha256";
pub(crate) const PING_PERIOD: Duration = Duration::from_secs(3);
/// For a connection's TLS handshake, its [`Hello`] and the answer.
pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) fn new_secret() -> anyhow::Result<String> {
    let bytes = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    Ok(hex::encode(bytes.map_err(|_| anyhow::anyhow!("the kernel gives no random bytes"))?.expose()))
}

pub(crate) fn digest(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// Each is answered with a `Result` whose error is a sentence.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Hello {
    /// Answered with a [`Welcome`].
    Node { version: u32, name: String, secret: String },
    /// Answered with a [`Status`].
    Status,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Welcome {
    /// Where the gateway offers the node's kubelet API.
    pub(crate) kubelet: SocketAddr,
    pub(crate) ranges: Ranges,
}

/// The addresses that the gateway dials.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Ranges {
    pub(crate) services: Vec<Ipv4Net>,
    pub(crate) pods: Vec<Ipv4Net>,
    /// Whether `pods` is only the usual range around the gateway's address.
    pub(crate) are_pods_guessed: bool,
    /// It may lie outside the ranges, as a cache on each node does.
    pub(crate) name_server: Option<Ipv4Addr>,
}

impl Ranges {
    pub(crate) fn contain(&self, flow: Flow) -> bool {
        let address = *flow.destination.ip();
        let is_lookup = Some(address) == self.name_server && flow.destination.port() == DNS_PORT;
        let is_inside =
            !address.is_link_local() && self.services.iter().chain(&self.pods).any(|range| range.contains(&address));
        outrigger_tunnel::is_unicast(address) && (is_lookup || is_inside)
    }
}

pub(crate) const DNS_PORT: u16 = 53;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub(crate) version: u32,
    /// That of its TLS port, in DER form.
    pub(crate) certificate: ByteString,
    pub(crate) ranges: Ranges,
    /// How many stand-ins are ready to lend their address.
    pub(crate) free_stand_ins: usize,
    /// Why no more are, if something is in the way.
    pub(crate) shortage: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum NodeRequest {
    /// Answered with an [`AddressState`] now and at each change. The pod keeps its address when the stream ends.
    Address(PodRef),
    /// Answered with those of the ports that the pod's stand-in cannot listen on.
    Publish(PodUid, Ports),
    /// Answered with `()`.
    Release(PodUid),
    Dial(PodRef, Flow),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum AddressState {
    /// A stand-in is being made for the pod.
    Starting,
    /// With the reason.
    Waiting(String),
    Lent(Ipv4Addr),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum GatewayRequest {
    /// A connection to the kubelet API, from this address. Its bytes follow with no answer.
    Kubelet(SocketAddr),
    Dial(PodUid, Flow),
}

#[cfg(test)]
mod tests {
    use outrigger_tunnel::Protocol;

    use super::*;

    fn flow(destination: &str) -> Flow {
        Flow {
            protocol: Protocol::Tcp,
            source: "10.1.0.1:9".parse().unwrap(),
            destination: destination.parse().unwrap(),
        }
    }

    #[test]
    fn no_range_lets_a_pod_reach_the_gateways_loopback_or_its_link() {
        let (pods, name_server) = (vec![Ipv4Net::default()], Some(Ipv4Addr::new(169, 254, 20, 10)));
        let ranges = Ranges { pods, name_server, ..Ranges::default() };
        for allowed in ["10.0.0.1:80", "169.254.20.10:53"] {
            assert!(ranges.contain(flow(allowed)), "{allowed}");
        }
        for refused in ["127.0.0.1:10261", "0.0.0.0:10261", "169.254.0.1:80", "169.254.20.10:80", "224.0.0.1:53"] {
            assert!(!ranges.contain(flow(refused)), "{refused}");
        }
        assert!(!Ranges::default().contain(flow("10.0.0.1:80")));
    }

    #[test]
    fn version_1_keeps_its_spelling() {
        let request = GatewayRequest::Dial(PodUid::new("u").unwrap(), flow("10.2.0.1:80"));
        let text = r#"{"dial":["u",{"protocol":"Tcp","source":"10.1.0.1:9","destination":"10.2.0.1:80"}]}"#;
        assert_eq!(serde_json::to_string(&request).unwrap(), text);
        let hello = Hello::Node { version: VERSION, name: "n".into(), secret: "s".into() };
        assert_eq!(serde_json::to_string(&hello).unwrap(), r#"{"node":{"version":1,"name":"n","secret":"s"}}"#);
    }
}
