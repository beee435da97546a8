use flate2::{Compress, Compression, FlushCompress};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Writes frames as a client does, with a real compressor.
struct Client {
    zlib: Compress,
    bytes: BytesMut,
}

impl Client {
    fn new() -> Self {
        let mut zlib = Compress::new(Compression::best(), true);
        zlib.set_dictionary(&dictionary::bytes()).unwrap();
        Self { zlib, bytes: BytesMut::new() }
    }

    fn headers(&mut self, kind: u16, stream: u32, headers: &Headers) {
        let mut block = (headers.0.len() as u32).to_be_bytes().to_vec();
        for text in headers.0.iter().flat_map(|(name, value)| [name, value]) {
            block.put_u32(text.len() as u32);
            block.put_slice(text.as_bytes());
        }
        let mut payload = Vec::with_capacity(block.len() + 64);
        payload.put_u32(stream);
        payload.put_bytes(0, if kind == SYN_STREAM { 6 } else { 0 });
        self.zlib.compress_vec(&block, &mut payload, FlushCompress::Sync).unwrap();
        put_control(kind, &payload, &mut self.bytes);
    }

    fn send(&mut self, event: &Event) {
        let encoder = Encoder::default();
        match event {
            Event::Open(stream, headers) => self.headers(SYN_STREAM, *stream, headers),
            Event::Data(stream, data) => encoder.data(*stream, data, &mut self.bytes),
            Event::End(stream) => encoder.end(*stream, &mut self.bytes),
            Event::Reset(stream) => encoder.refuse(*stream, &mut self.bytes),
            Event::Ping(id) => encoder.ping(*id, &mut self.bytes),
            Event::GoAway => put_control(GOAWAY, &[0; 8], &mut self.bytes),
        }
    }
}

/// Joins neighbouring pieces of one stream, whose bounds mean nothing.
fn joined(events: Vec<Event>) -> Vec<Event> {
    let mut joined = Vec::new();
    for event in events {
        match (joined.last_mut(), event) {
            (Some(Event::Data(a, old)), Event::Data(b, new)) if *a == b => *old = [&old[..], &new].concat().into(),
            (_, event) => joined.push(event),
        }
    }
    joined
}

fn decode(bytes: &[u8], cut: usize) -> Result<Vec<Event>, Error> {
    let (mut decoder, mut input, mut events) = (Decoder::default(), BytesMut::new(), Vec::new());
    for piece in bytes.chunks(cut) {
        input.put_slice(piece);
        while let Some(event) = decoder.decode(&mut input)? {
            events.push(event);
        }
        assert!(input.len() < HEAD_BYTES + MAX_CONTROL_BYTES);
    }
    Ok(joined(events))
}

fn event() -> impl Strategy<Value = Event> {
    let stream = || 1..CONTROL_BIT;
    prop_oneof![
        (stream(), vec(("[a-z]{1,12}", ".{0,20}"), 0..4)).prop_map(|(id, pairs)| Event::Open(id, Headers(pairs))),
        (stream(), vec(any::<u8>(), 1..300)).prop_map(|(id, data)| Event::Data(id, data.into())),
        stream().prop_map(Event::End),
        stream().prop_map(Event::Reset),
        any::<u32>().prop_map(Event::Ping),
        Just(Event::GoAway),
    ]
}

fn encode(events: &[Event]) -> BytesMut {
    let mut client = Client::new();
    events.iter().for_each(|event| client.send(event));
    client.bytes
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn events_survive_any_cutting(events in vec(event(), 0..12), cut in 1..400_usize) {
        prop_assert_eq!(decode(&encode(&events), cut), Ok(joined(events)));
    }

    #[test]
    fn damaged_input_means_the_same_however_it_is_cut(
        events in vec(event(), 1..8),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
        cut in 1..40_usize,
    ) {
        let mut bytes = encode(&events);
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        prop_assert_eq!(decode(&bytes, cut), decode(&bytes, usize::MAX));
    }
}

#[test]
fn the_dictionary_is_the_protocols() {
    let bytes = dictionary::bytes();
    assert_eq!(bytes.len(), 1423);
    assert_eq!(Compress::new(Compression::fast(), true).set_dictionary(&bytes).unwrap(), 0xe3c6_a7c2);
}

#[test]
fn a_header_block_may_reach_the_limit_but_not_pass_it() {
    let open = |size: usize| Event::Open(1, Headers(vec![("a".into(), "b".repeat(size - 13))]));
    assert_eq!(decode(&encode(&[open(MAX_HEADER_BYTES)]), 64), Ok(vec![open(MAX_HEADER_BYTES)]));
    assert_eq!(decode(&encode(&[open(MAX_HEADER_BYTES + 1)]), 64), Err(Error::HeadersTooLarge));
    assert_eq!(decode(&encode(&[open(4 << 20)]), 64), Err(Error::HeadersTooLarge));
}

#[test]
fn a_large_control_frame_is_refused_by_its_head() {
    assert_eq!(decode(&[0x80, 3, 0, 1, 0, 0xff, 0xff, 0xff], 8), Err(Error::ControlTooLarge(0xff_ffff)));
}

#[test]
fn ignored_frames_keep_the_zlib_stream_in_step() {
    let headers = Headers(vec![("streamtype".into(), "something new".into())]);
    let mut client = Client::new();
    client.headers(HEADERS, 1, &headers);
    put_control(9, &[0; 8], &mut client.bytes);
    client.headers(SYN_STREAM, 3, &headers);
    assert_eq!(decode(&client.bytes, 5), Ok(vec![Event::Open(3, headers)]));
}

#[test]
fn data_comes_before_the_end_that_its_frame_carries() {
    let mut bytes = BytesMut::new();
    put_frame(5, FLAG_FIN, b"last", &mut bytes);
    assert_eq!(decode(&bytes, 3), Ok(vec![Event::Data(5, "last".into()), Event::End(5)]));
}

#[test]
fn replies_inflate_to_empty_header_blocks() {
    let (mut encoder, mut inflater) = (Encoder::default(), Inflater::default());
    for stream in [1, 3, 5] {
        let mut frame = BytesMut::new();
        encoder.accept(stream, &mut frame);
        assert_eq!(inflater.inflate(&frame[HEAD_BYTES + 4..]), Ok(vec![0; 4]));
    }
}
