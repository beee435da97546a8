//! The state that the engine, a pod's task and its calls share.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use outrigger_contract::{DesiredPod, Inputs, Manifest, PodUid, Reporter, Runtime, Stop, Timestamp};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

pub(crate) struct PodHandle {
    pub(super) uid: PodUid,
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) inputs: Arc<dyn Inputs>,
    pub(super) reporter: Arc<dyn Reporter>,
    pub(super) traceparent: Option<Arc<str>>,
    mailbox: Mutex<Mailbox>,
    task: tokio::sync::Mutex<Option<JoinHandle<()>>>,
}

/// The update that the task has not read yet. A newer one is merged into it, so there is no queue.
#[derive(Default)]
struct Mailbox {
    update: Update,
    shutting_down: bool,
    waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Update {
    pub(super) manifest: Option<Manifest>,
    pub(super) stop: Option<Timestamp>,
}

impl PodHandle {
    /// Starts the pod's task.
    pub(crate) fn spawn(runtime: Arc<dyn Runtime>, pod: DesiredPod) -> Arc<Self> {
        let handle = Arc::new(Self {
            uid: pod.manifest.id().uid.clone(),
            runtime,
            inputs: pod.inputs,
            reporter: pod.reporter,
            traceparent: pod.traceparent,
            mailbox: Mutex::default(),
            task: tokio::sync::Mutex::default(),
        });
        handle.send_update(pod.manifest, pod.stop);
        if let Ok(mut task) = handle.task.try_lock() {
            *task = Some(tokio::spawn(super::run(handle.clone(), pod.start_time, pod.prior)));
        }
        handle
    }

    pub(crate) fn send_update(&self, manifest: Manifest, stop: Option<Stop>) {
        self.write_mailbox(|Mailbox { update, .. }| {
            update.manifest = Some(manifest);
            update.stop = update.stop.into_iter().chain(stop.map(|stop| stop.deadline)).min();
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
        (!mailbox.shutting_down).then(|| std::mem::take(&mut mailbox.update))
    }

    pub(super) fn poll_shutdown_requested(&self, cx: &Context<'_>) -> Poll<()> {
        let mut mailbox = self.mailbox.lock();
        mailbox.waker = Some(cx.waker().clone());
        if mailbox.shutting_down { Poll::Ready(()) } else { Poll::Pending }
    }

    /// The stop deadline of the unread update.
    pub(super) fn unread_stop(&self) -> Option<Timestamp> {
        self.mailbox.lock().update.stop
    }

    /// The pod's inputs, if the runtime needs them.
    pub(super) fn needed_inputs(&self) -> Option<&dyn Inputs> {
        self.runtime.needs_inputs().then_some(&*self.inputs)
    }
}
