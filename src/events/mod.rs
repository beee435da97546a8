//! Records events through core `v1`, the only events API that a node's identity may use.

mod correlator;
mod writer;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use jiff::Timestamp;
use kube::Client;
use outrigger_contract::{Event, PodRef, PodUid};
use tokio::sync::{mpsc, watch};

use self::writer::Writer;
use crate::telemetry::metrics::Metrics;

const NODE: &str = "Node";
/// One pod's events go through one queue, in order.
const QUEUES: usize = 4;
/// Events past this many in a queue are dropped and counted.
const QUEUE_CAPACITY: usize = 1024;

/// Events are delayed until this is dropped.
pub(crate) struct EventPause(watch::Sender<usize>);

impl Drop for EventPause {
    fn drop(&mut self) {
        self.0.send_if_modified(|count| {
            *count -= 1;
            *count == 0
        });
    }
}

struct QueuedEvent {
    /// `None` for a pod.
    kind: Option<Box<str>>,
    /// The namespace is empty for an object that has none.
    object: PodRef,
    /// In a fleet, the node that the event is from.
    host: Option<Arc<str>>,
    /// Such as `spec.containers{main}`.
    field_path: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
    event: Event,
    at: Timestamp,
}

impl QueuedEvent {
    fn new(object: PodRef, event: Event) -> Self {
        Self { kind: None, object, host: None, field_path: None, annotations: None, event, at: Timestamp::now() }
    }
}

/// Sends events in the background. Recording never blocks.
pub(crate) struct Events {
    queues: Vec<mpsc::Sender<Box<QueuedEvent>>>,
    hasher: RandomState,
    pauses: watch::Sender<usize>,
    metrics: Arc<Metrics>,
}

impl Events {
    /// `component` and `host` are the events' source.
    pub(crate) fn start(client: &Client, component: &'static str, host: &str, metrics: &Arc<Metrics>) -> Self {
        let pauses = watch::Sender::new(0);
        let start_queue = |_| {
            let (queue, queued) = mpsc::channel(QUEUE_CAPACITY);
            let writer = Writer { client: client.clone(), component, host: host.to_owned(), metrics: metrics.clone() };
            tokio::spawn(writer.run(queued, pauses.subscribe()));
            queue
        };
        let queues = (0..QUEUES).map(start_queue).collect();
        Self { queues, hasher: RandomState::new(), pauses, metrics: metrics.clone() }
    }

    /// Delays events for a few seconds at most, so that a new pod's first status, which users wait for, is written first.
    pub(crate) fn pause(&self) -> EventPause {
        self.pauses.send_if_modified(|count| {
            *count += 1;
            false
        });
        EventPause(self.pauses.clone())
    }

    pub(crate) fn record(&self, pod: &PodRef, host: Option<Arc<str>>, field_path: Option<String>, event: Event) {
        self.enqueue(QueuedEvent { host, field_path, ..QueuedEvent::new(pod.clone(), event) });
    }

    pub(crate) fn record_annotated(
        &self,
        pod: &PodRef,
        host: Arc<str>,
        annotations: BTreeMap<String, String>,
        event: Event,
    ) {
        let (host, annotations) = (Some(host), Some(annotations));
        self.enqueue(QueuedEvent { host, annotations, ..QueuedEvent::new(pod.clone(), event) });
    }

    /// For an object of the core group that is not a pod.
    pub(crate) fn record_on(&self, kind: &str, object: &PodRef, event: Event) {
        self.enqueue(QueuedEvent { kind: Some(kind.into()), ..QueuedEvent::new(object.clone(), event) });
    }

    pub(crate) fn record_on_node(&self, name: &Arc<str>, event: Event) {
        // The UID only groups the events here: the writer sends the Node's name in its place.
        let Ok(uid) = PodUid::new(NODE) else { return };
        self.record_on(NODE, &PodRef { uid, namespace: "".into(), name: name.clone() }, event);
    }

    fn enqueue(&self, queued: QueuedEvent) {
        let queue = &self.queues[self.hasher.hash_one(&queued.object.uid) as usize % QUEUES];
        if queue.try_send(Box::new(queued)).is_err() {
            self.metrics.count_error("event");
        }
    }
}
