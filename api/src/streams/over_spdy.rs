//! Connects a SPDY/3.1 socket to a multiplexer.

use std::io;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use super::multiplexer::{CHUNK_BYTES, Channel, Multiplexer, OUTGOING_MESSAGES, Outgoing};
use crate::spdy::{Decoder, Encoder, Event, Headers};

/// A stream that the client has opened.
pub(super) type OpenedStream = (Headers, Channel);

/// Copies in both directions until the client closes.
pub(super) async fn run(
    socket: impl AsyncRead + AsyncWrite,
    multiplexer: &Arc<Multiplexer>,
    outgoing: mpsc::Receiver<Outgoing>,
    opened: mpsc::Sender<OpenedStream>,
) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(socket);
    tokio::select! {
        outcome = read(reader, multiplexer, opened) => outcome,
        outcome = write(writer, outgoing) => outcome,
    }
}

async fn read(
    mut socket: impl AsyncRead + Unpin,
    multiplexer: &Arc<Multiplexer>,
    opened: mpsc::Sender<OpenedStream>,
) -> io::Result<()> {
    let (mut decoder, mut buffer) = (Decoder::default(), BytesMut::new());
    loop {
        buffer.reserve(CHUNK_BYTES);
        if socket.read_buf(&mut buffer).await? == 0 {
            return Ok(());
        }
        multiplexer.note_activity();
        while let Some(event) = decoder.decode(&mut buffer).map_err(io::Error::other)? {
            match event {
                Event::Open(id, headers) => match (opened.reserve().await, multiplexer.open(id)) {
                    (Ok(room), Some(channel)) => {
                        multiplexer.send(Outgoing::Accept(id)).await;
                        room.send((headers, channel));
                    }
                    _ => _ = multiplexer.send(Outgoing::Refuse(id)).await,
                },
                // A copy, so that a few queued bytes do not keep a whole read buffer alive.
                Event::Data(id, data) => multiplexer.deliver(id, Bytes::copy_from_slice(&data)).await,
                Event::End(id) => multiplexer.end_input(id),
                Event::Reset(id) => multiplexer.reset(id),
                // Never dropped: a Go client sends no other ping until it has this echo.
                Event::Ping(id) if id % 2 == 1 => _ = multiplexer.send(Outgoing::Ping(id)).await,
                // An even id is the echo of our own ping.
                Event::Ping(_) => {}
                Event::GoAway => return Ok(()),
            }
        }
    }
}

async fn write(mut socket: impl AsyncWrite + Unpin, mut outgoing: mpsc::Receiver<Outgoing>) -> io::Result<()> {
    let (mut encoder, mut messages) = (Encoder::default(), Vec::new());
    while outgoing.recv_many(&mut messages, OUTGOING_MESSAGES).await > 0 {
        let mut frames = BytesMut::new();
        for message in messages.drain(..) {
            match message {
                Outgoing::Accept(id) => encoder.accept(id, &mut frames),
                Outgoing::Refuse(id) => encoder.refuse(id, &mut frames),
                Outgoing::Data(id, data) => encoder.data(id, &data, &mut frames),
                Outgoing::End(id) => encoder.end(id, &mut frames),
                Outgoing::Ping(id) => encoder.ping(id, &mut frames),
                // The client leaves by itself once its streams have ended.
                Outgoing::Close => {}
            }
        }
        socket.write_all(&frames).await?;
        socket.flush().await?;
    }
    Ok(())
}
