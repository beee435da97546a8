//! The bounds on what callers can make the node hold. Those on SPDY frames are with the codec.

use std::time::Duration;

/// Open connections, upgraded ones included. One more is closed at once.
pub(crate) const CONNECTIONS: usize = 4096;
/// Those of them on which no request has been authorized yet. One more closes an old one.
pub(crate) const UNAUTHENTICATED_CONNECTIONS: usize = 512;
/// What all of those together have sent. More closes an old one.
pub(crate) const UNAUTHENTICATED_BYTES: usize = 4 << 20;
/// How long such a connection is safe from being closed for a newer one.
pub(crate) const UNAUTHENTICATED_GRACE: Duration = Duration::from_secs(2);
/// The same while it has sent nothing. An honest caller begins its handshake at once.
pub(crate) const SILENT_GRACE: Duration = Duration::from_millis(250);
/// For the TLS handshake.
pub(crate) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// From connecting to a first request that is allowed, so that callers without rights cannot keep connections open.
pub(crate) const UNAUTHORIZED_TIME: Duration = Duration::from_secs(30);
/// Between two requests on one connection.
pub(crate) const KEEP_ALIVE_TIME: Duration = Duration::from_secs(90);
/// A request's line and headers.
pub(crate) const REQUEST_HEAD_BYTES: usize = 256 << 10;
/// A bearer token.
pub(crate) const TOKEN_BYTES: usize = 64 << 10;
/// Streams open at once on one connection. A forwarded TCP connection takes two.
pub(crate) const STREAMS: usize = 2048;
/// Ports in one WebSocket forward, whose channel numbers must fit a byte.
pub(crate) const WEBSOCKET_PORTS: usize = 64;
/// One WebSocket message from a client.
pub(crate) const WEBSOCKET_MESSAGE_BYTES: usize = 32 << 20;
/// One terminal size as JSON.
pub(crate) const RESIZE_BYTES: usize = 1024;
/// The output that `/run` collects.
pub(crate) const RUN_OUTPUT_BYTES: usize = 16 << 20;
