//! A TCP connection to a pod's loopback, through the API server.
//!
//! SPDY comes first, since containerd takes three times as long to read a WebSocket. That is for proxies that refuse SPDY.
//! kube's own port-forward copies through a task of its own, 4 KiB at a time.

use std::future::ready;
use std::io;

use bytes::{Buf, Bytes};
use futures::{SinkExt, StreamExt, TryStreamExt};
use hyper_util::rt::TokioIo;
use kube::Client;
use kube::client::Body;
use outrigger_contract::Connection;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

/// Each message begins with its channel.
const DATA: u8 = 0;
const ERROR: u8 = 1;

pub(super) async fn connect(
    client: &Client,
    namespace: &str,
    pod: &str,
    port: u16,
) -> kube::Result<Box<dyn Connection>> {
    let request = outrigger_api::port_forward_request(namespace, pod);
    let response = client.send(request.body(Body::empty()).map_err(kube::Error::HttpError)?).await?;
    Ok(match hyper::upgrade::on(response).await {
        Ok(upgraded) => Box::new(outrigger_api::forward_port(TokioIo::new(upgraded), port)),
        Err(_) => Box::new(over_websocket(client, namespace, pod, port).await?),
    })
}

async fn over_websocket(
    client: &Client,
    namespace: &str,
    pod: &str,
    port: u16,
) -> kube::Result<impl Connection + use<>> {
    let request = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods")).portforward(pod, &[port]);
    let (sink, messages) = client.connect(request.map_err(kube::Error::BuildRequest)?).await?.into_stream().split();
    // Each channel first repeats the port.
    let mut has_begun = [false; 2];
    let data = messages.map_err(io::Error::other).try_filter_map(move |message| {
        let Message::Binary(mut bytes) = message else { return ready(Ok(None)) };
        ready(match bytes.try_get_u8() {
            Ok(channel @ (DATA | ERROR)) if !std::mem::replace(&mut has_begun[usize::from(channel)], true) => Ok(None),
            Ok(DATA) => Ok(Some(bytes)),
            Ok(ERROR) if !bytes.is_empty() => Err(io::Error::other(String::from_utf8_lossy(&bytes).into_owned())),
            _ => Ok(None),
        })
    });
    let to_message = |bytes: Bytes| ready(io::Result::Ok(Message::Binary([&[DATA], &bytes[..]].concat().into())));
    let sink = sink.sink_map_err(io::Error::other).with(to_message);
    Ok(tokio::io::join(StreamReader::new(data), SinkWriter::new(CopyToBytes::new(sink))))
}
