use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use super::*;
use crate::{answer_dial, copy_both_ways};

const PERIOD: Duration = Duration::from_secs(3);

/// A client's end and a server's.
async fn ends() -> [(Session, Incoming); 2] {
    let (one, other) = tokio::io::duplex(1 << 16);
    tokio::try_join!(Session::client(one, PERIOD), Session::server(other, PERIOD)).unwrap().into()
}

/// A stream from each end, with the other end of it.
async fn streams([(client, from_server), (server, from_client)]: &mut [(Session, Incoming); 2]) -> Vec<[Stream; 2]> {
    let mut all = Vec::new();
    for (opener, incoming) in [(client, from_client), (server, from_server)] {
        let (opened, mut accepted) = (opener.open(&7).await.unwrap(), incoming.next().await.unwrap());
        assert_eq!(message::receive::<u8>(&mut accepted).await.unwrap(), 7);
        all.push([opened, accepted]);
    }
    all
}

async fn rest(stream: &mut (impl AsyncReadExt + Unpin)) -> io::Result<Vec<u8>> {
    let mut all = Vec::new();
    stream.read_to_end(&mut all).await.map(|_| all)
}

#[tokio::test(start_paused = true)]
async fn each_half_ends_by_itself_and_a_dropped_stream_is_an_error() {
    let mut ends = ends().await;
    for [mut opened, mut accepted] in streams(&mut ends).await {
        opened.write_all(b"question").await.and(opened.shutdown().await).unwrap();
        assert_eq!(rest(&mut accepted).await.unwrap(), b"question");
        accepted.write_all(b"answer").await.and(accepted.shutdown().await).unwrap();
        drop(accepted);
        assert_eq!(rest(&mut opened).await.unwrap(), b"answer");
    }
    for [opened, mut accepted] in streams(&mut ends).await {
        drop(opened);
        assert!(rest(&mut accepted).await.is_err());
    }
    for [mut opened, accepted] in streams(&mut ends).await {
        drop(accepted);
        assert!(rest(&mut opened).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_read_holds_no_other() {
    let mut ends = ends().await;
    let mut stalled = streams(&mut ends).await;
    for [opened, _] in &mut stalled {
        assert!(timeout(PERIOD, opened.write_all(&vec![0; 4 * STREAM_WINDOW as usize])).await.is_err());
    }
    for [mut opened, mut accepted] in streams(&mut ends).await {
        let sent = vec![1; 4 * STREAM_WINDOW as usize];
        let write = async { opened.write_all(&sent).await.and(opened.shutdown().await) };
        assert!(tokio::try_join!(write, rest(&mut accepted)).unwrap().1 == sent);
    }
}

#[tokio::test(start_paused = true)]
async fn either_end_opens_thousands_at_once_and_hears_each_refusal() {
    let mut ends = ends().await;
    let [(client, from_server), (server, from_client)] = &mut ends;
    for (opener, incoming) in [(&*client, from_client), (&*server, from_server)] {
        let refuse = async {
            while let Some(stream) = incoming.next().await {
                tokio::spawn(answer_dial(stream, Err(DialError::Refused)));
            }
        };
        let outcomes = tokio::select! {
            outcomes = futures::future::join_all((0..2000).map(|_| opener.dial(&()))) => outcomes,
            () = refuse => panic!("the session has ended"),
        };
        assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(DialError::Refused))));
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_session_lasts_and_a_silent_one_ends_with_its_streams() {
    let ((one, mut near), (mut far, other)) = (tokio::io::duplex(1 << 16), tokio::io::duplex(1 << 16));
    let (mut ends, began);
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => panic!("the connection has ended"),
        opened = async {
            let mut ends = tokio::try_join!(Session::client(one, PERIOD), Session::server(other, PERIOD)).unwrap().into();
            sleep(PERIOD * 100).await;
            (streams(&mut ends).await, ends)
        } => (ends, began) = (opened, Instant::now()),
    }
    for stream in ends.0.iter_mut().flatten() {
        assert!(rest(stream).await.is_err());
    }
    assert!(ends.1.iter().all(|(session, _)| session.is_closed()));
    assert!((PERIOD * 3..=PERIOD * 5).contains(&began.elapsed()), "{:?}", began.elapsed());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn bytes_cross_a_session_and_a_copy_unchanged(sizes in prop::collection::vec(0..300_000usize, 0..6), pipe in 1..100_000usize) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let mut ends = ends().await;
            for [mut opened, accepted] in streams(&mut ends).await {
                let (near, mut far) = tokio::io::duplex(pipe.max(64));
                tokio::spawn(copy_both_ways(accepted, near));
                let pieces: Vec<Vec<u8>> = sizes.iter().map(|size| (0..*size).map(|at| (at % 251) as u8).collect()).collect();
                let write = async {
                    for piece in &pieces {
                        opened.write_all(piece).await?;
                    }
                    opened.shutdown().await
                };
                assert!(tokio::try_join!(write, rest(&mut far)).unwrap().1 == pieces.concat());
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_arrives_before_the_reset_that_follows_it() {
    let mut ends = ends().await;
    for [mut opened, accepted] in streams(&mut ends).await {
        let (near, mut server) = tokio::io::duplex(64);
        server.write_all(b"too large").await.unwrap();
        drop(server);
        opened.write_all(b"request").await.unwrap();
        sleep(PERIOD).await;
        tokio::spawn(copy_both_ways(accepted, near));
        let mut answer = [0; 9];
        opened.read_exact(&mut answer).await.unwrap();
        assert_eq!(&answer, b"too large");
        assert!(rest(&mut opened).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_download_ends_no_session() {
    // What the server writes lies in a large buffer, and leaves it at 10 KB a second.
    let ((one, near), (far, other)) = (tokio::io::duplex(1 << 16), tokio::io::duplex(1 << 22));
    let ((mut from_near, mut to_near), (mut from_far, mut to_far)) = (tokio::io::split(near), tokio::io::split(far));
    tokio::spawn(async move { tokio::io::copy(&mut from_near, &mut to_far).await });
    tokio::spawn(async move {
        let mut piece = [0; 1000];
        while let Ok(length @ 1..) = from_far.read(&mut piece).await {
            to_near.write_all(&piece[..length]).await.unwrap();
            sleep(Duration::from_millis(100)).await;
        }
    });
    let mut ends = tokio::try_join!(Session::client(one, PERIOD), Session::server(other, PERIOD)).unwrap().into();
    let [mut opened, mut accepted] = streams(&mut ends).await.remove(0);
    let sent = vec![1; 1 << 20];
    let write = async { accepted.write_all(&sent).await.and(accepted.shutdown().await) };
    assert!(tokio::try_join!(write, rest(&mut opened)).unwrap().1 == sent);
}
