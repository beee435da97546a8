//! exec, attach and port-forward.
//!
//! `upgrade` agrees on a transport. `over_spdy` or `over_websocket` then connects the socket to a `multiplexer`, and
//! `exec` and `port_forward` see only its channels. Every queue between socket and pod is bounded, so the slower
//! end holds the faster one back.

mod exec;
mod multiplexer;
mod over_spdy;
mod over_websocket;
mod port_forward;
mod run;
#[cfg(test)]
mod tests;
mod upgrade;

use std::time::Duration;

pub(crate) use self::exec::{attach, exec};
pub(crate) use self::port_forward::port_forward;
pub(crate) use self::run::run;

#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// How long a connection may carry nothing.
    idle: Duration,
    /// How long a client may take to open the streams that belong together.
    creation: Duration,
}

impl Timeouts {
    /// Stands for no limit, and can be added to a time without overflow.
    const NEVER: Duration = Duration::from_hours(24 * 365 * 10);

    pub(crate) fn new(idle: Duration, creation: Duration) -> Self {
        let bound = |limit: Duration| if limit.is_zero() { Self::NEVER } else { limit.min(Self::NEVER) };
        Self { idle: bound(idle), creation: bound(creation) }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self::new(Duration::from_hours(4), Duration::from_secs(30))
    }
}
