//! The output of a command in a container that has a CPU limit, read no faster than its [`CpuBudget`] allows.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use outrigger_contract::Reader;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::linux::cpu_budget::CpuBudget;

/// About what it costs to copy, encrypt and send a byte. The node's threads are shared, so it cannot be measured.
const NANOS_PER_BYTE: u64 = 2;

pub(super) struct Paced {
    inner: Reader,
    budget: CpuBudget,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Paced {
    pub(super) fn new(inner: Reader, limit_millis: u64) -> Self {
        Self { inner, budget: CpuBudget::new(limit_millis, Instant::now().into_std()), pause: None }
    }
}

impl AsyncRead for Paced {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Some(pause) = &mut self.pause {
            ready!(pause.poll_unpin(cx));
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.inner).poll_read(cx, buffer))?;
        let (length, now) = ((buffer.filled().len() - before) as u64, Instant::now().into_std());
        self.budget.spend(Duration::from_nanos(length * NANOS_PER_BYTE), now);
        self.pause = self.budget.paused_until(now).map(|until| Box::pin(sleep_until(until.into())));
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_slowed_after_a_burst_and_loses_nothing() {
        const TOTAL: usize = 100_000_000;
        let mut paced = Paced::new(Box::new(tokio::io::repeat(1).take(TOTAL as u64)), 50);
        let (began, mut buffer, mut read) = (Instant::now(), vec![0; 100_000], 0);
        while let length @ 1.. = paced.read(&mut buffer).await.unwrap() {
            read += length;
            assert!(read > TOTAL / 4 || began.elapsed().is_zero());
        }
        assert_eq!((read, began.elapsed().as_secs()), (TOTAL, 4));
    }
}
