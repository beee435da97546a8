//! What the engine, a pod's task and its jobs share.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use outrigger_contract::{DesiredPod, Inputs, Manifest, PodUid, Reporter, Runtime, Stop, Timestamp};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

pub(crate) struct PodLink {
    pub(super) uid: PodUid,
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) inputs: Arc<dyn Inputs>,
    pub(super) reporter: Arc<dyn Reporter>,
    pub(super) traceparent: Option<Arc<str>>,
    mailbox: Mutex<Mailbox>,
    task: tokio::sync::Mutex<Option<JoinHandle<()>>>,
}

/// Orders that the task has not taken yet. A newer one absorbs an older, so there is no queue.
#[derive(Default)]
struct Mailbox {
    order: Order,
    dismissed: bool,
    reader: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Order {
    pub(super) manifest: Option<Manifest>,
    pub(super) stop: Option<Timestamp>,
}

impl PodLink {
    /// Starts the pod's task.
    pub(crate) fn spawn(runtime: Arc<dyn Runtime>, pod: DesiredPod) -> Arc<Self> {
        let link = Arc::new(Self {
            uid: pod.manifest.id().uid.clone(),
            runtime,
            inputs: pod.inputs,
            reporter: pod.reporter,
            traceparent: pod.traceparent,
            mailbox: Mutex::default(),
            task: tokio::sync::Mutex::default(),
        });
        link.post(pod.manifest, pod.stop);
        if let Ok(mut task) = link.task.try_lock() {
            *task = Some(tokio::spawn(super::run(link.clone(), pod.start_time, pod.prior)));
        }
        link
    }

    pub(crate) fn post(&self, manifest: Manifest, stop: Option<Stop>) {
        self.deliver(|Mailbox { order, .. }| {
            order.manifest = Some(manifest);
            order.stop = order.stop.into_iter().chain(stop.map(|stop| stop.deadline)).min();
        });
    }

    /// Tells the task to end, and to leave the pod as it is.
    pub(crate) fn dismiss(&self) {
        self.deliver(|mailbox| mailbox.dismissed = true);
    }

    fn deliver(&self, write: impl FnOnce(&mut Mailbox)) {
        let mut mailbox = self.mailbox.lock();
        write(&mut mailbox);
        if let Some(reader) = mailbox.reader.take() {
            reader.wake();
        }
    }

    /// Waits for the end of the task. May be called off and repeated.
    pub(crate) async fn ended(&self) {
        let mut task = self.task.lock().await;
        if let Some(handle) = task.as_mut()
            && let Err(error) = handle.await
        {
            tracing::error!(k8s.pod.uid = %self.uid, %error, "the pod's task did not end in order");
        }
        *task = None;
    }

    /// What has been posted since the last call, or `None` once the task is dismissed. `cx` is woken by more.
    pub(super) fn take_order(&self, cx: &Context<'_>) -> Option<Order> {
        let mut mailbox = self.mailbox.lock();
        mailbox.reader = Some(cx.waker().clone());
        (!mailbox.dismissed).then(|| std::mem::take(&mut mailbox.order))
    }

    pub(super) fn poll_dismissed(&self, cx: &Context<'_>) -> Poll<()> {
        let mut mailbox = self.mailbox.lock();
        mailbox.reader = Some(cx.waker().clone());
        if mailbox.dismissed { Poll::Ready(()) } else { Poll::Pending }
    }

    /// The stop deadline that waits in the mailbox.
    pub(super) fn posted_stop(&self) -> Option<Timestamp> {
        self.mailbox.lock().order.stop
    }

    /// The pod's inputs, if the runtime has a use for them.
    pub(super) fn wanted_inputs(&self) -> Option<&dyn Inputs> {
        self.runtime.needs_inputs().then_some(&*self.inputs)
    }
}
