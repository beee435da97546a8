//! Connects a WebSocket to a multiplexer. Each message begins with its channel's number.

use std::io;

use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt, TryStreamExt};
use tokio::sync::mpsc;

use super::multiplexer::{Multiplexer, Outgoing};

/// The channel on which a client of version 5 names the channel whose input it ends.
const END_OF_INPUT: u8 = 255;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Binary,
    /// Text messages, for browsers: the channel is a digit.
    Base64,
}

impl Encoding {
    fn decode(self, message: Bytes) -> io::Result<Option<(u8, Bytes)>> {
        let Some((&channel, data)) = message.split_first() else { return Ok(None) };
        Ok(Some(match self {
            Self::Binary => (channel, message.slice(1..)),
            Self::Base64 => {
                (channel.wrapping_sub(b'0'), BASE64_STANDARD.decode(data).map_err(io::Error::other)?.into())
            }
        }))
    }

    fn encode(self, channel: u8, data: &[u8]) -> Message {
        match self {
            Self::Binary => Message::binary([&[channel], data].concat()),
            Self::Base64 => {
                Message::text(format!("{}{}", char::from(channel.wrapping_add(b'0')), BASE64_STANDARD.encode(data)))
            }
        }
    }
}

/// Copies in both directions until the client closes.
pub(super) async fn run(
    socket: WebSocket,
    encoding: Encoding,
    multiplexer: &Multiplexer,
    outgoing: mpsc::Receiver<Outgoing>,
) -> io::Result<()> {
    let (writer, reader) = socket.split();
    tokio::select! {
        outcome = read(reader, encoding, multiplexer) => outcome,
        outcome = write(writer, encoding, outgoing) => outcome.map_err(io::Error::other),
    }
}

async fn read(mut socket: SplitStream<WebSocket>, encoding: Encoding, multiplexer: &Multiplexer) -> io::Result<()> {
    while let Some(message) = socket.try_next().await.map_err(io::Error::other)? {
        multiplexer.note_activity();
        // Python's client sends text messages in the binary protocol too.
        if let Message::Binary(_) | Message::Text(_) = message {
            match encoding.decode(message.into_data())? {
                Some((END_OF_INPUT, channel)) => {
                    channel.iter().take(1).for_each(|id| multiplexer.end_input((*id).into()))
                }
                Some((channel, data)) => multiplexer.deliver(channel.into(), data).await,
                None => {}
            }
        }
    }
    Ok(())
}

async fn write(
    mut socket: SplitSink<WebSocket, Message>,
    encoding: Encoding,
    mut outgoing: mpsc::Receiver<Outgoing>,
) -> Result<(), axum::Error> {
    while let Some(message) = outgoing.recv().await {
        match message {
            Outgoing::Data(id, data) => socket.send(encoding.encode(id as u8, &data)).await?,
            Outgoing::Ping(_) => socket.send(Message::Ping(Bytes::new())).await?,
            Outgoing::Close => {
                socket.send(Message::Close(Some(CloseFrame { code: close_code::NORMAL, reason: "".into() }))).await?;
            }
            Outgoing::Accept(_) | Outgoing::Refuse(_) | Outgoing::End(_) => {}
        }
    }
    Ok(())
}
