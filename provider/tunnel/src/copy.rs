//! Joins two streams.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use outrigger_contract::Connection;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::sleep;

/// What each half of an idle connection holds.
const IDLE_BYTES: usize = 1 << 10;
const MAX_BYTES: usize = 256 << 10;
/// A server may answer and then reset, and dropping a stream discards what it has not delivered.
const RESET_DELAY: Duration = Duration::from_millis(200);

/// Copies until both halves have ended, passing each end on. Soon after the first failure both streams are dropped.
pub async fn copy_both_ways(one: impl Connection, other: impl Connection) {
    let ((from_one, to_one), (from_other, to_other)) = (tokio::io::split(one), tokio::io::split(other));
    let failure = Failure::default();
    let both = async { tokio::join!(failure.copy(from_one, to_other), failure.copy(from_other, to_one)) };
    tokio::select! {
        _ = both => {}
        () = failure.notify.notified().then(|()| sleep(RESET_DELAY)) => {}
    }
}

#[derive(Default)]
struct Failure {
    has_happened: AtomicBool,
    notify: Notify,
}

impl Failure {
    /// Never returns after a failure of either half, and so keeps its stream.
    async fn copy(&self, mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
        // A socket whose error a write has taken reads as if it had ended.
        let has_ended = copy(&mut from, &mut to).await.is_ok() && !self.has_happened.load(Ordering::Relaxed);
        if !has_ended || to.shutdown().await.is_err() {
            self.has_happened.store(true, Ordering::Relaxed);
            self.notify.notify_one();
            std::future::pending().await
        }
    }
}

async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    loop {
        let mut buffer = Vec::with_capacity(IDLE_BYTES);
        let mut last_read = from.read_buf(&mut buffer).await;
        // What else has arrived goes out in the same write.
        while matches!(last_read, Ok(1..)) && buffer.len() < MAX_BYTES {
            if buffer.len() == buffer.capacity() {
                buffer.reserve_exact((buffer.len() * 15).min(MAX_BYTES - buffer.len()));
            }
            let Some(read) = from.read_buf(&mut buffer).now_or_never() else { break };
            last_read = read;
        }
        to.write_all(&buffer).await?;
        to.flush().await?;
        if last_read? == 0 {
            return Ok(());
        }
    }
}
