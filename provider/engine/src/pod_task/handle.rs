//! The state that the engine, a pod's task and its calls share.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::task::{Context, Poll, Waker};

use outrigger_contract::{Cause, DesiredPod, Inputs, Manifest, PodReport, PodUid, Reporter, Runtime, Stop};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::stop_deadline::StopDeadline;
use super::supervision::{self, Origin};
use crate::revisions::Revisions;

/// The runtime, with what all its pods share.
pub(crate) struct SharedRuntime<R: ?Sized> {
    pub(super) slowly_measured_pods: AtomicU32,
    pub(super) revisions: Revisions,
    runtime: R,
}

impl<R> SharedRuntime<R> {
    pub(crate) fn new(runtime: R) -> Self {
        Self { slowly_measured_pods: AtomicU32::new(0), revisions: Revisions::default(), runtime }
    }
}

impl<R: ?Sized> Deref for SharedRuntime<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.runtime
    }
}

pub(crate) struct PodHandle {
    pub(super) uid: PodUid,
    pub(super) runtime: Arc<SharedRuntime<dyn Runtime>>,
    pub(super) inputs: Arc<dyn Inputs>,
    pub(super) reporter: Arc<dyn Reporter>,
    pub(super) traceparent: Option<Arc<str>>,
    mailbox: Mutex<Mailbox>,
    task: tokio::sync::Mutex<Option<JoinHandle<()>>>,
}

/// The update that the task has not read yet. A newer one is merged into it, so there is no queue.
#[derive(Default)]
struct Mailbox {
    manifest: Option<Manifest>,
    stop: Option<Box<StopDeadline>>,
    /// The message of each call that is taking long, the oldest first.
    slow_calls: Box<[Arc<str>]>,
    shutting_down: bool,
    waker: Option<Waker>,
}

pub(super) struct Update {
    pub(super) manifest: Option<Manifest>,
    pub(super) stop: Option<Instant>,
}

impl PodHandle {
    /// Starts the pod's task.
    pub(crate) fn spawn(runtime: Arc<SharedRuntime<dyn Runtime>>, pod: DesiredPod) -> Arc<Self> {
        let handle = Arc::new(Self {
            uid: pod.manifest.id().uid.clone(),
            runtime,
            inputs: pod.inputs,
            reporter: pod.reporter,
            traceparent: pod.traceparent,
            mailbox: Mutex::default(),
            task: tokio::sync::Mutex::default(),
        });
        handle.send_update(pod.manifest.clone(), pod.stop);
        let origin = Box::new(Origin::new(pod.manifest, pod.start_time, pod.prior));
        if let Ok(mut task) = handle.task.try_lock() {
            *task = Some(tokio::spawn(supervision::run(handle.clone(), origin)));
        }
        handle
    }

    pub(crate) fn send_update(&self, manifest: Manifest, stop: Option<Stop>) {
        self.write_mailbox(|mailbox| {
            mailbox.manifest = Some(manifest);
            if let Some(stop) = stop {
                mailbox.stop.get_or_insert_default().request(stop.deadline);
            }
        });
    }

    /// Tells the task to end. The pod's containers keep running.
    pub(crate) fn shut_down(&self) {
        self.write_mailbox(|mailbox| mailbox.shutting_down = true);
    }

    fn write_mailbox(&self, write: impl FnOnce(&mut Mailbox)) {
        let mut mailbox = self.mailbox.lock();
        write(&mut mailbox);
        if let Some(waker) = mailbox.waker.take() {
            waker.wake();
        }
    }

    /// Waits until the task has ended. Safe to cancel and to call again.
    pub(crate) async fn ended(&self) {
        let mut task = self.task.lock().await;
        if let Some(join_handle) = task.as_mut()
            && let Err(error) = join_handle.await
        {
            tracing::error!(k8s.pod.uid = %self.uid, %error, "the pod's task did not end in order");
        }
        *task = None;
    }

    /// The update since the last call, or `None` once the task must shut down. The next update wakes `cx`.
    pub(super) fn take_update(&self, cx: &Context<'_>) -> Option<Update> {
        let mut mailbox = self.mailbox.lock();
        mailbox.waker = Some(cx.waker().clone());
        (!mailbox.shutting_down).then(|| Update {
            manifest: mailbox.manifest.take(),
            stop: mailbox.stop.as_mut().and_then(|stop| stop.take_unread()),
        })
    }

    pub(super) fn poll_shutdown_requested(&self, cx: &Context<'_>) -> Poll<()> {
        let mut mailbox = self.mailbox.lock();
        mailbox.waker = Some(cx.waker().clone());
        if mailbox.shutting_down { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(super) fn is_shutting_down(&self) -> bool {
        self.mailbox.lock().shutting_down
    }

    /// The manifest of the unread update.
    pub(super) fn take_manifest(&self) -> Option<Manifest> {
        self.mailbox.lock().manifest.take()
    }

    /// The earliest stop deadline so far, whether it has been read or not.
    pub(super) fn stop_deadline(&self) -> Option<Instant> {
        self.mailbox.lock().stop.as_ref()?.get()
    }

    /// The message of the call that has been slow for the longest.
    pub(super) fn slow_call(&self) -> Option<Arc<str>> {
        self.mailbox.lock().slow_calls.first().cloned()
    }

    pub(super) fn edit_slow_calls(&self, edit: impl FnOnce(&mut Vec<Arc<str>>)) {
        let mut mailbox = self.mailbox.lock();
        let mut calls = std::mem::take(&mut mailbox.slow_calls).into_vec();
        edit(&mut calls);
        mailbox.slow_calls = calls.into();
    }

    /// Reports the status `prior` with a fault, while there is no lifecycle to report from.
    pub(super) fn show_fault(&self, prior: Option<&PodReport>, fault: Cause) {
        let mut report = prior.cloned().unwrap_or_default();
        if !report.finished {
            report.fault = Some(fault);
            self.reporter.report(report);
        }
    }

    /// The pod's inputs, if the runtime needs them.
    pub(super) fn needed_inputs(&self) -> Option<&dyn Inputs> {
        self.runtime.needs_inputs().then_some(&*self.inputs)
    }
}
