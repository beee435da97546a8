//! No frame from a pod and no message from a tunnel panics, and a message takes only its own bytes.

#![no_main]

use futures::FutureExt;
use outrigger_tunnel::{Flow, Ports, fuzzing, message};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fuzzing::answer_frame(data);
    let mut rest = data;
    if let Some(Ok(_)) = message::receive::<(Option<Flow>, Option<Ports>)>(&mut rest).now_or_never() {
        assert_eq!(data.len() - rest.len(), 2 + usize::from(u16::from_be_bytes([data[0], data[1]])));
    }
});
