//! The client's side of a port-forward with one connection, for a node's tunnel and for pods in another cluster.

use std::io;

use bytes::{Bytes, BytesMut};
use outrigger_contract::Connection;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_util::codec::{self, FramedRead, FramedWrite};
use tokio_util::io::{SinkWriter, StreamReader};

use super::{Decoder, Encoder, Event};

const ERROR_STREAM: u32 = 1;
const DATA_STREAM: u32 = 3;
const BUFFER_BYTES: usize = 32 << 10;

/// The request to an API server whose connection, once upgraded, the functions below take.
pub fn port_forward_request(namespace: &str, pod: &str) -> http::request::Builder {
    http::Request::post(format!("/api/v1/namespaces/{namespace}/pods/{pod}/portforward"))
        .header(http::header::CONNECTION, "Upgrade")
        .header(http::header::UPGRADE, "SPDY/3.1")
        .header("X-Stream-Protocol-Version", "portforward.k8s.io")
}

fn open<C: Connection>(
    upgraded: C,
    port: u16,
) -> (FramedRead<ReadHalf<C>, Receiving>, FramedWrite<WriteHalf<C>, Sending>) {
    let ((reader, writer), mut encoder) = (tokio::io::split(upgraded), Encoder::default());
    let mut opening = BytesMut::new();
    for (stream, kind) in [(ERROR_STREAM, "error"), (DATA_STREAM, "data")] {
        encoder.open(stream, &[("streamtype", kind), ("port", &port.to_string()), ("requestid", "0")], &mut opening);
    }
    encoder.end(ERROR_STREAM, &mut opening);
    let mut frames = FramedWrite::new(writer, Sending(encoder));
    frames.write_buffer_mut().extend_from_slice(&opening);
    (FramedRead::new(reader, Receiving::default()), frames)
}

/// Connects to a pod's `port`. Nothing is sent before the first write, and the end of the connection is an error.
pub fn forward_port(upgraded: impl Connection, port: u16) -> impl Connection {
    let (received, frames) = open(upgraded, port);
    tokio::io::join(StreamReader::new(received), SinkWriter::new(frames))
}

/// The same for any protocol, at the cost of a copy: the pod may speak first, and the caller may stop writing first.
pub fn forward_port_with_half_close(upgraded: impl Connection + 'static, port: u16) -> impl Connection {
    let ((received, frames), (ours, theirs)) = (open(upgraded, port), tokio::io::duplex(BUFFER_BYTES));
    let (mut from_caller, mut to_caller) = tokio::io::split(theirs);
    tokio::spawn(async move {
        let (mut from_pod, mut to_pod) = (StreamReader::new(received), SinkWriter::new(frames));
        let send = async {
            to_pod.flush().await?;
            tokio::io::copy(&mut from_caller, &mut to_pod).await?;
            let mut end = BytesMut::new();
            to_pod.get_ref().encoder().0.end(DATA_STREAM, &mut end);
            to_pod.get_mut().write_buffer_mut().extend_from_slice(&end);
            to_pod.flush().await
        };
        tokio::select! {
            _ = tokio::io::copy(&mut from_pod, &mut to_caller) => {}
            // What the pod has sent is still read after a failed write.
            () = async { drop(send.await); std::future::pending().await } => {}
        }
    });
    ours
}

struct Sending(Encoder);

impl codec::Encoder<&[u8]> for Sending {
    type Error = io::Error;

    fn encode(&mut self, data: &[u8], output: &mut BytesMut) -> io::Result<()> {
        self.0.data(DATA_STREAM, data, output);
        Ok(())
    }
}

#[derive(Default)]
struct Receiving(Decoder);

impl codec::Decoder for Receiving {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
        loop {
            match self.0.decode(input).map_err(io::Error::other)? {
                None => return Ok(None),
                Some(Event::Data(DATA_STREAM, data)) => return Ok(Some(data)),
                Some(Event::Data(_, text)) => {
                    return Err(io::Error::other(String::from_utf8_lossy(&text).into_owned()));
                }
                Some(Event::End(DATA_STREAM) | Event::Reset(DATA_STREAM) | Event::GoAway) => {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the forwarded connection has ended"));
                }
                Some(_) => {}
            }
        }
    }
}
