use std::future::pending;

use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::multiplexer::{CHUNK_BYTES, Multiplexer, OUTGOING_MESSAGES, Outgoing};
use super::*;
use crate::limits;
use crate::spdy::Encoder;
use crate::testing::{Fixture, Token};

const HOUR: Duration = Duration::from_hours(1);

#[tokio::test(start_paused = true)]
async fn activity_postpones_the_idle_time_out() {
    let (multiplexer, _outgoing) = Multiplexer::new();
    let start = Instant::now();
    let transport = async {
        sleep(3 * HOUR).await;
        multiplexer.note_activity();
        pending().await
    };
    multiplexer.run(transport, async {}, 4 * HOUR).await;
    assert_eq!(start.elapsed(), 7 * HOUR);
}

#[tokio::test(start_paused = true)]
async fn work_is_dropped_soon_after_the_client_leaves() {
    let (multiplexer, _outgoing) = Multiplexer::new();
    let start = Instant::now();
    multiplexer.run(async { Ok(()) }, pending(), HOUR).await;
    assert_eq!(start.elapsed(), Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn input_that_came_before_the_client_left_is_delivered() {
    let (multiplexer, _outgoing) = Multiplexer::new();
    let channel = multiplexer.open(0).unwrap();
    let mut received = Vec::new();
    let transport = multiplexer.deliver(0, "last words".into()).map(Ok);
    multiplexer.run(transport, channel.input.copy_to(&mut received).map(Result::unwrap), HOUR).await;
    assert_eq!(received, b"last words");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_does_not_read_holds_the_process_back() {
    let (multiplexer, _outgoing) = Multiplexer::new();
    let channel = multiplexer.open(1).unwrap();
    let mut output = tokio::io::repeat(0).take(u64::MAX);
    assert!(timeout(HOUR, channel.output.copy_from(&mut output)).await.is_err());
    assert_eq!(u64::MAX - output.limit(), ((OUTGOING_MESSAGES + 1) * CHUNK_BYTES) as u64);
}

#[tokio::test(start_paused = true)]
async fn a_process_that_does_not_read_holds_the_client_back_and_has_it_probed() {
    let (multiplexer, mut outgoing) = Multiplexer::new();
    let _channel = multiplexer.open(0).unwrap();
    assert!(timeout(HOUR, multiplexer.deliver(0, Bytes::from(vec![0; 1 << 20]))).await.is_err());
    assert!(matches!(outgoing.try_recv(), Ok(Outgoing::Ping(_))));
}

#[tokio::test]
async fn channels_are_limited_and_a_closed_one_makes_room() {
    let (multiplexer, _outgoing) = Multiplexer::new();
    let mut open: Vec<_> = (0..).map_while(|id| multiplexer.open(id)).collect();
    assert_eq!(open.len(), limits::STREAMS);
    open.pop();
    assert!(multiplexer.open(0).is_none(), "the id is taken");
    assert!(multiplexer.open(u32::MAX).is_some());
}

#[tokio::test]
async fn spdy_echoes_the_clients_pings_alone_and_ends_at_nonsense() {
    let (multiplexer, outgoing) = Multiplexer::new();
    let (mut client, server) = tokio::io::duplex(64);
    let talk = async {
        let (mut pings, mut echo) = (BytesMut::new(), [0; 12]);
        [2, 7].into_iter().for_each(|id| Encoder::default().ping(id, &mut pings));
        client.write_all(&pings).await.unwrap();
        client.read_exact(&mut echo).await.unwrap();
        assert_eq!(echo, pings[12..]);
        client.write_all(&[0xff; 8]).await.unwrap();
    };
    let (outcome, ()) = tokio::join!(over_spdy::run(server, &multiplexer, outgoing, mpsc::channel(1).0), talk);
    assert_eq!(outcome.unwrap_err().to_string(), "SPDY version 32767 is not supported");
}

#[tokio::test]
async fn requests_that_cannot_work_are_refused_before_the_upgrade() {
    let fixture = Fixture::new();
    for (path, status, text) in [
        ("/exec/n/p/main?command=ls", 400, "you must specify at least 1 of"),
        ("/exec/n/p/main?output=1", 400, "you must specify a command"),
        ("/exec/n/q/main?command=ls&output=1", 404, "pod does not exist"),
        ("/exec/n/p/another-uid/main?command=ls&output=1", 404, "pod does not exist"),
        ("/attach/n/p/late?output=1", 500, r#"container not found ("late")"#),
        ("/exec/n/p/u-1/main?command=ls&output=1", 400, "Upgrade request required"),
        ("/portForward/n/p", 400, "Upgrade request required"),
        ("/run/n/p/main?cmd=ls", 501, "exec is not supported by this node's backend"),
    ] {
        let answer = fixture.call("POST", path, Some(Token::ALL_RIGHTS)).await;
        assert!(answer.0 == status && answer.1.starts_with(text), "{path}: {answer:?}");
    }
}
