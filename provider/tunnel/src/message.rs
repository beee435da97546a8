//! JSON messages, each after its length in two bytes. Nothing past a message is read, so raw bytes may follow one.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Writes and flushes one message.
pub async fn send(to: &mut (impl AsyncWrite + Unpin), message: &(impl Serialize + Sync)) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let length = u16::try_from(json.len()).map_err(|_| io::Error::other("a message is over 64 KiB"))?;
    to.write_all(&[&length.to_be_bytes()[..], &json].concat()).await?;
    to.flush().await
}

/// Reads one message. The parser's error is dropped, since it can quote a secret.
pub async fn receive<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut json = vec![0; from.read_u16().await?.into()];
    from.read_exact(&mut json).await?;
    serde_json::from_slice(&json).map_err(|_| io::Error::other("a message that this version cannot read"))
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;

    use super::*;
    use crate::Flow;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_message_arrives_whole_and_leaves_what_follows(message: Vec<String>, rest: Vec<u8>) {
            let mut sent = Vec::new();
            send(&mut sent, &message).now_or_never().unwrap().unwrap();
            sent.extend(&rest);
            let mut reader = &sent[..];
            assert_eq!(receive::<Vec<String>>(&mut reader).now_or_never().unwrap().unwrap(), message);
            assert_eq!(reader, rest);
        }

        #[test]
        fn other_bytes_are_an_error(length in 0..80u8, bytes: Vec<u8>) {
            let sent = [&[0, length][..], &bytes].concat();
            assert!(receive::<Flow>(&mut &sent[..]).now_or_never().unwrap().is_err());
        }
    }

    #[test]
    fn a_message_that_is_too_large_is_not_sent() {
        let mut sent = Vec::new();
        assert!(send(&mut sent, &"x".repeat(1 << 16)).now_or_never().unwrap().is_err() && sent.is_empty());
    }
}
