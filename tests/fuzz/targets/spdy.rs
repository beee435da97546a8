//! The SPDY decoder never panics, holds back a bounded amount, and reads the same however its input is cut.

#![no_main]

use bytes::BytesMut;
use outrigger_api::fuzzing::{Decoder, Error, Event, MAX_CONTROL_BYTES};

/// A SYN_STREAM whose header block names the dictionary, so that what follows it reaches the inflater.
const OPENING: &[u8] = b"\x80\x03\0\x01\0\0\0\x1e\0\0\0\x01\0\0\0\0\0\0\
    \x78\x20\xe3\xc6\xa7\xc2\0\x04\0\xfb\xff\0\0\0\0\0\0\0\xff\xff";

/// The events with their data byte by byte, and the error that ends them.
fn decode(bytes: &[u8], cut: usize) -> (Vec<Event>, Option<Error>) {
    let (mut decoder, mut input, mut events) = (Decoder::default(), BytesMut::new(), Vec::new());
    for piece in bytes.chunks(cut) {
        input.extend_from_slice(piece);
        loop {
            match decoder.decode(&mut input) {
                Ok(Some(Event::Data(id, data))) => {
                    assert!(!data.is_empty());
                    events.extend((0..data.len()).map(|at| Event::Data(id, data.slice(at..=at))));
                }
                Ok(Some(event)) => events.push(event),
                Ok(None) => break,
                Err(error) => return (events, Some(error)),
            }
        }
        assert!(input.len() < 8 + MAX_CONTROL_BYTES);
    }
    (events, None)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, bytes)) = data.split_first() else { return };
    let opened = choice & 1 == 1;
    let bytes = [if opened { OPENING } else { &[] }, bytes].concat();
    let whole = decode(&bytes, usize::MAX);
    assert!(!opened || matches!(whole.0.first(), Some(Event::Open(1, _))));
    assert_eq!(decode(&bytes, usize::from(choice / 2) + 1), whole);
});
