//! The calls that a pod has in flight.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use outrigger_contract::{Result, Sandbox};
use tokio::sync::watch;

use super::volumes::Digests;
use crate::machine::{Index, Input, Lane, Opened, Provided};

pub(super) enum Done {
    Input(Input),
    Sandbox(Result<(Arc<dyn Sandbox>, Opened)>),
    Volumes(Provided, Digests),
    Changed(watch::Receiver<()>),
    Nothing,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tag {
    /// Opening the sandbox or starting a container, which the contract does not allow to be dropped.
    Binding,
    Volumes,
    Container(Index, Lane),
    Other,
}

/// A plain list: a pod has few jobs, and this costs an idle one the least memory.
#[derive(Default)]
pub(super) struct Jobs(Vec<(Tag, BoxFuture<'static, Done>)>);

impl Jobs {
    pub(super) fn add(&mut self, tag: Tag, job: impl Future<Output = Done> + Send + 'static) {
        self.0.reserve_exact(1);
        self.0.push((tag, Box::pin(job)));
    }

    pub(super) fn cancel(&mut self, which: impl Fn(Tag) -> bool) {
        self.0.retain(|(tag, _)| !which(*tag));
    }

    pub(super) fn any(&self, which: impl Fn(Tag) -> bool) -> bool {
        self.0.iter().any(|(tag, _)| which(*tag))
    }

    /// One result at a time, so that what it calls off has none.
    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Done> {
        for at in 0..self.0.len() {
            if let Poll::Ready(done) = self.0[at].1.as_mut().poll(cx) {
                drop(self.0.remove(at));
                return Poll::Ready(done);
            }
        }
        Poll::Pending
    }
}
