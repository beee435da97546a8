//! The node's part of the cluster's network: the tunnel to the gateway, and the way that each pod's flows take.
//!
//! See `docs/network.md`. The pod's own end is in the crate `outrigger-tunnel`.

mod connect;
mod dns;
mod member;
mod options;
mod pods;
mod port_forward;
pub(crate) mod protocol;
mod services;
mod table;
mod tunnel;

pub(crate) use self::connect::Connector;
pub(crate) use self::dns::first_name_server;
pub(crate) use self::options::NetworkOptions;
pub(crate) use self::pods::PodNetwork;
pub(crate) use self::tunnel::{KubeletConnections, Tunnel};
