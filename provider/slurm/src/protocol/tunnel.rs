//! The streams of a job's one lasting step, which a [`Call::Tunnel`](super::session::Call::Tunnel) opens.
//!
//! The node is the client of the [`Session`](outrigger_tunnel::Session). Each stream begins with a request.

use std::net::Ipv4Addr;
use std::time::Duration;

use outrigger_tunnel::{Flow, Ports};
use serde::{Deserialize, Serialize};

/// Long, since a login host may stall, and the end of `srun` or of ssh shows at once.
pub(crate) const PING_PERIOD: Duration = Duration::from_secs(30);

/// When the node opens the step. An agent of release 0.1 knows no tunnel, and takes a step for each call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum TunnelUse {
    /// At the first exec, attach or forwarded connection.
    OnDemand,
    /// For as long as the pod runs, since it carries the pod's network.
    Always,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToAgent {
    /// A [`Call`](super::session::Call) and its frames follow.
    Call,
    Dial(Flow),
}

/// The methods of [`Cluster`](outrigger_tunnel::Cluster), for the job's pod.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToNode {
    /// Answered with a `Result<Ipv4Addr>`.
    Address(Option<Ipv4Addr>),
    /// Answered with `()`.
    Publish(Ports),
    Dial(Flow),
}
