//! The signals that stop a command.

use futures::stream::{self, BoxStream, StreamExt};
use tokio::signal::unix::{SignalKind, signal};

/// A shell's exit code for a program that Ctrl-C ended.
pub(super) const INTERRUPTED: u8 = 130;

/// Resolves at the first SIGTERM or SIGINT after this call.
pub(super) fn interrupted() -> anyhow::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Yields at each SIGINT, SIGTERM and SIGHUP.
pub(super) fn interrupts() -> anyhow::Result<BoxStream<'static, ()>> {
    let mut all = stream::SelectAll::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let mut signal = signal(kind)?;
        all.push(stream::poll_fn(move |context| signal.poll_recv(context)).boxed());
    }
    Ok(all.boxed())
}
