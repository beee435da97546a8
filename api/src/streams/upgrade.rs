//! Agreeing on a transport and a protocol, and switching to them.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::extract::ws::WebSocketUpgrade;
use axum::response::{IntoResponse, Response};
use http::header::{CONNECTION, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;

use super::multiplexer::{CHUNK_BYTES, Channel, Multiplexer};
use super::over_spdy::{self, OpenedStream};
use super::over_websocket::{self, Encoding};
use crate::error::HttpError;
use crate::limits;
use crate::node::OpenStream;
use crate::routes::Api;
use crate::server::Peer;

const SPDY: &str = "SPDY/3.1";
const STREAM_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");
const ACCEPTED_PROTOCOLS: HeaderName = HeaderName::from_static("x-accepted-stream-protocol-versions");

/// The protocols that a route speaks on each transport.
pub(super) struct Protocols {
    pub(super) spdy: &'static [&'static str],
    pub(super) websocket: &'static [&'static str],
}

/// How a session gets its channels.
pub(super) enum Channels {
    /// SPDY: the client opens each one, and says in headers what it is for.
    Opened(mpsc::Receiver<OpenedStream>),
    /// WebSocket: all exist from the start, and a channel's number says what it is for.
    Numbered(Vec<Channel>),
}

/// An upgrade that has been agreed on but not yet answered.
pub(super) struct Upgrade {
    /// Empty if a WebSocket client has named none.
    pub(super) protocol: &'static str,
    transport: Transport,
    peer: Option<Arc<Peer>>,
}

enum Transport {
    Spdy(OnUpgrade),
    WebSocket(WebSocketUpgrade),
}

impl Upgrade {
    pub(super) async fn negotiate(mut request: Parts, protocols: &Protocols) -> Result<Self, HttpError> {
        let peer = request.extensions.remove();
        if lists(&request, &UPGRADE, "websocket") {
            let upgrade = WebSocketUpgrade::from_request_parts(&mut request, &()).await;
            let mut upgrade = upgrade.map_err(|rejection| HttpError::new(rejection.status(), rejection.body_text()))?;
            let mut protocol = "";
            if items(&request, &SEC_WEBSOCKET_PROTOCOL).next().is_some() {
                protocol = choose(&request, &SEC_WEBSOCKET_PROTOCOL, protocols.websocket)?;
                upgrade.set_selected_protocol(HeaderValue::from_static(protocol));
            }
            return Ok(Self { protocol, transport: Transport::WebSocket(upgrade), peer });
        }
        let asks_for_spdy = lists(&request, &UPGRADE, SPDY) && lists(&request, &CONNECTION, "upgrade");
        let Some(upgrade) = request.extensions.remove().filter(|_| asks_for_spdy) else {
            return Err(HttpError::bad_request("Upgrade request required: use SPDY/3.1 or a WebSocket"));
        };
        let protocol = choose(&request, &STREAM_PROTOCOL, protocols.spdy)?;
        Ok(Self { protocol, transport: Transport::Spdy(upgrade), peer })
    }

    pub(super) fn is_websocket(&self) -> bool {
        matches!(self.transport, Transport::WebSocket(_))
    }

    /// Answers with 101, and runs `work` on the connection. A WebSocket gets `numbered` channels.
    pub(super) fn start<W: Future<Output = ()> + Send>(
        self,
        api: &Api,
        numbered: usize,
        work: impl FnOnce(Arc<Multiplexer>, Channels) -> W + Send + 'static,
    ) -> Response {
        let (multiplexer, outgoing) = Multiplexer::new();
        let idle = api.timeouts.idle;
        let held = (self.peer, OpenStream::on(&api.node));
        match self.transport {
            Transport::Spdy(upgrade) => {
                tokio::spawn(async move {
                    let _held = held;
                    let Ok(socket) = upgrade.await else { return };
                    let (sender, opened) = mpsc::channel(1);
                    let transport = over_spdy::run(TokioIo::new(socket), &multiplexer, outgoing, sender);
                    multiplexer.run(transport, work(Arc::clone(&multiplexer), Channels::Opened(opened)), idle).await;
                });
                let headers = [(CONNECTION, "Upgrade"), (UPGRADE, SPDY), (STREAM_PROTOCOL, self.protocol)];
                (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
            }
            Transport::WebSocket(upgrade) => {
                let encoding = if self.protocol.contains("base64") { Encoding::Base64 } else { Encoding::Binary };
                let upgrade = upgrade
                    .read_buffer_size(CHUNK_BYTES)
                    .max_frame_size(limits::WEBSOCKET_MESSAGE_BYTES)
                    .max_message_size(limits::WEBSOCKET_MESSAGE_BYTES);
                upgrade.on_upgrade(async move |socket| {
                    let _held = held;
                    let channels = (0..).take(numbered).filter_map(|id| multiplexer.open(id)).collect();
                    let transport = over_websocket::run(socket, encoding, &multiplexer, outgoing);
                    multiplexer
                        .run(transport, work(Arc::clone(&multiplexer), Channels::Numbered(channels)), idle)
                        .await;
                })
            }
        }
    }
}

/// The items of a header that may be repeated, and may hold a list.
fn items<'a>(request: &'a Parts, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = request.headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

fn lists(request: &Parts, name: &HeaderName, item: &str) -> bool {
    items(request, name).any(|listed| listed.eq_ignore_ascii_case(item))
}

/// The first of the client's offers that is `supported`.
fn choose(request: &Parts, name: &HeaderName, supported: &[&'static str]) -> Result<&'static str, HttpError> {
    let chosen = items(request, name).find_map(|offer| supported.iter().find(|protocol| **protocol == offer));
    chosen.copied().ok_or_else(|| {
        let offers: Vec<_> = items(request, name).collect();
        let text = format!("unable to negotiate protocol: client supports {offers:?}, server accepts {supported:?}");
        let error = HttpError::new(StatusCode::FORBIDDEN, text);
        supported.iter().fold(error, |error, protocol| error.with_header(ACCEPTED_PROTOCOLS, protocol))
    })
}
