//! The client's side of a port-forward with one connection, which a node uses for its tunnel.

use std::io;

use bytes::{Bytes, BytesMut};
use outrigger_contract::Connection;
use tokio_util::codec::{self, FramedRead, FramedWrite};
use tokio_util::io::{SinkWriter, StreamReader};

use super::{Decoder, Encoder, Event};

const ERROR_STREAM: u32 = 1;
const DATA_STREAM: u32 = 3;

/// Connects to a pod's `port` over `upgraded`, the connection of a request for `portforward.k8s.io`.
pub fn forward_port(upgraded: impl Connection, port: u16) -> impl Connection {
    let ((reader, writer), mut encoder) = (tokio::io::split(upgraded), Encoder::default());
    let mut opening = BytesMut::new();
    for (stream, kind) in [(ERROR_STREAM, "error"), (DATA_STREAM, "data")] {
        encoder.open(stream, &[("streamtype", kind), ("port", &port.to_string()), ("requestid", "0")], &mut opening);
    }
    encoder.end(ERROR_STREAM, &mut opening);
    let mut frames = FramedWrite::new(writer, Sending(encoder));
    frames.write_buffer_mut().extend_from_slice(&opening);
    tokio::io::join(StreamReader::new(FramedRead::new(reader, Receiving::default())), SinkWriter::new(frames))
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
