//! SPDY/3.1 as Kubernetes speaks it, without I/O.
//!
//! The Go peer has no flow control, so windows and settings are neither obeyed nor sent.

pub(crate) mod client;
mod dictionary;
mod headers;
#[cfg(test)]
mod tests;

use bytes::{Buf, BufMut, Bytes, BytesMut};

pub(crate) use self::headers::Headers;
use self::headers::Inflater;

/// The largest payload of a control frame. Those of kubectl are under 100 bytes.
pub const MAX_CONTROL_BYTES: usize = 16 << 10;
/// The largest header block once inflated.
pub(crate) const MAX_HEADER_BYTES: usize = 16 << 10;
/// The most that a frame's length field can say.
const MAX_DATA_BYTES: usize = 0xff_ffff;

const HEAD_BYTES: usize = 8;
const CONTROL_BIT: u32 = 1 << 31;
const VERSION: u32 = 3;
const FLAG_FIN: u8 = 1;
const STATUS_REFUSED_STREAM: u32 = 3;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;

/// What a client's bytes mean.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The client opens a stream.
    Open(u32, Headers),
    /// A piece of a stream's data, never empty. A frame is passed on as it arrives, so its size costs no memory.
    Data(u32, Bytes),
    /// The client will send no more on a stream.
    End(u32),
    /// The client abandons a stream in both directions.
    Reset(u32),
    Ping(u32),
    GoAway,
}

/// A breach of the protocol, after which the connection is of no use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("SPDY version {0} is not supported")]
    Version(u32),
    #[error("a control frame of {0} bytes is over the limit of {MAX_CONTROL_BYTES}")]
    ControlTooLarge(usize),
    #[error("a header block inflates to over {MAX_HEADER_BYTES} bytes")]
    HeadersTooLarge,
    #[error("a header block is not a valid zlib stream with SPDY's dictionary")]
    Compression,
    #[error("a frame is shorter than its content")]
    Truncated,
}

/// Turns a client's bytes into [`Event`]s, however they are cut up.
#[derive(Default)]
pub struct Decoder {
    inflater: Inflater,
    within: Option<Remainder>,
}

/// What is still to come of a frame whose head has been read.
struct Remainder {
    stream: u32,
    bytes: usize,
    ends_stream: bool,
}

impl Decoder {
    /// Takes the next event from the front of `input`. `None` asks for more bytes.
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Event>, Error> {
        loop {
            if let Some(rest) = self.within.as_mut().filter(|rest| rest.bytes > 0) {
                let piece = input.split_to(rest.bytes.min(input.len())).freeze();
                rest.bytes -= piece.len();
                return Ok((!piece.is_empty()).then_some(Event::Data(rest.stream, piece)));
            }
            if let Some(rest) = self.within.take().filter(|rest| rest.ends_stream) {
                return Ok(Some(Event::End(rest.stream)));
            }
            let Some(mut head) = input.get(..HEAD_BYTES) else { return Ok(None) };
            let (first, flags, length) = (head.get_u32(), head.get_u8(), head.get_uint(3) as usize);
            let ends_stream = flags & FLAG_FIN != 0;
            if first & CONTROL_BIT == 0 {
                input.advance(HEAD_BYTES);
                self.within = Some(Remainder { stream: first, bytes: length, ends_stream });
                continue;
            }
            let version = (first & !CONTROL_BIT) >> 16;
            if version != VERSION {
                return Err(Error::Version(version));
            }
            if length > MAX_CONTROL_BYTES {
                return Err(Error::ControlTooLarge(length));
            }
            let Some(payload) = input.get(HEAD_BYTES..HEAD_BYTES + length) else { return Ok(None) };
            let event = self.control(first as u16, ends_stream, payload)?;
            input.advance(HEAD_BYTES + length);
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn control(&mut self, kind: u16, ends_stream: bool, payload: &[u8]) -> Result<Option<Event>, Error> {
        let word = payload.first_chunk().map(|word| u32::from_be_bytes(*word)).ok_or(Error::Truncated);
        let stream = word.clone().map(|word| word & !CONTROL_BIT);
        Ok(match kind {
            SYN_STREAM | SYN_REPLY | HEADERS => {
                let stream = stream?;
                // All blocks share one zlib stream, so even those that mean nothing here must be inflated.
                let block = payload.get(if kind == SYN_STREAM { 10 } else { 4 }..).ok_or(Error::Truncated)?;
                let headers = Headers::parse(&self.inflater.inflate(block)?)?;
                self.within = Some(Remainder { stream, bytes: 0, ends_stream });
                (kind == SYN_STREAM).then_some(Event::Open(stream, headers))
            }
            RST_STREAM => Some(Event::Reset(stream?)),
            PING => Some(Event::Ping(word?)),
            GOAWAY => Some(Event::GoAway),
            _ => None,
        })
    }
}

/// Appends frames to a buffer.
#[derive(Default)]
pub(crate) struct Encoder {
    zlib_begun: bool,
}

impl Encoder {
    /// Accepts a stream, with no headers. The client drops data that comes before this.
    pub(crate) fn accept(&mut self, stream: u32, output: &mut BytesMut) {
        let mut payload = stream.to_be_bytes().to_vec();
        self.put_headers(&[], &mut payload);
        put_control(SYN_REPLY, &payload, output);
    }

    fn open(&mut self, stream: u32, headers: &[(&str, &str)], output: &mut BytesMut) {
        // No associated stream, priority or slot.
        let mut payload = [&stream.to_be_bytes()[..], &[0; 6]].concat();
        self.put_headers(headers, &mut payload);
        put_control(SYN_STREAM, &payload, output);
    }

    /// The headers are few and short, so stored deflate blocks spare each connection a compressor's memory.
    fn put_headers(&mut self, headers: &[(&str, &str)], payload: &mut Vec<u8>) {
        const ZLIB_HEADER_WITH_DICTIONARY: [u8; 2] = [0x78, 0x20];

        if !std::mem::replace(&mut self.zlib_begun, true) {
            payload.extend(ZLIB_HEADER_WITH_DICTIONARY);
            payload.put_u32(dictionary::CHECKSUM);
        }
        let mut block = (headers.len() as u32).to_be_bytes().to_vec();
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            block.put_u32(text.len() as u32);
            block.put_slice(text.as_bytes());
        }
        // An empty block is zlib's sync flush.
        for stored in [&block[..], &[]] {
            payload.put_u8(0);
            payload.put_u16_le(stored.len() as u16);
            payload.put_u16_le(!(stored.len() as u16));
            payload.put_slice(stored);
        }
    }

    pub(crate) fn refuse(&self, stream: u32, output: &mut BytesMut) {
        put_control(RST_STREAM, [stream, STATUS_REFUSED_STREAM].map(u32::to_be_bytes).as_flattened(), output);
    }

    pub(crate) fn data(&self, stream: u32, data: &[u8], output: &mut BytesMut) {
        for piece in data.chunks(MAX_DATA_BYTES) {
            put_frame(stream, 0, piece, output);
        }
    }

    pub(crate) fn end(&self, stream: u32, output: &mut BytesMut) {
        put_frame(stream, FLAG_FIN, &[], output);
    }

    pub(crate) fn ping(&self, id: u32, output: &mut BytesMut) {
        put_control(PING, &id.to_be_bytes(), output);
    }
}

fn put_control(kind: u16, payload: &[u8], output: &mut BytesMut) {
    put_frame(CONTROL_BIT | VERSION << 16 | u32::from(kind), 0, payload, output);
}

fn put_frame(first: u32, flags: u8, payload: &[u8], output: &mut BytesMut) {
    output.put_u32(first);
    output.put_u8(flags);
    output.put_uint(payload.len() as u64, 3);
    output.put_slice(payload);
}
