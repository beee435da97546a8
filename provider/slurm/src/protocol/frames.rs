//! The frames that the node, the relay and the agent exchange.
//!
//! A frame is its payload's length (4 bytes, big-endian), its kind (1 byte), the payload and a newline. The newline is for `srun`,
//! which holds output back until a line is complete.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::{SinkExt, StreamExt};
use outrigger_contract::{Connection, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{Decoder, Encoder, Framed};

/// Enough for a pod with about sixty Secrets of the largest size.
const MAX_FRAME_BYTES: usize = 256 << 20;
/// How much is copied at a time. It is large because each piece passes through six processes.
pub(crate) const PIPE_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = 5;
/// The most that a login script may print before a greeting.
const MAX_BYTES_BEFORE_MARKER: u64 = 1 << 20;

/// What a frame carries. `MESSAGE` is JSON. For the others, an empty payload closes that stream.
pub(crate) mod kind {
    pub(crate) const MESSAGE: u8 = 0;
    pub(crate) const STDIN: u8 = 1;
    pub(crate) const STDOUT: u8 = 2;
    pub(crate) const STDERR: u8 = 3;
}

pub(crate) type Frame = (u8, Bytes);
pub(crate) type Channel = Framed<Box<dyn Connection>, Codec>;

pub(crate) struct Codec;

impl Encoder<Frame> for Codec {
    type Error = io::Error;

    fn encode(&mut self, (kind, payload): Frame, buffer: &mut BytesMut) -> io::Result<()> {
        buffer.put_u32(check_length(payload.len())? as u32);
        buffer.put_u8(kind);
        buffer.put_slice(&payload);
        buffer.put_u8(b'\n');
        Ok(())
    }
}

impl Decoder for Codec {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        let Some(mut header) = buffer.get(..HEADER_BYTES) else { return Ok(None) };
        let (length, kind) = (check_length(header.get_u32() as usize)?, header.get_u8());
        if buffer.len() <= HEADER_BYTES + length {
            return Ok(None);
        }
        buffer.advance(HEADER_BYTES);
        let payload = buffer.split_to(length).freeze();
        if buffer.get_u8() == b'\n' { Ok(Some((kind, payload))) } else { Err(io::Error::other("a garbled frame")) }
    }
}

fn check_length(length: usize) -> io::Result<usize> {
    let too_large = || io::Error::other(format!("a message of more than {} MiB", MAX_FRAME_BYTES >> 20));
    Some(length).filter(|length| *length <= MAX_FRAME_BYTES).ok_or_else(too_large)
}

/// Copies until the end of `from`, flushing after each read.
pub(crate) async fn copy_flushing(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut buffer = BytesMut::with_capacity(PIPE_BYTES);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
    }
    Ok(())
}

pub(crate) fn channel(stream: impl Connection + 'static) -> Channel {
    Framed::new(Box::new(stream), Codec)
}

pub(crate) fn connection_error(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    let cause = cause.into();
    Error::retry(format!("the connection to the Slurm cluster broke: {cause}")).with_source(cause)
}

pub(crate) fn message(value: &impl Serialize) -> Result<Frame> {
    Ok((kind::MESSAGE, serde_json::to_vec(value).map_err(io::Error::from)?.into()))
}

/// Drops the parser's error, which can quote a secret.
pub(crate) fn parse<T: DeserializeOwned>(payload: &[u8]) -> Result<T> {
    serde_json::from_slice(payload).map_err(|_| connection_error("a message that this version cannot read"))
}

pub(crate) async fn send(channel: &mut Channel, value: &(impl Serialize + Sync)) -> Result<()> {
    channel.send(message(value)?).await.map_err(connection_error)
}

pub(crate) async fn next(channel: &mut (impl StreamExt<Item = io::Result<Frame>> + Unpin)) -> Result<Frame> {
    channel.next().await.ok_or_else(|| connection_error("it was closed"))?.map_err(connection_error)
}

pub(crate) async fn receive<T: DeserializeOwned>(channel: &mut Channel) -> Result<T> {
    parse(&next(channel).await?.1)
}

/// Receives a value or the other side's error.
pub(crate) async fn receive_result<T: DeserializeOwned>(channel: &mut Channel) -> Result<T> {
    receive::<Result<T>>(channel).await?
}

/// The rest of the first line that holds `marker`, or `None` if the stream ends first.
pub(crate) async fn skip_to(marker: &str, reader: &mut (impl AsyncBufRead + Unpin)) -> Option<String> {
    let (mut reader, mut line) = (reader.take(MAX_BYTES_BEFORE_MARKER), Vec::new());
    while reader.read_until(b'\n', &mut line).await.ok()? > 0 {
        if let Some((_, rest)) = String::from_utf8_lossy(&line).split_once(marker) {
            return Some(rest.trim().into());
        }
        line.clear();
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_decode_however_the_bytes_are_split(frames: Vec<(u8, Vec<u8>)>, step in 1..200usize) {
            let frames: Vec<Frame> = frames.into_iter().take(8).map(|(kind, payload)| (kind, payload.into())).collect();
            let (mut sent, mut buffer, mut received) = (BytesMut::new(), BytesMut::new(), Vec::new());
            frames.iter().for_each(|frame| Codec.encode(frame.clone(), &mut sent).unwrap());
            for piece in sent.chunks(step) {
                buffer.extend_from_slice(piece);
                received.extend(std::iter::from_fn(|| Codec.decode(&mut buffer).unwrap()));
            }
            assert_eq!(received, frames);
        }
    }

    #[test]
    fn plain_text_is_refused_as_an_oversized_frame() {
        assert!(Codec.decode(&mut BytesMut::from("Welcome")).is_err());
    }
}
