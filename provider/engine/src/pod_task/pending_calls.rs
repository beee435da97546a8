//! The calls that a pod has in flight.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use outrigger_contract::{Result, Sandbox};
use tokio::sync::watch;

use super::runtime_calls::ResolvConf;
use super::volumes::Digests;
use crate::lifecycle::{CancelGroup, Index, Input, OpenedSandbox, ProvidedVolumes};

pub(super) enum CallResult {
    Input(Input),
    Sandbox(Result<(Arc<dyn Sandbox>, ResolvConf, OpenedSandbox)>),
    Volumes(ProvidedVolumes, Digests),
    Changed(watch::Receiver<()>),
    Nothing,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallKind {
    /// Opening the sandbox or starting a container. The contract forbids dropping these futures.
    Uncancellable,
    Volumes,
    Container(Index, CancelGroup),
    Other,
}

/// A plain list: a pod has few calls in flight, and a list costs an idle pod the least memory.
#[derive(Default)]
pub(super) struct PendingCalls(Vec<(CallKind, BoxFuture<'static, CallResult>)>);

impl PendingCalls {
    pub(super) fn add(&mut self, kind: CallKind, call: impl Future<Output = CallResult> + Send + 'static) {
        self.0.reserve_exact(1);
        self.0.push((kind, Box::pin(call)));
    }

    pub(super) fn cancel(&mut self, which: impl Fn(CallKind) -> bool) {
        self.0.retain(|(kind, _)| !which(*kind));
    }

    pub(super) fn any(&self, which: impl Fn(CallKind) -> bool) -> bool {
        self.0.iter().any(|(kind, _)| which(*kind))
    }

    /// Returns one result at a time, so that a call that this result cancels delivers none.
    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<CallResult> {
        for at in 0..self.0.len() {
            if let Poll::Ready(result) = self.0[at].1.as_mut().poll(cx) {
                drop(self.0.remove(at));
                return Poll::Ready(result);
            }
        }
        Poll::Pending
    }

    /// Cancels the calls that may be cancelled, and waits for the others. Returns the sandbox that one of them opened.
    pub(super) async fn drain(&mut self) -> Option<Arc<dyn Sandbox>> {
        let mut opened = None;
        poll_fn(|cx| {
            for (kind, mut call) in std::mem::take(&mut self.0) {
                // A call that has panicked the task may be among them, and dropping one can panic too.
                let _ = catch_unwind(AssertUnwindSafe(|| {
                    match (kind == CallKind::Uncancellable).then(|| call.as_mut().poll(cx)) {
                        Some(Poll::Pending) => self.0.push((kind, call)),
                        Some(Poll::Ready(CallResult::Sandbox(Ok((sandbox, ..))))) => opened = Some(sandbox),
                        Some(Poll::Ready(_)) | None => {}
                    }
                }));
            }
            if self.0.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        opened
    }
}
