//! Runs a pod's task to its end, and starts it again after a panic.
//!
//! A task that has panicked is not trusted. A new one adopts the pod, as after a restart of the node.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;

use futures::FutureExt;
use outrigger_contract::{Cause, Event, Manifest, PodReport, Timestamp};
use tokio::time::{Instant, sleep};

use super::{PodHandle, PodTask, now, runtime_calls};
use crate::backoff::Backoff;
use crate::time::Tick;

const PANIC_MESSAGE: &str = "the task that runs the pod panicked, and is started again; see the node's log";

/// What a task begins with.
pub(super) struct Origin {
    /// Where the pod's ticks count from.
    pub(super) epoch: Instant,
    pub(super) start_time: Tick,
    pub(super) manifest: Manifest,
    pub(super) prior: Option<Arc<PodReport>>,
    /// The pod has failed for this, and only has to be stopped.
    pub(super) failure: Option<Cause>,
    pub(super) panics: u8,
}

impl Origin {
    pub(super) fn new(manifest: Manifest, start_time: Timestamp, prior: Option<Arc<PodReport>>) -> Self {
        let epoch = Instant::now();
        Self { epoch, start_time: now(epoch).tick_of_past(start_time), manifest, prior, failure: None, panics: 0 }
    }
}

/// The large futures are boxed, so that they do not add to the task's size for the life of the pod.
pub(super) async fn run(handle: Arc<PodHandle>, origin: Box<Origin>) {
    let mut next = Box::pin(begin(handle, origin)).await;
    while let Some(mut task) = next {
        let has_panicked = poll_fn(|cx| match catch_unwind(AssertUnwindSafe(|| task.poll(cx))) {
            Ok(polled) => polled.map(|()| false),
            Err(_) => Poll::Ready(true),
        })
        .await;
        next = Box::pin(end(task, has_panicked)).await;
    }
}

/// `None` if the task is shut down first, or the pod has already finished.
async fn begin(handle: Arc<PodHandle>, mut origin: Box<Origin>) -> Option<Box<PodTask>> {
    loop {
        let begin = async {
            if origin.panics > 0 {
                show_panic(&handle, &mut origin);
                sleep(Backoff::RETRY.after(origin.panics)).await;
            }
            PodTask::begin(&handle, &mut origin).await
        };
        let begun = tokio::select! {
            biased;
            () = poll_fn(|cx| handle.poll_shutdown_requested(cx)) => return None,
            begun = AssertUnwindSafe(begin).catch_unwind() => begun,
        };
        match begun {
            Ok(task) => return task,
            Err(_) => origin.panics = origin.panics.saturating_add(1),
        }
        // It may have been the reporter that panicked, before the pause.
        sleep(Backoff::RETRY.after(1)).await;
    }
}

fn show_panic(handle: &PodHandle, origin: &mut Origin) {
    handle.reporter.event(Event::warning(Cause::PROVIDER_FAILED, PANIC_MESSAGE));
    // With a prior status, the new task always reports, which clears the fault.
    handle.show_fault(Some(origin.prior.get_or_insert_default()), Cause::new(Cause::PROVIDER_FAILED, PANIC_MESSAGE));
}

/// Waits for the calls that must not be dropped. After a panic, returns the task that takes over.
async fn end(mut task: Box<PodTask>, has_panicked: bool) -> Option<Box<PodTask>> {
    let late_sandbox = task.pending_calls.drain().await;
    if task.lifecycle.is_finished() {
        // The pod has finished without waiting for this sandbox. If it stays, it goes when the pod is removed.
        if let Err(error) = runtime_calls::destroy(late_sandbox).await {
            tracing::warn!(k8s.pod.uid = %task.handle.uid, %error, "cannot destroy a sandbox that came late");
        }
    }
    if !has_panicked {
        return None;
    }
    let PodTask { handle, lifecycle, epoch, panics, .. } = *task;
    let status = catch_unwind(AssertUnwindSafe(|| lifecycle.status_for_adoption())).ok();
    // Without a status, nobody may know what has run, so nothing may start.
    let lost = || status.is_none().then(|| Cause::new(Cause::PROVIDER_FAILED, "the task that runs the pod panicked"));
    let origin = Origin {
        epoch,
        start_time: lifecycle.start_time(),
        manifest: lifecycle.manifest().clone(),
        failure: lifecycle.failure().cloned().or_else(lost),
        prior: status.map(Arc::new),
        panics: panics.saturating_add(1),
    };
    begin(handle, Box::new(origin)).await
}
