//! Port-forward.

use std::num::NonZeroU16;
use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::response::Response;
use futures::FutureExt;
use futures::future::{join_all, pending};
use http::request::Parts;
use outrigger_contract::{Connection, PodUid};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::exec::{V4, V4_BASE64};
use super::multiplexer::{Channel, Output};
use super::over_spdy::OpenedStream;
use super::upgrade::{Channels, Protocols, Upgrade};
use crate::error::HttpError;
use crate::limits;
use crate::routes::{Api, Shared};
use crate::spdy::Headers;
use crate::target::{Parameters, Target};

const PROTOCOLS: Protocols = Protocols { spdy: &["portforward.k8s.io"], websocket: &[V4, V4_BASE64] };

pub(crate) async fn port_forward(
    State(api): Shared,
    Path(target): Path<Target>,
    Query(parameters): Query<Parameters>,
    request: Parts,
) -> Result<Response, HttpError> {
    let (uid, _) = target.require(&*api.node)?;
    let upgrade = Upgrade::negotiate(request, &PROTOCOLS).await?;
    let ports = if upgrade.is_websocket() { ports(&parameters).map_err(HttpError::bad_request)? } else { Vec::new() };
    let pod = Forwarder { api: Arc::clone(&api), uid };
    Ok(upgrade.start(&api, ports.len() * 2, async move |_, channels| match channels {
        Channels::Opened(opened) => pod.serve_stream_pairs(opened).await,
        Channels::Numbered(channels) => pod.serve_ports(ports, channels).await,
    }))
}

fn ports(parameters: &Parameters) -> Result<Vec<u16>, String> {
    let ports = parameters.all("port").flat_map(|list| list.split(',')).map(port).collect::<Result<Vec<_>, _>>()?;
    if !(1..=limits::WEBSOCKET_PORTS).contains(&ports.len()) {
        return Err(format!("the query parameter \"port\" must name 1 to {} ports", limits::WEBSOCKET_PORTS));
    }
    Ok(ports)
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().map(NonZeroU16::get).map_err(|_| format!("{text:?} is not a port: use a number from 1 to 65535"))
}

/// One stream of a pair, waiting for the other.
struct UnpairedStream {
    headers: Headers,
    channel: Channel,
    deadline: Instant,
}

impl UnpairedStream {
    fn is(&self, stream_type: &str) -> bool {
        self.headers.get("streamtype") == Some(stream_type)
    }

    fn belongs_with(&self, other: &Self) -> bool {
        let complete = (self.is("data") && other.is("error")) || (self.is("error") && other.is("data"));
        complete && self.headers.get("requestid") == other.headers.get("requestid")
    }
}

#[derive(Clone)]
struct Forwarder {
    api: Arc<Api>,
    uid: PodUid,
}

impl Forwarder {
    /// WebSocket: one connection to each port, on two channels that both begin with the port.
    async fn serve_ports(self, ports: Vec<u16>, channels: Vec<Channel>) {
        let mut channels = channels.into_iter();
        let mut connections = Vec::new();
        for port in ports {
            let (Some(data), Some(error)) = (channels.next(), channels.next()) else { break };
            for output in [&data.output, &error.output] {
                output.send(port.to_le_bytes().to_vec()).await;
            }
            connections.push(self.clone().connect(Ok(port), data, error.output, Closing::WithPod));
        }
        join_all(connections).await;
    }

    /// SPDY: the client opens a pair of streams for each connection that it accepts.
    async fn serve_stream_pairs(self, mut opened: mpsc::Receiver<OpenedStream>) {
        // Oldest first. It rarely holds more than a few, and never more than the limit on streams.
        let mut waiting: Vec<UnpairedStream> = Vec::new();
        let mut connections = JoinSet::new();
        loop {
            let oldest = waiting.first().map(|half| half.deadline);
            let (headers, channel) = tokio::select! {
                offer = opened.recv() => match offer {
                    Some(offer) => offer,
                    None => break,
                },
                Some(_) = connections.join_next() => continue,
                () = sleep_until(oldest.unwrap_or_else(Instant::now)), if oldest.is_some() => {
                    let half = waiting.remove(0);
                    if half.is("error") {
                        half.channel.output.send("timed out waiting for the data stream").await;
                    }
                    half.channel.output.end().await;
                    continue;
                }
            };
            let half = UnpairedStream { headers, channel, deadline: Instant::now() + self.api.timeouts.creation };
            let Some(place) = waiting.iter().position(|other| other.belongs_with(&half)) else {
                waiting.push(half);
                continue;
            };
            let other = waiting.remove(place);
            let (data, error) = if half.is("data") { (half, other) } else { (other, half) };
            let port = port(data.headers.get("port").unwrap_or_default());
            connections.spawn(self.clone().connect(port, data.channel, error.channel.output, Closing::EachHalf));
        }
        while connections.join_next().await.is_some() {}
    }

    /// Carries one TCP connection.
    ///
    /// Only a failure to connect is told, because kubectl gives up the whole forward at any text on an error stream.
    async fn connect(self, port: Result<u16, String>, data: Channel, error: Output, closing: Closing) {
        let Channel { input, output } = data;
        let (reader, writer) = match self.dial(port).await {
            Ok(connection) => Some(tokio::io::split(connection)),
            Err(text) => {
                error.send(text).await;
                None
            }
        }
        .unzip();
        let to_pod = async {
            let Some(mut writer) = writer else { return };
            let _ = input.copy_to(&mut writer).await;
            let _ = writer.shutdown().await;
        };
        let from_pod = async {
            if let Some(reader) = reader {
                output.copy_from(reader).await;
            }
            output.end().await;
            // kubectl keeps its local connection open until this stream ends too.
            error.end().await;
        };
        let to_pod = async {
            tokio::select! {
                () = to_pod => {}
                () = output.was_reset() => {}
            }
        };
        match closing {
            Closing::EachHalf => _ = tokio::join!(to_pod, from_pod),
            Closing::WithPod => tokio::select! {
                () = to_pod.then(|()| pending()) => {}
                () = from_pod => {}
            },
        }
    }

    async fn dial(&self, port: Result<u16, String>) -> Result<Box<dyn Connection>, String> {
        let port = port?;
        let connection = self.api.node.access().dial(&self.uid, None, port).await;
        connection.map_err(|cause| format!("error forwarding port {port} to pod {}: {cause}", self.uid))
    }
}

/// When a forwarded connection is over.
#[derive(Clone, Copy)]
enum Closing {
    /// When both sides have ended their halves.
    EachHalf,
    /// When the pod has: a WebSocket cannot pass on the end of one half.
    WithPod,
}
